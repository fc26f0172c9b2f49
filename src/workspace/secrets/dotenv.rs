//! What shows of a `.env` file: its keys, and the values that are plainly harmless.

use std::collections::HashSet;
use std::ops::Range;

use super::{Hidden, replace};

const HARMLESS_WORDS: &str = "true false yes no on off null none development dev test testing staging production prod \
    local debug info warn warning error trace localhost 127.0.0.1 0.0.0.0 utf-8 utf8 utc";
/// Under such a key even a short number or a common word is a password.
const TELLING_WORDS: [&str; 9] = [
    "PASS", "PWD", "SECRET", "TOKEN", "KEY", "PIN", "CODE", "SALT", "SEED",
];
const BOM: &[u8] = b"\xef\xbb\xbf";

struct Line<'a> {
    /// `None` for a comment, or text that is no setting.
    key: Option<&'a [u8]>,
    /// With its quotes, and any comment after it. With no key, it is the whole line.
    value: Range<usize>,
}

/// Whatever also stands in the `samples` is kept.
pub fn redact(text: &[u8], samples: &[u8]) -> Vec<u8> {
    let public: HashSet<_> = lines(samples)
        .into_iter()
        .map(|line| (line.key, plain(&samples[line.value])))
        .collect();
    let mut hidden = Vec::new();
    for Line { key, value } in lines(text) {
        let written = &text[value.clone()];
        if public.contains(&(key, plain(written))) {
            continue;
        }
        let Some(key) = key else {
            // People keep their old keys in comments.
            hidden.push(Hidden {
                range: value,
                prefix: "# ",
            });
            continue;
        };
        let comment = memchr::memmem::find(written, b" #").unwrap_or(written.len());
        let bare = plain(&written[..comment]);
        if !is_harmless(key, bare) && !public.contains(&(Some(key), bare)) {
            hidden.push(Hidden {
                range: value,
                prefix: "",
            });
        } else if comment < written.len() {
            hidden.push(Hidden {
                range: value.start + comment + 1..value.end,
                prefix: "# ",
            });
        }
    }
    replace(text, &hidden)
}

fn is_harmless(key: &[u8], value: &[u8]) -> bool {
    let key = String::from_utf8_lossy(key).to_ascii_uppercase();
    let is_one_of = |words: &str| {
        words
            .split(' ')
            .any(|word| value.eq_ignore_ascii_case(word.as_bytes()))
    };
    let is_small_number = value.len() <= 5 && value.iter().all(u8::is_ascii_digit);
    let is_telling = TELLING_WORDS.iter().any(|word| key.contains(word));
    value.is_empty()
        || is_one_of("true false")
        || (is_small_number && key.ends_with("PORT"))
        || (!is_telling && (is_small_number || is_one_of(HARMLESS_WORDS)))
}

fn plain(value: &[u8]) -> &[u8] {
    match value.trim_ascii() {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner,
        bare => bare,
    }
}

/// Blank lines are left out.
fn lines(text: &[u8]) -> Vec<Line<'_>> {
    let mut lines = Vec::new();
    let mut at = if text.starts_with(BOM) { BOM.len() } else { 0 };
    while at < text.len() {
        let (key, start) = match key_of(&text[at..end_of_line(text, at)]) {
            Some((key, length)) => (Some(key), at + length),
            None => (None, at),
        };
        let closed = match text.get(start) {
            Some(quote @ (b'"' | b'\'' | b'`')) if key.is_some() => {
                closing_quote(text, start, *quote)
            }
            _ => start,
        };
        let end = end_of_line(text, closed);
        let value = start..start + text[start..end].trim_ascii_end().len();
        if key.is_some() || !value.is_empty() {
            lines.push(Line { key, value });
        }
        at = end + 1;
    }
    lines
}

fn end_of_line(text: &[u8], from: usize) -> usize {
    memchr::memchr(b'\n', &text[from..]).map_or(text.len(), |length| from + length)
}

/// A quoted value may have many lines. One that is never closed runs to the end.
fn closing_quote(text: &[u8], opening: usize, quote: u8) -> usize {
    let mut at = opening + 1;
    while at < text.len() && text[at] != quote {
        at += if text[at] == b'\\' && quote == b'"' {
            2
        } else {
            1
        };
    }
    at.min(text.len())
}

/// The key of a setting, and where in the line its value starts.
fn key_of(line: &[u8]) -> Option<(&[u8], usize)> {
    let equals = memchr::memchr(b'=', line)?;
    let left = line[..equals].trim_ascii();
    let key = left.strip_prefix(b"export ").unwrap_or(left).trim_ascii();
    let value = line[equals + 1..].trim_ascii_start();
    let is_name = (1..=64).contains(&key.len())
        && key
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(byte));
    // The last line of something in Base64 looks like a key with no value.
    let has_one_case =
        !key.iter().any(u8::is_ascii_lowercase) || !key.iter().any(u8::is_ascii_uppercase);
    let is_base64 = matches!(value.trim_ascii_end(), b"" | b"=") && !has_one_case;
    let start = if value.trim_ascii_end().is_empty() {
        equals + 1
    } else {
        line.len() - value.len()
    };
    (is_name && !is_base64).then_some((key, start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_and_harmless_values_stay_however_the_file_is_saved() {
        let text = "export PORT = 3000 # or SECRET\nDEBUG=\"true\"\n\nDB_PIN=1234\nURL='https://example.com'\n\
            #OLD=SECRET\nKEY=\"-----\nA=SECRET\n\"\nEMPTY=\nbmVtbSECRET==\nAPI=SECRET\n";
        let shown = "export PORT = 3000 # hidden-by-nemogate-1\nDEBUG=\"true\"\n\nDB_PIN=hidden-by-nemogate-2\n\
            URL='https://example.com'\n# hidden-by-nemogate-3\nKEY=hidden-by-nemogate-4\nEMPTY=\n# hidden-by-nemogate-5\n\
            API=hidden-by-nemogate-6\n";
        let saved = [
            |text: &str| text.to_owned(),
            |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n")),
        ];
        for save in saved {
            let redacted = redact(save(text).as_bytes(), b"URL=https://example.com\nAPI=\n");
            assert_eq!(String::from_utf8(redacted).unwrap(), save(shown));
        }
    }
}
