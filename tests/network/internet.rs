//! Real name resolution, addresses and proxies, each test in a network namespace of its own.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};

use crate::fixture::{KEY, Net};
use crate::own_network::is_in_own_network;
use crate::server::{Server, answer, read_request, send};

const PUBLIC: &str = "203.0.113.10";

fn hello_at(address: &str) -> Server {
    Server::at(address, |_, client| answer(client, "", b"hello\n"))
}

#[test]
fn denied_name_causes_no_lookup_outside() {
    if is_in_own_network() {
        let resolver = UdpSocket::bind("127.0.0.1:53").unwrap();
        resolver.set_nonblocking(true).unwrap();
        let net = Net::new("");
        net.sh_with(
            &["--allow-host", "unknown.test"],
            "curl -s https://secret.other.test; getent hosts secret.test",
        );
        assert!(resolver.recv(&mut [0; 512]).is_err());
        assert!(
            net.sh_with(
                &["--allow-host", "unknown.test"],
                "curl -s https://unknown.test"
            )
            .stdout
            .contains("cannot resolve")
        );
        assert!(resolver.recv(&mut [0; 512]).is_ok());
    }
}

#[test]
fn name_that_resolves_inward_is_refused_unless_its_rule_says_so() {
    if is_in_own_network() {
        let server = hello_at("[::]:443");
        for keys in ["", ", requests = ['GET /**']"] {
            let net = Net::new(&format!(
                "allow = [{{ host = 'b.test'{keys} }}, {{ host = '*.wild.test'{keys} }}]"
            ));
            let ran = net.sh("curl -s https://b.test https://x.wild.test");
            assert!(
                ran.stdout.contains("which is private") && ran.stdout.contains("which is loopback"),
                "{ran:?}"
            );
        }
        assert!(server.seen().is_empty());
        let net = Net::new(
            "allow = [{ host = 'b.test', addresses = ['10.9.0.0/16'] }, { host = 'a.test' }, { host = 'v6.test' }]",
        );
        assert_eq!(
            net.sh("curl -sS https://b.test https://a.test https://v6.test")
                .stdout,
            "hello\n".repeat(3)
        );
    }
}

#[test]
fn addresses_and_ranges_open_only_what_they_name() {
    if is_in_own_network() {
        let server = hello_at("[::]:7000");
        let fetch = format!(
            "curl -s -m 9 {PUBLIC}:7000/public 10.9.9.9:7000/private 'http://[2001:db8::10]:7000/six'"
        );
        let net = Net::new("");
        for allowed in [
            &format!("{PUBLIC}:7001"),
            "0.0.0.0/0:7000",
            "10.9.0.0/16:7000",
            "[2001:db8::10]:7000",
        ] {
            net.sh_with(&["--allow-host", allowed], &fetch);
        }
        assert_eq!(server.lines(), ["GET /public", "GET /private", "GET /six"]);
    }
}

#[test]
fn credential_never_leaves_the_machine_in_cleartext() {
    if is_in_own_network() {
        let server = hello_at("[::]:80");
        let ran = Net::new("allow = [{ host = 'a.test', credential.env = 'KEY' }]")
            .sh("curl -s http://a.test");
        assert!(
            ran.stdout.contains("unencrypted") && server.seen().is_empty(),
            "{ran:?}"
        );
    }
}

#[test]
fn upstream_proxy_is_used_with_its_login_and_no_proxy() {
    if is_in_own_network() {
        let (server, asked) = (hello_at("[::]:443"), start_proxy());
        let mut net = Net::new(
            "allow = [{ host = 'a.test' }, { host = 'v6.test' }, { host = 'slack.com', credential.env = 'KEY' }]",
        );
        for (name, value) in [
            ("https_proxy", "http://u:p@127.0.0.1:3128"),
            ("http_proxy", "http://u:p@127.0.0.1:3128"),
            ("no_proxy", "v6.test"),
        ] {
            net = net.with_env(name, value);
        }
        let ran = net
            .sh("env | grep -i proxy; curl -sS https://a.test https://slack.com https://v6.test http://a.test/plain");
        assert_eq!(ran.stdout, "hello\nhello\nhello\nproxied\n", "{ran:?}");
        assert_eq!(
            *asked.lock().unwrap(),
            [
                "CONNECT a.test:443",
                "CONNECT slack.com:443",
                "GET http://a.test/plain"
            ]
        );
        assert!(server.seen()[1].head.contains(KEY) && !server.seen()[1].head.contains("dTpw"));
    }
}

/// A proxy that wants the login `u:p`, and leads every tunnel to the one server.
fn start_proxy() -> Arc<Mutex<Vec<String>>> {
    let (listener, asked) = (
        TcpListener::bind("127.0.0.1:3128").unwrap(),
        Arc::<Mutex<Vec<String>>>::default(),
    );
    let lines = asked.clone();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let request = read_request(&mut std::io::BufReader::new(&client)).unwrap();
            assert_eq!(request.header("proxy-authorization"), Some("Basic dTpw"));
            lines.lock().unwrap().push(request.line().into());
            if !request.line().starts_with("CONNECT") {
                answer(&mut client, "", b"proxied\n");
                continue;
            }
            send(&mut client, "HTTP/1.1 200 OK\r\n\r\n");
            let server = TcpStream::connect((PUBLIC, 443)).unwrap();
            for (mut from, mut to) in [
                (client.try_clone().unwrap(), server.try_clone().unwrap()),
                (server, client),
            ] {
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    asked
}

#[test]
fn learned_public_hosts_become_the_repositorys_default() {
    if is_in_own_network() {
        let (server, net) = (hello_at("[::]:80"), Net::new(""));
        let fetch = ["--", "curl", "-s", "a.test/public", "b.test/private"];
        let offered = net.cli(&[&["profile", "learn"], &fetch[..]].concat());
        assert!(
            offered.stderr.contains("host = \"a.test\"")
                && !offered.stderr.contains("host = \"b.test\""),
            "{offered:?}"
        );
        net.cli(&[&["run"], &fetch[..]].concat());
        assert_eq!(
            server.lines(),
            ["GET /public"],
            "an offer that nobody took must not be saved"
        );

        net.cli(&[&["profile", "learn", "--yes"], &fetch[..]].concat());
        net.cli(&[&["run"], &fetch[..], &["v6.test/other"]].concat());
        assert_eq!(server.lines(), ["GET /public"; 3]);
        assert_eq!(std::fs::read_dir(net.workspace()).unwrap().count(), 0);
    }
}
