//! Tells TLS and HTTP from other protocols by a client's first bytes, and checks the host they name.

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::reply::malformed;
use crate::policy::host::{Host, Target};
use crate::policy::{Decision, RuleName};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tls,
    Http,
    Other,
}

/// `None` while the bytes could still become either. Anything that a lenient server might take
/// for HTTP counts as HTTP, so that bad spelling is no way around the checks.
pub fn protocol(bytes: &[u8]) -> Option<Protocol> {
    match bytes {
        [] | [0x16] => return None,
        [0x16, 3, ..] => return Some(Protocol::Tls),
        _ => {}
    }
    let text = bytes.trim_ascii_start();
    let method = text
        .split(u8::is_ascii_whitespace)
        .next()
        .unwrap_or_default();
    if (!method.is_empty() && hyper::Method::from_bytes(method).is_err())
        || text.starts_with(b"PRI * HTTP/2.0\r\n")
    {
        return Some(Protocol::Other);
    }
    let line = &text[..memchr::memchr(b'\n', text)?];
    let holds = |word: &[u8]| {
        line.windows(word.len())
            .any(|part| part.eq_ignore_ascii_case(word))
    };
    // HTTP/0.9 has no version, and yet its URL can name a host.
    let names_http = holds(b"HTTP/") || (method == b"GET" && holds(b"://"));
    Some(if names_http {
        Protocol::Http
    } else {
        Protocol::Other
    })
}

/// Reads some more. False at the end, or on an error.
pub async fn read_more(client: &mut (impl AsyncRead + Unpin), unread: &mut BytesMut) -> bool {
    unread.reserve(4096);
    client.read_buf(unread).await.is_ok_and(|count| count > 0)
}

/// Checks a `Host` header, a URL's authority or a TLS server name against the destination.
pub fn check_host(what: &str, named: &[u8], target: &Target) -> Result<(), Decision> {
    let named = String::from_utf8_lossy(named);
    match Host::with_port(&named) {
        Ok((host, port)) if host == target.host && port.is_none_or(|port| port == target.port) => {
            Ok(())
        }
        _ => Err(Decision::deny(
            RuleName::NetworkHost,
            format!("its {what} is {named:?}, which is not where it goes"),
        )),
    }
}

/// The checks that a request's head must pass on any connection to a name, tunnelled or not.
pub fn check_head<'a>(
    method: &str,
    uri: &hyper::Uri,
    header: impl Fn(&'static str) -> Vec<&'a [u8]>,
    target: &Target,
) -> Result<(), Decision> {
    if method == "CONNECT" {
        return Err(Decision::deny(
            RuleName::NetworkHost,
            "it asks the host to act as a proxy",
        ));
    }
    let hosts = header("host");
    hosts
        .iter()
        .try_for_each(|host| check_host("Host header", host, target))?;
    uri.authority().map_or(Ok(()), |named| {
        check_host("URL's host", named.as_str().as_bytes(), target)
    })?;
    if hosts.len() > 1 {
        return Err(malformed("it has two Host headers"));
    }
    match (
        &header("content-length")[..],
        &header("transfer-encoding")[..],
    ) {
        ([] | [_], []) => Ok(()),
        ([], [coding]) if coding.eq_ignore_ascii_case(b"chunked") => Ok(()),
        _ => Err(malformed("its length can be read in two ways")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sloppy_http_is_still_http() {
        for start in [
            "GET / HTTP/1.1\r\n",
            "\r\n\r\nGET  /  HTTP/1.1 \n",
            "get\t/\thttp/1.0\n",
            "GET /\x01 HTTP/1.1\n",
            "GET http://b.test/\n",
        ] {
            assert_eq!(
                protocol(start.as_bytes()),
                Some(Protocol::Http),
                "{start:?}"
            );
        }
        for start in [
            "*1\r\n",
            "SSH-2.0-x\r\n",
            "{\"log\": \"GET / HTTP/1.1\"}\n",
            "\0\0\0\x08",
            "PRI * HTTP/2.0\r\n",
        ] {
            assert_eq!(
                protocol(start.as_bytes()),
                Some(Protocol::Other),
                "{start:?}"
            );
        }
        assert_eq!(protocol(b"GET / HT"), None);
    }
}
