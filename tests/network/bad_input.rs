//! What is malformed or too much is refused, and the gateway goes on.

use crate::fixture::Net;
use crate::server::Server;

const STILL_WORKS: &str =
    "\nprint(ask(connect('a.test', 80), b'GET /after HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n'))";

#[test]
fn malformed_or_oversized_http_never_reaches_the_host() {
    for keys in ["", "requests = ['* /**']"] {
        let server = Server::hello();
        let script = r"for rest in [
    b'Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n', b'Content-Length: 1\r\nContent-Length: 2\r\n\r\nab',
    b'Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n', b'Host: a.test\r\n\r\n', b'A b: c\r\n\r\n',
    b'X: ' + b'x' * 70000 + b'\r\n\r\n', b'X: x\r\n' * 101 + b'\r\n',
]: print(ask(connect('a.test', 80), b'POST / HTTP/1.1\r\nHost: a.test\r\n' + rest), end=' ')";
        let ran = Net::new(&server.rule("a.test", keys)).python(&(script.to_owned() + STILL_WORKS));
        assert_eq!(
            ran.stdout, "400 400 400 400 400 431 431 200\n",
            "{keys}: {ran:?}"
        );
        assert_eq!(server.lines(), ["GET /after"]);
    }
}

#[test]
fn malformed_dns_and_tls_are_refused() {
    let server = Server::hello();
    let script = r"import random; random.seed(4)
dns = socket.socket(type=socket.SOCK_DGRAM); dns.connect(('198.18.0.1', 53)); dns.settimeout(20)
header = b'id\1\0\0\1\0\0\0\0\0\0'
for question in b'\xc0\x0c\0\1\0\1', b'\6a.test\0\0\1\0\1', b'\2a\0\4test\0\0\1\0\1':
    dns.send(header + question); print(dns.recv(999)[3] & 15, end=' ')
for _ in range(500):
    dns.send(header + random.randbytes(random.randrange(2000))); dns.recv(999)
for host in ['a.test', 'b.test'] * 50:
    assert ask(connect(host, 443), b'\x16\3\1\0\x20\1\0\0\x1c' + random.randbytes(28)) != '200'";
    let ran = Net::new(&server.rule("a.test", "")).python(&(script.to_owned() + STILL_WORKS));
    assert_eq!(ran.stdout, "1 3 3 200\n", "{ran:?}");
    assert_eq!(server.lines(), ["GET /after"]);
}

#[test]
fn flood_of_silent_connections_meets_a_limit_and_passes() {
    let server = Server::hello();
    let script = "import resource, time; resource.setrlimit(resource.RLIMIT_NOFILE, (600, 600))
held = []
for _ in range(400):
    try: held.append(connect('b.test', 80))
    except OSError: pass
try: print(ask(connect('b.test', 80), b'GET / HTTP/1.0\\r\\n\\r\\n'))
except ConnectionResetError: print('closed')
held.clear(); time.sleep(0.5)";
    let net = Net::new(&server.rule("a.test", "")).with_descriptor_limit(600);
    let ran = net.python(&(script.to_owned() + STILL_WORKS));
    assert_eq!(ran.stdout, "closed\n200\n", "{ran:?}");
    assert!(
        ran.stderr.contains("200 connections are open already"),
        "{ran:?}"
    );
}
