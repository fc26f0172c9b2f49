//! Text from users and agents, made safe to store and to show.

use std::borrow::{Borrow, Cow};
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::ops::Deref;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// One line that cannot move the cursor, start another line or reorder what is around it.
pub fn line(text: &str) -> Cow<'_, str> {
    escape(text, acts_on_terminal)
}

/// Like [`line`], but keeps line breaks and tabs.
pub fn block(text: &str) -> Cow<'_, str> {
    escape(text, |c| acts_on_terminal(c) && !matches!(c, '\n' | '\t'))
}

fn acts_on_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}')
}

fn escape(text: &str, unsafe_char: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.contains(&unsafe_char) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if unsafe_char(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown.into()
}

/// The same JSON, with the characters escaped that JSON allows and a terminal would obey.
pub fn safe_json(json: &str) -> Cow<'_, str> {
    let obeyed = |c: char| c > '~' && acts_on_terminal(c);
    if !json.contains(obeyed) {
        return json.into();
    }
    json.chars()
        .map(|c| {
            if obeyed(c) {
                format!("\\u{:04x}", u32::from(c))
            } else {
                c.into()
            }
        })
        .collect()
}

/// A word that a shell reads back as the same text, for commands that we suggest.
pub fn shell_word(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-./:=@,+%".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.into_owned()
    } else {
        format!("'{}'", line(&word).replace('\'', r"'\''"))
    }
}

/// "1 file", "2 files".
pub fn counted(count: usize, what: &str) -> String {
    format!("{count} {what}{}", if count == 1 { "" } else { "s" })
}

/// Tells the operator something, on standard error.
pub fn say(message: impl fmt::Display) {
    let message = format!("nemogate: {}\n", block(&message.to_string()));
    crate::spool::to_stderr(message.as_bytes());
}

/// A path, argument or variable that need not be UTF-8. In JSON it is a string if it can be, and
/// otherwise an array of bytes. It displays as one safe line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OsText(pub OsString);

impl<T: Into<OsString>> From<T> for OsText {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl Deref for OsText {
    type Target = Path;

    fn deref(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl Borrow<OsStr> for OsText {
    fn borrow(&self) -> &OsStr {
        &self.0
    }
}

impl AsRef<Path> for OsText {
    fn as_ref(&self) -> &Path {
        self
    }
}

impl fmt::Display for OsText {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&line(&self.0.to_string_lossy()))
    }
}

/// A path as one safe line.
pub fn path(path: &Path) -> OsText {
    path.into()
}

impl Serialize for OsText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.to_str() {
            _ if !serializer.is_human_readable() => serializer.serialize_bytes(self.0.as_bytes()),
            Some(text) => serializer.serialize_str(text),
            None => serializer.collect_seq(self.0.as_bytes()),
        }
    }
}

impl<'de> Deserialize<'de> for OsText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return <&[u8]>::deserialize(deserializer).map(|bytes| OsStr::from_bytes(bytes).into());
        }
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a string")]
        enum Stored {
            Text(String),
            Bytes(Vec<u8>),
        }
        Ok(Self(match Stored::deserialize(deserializer)? {
            Stored::Text(text) => text.into(),
            Stored::Bytes(bytes) => OsString::from_vec(bytes),
        }))
    }
}

/// Makes a type a string in the profile's JSON Schema.
macro_rules! described_as_text {
    ($type:ty) => {
        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                String::json_schema(generator)
            }
        }
    };
}
pub(crate) use described_as_text;

described_as_text!(OsText);

/// Lets `#[serde(into = "String", try_from = "String")]` use a type's `Display` and `FromStr`.
macro_rules! stored_as_text {
    ($($type:ty),+) => {$(
        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }

        impl TryFrom<String> for $type {
            type Error = anyhow::Error;

            fn try_from(text: String) -> anyhow::Result<Self> {
                text.parse()
            }
        }

        $crate::text::described_as_text!($type);
    )+};
}
pub(crate) use stored_as_text;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_not_obeyed() {
        assert_eq!(
            line("a\x1b[2J\nb\u{202e}\u{9b}"),
            r"a\u{1b}[2J\nb\u{202e}\u{9b}"
        );
        assert_eq!(block("a\r\n\tb"), "a\\r\n\tb");
    }

    #[test]
    fn suggested_words_stay_one_word() {
        assert_eq!(shell_word("/srv/out"), "/srv/out");
        assert_eq!(shell_word("it's $(here)"), r"'it'\''s $(here)'");
    }

    #[test]
    fn bytes_that_are_not_utf8_survive_json() {
        let odd = OsText(OsString::from_vec(b"caf\xe9".to_vec()));
        let stored = serde_json::to_string(&odd).unwrap();
        assert_eq!(serde_json::from_str::<OsText>(&stored).unwrap(), odd);
    }
}
