//! TOML in, with errors that name the file, the line and the nearest valid key.

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;

pub fn from_toml<T: DeserializeOwned>(file: &str, bytes: &[u8]) -> Result<T> {
    let text = str::from_utf8(bytes)
        .ok()
        .with_context(|| format!("{file} is not UTF-8 text: save it as UTF-8"))?;
    toml::from_str(text).map_err(|error| {
        let before = &bytes[..error.span().map_or(0, |span| span.start.min(bytes.len()))];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        anyhow!("{file}:{line}: {}", with_suggestion(error.message()))
    })
}

/// Serde quotes the unknown word first, and then every valid one.
fn with_suggestion(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let nearest = quoted
        .next()
        .filter(|_| message.starts_with("unknown "))
        .and_then(|unknown| {
            let unknown = unknown.to_lowercase();
            quoted.max_by(|a, b| {
                strsim::jaro_winkler(&unknown, a).total_cmp(&strsim::jaro_winkler(&unknown, b))
            })
        });
    let message = message.replacen("unknown field", "unknown key", 1);
    match nearest {
        Some(nearest) => format!("{message}\n  did you mean `{nearest}`?"),
        None => message,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Profile;

    #[test]
    fn unknown_key_names_file_line_and_nearest_key() {
        let error = from_toml::<Profile>("p.toml", b"\n[filesystem]\nwirte = []\n")
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("p.toml:3: unknown key `wirte`"),
            "{error}"
        );
        assert!(error.ends_with("did you mean `write`?"), "{error}");
    }

    #[test]
    fn bom_and_crlf_change_nothing() {
        let clean: Profile = from_toml("a", b"[process]\ntimeout = \"2h\"\n").unwrap();
        let saved: Profile =
            from_toml("b", b"\xef\xbb\xbf[process]\r\ntimeout = \"2h\"\r\n").unwrap();
        assert_eq!(saved, clean);
        assert!(clean.process.timeout.is_some());
    }
}
