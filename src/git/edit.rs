//! Comparing and changing a configuration key by key, with the rest of its text left as it is.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::config::{Key, parse, quoted};

/// The new values of each key. A key with none is removed.
pub type Changes = BTreeMap<Key, Vec<Vec<u8>>>;

/// Every key with its values, in the order in which they stand.
pub fn values(text: &[u8]) -> Changes {
    let mut values = Changes::new();
    for entry in parse(text).entries {
        values.entry(entry.key).or_default().push(entry.value);
    }
    values
}

/// What turns `old` into `new`.
pub fn changes(old: &[u8], new: &[u8]) -> Changes {
    let old = values(old);
    let mut new = values(new);
    for key in old.keys() {
        new.entry(key.clone()).or_default();
    }
    new.retain(|key, values| old.get(key) != Some(values));
    new
}

/// The text with these changes. A key stays in its place, and a new one joins its section.
pub fn apply(text: &[u8], changes: &Changes) -> Vec<u8> {
    let parsed = parse(text);
    let mut unplaced: BTreeMap<&Key, Vec<u8>> = changes
        .iter()
        .filter(|(_, values)| !values.is_empty())
        .map(|(key, values)| (key, lines(key, values)))
        .collect();
    let mut splices: Vec<(Range<usize>, Vec<u8>)> = Vec::new();
    let mut section_ends = HashMap::new();
    for section in parsed
        .entries
        .chunk_by(|one, next| one.header == next.header)
    {
        let mut keeps_an_entry = false;
        for entry in section {
            if changes.contains_key(&entry.key) {
                let replacement = unplaced.remove(&entry.key).unwrap_or_default();
                keeps_an_entry |= !replacement.is_empty();
                splices.push((entry.span.clone(), replacement));
            } else {
                keeps_an_entry = true;
            }
        }
        let first = &section[0];
        if keeps_an_entry {
            section_ends.insert(first.key.header(), section[section.len() - 1].span.end);
        } else {
            splices.push((first.header.start..first.span.start, Vec::new()));
        }
    }
    // git stops reading where the text stops making sense, so nothing may be added after that.
    let end = parsed.broken_at.unwrap_or(text.len());
    let mut last_added = Vec::new();
    let mut added = Vec::new();
    for (key, lines) in unplaced {
        let header = key.header();
        if let Some(&at) = section_ends.get(&header) {
            splices.push((at..at, lines));
            continue;
        }
        if header != last_added {
            added.extend([&header[..], b"\n"].concat());
            last_added = header;
        }
        added.extend(lines);
    }
    splices.push((end..end, added));
    splice(text, splices)
}

/// One `[section]` with one entry.
pub fn section(key: &Key, value: &[u8]) -> Vec<u8> {
    [key.header(), b"\n".to_vec(), lines(key, &[value.to_vec()])].concat()
}

fn lines(key: &Key, values: &[Vec<u8>]) -> Vec<u8> {
    let line = |value: &Vec<u8>| {
        let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\#;".contains(byte);
        let value = if value.iter().all(is_plain) {
            value.clone()
        } else {
            quoted(value)
        };
        [b"\t", key.name.as_bytes(), b" = ", &value, b"\n"].concat()
    };
    values.iter().flat_map(line).collect()
}

/// Each replacement is made of whole lines.
fn splice(text: &[u8], mut splices: Vec<(Range<usize>, Vec<u8>)>) -> Vec<u8> {
    splices.sort_by_key(|(range, _)| (range.start, range.end));
    let mut spliced = Vec::with_capacity(text.len());
    let mut from = 0;
    for (range, replacement) in splices {
        if range.is_empty() && replacement.is_empty() {
            continue;
        }
        spliced.extend(&text[from..range.start]);
        while spliced
            .pop_if(|byte| matches!(byte, b' ' | b'\t'))
            .is_some()
        {}
        if spliced.last().is_some_and(|byte| *byte != b'\n') {
            // A backslash at the very end of the text would join the next line to its value.
            spliced.extend(if spliced.ends_with(b"\\") {
                &b"\n\n"[..]
            } else {
                b"\n"
            });
        }
        spliced.extend(replacement);
        from = range.end;
    }
    spliced.extend(&text[from..]);
    spliced
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_land_in_place_and_leave_the_rest() {
        let old = "[core]\n\tpager = a \\\n b\n\tbare = false\n# mine\n[alias]\n\tx = !y\n[user]\n\tname = A";
        let new = "[core]\n\tbare = true\n# mine\n[user]\n\tname = A\n\temail = \"a b\"\n[remote \"o\"]\n\tfetch = 1\n\tfetch = 2\n";
        let applied = apply(old.as_bytes(), &changes(old.as_bytes(), new.as_bytes()));
        assert_eq!(String::from_utf8(applied).unwrap(), new);
    }
}
