//! An upstream on loopback that speaks HTTP, with or without TLS, and remembers what it was sent.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, LazyLock, Mutex};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

const NAMES: [&str; 7] = [
    "a.test",
    "b.test",
    "x.wild.test",
    "github.com",
    "api.github.com",
    "slack.com",
    "v6.test",
];

pub static ROOT: LazyLock<CertifiedIssuer<'static, KeyPair>> = LazyLock::new(|| {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, "test root");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
});

#[expect(deprecated, reason = "the provider that the gateway uses")]
static TLS: LazyLock<Arc<ServerConfig>> = LazyLock::new(|| {
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(NAMES.map(String::from))
        .unwrap()
        .signed_by(&key, &*ROOT)
        .unwrap();
    ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![leaf.into()], key.into())
        .unwrap()
        .into()
});

pub trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

#[derive(Clone, Debug)]
pub struct Seen {
    /// As it came, byte for byte.
    pub head: String,
    pub body: Vec<u8>,
}

impl Seen {
    /// The method and the target.
    pub fn line(&self) -> &str {
        self.head.split(" HTTP/").next().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.head.lines().filter_map(|line| line.split_once(": "));
        fields
            .find(|(field, _)| field.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }
}

pub struct Server {
    pub address: SocketAddr,
    seen: Arc<Mutex<Vec<Seen>>>,
}

impl Server {
    /// Answers "hello" to everything.
    pub fn hello() -> Self {
        Self::with(|_, client| answer(client, "", b"hello\n"))
    }

    pub fn with(respond: impl Fn(&Seen, &mut dyn Stream) + Send + Sync + 'static) -> Self {
        Self::at("127.0.0.1:0", respond)
    }

    pub fn at(
        address: &str,
        respond: impl Fn(&Seen, &mut dyn Stream) + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let server = Self {
            address: listener.local_addr().unwrap(),
            seen: Arc::default(),
        };
        let shared = Arc::new((server.seen.clone(), respond));
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = shared.clone();
                std::thread::spawn(move || {
                    let (seen, respond) = &*shared;
                    let mut first = [0];
                    let _ = client.set_nodelay(true).and(client.peek(&mut first));
                    let mut client: BufReader<Box<dyn Stream>> = BufReader::new(match first {
                        [0x16] => Box::new(StreamOwned::new(
                            ServerConnection::new(TLS.clone()).unwrap(),
                            client,
                        )),
                        _ => Box::new(client),
                    });
                    while let Some(request) = read_request(&mut client) {
                        seen.lock().unwrap().push(request.clone());
                        respond(&request, client.get_mut());
                    }
                });
            }
        });
        server
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    pub fn lines(&self) -> Vec<String> {
        self.seen().iter().map(|seen| seen.line().into()).collect()
    }

    /// A rule that leads `host` here, followed by more of its keys.
    pub fn rule(&self, host: &str, keys: &str) -> String {
        format!(
            "[[network.allow]]\nhost = '{host}'\nconnect_to = '{}'\n{keys}\n",
            self.address
        )
    }
}

/// `headers` ends with a line break, unless it is empty.
pub fn answer(client: &mut dyn Stream, headers: &str, body: &[u8]) {
    send(
        client,
        [
            format!(
                "HTTP/1.1 200 OK\r\n{headers}Content-Length: {}\r\n\r\n",
                body.len()
            )
            .as_bytes(),
            body,
        ]
        .concat(),
    );
}

pub fn send(client: &mut dyn Stream, bytes: impl AsRef<[u8]>) {
    let _ = client
        .write_all(bytes.as_ref())
        .and_then(|()| client.flush());
}

pub fn send_chunk(client: &mut dyn Stream, text: &str) {
    send(client, format!("{:x}\r\n{text}\r\n", text.len()));
}

pub const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

pub fn read_request(client: &mut impl BufRead) -> Option<Seen> {
    let mut seen = Seen {
        head: String::new(),
        body: Vec::new(),
    };
    while !seen.head.ends_with("\r\n\r\n") {
        client
            .read_line(&mut seen.head)
            .ok()
            .filter(|&count| count > 0)?;
    }
    let length = seen
        .header("content-length")
        .map_or(0, |length| length.parse().unwrap());
    client.take(length).read_to_end(&mut seen.body).ok()?;
    let mut more = seen.header("transfer-encoding").is_some();
    while more {
        let mut line = String::new();
        client.read_line(&mut line).ok()?;
        let size = u64::from_str_radix(line.trim(), 16).ok()?;
        client.take(size).read_to_end(&mut seen.body).ok()?;
        client.read_line(&mut line).ok()?;
        more = size > 0;
    }
    Some(seen)
}
