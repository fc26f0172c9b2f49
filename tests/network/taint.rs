//! After untrusted data, a write with a held credential is gated.

use crate::fixture::Net;
use crate::server::Server;

const WRITE: &str = "curl -s -o /dev/null -w %{http_code}, -d x https://a.test/write";

fn trusted_and_not(keys: &str) -> (Server, Net) {
    let server = Server::hello();
    let rules = server.rule(
        "a.test",
        &format!("credential.env = 'KEY'\ntrusted = true\n{keys}"),
    ) + &server.rule("b.test", "");
    (server, Net::new(&rules))
}

#[test]
fn untrusted_data_gates_writes_but_not_reads() {
    let (server, net) = trusted_and_not("");
    let ran = net.sh_with(
        &["--no-ask"],
        &format!(
            r#"{WRITE}; curl -s -o /dev/null https://b.test; {WRITE}; c='curl -s -o /dev/null -w %{{http_code}},'
            $c https://a.test/read
            $c -H 'Content-Type: application/x-git-upload-pack-request' -d x https://a.test/r/git-upload-pack
            for q in query mutation; do $c -H 'Content-Type: application/json' -d '{{"query":"'$q' {{a}}"}}' https://a.test/graphql; done"#
        ),
    );
    assert_eq!(ran.stdout, "200,403,200,200,200,403,", "{ran:?}");
    assert_eq!(
        server.seen().last().unwrap().body,
        br#"{"query":"query {a}"}"#
    );
}

#[test]
fn when_tainted_allow_lets_a_write_through() {
    let (_server, net) = trusted_and_not("when_tainted = 'allow'");
    assert_eq!(
        net.sh(&format!("curl -s https://b.test; {WRITE}")).stdout,
        "hello\n200,"
    );
}

#[test]
fn taint_outlives_a_crash_until_it_is_cleared() {
    let (_server, net) = trusted_and_not("when_tainted = 'deny'");
    let live = net.start(&[]);
    assert_eq!(live.sh("curl -s https://b.test").stdout, "hello\n");
    live.crash();
    assert_eq!(net.sh(WRITE).stdout, "403,");
    assert!(net.cli(&["taint", "show"]).stdout.contains("b.test:443"));
    assert_eq!(net.cli(&["taint", "clear"]).code, 0);
    assert_eq!(net.sh(WRITE).stdout, "200,");
}

#[test]
fn taint_follows_a_named_home_and_a_subfolder_but_not_a_stranger() {
    let (_server, net) = trusted_and_not("when_tainted = 'deny'");
    let (sub, other) = (net.workspace().join("sub"), net.outside("other"));
    [&sub, &other]
        .iter()
        .for_each(|folder| std::fs::create_dir(folder).unwrap());
    net.sh_with(&["--name", "kept"], "curl -s https://b.test");
    assert_eq!(
        net.sh_with(&["--workspace", sub.to_str().unwrap()], WRITE)
            .stdout,
        "403,"
    );
    assert_eq!(
        net.sh_with(&["--workspace", other.to_str().unwrap()], WRITE)
            .stdout,
        "200,"
    );
    assert_eq!(
        net.sh_with(
            &[
                "--workspace",
                other.to_str().unwrap(),
                "--name",
                "kept",
                "--share-home"
            ],
            WRITE
        )
        .stdout,
        "403,"
    );
}

#[test]
fn a_flag_trusts_a_host_or_port_whatever_its_rules_say() {
    let (server, net) = trusted_and_not("when_tainted = 'deny'");
    let port = server.address.port().to_string();
    let script = format!("curl -s https://b.test; curl -s localhost:{port}; {WRITE}");
    let trusting = |flags: &[&str]| net.sh_with(flags, &script).stdout;
    assert_eq!(
        trusting(&["--trust-host", "b.test", "--trust-port", &port]),
        "hello\nhello\n200,"
    );
    for (flags, cure) in [
        (
            ["--trust-host", "b.test", "--host-port", &port],
            "--trust-port",
        ),
        (
            ["--trust-host", "b.test:80", "--trust-port", &port],
            "--trust-host b.test",
        ),
    ] {
        assert_eq!(trusting(&flags), "hello\nhello\n403,");
        assert!(net.cli(&["taint", "show"]).stdout.contains(cure));
        net.cli(&["taint", "clear"]).ok();
    }
}
