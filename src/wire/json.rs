//! Where each value lies in a JSON text, so that one can be replaced and the rest kept byte for byte.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::Deserializer;
use serde::de::{IgnoredAny, Visitor};
use serde_json::{Map, Value};

const MAX_DEPTH: usize = 128;
const MAX_VALUES: usize = 4_000_000;

pub struct Document<'a> {
    text: &'a str,
    values: Vec<Span>,
}

struct Span {
    start: u32,
    end: u32,
    /// The index of the first value that is not inside this one.
    next: u32,
}

#[derive(Clone, Copy)]
pub struct Node<'a> {
    document: &'a Document<'a>,
    index: usize,
}

impl<'a> Document<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        u32::try_from(text.len()).context("it is too long")?;
        // The text is known to be valid after this, so only the ends of values need finding.
        serde_json::from_str::<IgnoredAny>(text)?;
        let bytes = text.as_bytes();
        let (mut values, mut open, mut at) = (Vec::<Span>::new(), Vec::new(), 0);
        while let Some(&byte) = bytes.get(at) {
            let start = at;
            at += 1;
            match byte {
                b' ' | b'\t' | b'\r' | b'\n' | b',' | b':' => continue,
                b'}' | b']' => {
                    let closed: usize = open.pop().context("unbalanced brackets")?;
                    (values[closed].end, values[closed].next) = (at as u32, values.len() as u32);
                    continue;
                }
                b'{' | b'[' => open.push(values.len()),
                b'"' => at += string_length(&bytes[at..]),
                _ => {
                    at += bytes[at..]
                        .iter()
                        .take_while(|byte| !b",]} \t\r\n".contains(byte))
                        .count()
                }
            }
            ensure!(
                open.len() <= MAX_DEPTH,
                "it nests more than {MAX_DEPTH} deep"
            );
            ensure!(
                values.len() < MAX_VALUES,
                "it holds more than {MAX_VALUES} values"
            );
            values.push(Span {
                start: start as u32,
                end: at as u32,
                next: values.len() as u32 + 1,
            });
        }
        Ok(Self { text, values })
    }

    pub fn root(&'a self) -> Node<'a> {
        Node {
            document: self,
            index: 0,
        }
    }
}

/// Up to and including the first quote that is not escaped.
fn string_length(rest: &[u8]) -> usize {
    let unescaped = |&quote: &usize| {
        rest[..quote]
            .iter()
            .rev()
            .take_while(|&&byte| byte == b'\\')
            .count()
            % 2
            == 0
    };
    memchr::memchr_iter(b'"', rest)
        .find(unescaped)
        .map_or(rest.len(), |quote| quote + 1)
}

/// The inside of a valid string, if it has only the common escapes. This copies it once, where serde takes several times.
fn without_short_escapes(inner: &str) -> Option<String> {
    let mut text = String::with_capacity(inner.len());
    let mut done = 0;
    for at in memchr::memchr_iter(b'\\', inner.as_bytes()) {
        if at < done {
            continue;
        }
        text += &inner[done..at];
        text.push(match inner.as_bytes()[at + 1] {
            b'n' => '\n',
            b'r' => '\r',
            b't' => '\t',
            same @ (b'"' | b'\\' | b'/') => same.into(),
            _ => return None,
        });
        done = at + 2;
    }
    Some(text + &inner[done..])
}

impl<'a> Node<'a> {
    pub fn range(self) -> Range<usize> {
        let span = &self.document.values[self.index];
        span.start as usize..span.end as usize
    }

    pub fn raw(self) -> &'a str {
        &self.document.text[self.range()]
    }

    pub fn is_object(self) -> bool {
        self.raw().starts_with('{')
    }

    pub fn is_array(self) -> bool {
        self.raw().starts_with('[')
    }

    /// Whether it is something other than `null`, `false`, `""` or `[]`.
    pub fn is_set(self) -> bool {
        !matches!(self.raw(), "null" | "false" | "\"\"")
            && (!self.is_array() || self.children().next().is_some())
    }

    pub fn text(self) -> Option<Cow<'a, str>> {
        let inner = self.raw().strip_prefix('"')?.strip_suffix('"')?;
        if !inner.contains('\\') {
            return Some(inner.into());
        }
        if let Some(text) = without_short_escapes(inner) {
            return Some(text.into());
        }
        serde_json::Deserializer::from_str(self.raw())
            .deserialize_bytes(LossyText)
            .ok()
            .map(Cow::Owned)
    }

    /// An array's items, or an object's keys and values in turn.
    pub fn children(self) -> impl Iterator<Item = Node<'a>> {
        let Self { document, index } = self;
        let inside = move |at: usize| (at < document.values[index].next as usize).then_some(at);
        std::iter::successors(inside(index + 1), move |&at| {
            inside(document.values[at].next as usize)
        })
        .map(move |index| Node { document, index })
    }

    pub fn members(self) -> impl Iterator<Item = (Node<'a>, Node<'a>)> {
        let mut children = self.children().take_while(move |_| self.is_object());
        std::iter::from_fn(move || children.next().zip(children.next()))
    }

    /// Every value under `name`. A key may repeat, and servers differ on which one they take.
    pub fn all(self, name: &str) -> impl Iterator<Item = Node<'a>> {
        self.members()
            .filter(move |(key, _)| key.name() == name)
            .map(|(_, value)| value)
    }

    /// The first string under `name`, or an empty one.
    pub fn string(self, name: &str) -> Cow<'a, str> {
        self.all(name).find_map(Node::text).unwrap_or_default()
    }

    /// The edit that sets these members of an object, and keeps the others as they are written.
    pub fn with_members(self, members: &Map<String, Value>) -> (Range<usize>, String) {
        let is_replaced = |key: Node| key.text().is_some_and(|key| members.contains_key(&*key));
        let kept = self.members().filter(|(key, _)| !is_replaced(*key));
        let kept = kept.map(|(key, value)| format!("{}:{}", key.raw(), value.raw()));
        let set = members
            .iter()
            .map(|(key, value)| format!("{}:{value}", Value::from(&**key)));
        let all: Vec<String> = kept.chain(set).collect();
        (self.range(), format!("{{{}}}", all.join(",")))
    }

    pub fn has(self, name: &str, test: impl Fn(&str) -> bool) -> bool {
        self.all(name)
            .any(|value| value.text().is_some_and(|text| test(&text)))
    }

    /// A key in lower case and without underscores, since some servers take `file_data`, `fileData`
    /// and `FileData` alike.
    pub fn name(self) -> Cow<'a, str> {
        let key = self.text().unwrap_or_default();
        if key.bytes().all(|byte| byte.is_ascii_lowercase()) {
            key
        } else {
            key.replace('_', "").to_lowercase().into()
        }
    }
}

/// JavaScript agents cut text in the middle of a surrogate pair, which `String` would refuse.
struct LossyText;

impl Visitor<'_> for LossyText {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        Ok(str::from_utf8(bytes).map_or_else(
            |_| String::from_utf8_lossy(bytes).into_owned(),
            str::to_owned,
        ))
    }
}

/// `text` with each range replaced. An edit inside an earlier one is moot.
pub fn splice(text: &str, mut edits: Vec<(Range<usize>, String)>) -> String {
    edits.sort_by_key(|(range, _)| range.start);
    let (mut spliced, mut done) = (String::with_capacity(text.len()), 0);
    for (range, replacement) in edits {
        if range.start >= done {
            spliced += &text[done..range.start];
            spliced += &replacement;
            done = range.end;
        }
    }
    spliced + &text[done..]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn random_value(random: &mut fastrand::Rng, depth: u32) -> Value {
        let text = |random: &mut fastrand::Rng| -> String {
            (0..random.usize(..6))
                .map(|_| {
                    ['"', '\\', 'n', '\n', '\t', '\x01', 'é', '}', ',', '😀'][random.usize(..10)]
                })
                .collect()
        };
        match random.u8(..if depth == 0 { 3 } else { 5 }) {
            0 => text(random).into(),
            1 => json!(random.i32(..)),
            2 => json!([null, true, 1.5])[random.usize(..3)].clone(),
            3 => (0..random.usize(..4))
                .map(|_| random_value(random, depth - 1))
                .collect(),
            _ => (0..random.usize(..4))
                .map(|_| (text(random), random_value(random, depth - 1)))
                .collect(),
        }
    }

    fn rebuild(node: Node) -> Value {
        match node.text() {
            Some(text) => text.into(),
            None if node.is_array() => node.children().map(rebuild).collect(),
            None if node.is_object() => node
                .members()
                .map(|(k, v)| (k.text().unwrap(), rebuild(v)))
                .collect(),
            None => node.raw().parse().unwrap(),
        }
    }

    #[test]
    fn the_index_agrees_with_a_full_parse() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let value = random_value(&mut random, 4);
            for text in [format!("{value}"), format!(" {value:#}\r\n")] {
                assert_eq!(
                    rebuild(Document::parse(&text).unwrap().root()),
                    value,
                    "{text}"
                );
            }
        }
    }

    #[test]
    fn half_a_surrogate_pair_hides_no_text() {
        let document = Document::parse(r#""a\ud83d b""#).unwrap();
        assert!(document.root().text().unwrap().ends_with(" b"));
    }
}
