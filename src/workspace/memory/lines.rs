//! Telling apart two authors' edits to one text, by the lines that each has added and removed.
//!
//! A three-way merge would not do: both tend to write at the end of a file, which it takes for a conflict.

use std::collections::BTreeMap;

use diffy::{DiffOptions, Line};
use serde::{Deserialize, Serialize};

use crate::workspace::version::Version;

const LARGEST_TEXT: u64 = 1 << 20;
/// The time that a diff takes grows with the square of this.
pub const MOST_LINES: usize = 10_000;
const BOM: &[u8] = "\u{feff}".as_bytes();

/// The content of a file that can be compared by lines. A missing one is empty.
pub fn text_of(version: Option<&Version>) -> Option<Vec<u8>> {
    let text = version.map_or(Some(Vec::new()), |version| version.read(LARGEST_TEXT))?;
    (!text.contains(&0) && split(&text).count() <= MOST_LINES).then_some(text)
}

/// Each line, without what an editor changes by merely saving it.
pub fn split(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').map(bare)
}

fn bare(line: &[u8]) -> &[u8] {
    line.strip_prefix(BOM).unwrap_or(line).trim_ascii_end()
}

/// How many times each line has been added. A negative count is of removals.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LineEdits(BTreeMap<Vec<u8>, i64>);

impl LineEdits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, old: &[u8], new: &[u8]) {
        for (text, step) in [(old, -1), (new, 1)] {
            for line in split(text) {
                *self.0.entry(line.into()).or_default() += step;
            }
        }
        self.0.retain(|_, count| *count != 0);
    }

    /// `old`, with only these of the edits that lead to `new`.
    pub fn keep(self, old: &[u8], new: &[u8]) -> Vec<u8> {
        self.select(old, new, true)
    }

    /// `new`, without these of the edits that lead there from `old`.
    pub fn undo(self, old: &[u8], new: &[u8]) -> Vec<u8> {
        self.select(old, new, false)
    }

    fn select(mut self, old: &[u8], new: &[u8], wants_own: bool) -> Vec<u8> {
        let line_count = |text| split(text).count();
        let old_bare = normalised(old);
        let new_bare = normalised(new);
        let patch = DiffOptions::new()
            .set_context_len(line_count(old) + line_count(new))
            .create_patch_bytes(&old_bare, &new_bare);
        if patch.hunks().is_empty() {
            return new.to_vec();
        }
        let mut old_lines = old.split_inclusive(|byte| *byte == b'\n');
        let mut new_lines = new.split_inclusive(|byte| *byte == b'\n');
        let mut result = Vec::new();
        for line in patch.hunks().iter().flat_map(|hunk| hunk.lines()) {
            let (whole, is_kept) = match line {
                Line::Context(_) => {
                    old_lines.next();
                    (new_lines.next(), true)
                }
                Line::Insert(line) => (new_lines.next(), self.take(line, 1) == wants_own),
                Line::Delete(line) => (old_lines.next(), self.take(line, -1) != wants_own),
            };
            if is_kept {
                if result.last().is_some_and(|last| *last != b'\n') {
                    result.push(b'\n');
                }
                result.extend_from_slice(whole.unwrap_or_default());
            }
        }
        result
    }

    /// Whether adding (1) or removing (-1) this line is one of the edits, which is then used up.
    fn take(&mut self, line: &[u8], step: i64) -> bool {
        let count = self.0.get_mut(bare(line));
        let count = count.filter(|count| count.signum() == step);
        count.map(|count| *count -= step).is_some()
    }
}

fn normalised(text: &[u8]) -> Vec<u8> {
    split(text)
        .flat_map(|line| [line, b"\n"].concat())
        .collect()
}
