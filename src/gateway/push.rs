//! The answers to a `git push`, cut down to what git needs: object ids, ref names and a status.
//!
//! Such an answer holds no free text, and so does not taint the run. Any other answer does.

use anyhow::Result;
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};

use super::Body;
use super::peek::{read_start, resumed};
use super::reply::whole;

const LARGEST_ANSWER: usize = 16 << 20;
const LONGEST_REF: usize = 160;
const LONGEST_NONCE: usize = 80;
const FLUSH: &[u8] = b"0000";
const DATA_BAND: u8 = 1;
const MESSAGE_BAND: u8 = 2;
const CAPABILITIES: [&str; 10] = [
    "atomic",
    "delete-refs",
    "object-format=sha1",
    "object-format=sha256",
    "ofs-delta",
    "push-options",
    "quiet",
    "report-status",
    "report-status-v2",
    "side-band-64k",
];
const MESSAGE_LEFT_OUT: &[u8] =
    b"\x02nemogate: the server's message is left out, since it would taint this run\n";

/// One of the two requests of a push.
#[derive(Clone, Copy)]
pub enum PushStep {
    ListRefs,
    SendPack,
}

pub enum Answer {
    Reduced(Response<Body>),
    /// As the server sent it.
    Untrusted(Response<Body>),
}

enum Packet<'a> {
    Flush,
    Data(&'a [u8]),
}

impl PushStep {
    pub fn of(head: &Parts) -> Option<Self> {
        let path = head.uri.path();
        match (&head.method, head.uri.query()) {
            (&Method::GET, Some("service=git-receive-pack")) if path.ends_with("/info/refs") => {
                Some(Self::ListRefs)
            }
            (&Method::POST, None) if path.ends_with("/git-receive-pack") => Some(Self::SendPack),
            _ => None,
        }
    }

    fn content_type(self) -> HeaderValue {
        HeaderValue::from_static(match self {
            Self::ListRefs => "application/x-git-receive-pack-advertisement",
            Self::SendPack => "application/x-git-receive-pack-result",
        })
    }

    /// A reduced answer is made anew, so none of the server's headers is in it.
    pub async fn reduce(self, response: Response<Body>) -> Result<Answer> {
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge = Response::builder()
                .status(StatusCode::UNAUTHORIZED)
                .header(WWW_AUTHENTICATE, "Basic realm=\"git\"");
            return Ok(Answer::Reduced(challenge.body(whole(""))?));
        }
        let is_gits = response.headers().get(CONTENT_TYPE) == Some(&self.content_type());
        if response.status() != StatusCode::OK || !is_gits {
            return Ok(Answer::Untrusted(response));
        }
        let (head, mut rest) = response.into_parts();
        let start = read_start(&mut rest, LARGEST_ANSWER).await?;
        let reduced = match self {
            _ if start.len() > LARGEST_ANSWER => None,
            Self::ListRefs => reduce_advertisement(&start),
            Self::SendPack => reduce_result(&start),
        };
        let Some(reduced) = reduced else {
            let body = resumed(start, rest);
            return Ok(Answer::Untrusted(Response::from_parts(head, body)));
        };
        let answer = Response::builder()
            .header(CONTENT_TYPE, self.content_type())
            .header(CACHE_CONTROL, "no-cache");
        Ok(Answer::Reduced(answer.body(whole(reduced))?))
    }
}

/// Splits git's pkt-lines.
fn packets(mut bytes: &[u8]) -> Option<Vec<Packet<'_>>> {
    let mut packets = Vec::new();
    while !bytes.is_empty() {
        let digits = str::from_utf8(bytes.get(..4)?).ok()?;
        let length = usize::from_str_radix(digits, 16).ok()?;
        packets.push(match length {
            0 => Packet::Flush,
            _ => Packet::Data(bytes.get(4..length)?),
        });
        bytes = &bytes[length.max(4)..];
    }
    Some(packets)
}

fn add_packet(output: &mut Vec<u8>, data: &[u8]) {
    output.extend_from_slice(format!("{:04x}", data.len() + 4).as_bytes());
    output.extend_from_slice(data);
}

fn as_line(data: &[u8]) -> Option<&str> {
    str::from_utf8(data.strip_suffix(b"\n").unwrap_or(data)).ok()
}

fn is_object_id(word: &str) -> bool {
    matches!(word.len(), 40 | 64) && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_ref(name: &str) -> bool {
    let is_plain = |c: char| c.is_alphanumeric() || "/-_.+=@#,()&%'!".contains(c);
    name.starts_with("refs/") && name.len() <= LONGEST_REF && name.chars().all(is_plain)
}

fn is_known_capability(word: &&str) -> bool {
    let is_nonce = |nonce: &str| {
        let is_digit = |byte: u8| byte.is_ascii_hexdigit() || byte == b'-';
        nonce.len() <= LONGEST_NONCE && nonce.bytes().all(is_digit)
    };
    CAPABILITIES.contains(word) || word.strip_prefix("push-cert=").is_some_and(is_nonce)
}

fn reduce_advertisement(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut output = Vec::new();
    for packet in packets(bytes)? {
        let Packet::Data(data) = packet else {
            output.extend_from_slice(FLUSH);
            continue;
        };
        let line = as_line(data)?;
        let (entry, capabilities) = match line.split_once('\0') {
            Some((entry, capabilities)) => (entry, Some(capabilities)),
            None => (line, None),
        };
        let is_expected = match entry.split_once(' ')? {
            ("#", "service=git-receive-pack") | ("version", "1") => true,
            ("shallow", id) => is_object_id(id),
            (id, ".have" | "capabilities^{}") => is_object_id(id),
            (id, name) => is_object_id(id) && is_ref(name),
        };
        if !is_expected {
            return None;
        }
        let mut reduced = entry.to_owned();
        if let Some(capabilities) = capabilities {
            let known: Vec<&str> = capabilities
                .split(' ')
                .filter(is_known_capability)
                .collect();
            reduced += &format!("\0{}", known.join(" "));
        }
        add_packet(&mut output, format!("{reduced}\n").as_bytes());
    }
    Some(output)
}

/// A push that has failed needs the server's reasons, so only a success is reduced.
fn reduce_result(bytes: &[u8]) -> Option<Vec<u8>> {
    // Before a large pack, git sends an empty request to see whether it is let in.
    if bytes.is_empty() || is_success(bytes) {
        return Some(bytes.to_vec());
    }
    let mut output = Vec::new();
    let mut report = Vec::new();
    let mut messages = Vec::new();
    for packet in packets(bytes)? {
        match packet {
            Packet::Flush => {}
            Packet::Data(data @ [DATA_BAND, part @ ..]) => {
                add_packet(&mut output, data);
                report.extend_from_slice(part);
            }
            Packet::Data([MESSAGE_BAND, part @ ..]) => messages.extend_from_slice(part),
            Packet::Data(_) => return None,
        }
    }
    let is_progress = |line: &[u8]| line.is_empty() || line.starts_with(b"Resolving deltas:");
    let mut lines = messages.split(|byte| b"\r\n".contains(byte));
    if !lines.all(is_progress) {
        add_packet(&mut output, MESSAGE_LEFT_OUT);
    }
    output.extend_from_slice(FLUSH);
    is_success(&report).then_some(output)
}

fn is_success(report: &[u8]) -> bool {
    let is_ok = |packet: &Packet| match packet {
        Packet::Flush => true,
        Packet::Data(data) => as_line(data).is_some_and(|line| {
            line == "unpack ok" || line.strip_prefix("ok ").is_some_and(is_ref)
        }),
    };
    packets(report).is_some_and(|packets| !packets.is_empty() && packets.iter().all(is_ok))
}
