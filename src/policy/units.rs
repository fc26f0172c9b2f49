//! Sizes (`4GiB`) and spans of time (`2h`) as profiles and flags spell them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Size(pub u64);

/// Largest first, so that display picks the shortest spelling.
const SIZE_UNITS: [(&str, u64); 9] = [
    ("TiB", 1 << 40),
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
    ("TB", 1_000_000_000_000),
    ("GB", 1_000_000_000),
    ("MB", 1_000_000),
    ("kB", 1_000),
    ("B", 1),
];

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = text.trim_end_matches(|c: char| !c.is_ascii_digit());
        let unit = text[digits.len()..].trim();
        // A bare letter is the binary unit, as for Docker and systemd.
        let named =
            |name: &str| name.eq_ignore_ascii_case(unit) || name[..1].eq_ignore_ascii_case(unit);
        let bytes = SIZE_UNITS
            .iter()
            .find(|(name, _)| named(name))
            .and_then(|(_, scale)| digits.trim().parse::<u64>().ok()?.checked_mul(*scale))
            .with_context(|| {
                format!("{text:?} is not a size: write a whole number and a unit, like \"512MiB\"")
            })?;
        ensure!(bytes > 0, "a size must be more than zero");
        Ok(Self(bytes))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (name, scale) = SIZE_UNITS
            .into_iter()
            .find(|(_, scale)| self.0.is_multiple_of(*scale))
            .unwrap_or(("B", 1));
        write!(f, "{}{name}", self.0 / scale)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // A bare number is seconds, as for timeout(1).
        let span = text
            .parse()
            .map(Duration::from_secs)
            .or_else(|_| humantime::parse_duration(text));
        let span = span
            .ok()
            .with_context(|| format!("{text:?} is not a time: write it like \"90s\" or \"2h\""))?;
        ensure!(!span.is_zero(), "a time must be more than zero");
        ensure!(
            span.as_secs() <= u32::MAX.into(),
            "{text:?} is too long a time"
        );
        Ok(Self(span))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

crate::text::stored_as_text!(Size, Span);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        for (text, bytes) in [
            ("8GiB", 8 << 30),
            ("512m", 512 << 20),
            ("1 gb", 1_000_000_000),
            ("4k", 4096),
        ] {
            let size: Size = text.parse().unwrap();
            assert_eq!(size.0, bytes, "{text}");
            assert_eq!(size.to_string().parse::<Size>().unwrap(), size);
        }
        for text in ["", "12", "0MiB", "-1GiB", "1,5GiB", "99999999999TiB"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_bare_time_is_seconds() {
        assert_eq!("90".parse::<Span>().unwrap(), "1m 30s".parse().unwrap());
        assert!("0".parse::<Span>().is_err());
    }
}
