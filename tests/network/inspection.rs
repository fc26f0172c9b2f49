//! Request rules, and the traffic that must still pass under them.

use std::sync::{Mutex, mpsc};

use crate::fixture::Net;
use crate::server::{CHUNKED, Server, answer, send, send_chunk};

const RULES: &str =
    "requests = ['GET /pub/**', 'PUT /up', 'GET /*']\ndeny_requests = ['* /pub/keys/**']";

#[test]
fn every_request_on_a_connection_is_judged_as_it_is_forwarded() {
    let server = Server::hello();
    let ran = Net::new(&server.rule("a.test", RULES)).sh("c='curl -s --path-as-is -w =%{http_code}'; u=https://a.test
         $c $u/pub/a $u/pub/keys $u/pub/../x/y $u/pub/%2e%2e/x/y $u/pub/..%2fx $u/pub//KEYS/1 $u/x/../pub/b?q=1 $u/@s%2Fp
         $c -X DELETE $u/pub/a; $c -H 'X-HTTP-Method-Override: DELETE' $u/pub/a; $c -H 'Host: b.test' $u/pub/a
         $c -H 'X_HTTP_Method_Override: DELETE' $u/pub/a");
    assert_eq!(ran.stdout.matches("=403").count(), 9, "{ran:?}");
    assert_eq!(
        server.lines(),
        ["GET /pub/a", "GET /pub/b?q=1", "GET /@s%2Fp"]
    );
}

#[test]
fn generated_certificates_pass_strict_verification() {
    let ran =
        Net::new("").sh("openssl s_client -connect b.test:443 -servername b.test </dev/null 2>&1 | openssl x509 >leaf
         openssl verify -x509_strict -purpose sslserver -verify_hostname b.test -CAfile /run/nemogate/ca.pem leaf
         grep -rl 'PRIVATE KEY' /run/nemogate/*.pem");
    assert_eq!(ran.stdout, "leaf: OK\n", "{ran:?}");
}

#[test]
fn upstream_with_an_unknown_certificate_gets_nothing() {
    let server = Server::hello();
    let ran = Net::new(&server.rule("unnamed.test", RULES))
        .sh("curl -s -w '%{http_code}' https://unnamed.test/pub");
    assert!(
        ran.stdout.contains("certificate") && ran.stdout.ends_with("502"),
        "{ran:?}"
    );
    assert!(server.seen().is_empty());
}

#[test]
fn chunked_uploads_and_clients_that_offer_http2_pass() {
    let server = Server::with(|request, client| {
        answer(client, "", request.body.len().to_string().as_bytes())
    });
    let ran = Net::new(&server.rule("a.test", RULES))
        .sh("head -c 3000000 /dev/zero | curl -sS --http2 -T - https://a.test/up; curl -sS --http2 http://a.test/pub");
    assert_eq!(ran.stdout, "30000000", "{ran:?}");
    assert_eq!(server.seen()[1].header("upgrade"), None);
}

#[test]
fn events_arrive_before_the_stream_ends() {
    let (seen, wait) = mpsc::channel();
    let wait = Mutex::new(wait);
    let server = Server::with(move |request, client| {
        if request.line() == "GET /seen" {
            return answer(client, "", &seen.send(()).map_or([], |()| []));
        }
        send(client, CHUNKED);
        send_chunk(client, "data: one\n\n");
        wait.lock().unwrap().recv().unwrap();
        ["data: two\n\n", ""]
            .into_iter()
            .for_each(|chunk| send_chunk(client, chunk));
    });
    let ran = Net::new(&server.rule("a.test", "credential.env = 'KEY'"))
        .sh("curl -sN -m 20 https://a.test/events | { read first; curl -s https://a.test/seen; echo $first; cat; }");
    assert_eq!(ran.stdout, "data: one\n\ndata: two\n\n", "{ran:?}");
}

#[test]
fn websocket_passes_both_ways() {
    let server = Server::with(|_, client| {
        send(
            client,
            "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        );
        let mut message = [0; 4];
        client.read_exact(&mut message).unwrap();
        send(client, message.to_ascii_uppercase());
    });
    let ran = Net::new(&server.rule("a.test", RULES)).python(
        r"s = secure('a.test')
s.send(b'GET /pub/ws HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: k\r\n\r\n')
print(s.recv(999)[:12]); s.send(b'ping'); print(s.recv(9))",
    );
    assert_eq!(ran.stdout, "b'HTTP/1.1 101'\nb'PING'\n", "{ran:?}");
    assert_eq!(server.seen()[0].header("sec-websocket-key"), Some("k"));
}

#[test]
fn ten_thousandth_request_works_like_the_first() {
    let server = Server::hello();
    let ran = Net::new(&server.rule("a.test", RULES))
        .sh("curl -sS 'https://a.test/pub/[1-10000]' | grep -c hello");
    assert_eq!(ran.stdout, "10000\n", "{ran:?}");
}
