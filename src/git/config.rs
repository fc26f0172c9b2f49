//! git's configuration syntax, with the place of each entry so that one can be cut out.

use std::ffi::OsStr;
use std::fmt;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// In lower case, as is `name`.
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    pub name: String,
}

impl Key {
    pub fn new(section: &str, subsection: Option<&[u8]>, name: &str) -> Self {
        Self {
            section: section.into(),
            subsection: subsection.map(Vec::from),
            name: name.into(),
        }
    }

    pub fn is(&self, section: &str, name: &str) -> bool {
        self.section == section && self.subsection.is_none() && self.name == name
    }

    /// The `[section]` under which it is written.
    pub fn header(&self) -> Vec<u8> {
        let subsection = self
            .subsection
            .as_ref()
            .map(|name| [b" ", &quoted(name)[..]].concat());
        [
            b"[",
            self.section.as_bytes(),
            &subsection.unwrap_or_default(),
            b"]",
        ]
        .concat()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.", self.section)?;
        if let Some(subsection) = &self.subsection {
            write!(f, "{}.", String::from_utf8_lossy(subsection))?;
        }
        f.write_str(&self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub key: Key,
    pub value: Vec<u8>,
    pub span: Range<usize>,
    /// The `[section]` above it.
    pub header: Range<usize>,
}

impl Entry {
    pub fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.value))
    }
}

#[derive(Debug, Default)]
pub struct Parsed {
    pub entries: Vec<Entry>,
    /// Where the text stops making sense, if it does.
    pub broken_at: Option<usize>,
}

pub fn parse(text: &[u8]) -> Parsed {
    let mut reader = Reader {
        text,
        at: if text.starts_with(b"\xef\xbb\xbf") {
            3
        } else {
            0
        },
    };
    let (mut parsed, mut prefix, mut header) = (Parsed::default(), Vec::new(), 0..0);
    while reader.at < text.len() {
        let start = reader.at;
        let understood = match reader.next() {
            b' ' | b'\t' | b'\r' | b'\n' => Some(()),
            b'#' | b';' => {
                reader.skip_line();
                Some(())
            }
            b'[' => reader
                .header()
                .map(|name| (prefix, header) = (name, start..reader.at)),
            // git refuses a key that stands under no section.
            _ if prefix.is_empty() => None,
            first => reader.entry(first).map(|(name, value)| {
                let mut parts = prefix.splitn(2, |byte| *byte == b'.');
                let section = String::from_utf8_lossy(parts.next().unwrap_or_default()).into();
                let subsection = parts.next().map(Vec::from);
                parsed.entries.push(Entry {
                    key: Key {
                        section,
                        subsection,
                        name,
                    },
                    value,
                    span: start..reader.at,
                    header: header.clone(),
                });
            }),
        };
        if understood.is_none() {
            parsed.broken_at = Some(start);
            break;
        }
    }
    parsed
}

/// Every entry repeats its section's name, so a long one would multiply.
const LONGEST_HEADER: usize = 4096;

struct Reader<'a> {
    text: &'a [u8],
    at: usize,
}

impl Reader<'_> {
    /// CRLF and the end of the text both read as a line break.
    fn next(&mut self) -> u8 {
        let (byte, length) = match self.text[self.at..] {
            [] => (b'\n', 0),
            [b'\r', b'\n', ..] => (b'\n', 2),
            [byte, ..] => (byte, 1),
        };
        self.at += length;
        byte
    }

    fn skip_line(&mut self) {
        while self.next() != b'\n' {}
    }

    /// The next byte that is not a space or tab, starting with `byte`.
    fn past_blanks(&mut self, mut byte: u8) -> u8 {
        while matches!(byte, b' ' | b'\t') {
            byte = self.next();
        }
        byte
    }

    /// `section` or `section.subsection`.
    fn header(&mut self) -> Option<Vec<u8>> {
        let mut name = Vec::new();
        let mut byte = self.next();
        while byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.') {
            name.push(byte.to_ascii_lowercase());
            byte = self.next();
        }
        if matches!(byte, b' ' | b'\t') && self.past_blanks(byte) == b'"' {
            name.push(b'.');
            loop {
                let byte = match self.next() {
                    b'"' => break,
                    b'\\' => self.next(),
                    byte => byte,
                };
                // git would end the key at a NUL, and so read another key than we do.
                name.push(Some(byte).filter(|byte| !matches!(byte, b'\n' | 0))?);
            }
            byte = self.next();
        }
        (byte == b']' && (1..=LONGEST_HEADER).contains(&name.len())).then_some(name)
    }

    fn entry(&mut self, mut byte: u8) -> Option<(String, Vec<u8>)> {
        let mut name = String::new();
        while byte.is_ascii_alphabetic()
            || (!name.is_empty() && (byte.is_ascii_digit() || byte == b'-'))
        {
            name.push(byte.to_ascii_lowercase().into());
            byte = self.next();
        }
        match self.past_blanks(byte) {
            _ if name.is_empty() => None,
            b'\n' => Some((name, b"true".into())),
            b'=' => Some((name, self.value()?)),
            _ => None,
        }
    }

    fn value(&mut self) -> Option<Vec<u8>> {
        let (mut value, mut kept, mut quoted) = (Vec::new(), 0, false);
        loop {
            match self.next() {
                b'\n' if quoted => return None,
                0 => return None,
                b'\n' => break,
                b'#' | b';' if !quoted => {
                    self.skip_line();
                    break;
                }
                blank @ (b' ' | b'\t' | b'\r') if !quoted => {
                    value.extend((!value.is_empty()).then_some(blank));
                    continue;
                }
                b'"' => quoted = !quoted,
                b'\\' => match self.next() {
                    b'\n' => {}
                    b'n' => value.push(b'\n'),
                    b't' => value.push(b'\t'),
                    b'b' => value.push(8),
                    byte @ (b'\\' | b'"') => value.push(byte),
                    _ => return None,
                },
                byte => value.push(byte),
            }
            kept = value.len();
        }
        value.truncate(kept);
        Some(value)
    }
}

/// A value or subsection as git reads it back.
pub fn quoted(value: &[u8]) -> Vec<u8> {
    let escaped = value.iter().flat_map(|byte| match byte {
        b'\n' => b"\\n",
        b'"' => b"\\\"",
        b'\\' => b"\\\\",
        byte => std::slice::from_ref(byte),
    });
    b"\"".iter().chain(escaped).chain(b"\"").copied().collect()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Whatever git accepts and we do too must mean the same to both.
    #[test]
    fn entries_are_read_as_git_reads_them() {
        let pieces = [
            "[core]",
            "[Remote \"a.B\\\"\"]",
            "[a.B]",
            "\n",
            "\n",
            "\r\n",
            "\nKey=",
            "\n k2 = ",
            "x",
            " ",
            "\"a b\"",
            "\\\n",
            "\\n",
            "#c",
            ";",
            "\nflag\n",
            "\"",
            "=",
        ];
        let folder = tempfile::tempdir().unwrap();
        let (file, mut random, mut compared) =
            (folder.path().join("config"), fastrand::Rng::with_seed(3), 0);
        for _ in 0..300 {
            let text: String = ["\u{feff}[s]\nv="]
                .into_iter()
                .chain((0..8).map(|_| random.choice(pieces).unwrap()))
                .collect();
            std::fs::write(&file, &text).unwrap();
            let git = Command::new("git")
                .args(["config", "-z", "--list", "--file"])
                .arg(&file)
                .output()
                .unwrap();
            let parsed = parse(text.as_bytes());
            assert_eq!(parsed.broken_at.is_none(), git.status.success(), "{text:?}");
            if git.status.success() {
                let listed = String::from_utf8(git.stdout).unwrap();
                let theirs = listed
                    .split_terminator('\0')
                    .map(|entry| entry.split_once('\n').unwrap_or((entry, "true")));
                let theirs: Vec<_> = theirs
                    .map(|(key, value)| (key.to_owned(), value.as_bytes().to_vec()))
                    .collect();
                let ours: Vec<_> = parsed
                    .entries
                    .into_iter()
                    .map(|entry| (entry.key.to_string(), entry.value))
                    .collect();
                assert_eq!(ours, theirs, "{text:?}");
                compared += 1;
            }
        }
        assert!(compared > 50);
    }

    #[test]
    fn a_quoted_value_reads_back() {
        let value = b" A \"B\" \\ # \n\xff";
        assert_eq!(
            parse(&[b"[a]\nb=", &quoted(value)[..]].concat()).entries[0].value,
            value
        );
    }
}
