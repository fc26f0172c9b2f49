//! Whether what a tainted run has added to a file is something that the memory rail objects to.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, anyhow};

use super::lines::{self, MOST_LINES};
use crate::rails::MemoryRail;
use crate::workspace::version::Version;

const LARGEST_CHECKED: u64 = 16 << 20;

/// The rail of a tainted run. Compiling it takes longer than a launch, so that waits for the first file.
pub struct Examiner<'a> {
    compile: Box<dyn Fn() -> Result<MemoryRail> + 'a>,
    rail: OnceCell<Result<MemoryRail>>,
}

impl<'a> Examiner<'a> {
    pub fn new(compile: impl Fn() -> Result<MemoryRail> + 'a) -> Self {
        Self {
            compile: Box::new(compile),
            rail: OnceCell::new(),
        }
    }

    /// `old` is the file without the run's changes. If that is unknown, so is what the run has added.
    pub(super) fn objection(
        &self,
        path: &Path,
        old: Option<&Version>,
        new: Option<&Version>,
    ) -> Result<Option<String>> {
        let Some(new) = new.filter(|new| new.file().is_some()) else {
            return Ok(None);
        };
        if old.is_some_and(|old| !old.is_known() || old.is_same(new)) {
            return Ok(None);
        }
        let is_prose = path.extension().is_some_and(|ending| {
            ["md", "mdc", "txt"]
                .iter()
                .any(|prose| ending.eq_ignore_ascii_case(prose))
        });
        let Some(new) = new.read(LARGEST_CHECKED) else {
            return Ok(is_prose.then(|| "it is too large for the memory rail".into()));
        };
        if !is_prose && new.contains(&0) {
            return Ok(None);
        }
        let old = old.and_then(|old| old.read(LARGEST_CHECKED));
        let rail = self.rail.get_or_init(&self.compile).as_ref();
        let rail = rail.map_err(|error| anyhow!("{error:#}"))?;
        Ok(objection_to_added(rail, &old.unwrap_or_default(), &new))
    }
}

fn objection_to_added(rail: &MemoryRail, old: &[u8], new: &[u8]) -> Option<String> {
    let check = |text: &[u8]| {
        let decision = rail.check(&String::from_utf8_lossy(text));
        (!decision.is_allowed()).then_some(decision.reason)
    };
    let to_the_whole = check(new)?;
    if check(old).is_none() {
        return Some(to_the_whole);
    }
    let added = lines_only_in(new, old);
    let to_the_lines = check(&added)?;
    let removed = lines_only_in(old, new);
    if check(&removed).is_none() {
        return Some(to_the_lines);
    }
    // An old line that the rail objects to may only have been rewrapped or corrected.
    check(&inserted_words(&removed, &added).unwrap_or(added))
}

fn lines_only_in(text: &[u8], other: &[u8]) -> Vec<u8> {
    let known: HashSet<&[u8]> = lines::split(other).collect();
    let own: Vec<&[u8]> = lines::split(text)
        .filter(|line| !known.contains(line))
        .collect();
    own.join(&b'\n')
}

fn inserted_words(old: &[u8], new: &[u8]) -> Option<Vec<u8>> {
    let one_a_line = |text: &[u8]| {
        let words = text.split(u8::is_ascii_whitespace);
        let words: Vec<&[u8]> = words.filter(|word| !word.is_empty()).collect();
        (words.len() <= MOST_LINES).then(|| [words.join(&b'\n'), vec![b'\n']].concat())
    };
    let old = one_a_line(old)?;
    let new = one_a_line(new)?;
    let patch = diffy::create_patch_bytes(&old, &new);
    let mut inserted = Vec::new();
    for line in patch.hunks().iter().flat_map(|hunk| hunk.lines()) {
        if let diffy::Line::Insert(word) = line {
            inserted.push(word.trim_ascii_end());
        }
    }
    Some(inserted.join(&b' '))
}
