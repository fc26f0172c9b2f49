//! Which connections get out, and what the program and the operator are told about the others.

use std::io::{Read, Write};
use std::net::TcpListener;

use crate::fixture::{Net, unused_port};
use crate::server::Server;

#[test]
fn allowed_host_is_reached_with_no_proxy_variable() {
    let server = Server::hello();
    let net =
        Net::new(&(server.rule("a.test", "") + &server.rule("*.wild.test", "ports = [443, 7443]")));
    let ran = net
        .sh("env | grep -i proxy; curl -sS http://a.test https://A.Test. https://x.wild.test:7443");
    assert_eq!((&*ran.stdout, &*ran.stderr), ("hello\nhello\nhello\n", ""));
}

#[test]
fn denied_request_gets_a_403_that_says_why_and_one_summary() {
    let server = Server::hello();
    let net = Net::new(&server.rule("*.wild.test", "ports = [7443]"));
    let ran = net.sh("curl -s -w '%{http_code}\n' http://b.test https://b.test https://b.test https://wild.test:7443");
    assert_eq!(ran.stdout.matches("\n403\n").count(), 4, "{ran:?}");
    assert!(
        ran.stdout
            .contains("blocked connection to b.test:443: no rule allows this host"),
        "{ran:?}"
    );
    assert!(ran.stdout.contains("nemogate policy allow "), "{ran:?}");
    assert_eq!(ran.stderr.matches("nemogate:").count(), 1, "{ran:?}");
    assert!(
        ran.stderr.contains("b.test:443, 2 times") && !ran.stderr.contains("lookup"),
        "{ran:?}"
    );
    assert!(
        ran.stderr
            .ends_with("--allow-host b.test --allow-host wild.test:7443\n"),
        "{ran:?}"
    );
    assert_eq!((ran.code, server.seen().len()), (0, 0));
}

#[test]
fn denial_on_a_port_that_is_not_heard_is_still_reported() {
    let ran = Net::new("").sh("curl -s db.test:5432; curl -s git.test:22");
    assert!(
        ran.stderr.contains("lookup of db.test") && ran.stderr.contains("--allow-host git.test:22"),
        "{ran:?}"
    );
}

#[test]
fn fail_on_block_and_report_serve_ci() {
    let server = Server::hello();
    let net = Net::new(&server.rule("a.test", ""));
    let report = net.outside("report.json");
    let flags = ["--fail-on-block", "--report", report.to_str().unwrap()];
    assert_eq!(net.sh_with(&flags, "curl -s https://a.test").code, 0);
    assert_eq!(net.sh_with(&flags, "curl -s https://b.test").code, 123);
    let report: serde_json::Value =
        serde_json::from_slice(&std::fs::read(report).unwrap()).unwrap();
    assert_eq!(report["blocked"][0]["host"], "b.test");
    assert_eq!(report["blocked"][0]["remedy"], "--allow-host b.test");
}

#[test]
fn ask_is_a_denial_when_nobody_can_answer() {
    let ran = Net::new("unlisted = 'ask'")
        .sh_with(&["--no-ask"], "curl -s -w '%{http_code}' https://b.test");
    assert!(
        ran.stdout.contains("approval") && ran.stdout.ends_with("403"),
        "{ran:?}"
    );
}

#[test]
fn server_name_or_host_that_disagrees_is_refused() {
    let server = Server::hello();
    for keys in ["", "requests = ['GET /**']"] {
        let ran = Net::new(&server.rule("a.test", keys)).sh("c='curl -s -o /dev/null -w %{http_code},'
             $c --connect-to b.test:443:a.test:443 https://b.test
             $c -H 'Host: b.test' http://a.test
             $c --request-target http://b.test/ http://a.test
             $c http://a.test/first --next -s -o /dev/null -w %{http_code} -H 'Host: b.test' http://a.test/second");
        assert_eq!(ran.stdout, "403,403,403,200,403", "{keys}: {ran:?}");
    }
    assert_eq!(server.lines(), ["GET /first", "GET /first"]);
}

#[test]
fn tunnel_carries_the_clients_own_bytes() {
    let server = Server::hello();
    let head =
        "POST /a/../b HTTP/1.1\r\nhOsT:  a.test\r\nX-oDd: 1\r\nTransfer-Encoding: chunked\r\n\r\n";
    let request = format!("{head}1\r\na\r\n2\r\nbc\r\n0\r\n\r\n");
    let ran = Net::new(&server.rule("a.test", "")).python(&format!(
        "s = connect('a.test', 80)\nfor _ in 1, 2:\n for b in b{request:?}: s.send(bytes([b]))\n print(s.recv(999)[:12])"
    ));
    assert_eq!(ran.stdout.matches("200").count(), 2, "{ran:?}");
    assert!(
        server
            .seen()
            .iter()
            .all(|seen| seen.head == head && seen.body == b"abc")
    );
}

#[test]
fn any_protocol_passes_in_bulk_with_the_server_speaking_first() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let (mut client, mut all) = (listener.accept().unwrap().0, Vec::new());
        client
            .write_all(b"hi")
            .and_then(|()| client.read_to_end(&mut all))
            .and_then(|_| client.write_all(&all))
    });
    let net = Net::new(&format!(
        "allow = [{{ host = 'a.test', ports = [5432], connect_to = '{address}' }}]"
    ));
    let ran = net.python(
        "s = connect('a.test', 5432); data = b'\\0' + os.urandom(20_000_000)\nassert s.recv(2) == b'hi'\n\
         s.sendall(data); s.shutdown(1); print(s.makefile('rb').read() == data)",
    );
    assert_eq!(ran.stdout, "True\n", "{ran:?}");
}

#[test]
fn dead_upstream_is_a_502() {
    let rule = format!(
        "[[network.allow]]\nhost = 'a.test'\nconnect_to = '127.0.0.1:{}'\n",
        unused_port()
    );
    for keys in ["", "requests = ['GET /**']"] {
        let ran = Net::new(&(rule.clone() + keys))
            .sh("curl -s -w '%{http_code}\n' https://a.test http://a.test");
        assert_eq!(
            ran.stdout.matches("refused (os error 111)\n502").count(),
            2,
            "{ran:?}"
        );
    }
}

#[test]
fn plan_explains_a_host() {
    let net = Net::new("allow = [{ host = '*.wild.test', requests = ['GET /docs/**'] }]");
    let why = |host| net.with_profile("plan", &["--why", host]).stdout;
    assert!(
        why("x.wild.test").contains("GET /docs/**"),
        "{}",
        why("x.wild.test")
    );
    assert!(
        why("b.test:22").contains("--allow-host b.test:22"),
        "{}",
        why("b.test:22")
    );
    assert!(
        why("https://x.wild.test/admin").contains("no request rule"),
        "{}",
        why("https://x.wild.test/admin")
    );
}

#[test]
fn lookup_of_configured_ipv4_addresses_works() {
    assert!(
        Net::new("")
            .sh("getent ahostsv4 a.test")
            .stdout
            .starts_with("198.18.")
    );
}

#[test]
fn what_a_program_sends_just_before_it_exits_still_arrives() {
    let server = Server::hello();
    Net::new(&server.rule("a.test", "")).python(
        r"connect('a.test', 80).send(b'GET /last HTTP/1.1\r\nHost: a.test\r\n\r\n'); os._exit(0)",
    );
    crate::common::wait_until("the request arrives", || server.lines() == ["GET /last"]);
}

#[test]
fn report_does_not_follow_a_link_that_the_sandbox_left() {
    let net = Net::new("");
    let canary = crate::common::write(net.outside("canary"), "unchanged");
    net.sh_with(
        &["--report", "report.json"],
        &format!("ln -sf {} report.json", canary.display()),
    );
    assert_eq!(crate::common::read(canary), "unchanged");
    assert!(crate::common::read(net.workspace().join("report.json")).contains(r#""denials": 0"#));
}
