//! Keeps a host from echoing a held secret into the sandbox. A match is overwritten with as many
//! `*`, so lengths and WebSocket frames stay valid.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::{Body as _, Frame};
use hyper::header::{CONTENT_ENCODING, HeaderValue, SEC_WEBSOCKET_EXTENSIONS};
use memchr::memmem::Finder;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::secret::{Secret, in_url};
use super::{Body, BoxError};

/// The end of a piece is held back only if it starts like the secret for this many bytes. Whether
/// the rest matches too is not looked at, or the delay would let the secret be guessed byte by byte.
const OPENING: usize = 4;

/// The ways in which a server may write a secret back: plain, in a URL, in JSON, in base64.
pub(super) struct Spellings {
    value: String,
    finders: OnceLock<Vec<Finder<'static>>>,
}

impl Spellings {
    pub fn of(value: &str) -> Self {
        Self {
            value: value.into(),
            finders: OnceLock::new(),
        }
    }

    fn finders(&self) -> &[Finder<'static>] {
        self.finders.get_or_init(|| {
            let value = &self.value;
            let in_json = value.replace('\\', r"\\").replace('"', "\\\"");
            let escaped = |c: char| {
                if in_url(&c.to_string()).starts_with('%') {
                    in_url(&c.to_string()).to_lowercase()
                } else {
                    c.into()
                }
            };
            let mut all = vec![
                value.clone(),
                in_url(value),
                value.chars().map(escaped).collect(),
            ];
            all.extend(
                [('/', r"\/"), ('+', r"\u002b"), ('+', r"\u002B")]
                    .map(|(c, escape)| in_json.replace(c, escape)),
            );
            all.push(in_json);
            // Base64 has three alignments. The digits at either end mix in what lies beside it.
            for shift in 0..3 {
                let encoded = BASE64_STANDARD.encode([&[0; 2][..shift], value.as_bytes()].concat());
                let own = encoded.get((shift * 4).div_ceil(3)..(shift + value.len()) * 4 / 3);
                all.extend(
                    own.filter(|own| own.len() >= 6)
                        .iter()
                        .flat_map(|own| [own.to_string(), own.replace('+', "-").replace('/', "_")]),
                );
            }
            all.sort_unstable();
            all.dedup();
            all.iter()
                .map(|spelling| Finder::new(spelling).into_owned())
                .collect()
        })
    }

    fn occur_in(&self, bytes: &[u8]) -> bool {
        self.finders()
            .iter()
            .any(|finder| finder.find(bytes).is_some())
    }

    fn mask(&self, bytes: &mut [u8]) {
        for finder in self.finders() {
            let mut from = 0;
            while let Some(start) = finder.find(&bytes[from..]).map(|at| from + at) {
                from = start + finder.needle().len();
                bytes[start..from].fill(b'*');
            }
        }
    }

    /// Where a spelling may have begun that is not yet whole. No secret spans a line.
    fn unfinished(&self, bytes: &[u8]) -> Option<usize> {
        let begun = |finder: &Finder| {
            let spelling = finder.needle();
            let tail = bytes[bytes.len().saturating_sub(spelling.len() - 1)..]
                .rsplit(u8::is_ascii_control)
                .next()?;
            Some(
                bytes.len() - tail.len()
                    + tail
                        .windows(OPENING)
                        .position(|start| spelling.starts_with(start))?,
            )
        };
        self.finders().iter().filter_map(begun).min()
    }
}

/// Scrubs a stream, wherever it is cut into pieces.
pub struct Scrubber {
    secret: Arc<Secret>,
    /// The end of the stream so far. Its first `released` bytes have gone out already.
    tail: Vec<u8>,
    released: usize,
}

impl Scrubber {
    pub fn new(secret: Arc<Secret>) -> Self {
        Self {
            secret,
            tail: Vec::new(),
            released: 0,
        }
    }

    /// Takes the next piece, and gives what may go out now.
    pub fn push(&mut self, piece: &[u8]) -> Bytes {
        let mut bytes = [&self.tail, piece].concat();
        self.secret.spellings.mask(&mut bytes);
        let unfinished = self.secret.spellings.unfinished(&bytes);
        let (start, end) = (
            self.released,
            unfinished.unwrap_or(bytes.len()).max(self.released),
        );
        let keep = unfinished.unwrap_or(bytes.len().saturating_sub(OPENING - 1));
        (self.tail, self.released) = (bytes[keep..].into(), end - keep);
        Bytes::from(bytes).slice(start..end)
    }

    /// Gives what was held back, at the end of the stream.
    pub fn finish(&mut self) -> Bytes {
        Bytes::from(std::mem::take(&mut self.tail)).slice(std::mem::take(&mut self.released)..)
    }

    pub(super) async fn copy(
        mut self,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let mut piece = BytesMut::with_capacity(8192);
        while from.read_buf(&mut piece).await? > 0 {
            to.write_all(&self.push(&piece)).await?;
            to.flush().await?;
            piece.clear();
        }
        to.write_all(&self.finish()).await
    }
}

/// Scrubs the headers and the body. The request must have asked for no compression.
pub fn response(secret: Arc<Secret>, response: Response<Body>) -> Result<Response<Body>> {
    let (mut head, body) = response.into_parts();
    let is_plain = head
        .headers
        .get_all(CONTENT_ENCODING)
        .iter()
        .all(|coding| coding == "identity");
    ensure!(
        (is_plain || body.is_end_stream()) && !head.headers.contains_key(SEC_WEBSOCKET_EXTENSIONS),
        "the host compressed its answer though asked not to, so it cannot be checked for the credential"
    );
    // The reason phrase is one of these.
    head.extensions.clear();
    for value in head
        .headers
        .values_mut()
        .filter(|value| secret.spellings.occur_in(value.as_bytes()))
    {
        let mut bytes = value.as_bytes().to_vec();
        secret.spellings.mask(&mut bytes);
        *value = HeaderValue::from_bytes(&bytes)?;
    }
    Ok(Response::from_parts(
        head,
        Scrubbed {
            body,
            scrubber: Scrubber::new(secret),
            ended: false,
        }
        .boxed_unsync(),
    ))
}

struct Scrubbed {
    body: Body,
    scrubber: Scrubber,
    ended: bool,
}

impl hyper::body::Body for Scrubbed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        while !self.ended {
            // Trailers are dropped.
            let piece =
                match ready!(Pin::new(&mut self.body).poll_frame(context)?).map(Frame::into_data) {
                    Some(Ok(piece)) => self.scrubber.push(&piece),
                    _ => {
                        self.ended = true;
                        self.scrubber.finish()
                    }
                };
            if !piece.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
        }
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        self.ended
            || (self.body.is_end_stream() && self.scrubber.tail.len() == self.scrubber.released)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "sk-made/up+0123456789abcdef";

    fn scrubber() -> Scrubber {
        Scrubber::new(Secret::new(&Default::default(), KEY).into())
    }

    #[test]
    fn property_no_cut_lets_an_echo_through_or_changes_other_text() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let basic = BASE64_STANDARD.encode(format!("{}:{KEY}", "u".repeat(random.usize(..6))));
            let echo = [KEY.into(), in_url(KEY), KEY.replace('/', r"\/"), basic][random.usize(..4)]
                .clone();
            let (text, mut scrubber, mut out) = (
                format!("sk-m, then {echo} and sk-made"),
                scrubber(),
                Vec::new(),
            );
            let mut rest = text.as_bytes();
            while let Some(piece) = rest
                .split_off(..random.usize(1..12).min(rest.len()))
                .filter(|piece| !piece.is_empty())
            {
                out.extend(scrubber.push(piece));
            }
            let out = String::from_utf8([out, scrubber.finish().into()].concat()).unwrap();
            assert!(
                out.len() == text.len()
                    && out.starts_with("sk-m, then ")
                    && out.ends_with(" and sk-made"),
                "{out}"
            );
            assert!(out.matches('*').count() >= KEY.len() - 3, "{out}");
        }
    }

    #[test]
    fn less_common_spellings_are_overwritten_too() {
        const ODD_KEY: &str = "made/up+key???>>>0123456789";
        let in_base64_for_urls = base64::prelude::BASE64_URL_SAFE.encode(ODD_KEY);
        for echo in [
            in_url(ODD_KEY).to_lowercase(),
            ODD_KEY.replace('+', r"\u002B"),
            in_base64_for_urls,
        ] {
            let mut bytes = echo.clone().into_bytes();
            Spellings::of(ODD_KEY).mask(&mut bytes);
            assert!(bytes.iter().all(|&byte| byte == b'*'), "{echo}");
        }
    }

    #[test]
    fn an_event_is_never_held_back() {
        assert_eq!(scrubber().push(b"data: sk-made\n\n"), "data: sk-made\n\n");
    }
}
