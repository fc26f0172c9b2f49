//! A held key reaches its host, and nothing else.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::fixture::{KEY, Net};
use crate::server::{CHUNKED, Server, answer, send, send_chunk};

const HELD: &str = "credential = { env = 'KEY' }";

#[test]
fn placeholder_becomes_the_key_for_its_host_only() {
    let (own, other) = (Server::hello(), Server::hello());
    let net =
        Net::new(&(own.rule("a.test", HELD) + &other.rule("b.test", "requests = ['GET /**']")));
    let ran = net.sh(r#"curl -sS -H "Authorization: token $KEY" -H "User-Agent: $KEY" https://a.test https://b.test
         curl -sS -u "git:$KEY" https://a.test; curl -sS -H "X-Api-Key: $KEY" https://a.test
         curl -sS "https://a.test/?key=$KEY&q=$KEY""#);
    let seen = own.seen();
    assert_eq!(
        seen[0].header("authorization"),
        Some(&*format!("token {KEY}")),
        "{ran:?}"
    );
    assert_eq!(
        seen[1].header("authorization").unwrap()[6..],
        BASE64_STANDARD.encode(format!("git:{KEY}"))
    );
    assert_eq!(
        (seen[2].header("x-api-key"), seen[2].header("authorization")),
        (Some(KEY), None)
    );
    assert!(
        seen[3]
            .line()
            .starts_with(&format!("GET /?key={KEY}&q=nemogate-placeholder-"))
    );
    assert_eq!(seen[0].head.matches(KEY).count(), 1);
    assert!(!other.seen()[0].head.contains(KEY));
}

#[test]
fn key_cannot_both_log_in_and_be_stored_as_a_parameter() {
    let server = Server::hello();
    Net::new(&server.rule("a.test", HELD))
        .sh(r#"curl -s "https://a.test/?private_token=$KEY&key=$KEY"
        curl -s -H "Private-Token: $KEY" "https://a.test/?key=$KEY&value=1""#);
    assert_eq!(
        server.lines(),
        [format!("GET /?private_token={KEY}"), "GET /?value=1".into()]
    );
}

#[test]
fn any_other_credential_is_dropped() {
    let server = Server::hello();
    Net::new(&server.rule("a.test", HELD)).sh(r#"curl -s -H 'Authorization: Bearer theirs' -H 'X-Api-Key: theirs' \
        -H "Private-Token: theirs,$KEY" -b session=theirs 'https://a.test/?access_token=theirs&page=2'"#);
    let seen = &server.seen()[0];
    assert!(!seen.head.contains("theirs"), "{seen:?}");
    assert_eq!(
        (seen.line(), seen.header("authorization")),
        ("GET /?page=2", Some(&*format!("Bearer {KEY}")))
    );
}

#[test]
fn key_is_found_nowhere_inside_nor_in_the_log() {
    let server = Server::with(|request, client| {
        let echo = request.header("authorization").unwrap();
        if request.line() == "GET /split" {
            send(client, CHUNKED);
            return [&echo[..20], &echo[20..], ""]
                .into_iter()
                .for_each(|piece| send_chunk(client, piece));
        }
        answer(
            client,
            &format!("X-Echo: {echo}\r\n"),
            format!("{echo} {}", BASE64_STANDARD.encode(echo)).as_bytes(),
        );
    });
    let net = Net::new(&server.rule("a.test", HELD));
    let ran = net.sh_with(
        &["--env", "KEY"],
        r#"curl -si https://a.test https://a.test/split; curl -si -u "u:$KEY" https://a.test
           env; cat /proc/*/environ /proc/*/cmdline; find /run/nemogate/*.pem /tmp ~ -type f -exec cat {} +"#,
    );
    assert_eq!(ran.stdout.matches("Bearer ****").count(), 3, "{ran:?}");
    let in_basic = &server.seen()[2].header("authorization").unwrap()[10..30].to_owned();
    let everything = ran.stdout
        + &ran.stderr
        + &net.cli(&["log", "--json"]).stdout
        + &net.with_profile("plan", &["--json", "--", "true"]).stdout;
    assert!(!everything.contains(&KEY[4..]) && !everything.contains(in_basic));
}

#[test]
fn compressed_echo_and_redirect_do_not_carry_the_key_away() {
    let other = Server::hello();
    let own = Server::with(|request, client| match request.line() {
        "GET /zip" => answer(client, "Content-Encoding: gzip\r\n", b"unreadable"),
        _ => send(
            client,
            "HTTP/1.1 302 Found\r\nLocation: https://b.test/\r\nContent-Length: 0\r\n\r\n",
        ),
    });
    let ran = Net::new(&(own.rule("a.test", HELD) + &other.rule("b.test", "")))
        .sh(r#"curl -s --location-trusted -H "Authorization: Bearer $KEY" -w %{http_code} https://a.test https://a.test/zip"#);
    assert!(
        ran.stdout.starts_with("hello\n200") && ran.stdout.ends_with("502"),
        "{ran:?}"
    );
    assert!(!other.seen()[0].head.contains(KEY));
}

#[test]
fn key_comes_from_a_file_or_a_command() {
    let (server, net) = (Server::hello(), Net::new(""));
    std::fs::write(net.workspace().join("token"), "\u{feff}from-a-file\r\n").unwrap();
    let from_file = server.rule(
        "a.test",
        "credential = { file = 'token', header = 'X-Pass' }",
    );
    net.set_profile(
        &(from_file
            + &server.rule(
                "b.test",
                "credential = { command = ['echo', 'printed'], env = 'B' }",
            )),
    );
    let ran = net.sh("cat token; curl -sS https://a.test https://b.test; echo $B");
    assert!(
        ran.stdout
            .starts_with("hello\nhello\nnemogate-placeholder-"),
        "{ran:?}"
    );
    assert_eq!(server.seen()[0].header("x-pass"), Some("from-a-file"));
    assert_eq!(
        server.seen()[1].header("authorization"),
        Some("Bearer printed")
    );
}

#[test]
fn credential_that_is_missing_or_that_a_sandbox_could_choose_stops_the_launch() {
    let net = Net::new("");
    std::fs::write(net.workspace().join("get.sh"), "").unwrap();
    std::fs::write(net.outside("other-secret"), "x").unwrap();
    std::os::unix::fs::symlink(net.outside("other-secret"), net.workspace().join("link")).unwrap();
    for (source, cause) in [
        ("env = 'UNSET'", "UNSET: it is not set"),
        ("file = 'absent'", "No such file"),
        ("file = 'link'", "symlink"),
        ("command = ['./get.sh']", "a sandbox can write"),
    ] {
        net.set_profile(&format!(
            "allow = [{{ host = 'a.test', credential = {{ {source} }} }}]"
        ));
        let ran = net.sh("echo started");
        assert!(
            ran.code == 125 && ran.stdout.is_empty() && ran.stderr.contains(cause),
            "{ran:?}"
        );
    }
}

#[test]
fn clients_that_hang_up_do_not_start_the_command_again() {
    let (server, net) = (Server::hello(), Net::new(""));
    let runs = net.outside("runs");
    let command = format!(
        "credential.command = ['sh', '-c', 'echo ran >>{}; sleep 1; echo printed']",
        runs.display()
    );
    net.set_profile(&server.rule("a.test", &command));
    let ran = net.sh(
        "for i in 1 2 3; do curl -s -m 0.2 -o /dev/null http://a.test; done; curl -s http://a.test",
    );
    assert_eq!(
        (&*ran.stdout, &*crate::common::read(runs)),
        ("hello\n", "ran\n"),
        "{ran:?}"
    );
}
