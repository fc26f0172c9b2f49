//! The audit log, through the commands that read it.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::Value;

use crate::fixture::{NAME, Net};
use crate::server::Server;

#[test]
fn every_decision_is_recorded_without_its_query() {
    let server = Server::hello();
    let net =
        Net::new(&(server.rule("a.test", "") + &server.rule("b.test", "requests = ['GET /yes']")));
    net.sh("curl -s https://a.test; q=$(echo hidden | rev); curl -s https://b.test/yes?$q https://b.test/no?$q");
    let log = net.cli(&["log", "--json"]).stdout;
    let records: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let decided = records.iter().filter(|record| record["kind"] == "decision");
    let decided: Vec<_> = decided
        .map(|record| format!("{} {}", record["decision"], record["subject"]).replace('"', ""))
        .collect();
    assert_eq!(
        decided,
        [
            "allow connection to a.test:443",
            "allow request GET https://b.test/yes",
            "deny request GET https://b.test/no"
        ]
    );
    assert!(!log.contains("neddih"));
    assert!(
        net.cli(&["log"])
            .stdout
            .contains("deny   request GET https://b.test/no")
    );
}

#[test]
fn verify_tells_tampering_from_a_crash() {
    let net = Net::new("");
    let live = net.start(&[]);
    live.sh("curl -s https://a.test https://b.test");
    live.crash();
    let crashed = net.cli(&["log", "verify", NAME]);
    assert!(
        crashed.code == 0 && crashed.stdout.contains("crashed"),
        "{crashed:?}"
    );

    let file = net.newest_log();
    let original = std::fs::read_to_string(&file).unwrap();
    let lines: Vec<_> = original.split_inclusive('\n').collect();
    for changed in [
        original.replacen("deny", "allow", 1),
        lines[..2].concat(),
        lines[1..].concat(),
    ] {
        std::fs::write(&file, changed).unwrap();
        assert_ne!(net.cli(&["log", "verify", NAME]).code, 0);
        assert_ne!(net.cli(&["log", "verify"]).code, 0);
    }
}

#[test]
fn follow_shows_decisions_as_they_happen_and_ends_with_the_run() {
    let net = Net::new("");
    let live = net.start(&[]);
    let mut follower = net
        .command(&["log", NAME, "--follow"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    live.sh("curl -s https://b.test");
    assert!(lines.any(|line| line.contains("b.test:443")));
    live.running.finish();
    assert!(lines.last().unwrap().contains("end"));
    assert!(follower.wait().unwrap().success());
}

#[test]
fn flood_of_denials_leaves_a_small_log() {
    let net = Net::new("");
    let ran = net.python("for n in range(5000): socket.gethostbyname(f'{n}.flood.test')");
    assert!(ran.stderr.contains("and 4980 more"), "{ran:?}");
    assert!(
        std::fs::read_to_string(net.newest_log())
            .unwrap()
            .lines()
            .count()
            < 1020
    );
    assert_eq!(net.cli(&["log", "verify"]).code, 0);
}

#[test]
fn decision_that_cannot_be_recorded_is_a_denial() {
    let server = Server::hello();
    let net = Net::new(&server.rule("a.test", "requests = ['GET /**']\ntrusted = true"));
    let mut live = net.start(&[]);
    assert_eq!(live.sh("curl -s https://a.test/before").stdout, "hello\n");
    let full = format!(
        "--fsize={}",
        net.newest_log().metadata().unwrap().len() + 10
    );
    assert!(
        std::process::Command::new("prlimit")
            .args(["--pid", &live.running.child().id().to_string(), &full])
            .status()
            .unwrap()
            .success()
    );
    live.running
        .child()
        .stdin
        .as_mut()
        .unwrap()
        .write_all(b"curl -s https://a.test/after\n")
        .unwrap();
    assert!(
        live.running
            .finish()
            .stdout
            .contains("could not be recorded")
    );
    assert_eq!(server.lines(), ["GET /before"]);
}
