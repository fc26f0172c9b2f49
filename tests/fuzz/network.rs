//! Matchers, the echo scrubber, and the first bytes of a connection through a real gateway.

use std::fmt::{Debug, Display};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::str::FromStr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use nemogate::gateway::scrub::Scrubber;
use nemogate::gateway::secret::Secret;
use nemogate::policy::address::AddressRange;
use nemogate::policy::host::{Endpoint, Host, HostPattern, Target};
use nemogate::policy::request::{RequestLine, RequestPattern, is_graphql_query};
use nemogate::policy::units::{Size, Span};

use crate::common::{Fixture, write};
use crate::{fuzz, fuzz_text, holds, pieces};

fn round_trip<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    let parsed: T = text.parse().ok()?;
    assert_eq!(parsed.to_string().parse::<T>().unwrap(), parsed);
    Some(parsed)
}

#[test]
fn hosts_read_back_as_they_print() {
    let samples = [
        "Api.Example.com.",
        "*.example.com:443",
        "a.example.com",
        "10.0.0.0/8",
        "[::ffff:1.2.3.4]:80",
    ];
    let more = [
        "fe80::/10",
        "0x7f.1",
        "127.0.0.1:8080",
        "xn--bcher-kva.example",
        "[2001:db8::/32]:22",
    ];
    let wildcard: HostPattern = "*.example.com".parse().unwrap();
    fuzz_text("hosts", 3000, &[samples, more].concat(), |text, _| {
        round_trip::<Target>(text);
        round_trip::<HostPattern>(text);
        round_trip::<Endpoint>(text);
        round_trip::<AddressRange>(text);
        if let Some(host) = round_trip::<Host>(text) {
            assert_eq!(
                wildcard.matches(&host),
                host.to_string().ends_with(".example.com")
            );
        }
    });
}

#[test]
fn sizes_and_times_read_back_as_they_print() {
    fuzz_text(
        "units",
        3000,
        &[
            "512MiB",
            "8 GB",
            "1k",
            "90s",
            "2h 30m",
            "1.5d",
            "3years 10ms",
            "60",
        ],
        |text, _| {
            round_trip::<Size>(text);
            round_trip::<Span>(text);
        },
    );
}

#[test]
fn the_path_that_is_forwarded_is_judged_as_the_one_that_came() {
    let samples = [
        "GET /repos/a/b/keys/1",
        "GET /repos/x/../%2e%2e/admin;a=b/",
        "* /repos/*/{a,b}/[a-z]/**",
    ];
    let more = [
        "PUT /@scope%2Fname//x%252f",
        r#"{"query":"query { a }","variables":{}}"#,
    ];
    let allowed: RequestPattern = "GET /repos/**".parse().unwrap();
    fuzz_text(
        "requests",
        1500,
        &[&samples[..], &more].concat(),
        |text, _| {
            is_graphql_query(text.as_bytes());
            let pattern = round_trip::<RequestPattern>(text);
            let Some(line) = text
                .split_once(' ')
                .and_then(|(verb, path)| RequestLine::new(verb, path).ok())
            else {
                return;
            };
            assert_eq!(
                RequestLine::new(&line.method, line.path.as_str()).unwrap(),
                line
            );
            assert!(line.path.as_str().split('/').all(|segment| segment != ".."));
            for pattern in pattern.iter().chain([&allowed]) {
                assert!(pattern.may_match(&line) || !pattern.surely_matches(&line));
            }
        },
    );
}

#[test]
fn no_cut_lets_a_secret_through_or_changes_clean_bytes() {
    const KEY: &str = "sk-sk-made/up+0123456789";
    let secret = Arc::new(Secret::new(&Default::default(), KEY));
    let samples = [
        format!("sk-sk-{KEY}{KEY}\nsk-s"),
        BASE64_STANDARD.encode(format!("u:{KEY}")),
        "sk-sk-made".into(),
    ];
    fuzz("scrubber", 2000, &samples, |bytes, random| {
        let scrubbed = |pieces: &[&[u8]]| {
            let mut scrubber = Scrubber::new(secret.clone());
            let out: Vec<_> = pieces.iter().map(|piece| scrubber.push(piece)).collect();
            [out.concat(), scrubber.finish().into()].concat()
        };
        let (whole, cut) = (scrubbed(&[bytes]), scrubbed(&pieces(bytes, random)));
        assert!(!holds(&cut, &KEY[3..]) || holds(&whole, &KEY[3..]));
        assert!(!holds(&whole, KEY) && !holds(&cut, KEY));
        assert_eq!((whole.len(), cut.len()), (bytes.len(), bytes.len()));
        assert!(
            cut.iter()
                .zip(&whole)
                .zip(bytes)
                .all(|((cut, whole), sent)| cut == sent || cut == whole)
        );
        assert!(
            whole
                .iter()
                .zip(bytes)
                .all(|(out, sent)| out == sent || *out == b'*')
        );
    });
}

fn client_hello() -> Vec<u8> {
    let config = rustls::ClientConfig::builder_with_provider(nemogate::gateway::cryptography());
    let config = config.with_safe_default_protocol_versions().unwrap();
    let config = config
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    let mut hello = Vec::new();
    let name = "site.test".try_into().unwrap();
    rustls::ClientConnection::new(config.into(), name)
        .unwrap()
        .write_tls(&mut hello)
        .unwrap();
    hello
}

/// Sends each file to a tunnel, to an inspected port and to the resolver, and then a good request.
const SENDER: &str = r#"
for case in cases/*; do
  for to in tcp/site.test/80 tcp/site.test/443 "udp/$(sed -n 's/^nameserver //p' /etc/resolv.conf)/53"; do
    cat "$case" 2>/dev/null >"/dev/$to"
  done
done
curl -sS http://site.test/ http://site.test:443/"#;

#[test]
fn the_gateway_outlives_any_first_bytes() {
    let samples: [&[u8]; 5] = [
        b"GET http://site.test/a/../b?key=1 HTTP/1.1\r\nHost: site.test\r\nUpgrade: websocket\r\n\r\nGET / HTTP/1.0\n\n",
        b"POST / HTTP/1.1\r\nHost: site.test\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nab\r\n0\r\nA: b\r\n\r\n",
        b"POST /graphql HTTP/1.1\r\nHost: site.test\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}",
        b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x04site\x04test\0\0\x01\0\x01",
        &client_hello(),
    ];
    let (fixture, server) = (Fixture::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let rule = format!(
        "[[network.allow]]\nhost = 'site.test'\nconnect_to = '{}'",
        server.local_addr().unwrap()
    );
    let profile = fixture.profile(
        "site",
        &format!("{rule}\nports = [80]\n{rule}\nports = [443]\nrequests = ['* /**']"),
    );
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let _ = client
                .read(&mut [0; 4096])
                .and(client.write_all(b"HTTP/1.0 200 OK\r\n\r\nalive"));
            let _ = client.shutdown(Shutdown::Write);
        }
    });
    let send = || {
        let ran = fixture.nemogate(&["run", "--profile", &profile, "--", "bash", "-c", SENDER]);
        assert!(
            ran.stdout == "alivealive" && !ran.stderr.contains("panicked"),
            "{ran:#?}"
        );
    };
    let mut count = 0;
    fuzz("gateway", 40, &samples, |bytes, _| {
        write(
            fixture.workspace.join(format!("cases/{}", count % 100)),
            bytes,
        );
        count += 1;
        if count % 100 == 0 {
            send();
        }
    });
    send();
}

#[test]
fn only_a_few_large_messages_wait_at_the_agent_s_endpoint() {
    let script = r#"for n in $(seq 17); do
      exec {to}<>/dev/tcp/actions.nemogate.internal/80
      printf 'POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1000000\r\n\r\n' >&$to
      read -r _ status _ <&$to; printf '%s ' "$status"
    done; nemogate agent catalog >/dev/null"#;
    assert_eq!(
        Fixture::new()
            .nemogate(&["run", "--", "bash", "-c", script])
            .ok(),
        "100 ".repeat(16) + "400"
    );
}
