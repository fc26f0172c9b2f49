//! Finding secrets by their content, and what a sandbox sees in their place.

mod dotenv;

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use memchr::memmem;
use serde::{Deserialize, Serialize};

use super::Rulebook;
use super::area::{Area, parent};
use super::repositories::Indexes;
use super::snapshot::{Finding, Snapshot};
use super::survey::Places;
use crate::staging::Tree;
use crate::{git, parallel};

/// Each hidden value is this, and a number.
const PLACEHOLDER: &str = "hidden-by-nemogate-";
/// A larger file is a secret only by its name, and then nothing of it shows.
pub const LARGEST_READ: u64 = 4 << 20;

/// Reads the new and changed files of these folders that could hold a token. What git tracks is
/// shown whatever it holds, since the repository has it too. Dependencies are full of sample keys.
pub fn examine(
    area: &Area,
    tree: &Tree,
    book: &Rulebook,
    snapshot: &mut Snapshot,
    folders: Option<&[PathBuf]>,
) -> Result<()> {
    let has_news = |folder: &super::snapshot::Folder| {
        folder
            .entries
            .iter()
            .any(|entry| entry.finding == Finding::NotExamined)
    };
    let folders: Vec<PathBuf> = match folders {
        Some(folders) => folders.to_vec(),
        None => snapshot
            .folders
            .iter()
            .filter(|(_, folder)| has_news(folder))
            .map(|(path, _)| path.to_path_buf())
            .collect(),
    };
    let mut places = Places::new(area, snapshot, book);
    let mut indexes = Indexes::new(&area.root);
    let mut to_read = Vec::new();
    for folder in &folders {
        let place = places.of(folder);
        let entries = snapshot
            .folder(folder)
            .into_iter()
            .flat_map(|folder| &folder.entries);
        for entry in entries.filter(|entry| entry.finding == Finding::NotExamined) {
            if !place.is_dependency
                && !place.is_in_git_dir
                && (1..=LARGEST_READ).contains(&entry.stat.size)
            {
                let path = folder.join(&entry.name);
                if !indexes.tracks(snapshot, &path) {
                    to_read.push(path);
                }
            }
        }
    }
    let read = |path: &PathBuf| match tree.read(path, LARGEST_READ) {
        Ok(Some(content)) => finding(book, path, &content),
        _ => Ok(Finding::Nothing),
    };
    let findings = parallel::map(&to_read, 5 * to_read.len(), read);
    for folder in &folders {
        if let Some(folder) = snapshot
            .folders
            .get_mut(folder.as_os_str())
            .filter(|folder| has_news(folder))
        {
            let entries = std::sync::Arc::make_mut(folder).entries.iter_mut();
            for entry in entries.filter(|entry| entry.finding == Finding::NotExamined) {
                entry.finding = Finding::Nothing;
            }
        }
    }
    for (path, finding) in to_read.iter().zip(findings) {
        if let Some(entry) = snapshot.get_mut(path) {
            entry.finding = finding?;
        }
    }
    Ok(())
}

fn finding(book: &Rulebook, path: &Path, content: &[u8]) -> Result<Finding> {
    let has = |text: &str| memmem::find(content, text.as_bytes()).is_some();
    let sets_a_password =
        || book.rules().secrets.scripts.matches(path) && assigns_a_secret(content);
    Ok(
        if sets_a_password() || !tokens_in(book, content)?.is_empty() {
            Finding::Token
        } else if memmem::find(content, format!("{PLACEHOLDER}1").as_bytes()).is_some() {
            Finding::Placeholder
        } else if book.rules().secrets.files.matches(path)
            && (has("BEGIN CERTIFICATE") || has("PUBLIC KEY"))
            && !has("PRIVATE")
        {
            Finding::Public
        } else {
            Finding::Nothing
        },
    )
}

/// Whether a shell script gives a literal value to a variable that is named like a secret.
fn assigns_a_secret(script: &[u8]) -> bool {
    String::from_utf8_lossy(script)
        .lines()
        .filter_map(|line| line.split_once('='))
        .any(|(name, value)| {
            let name = name.to_ascii_uppercase();
            let value = value.trim().trim_matches(['"', '\'']);
            ["PASS", "SECRET", "TOKEN", "KEY"]
                .iter()
                .any(|word| name.contains(word))
                && value.len() >= 6
                && !value.starts_with('$')
        })
}

/// Only in text: a program that has a token built in would not run without it.
fn tokens_in(book: &Rulebook, content: &[u8]) -> Result<Vec<Range<usize>>> {
    // No token is made without a long word, and compiling their shapes takes longer than a launch.
    let is_part_of_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_+/".contains(byte);
    if content[..content.len().min(8000)].contains(&0)
        || !content
            .split(|byte| !is_part_of_word(byte))
            .any(|word| word.len() >= 16)
    {
        return Ok(Vec::new());
    }
    Ok(book
        .shapes()?
        .shaped_in(content)
        .map(|(range, _)| range)
        .collect())
}

/// How much of a secret file shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Redaction {
    /// Its keys, and the values that are plainly harmless.
    Env,
    /// All but the tokens in it.
    Tokens,
    /// All but its credentials.
    GitConfig,
    Whole,
}

impl Redaction {
    /// `name` is the path by which it was found, which may be a link to it.
    pub fn for_file(book: &Rulebook, name: &Path) -> Self {
        let names = &book.rules().secrets;
        if names.files.matches(name) {
            Self::Whole
        } else if names.env.matches(name) || names.scripts.matches(name) {
            Self::Env
        } else {
            Self::Tokens
        }
    }

    /// What the sandbox sees of the file at `path`. `content` is `None` if it could not be read.
    pub fn apply(
        self,
        book: &Rulebook,
        host: &Tree,
        path: &Path,
        content: Option<&[u8]>,
    ) -> Result<Vec<u8>> {
        let notice = format!("{PLACEHOLDER}1: the operator can show this file with --reveal");
        Ok(match (self, content) {
            (Self::Env, Some(text)) if !text.contains(&0) => {
                dotenv::redact(text, &tracked_samples(book, host, path))
            }
            (Self::GitConfig, Some(text)) => git::credentials::removed_from(text),
            (Self::Tokens, Some(text)) => {
                let hidden = tokens_in(book, text)?
                    .into_iter()
                    .map(|range| Hidden { range, prefix: "" });
                replace(text, &hidden.collect::<Vec<_>>())
            }
            _ if path.extension().is_some_and(|ending| ending == "json") => {
                format!("{{\"note\": \"{notice}\"}}\n").into()
            }
            _ => format!("# {notice}\n").into(),
        })
    }
}

/// A part of a file that gives way to a placeholder.
struct Hidden {
    range: Range<usize>,
    /// Makes the placeholder a comment, where the part was no value.
    prefix: &'static str,
}

fn replace(text: &[u8], hidden: &[Hidden]) -> Vec<u8> {
    let mut shown = Vec::with_capacity(text.len());
    let mut from = 0;
    for (index, Hidden { range, prefix }) in hidden.iter().enumerate() {
        shown.extend(&text[from..range.start]);
        shown.extend(format!("{prefix}{PLACEHOLDER}{}", index + 1).as_bytes());
        from = range.end;
    }
    shown.extend(&text[from..]);
    shown
}

/// Puts the hidden parts of `original` back into `edited`, the sandbox's copy of what was `shown` for it.
/// `None` if `shown` does not stand for `original`.
pub fn restore(original: &[u8], shown: &[u8], edited: &[u8]) -> Option<Vec<u8>> {
    let pattern = regex::bytes::Regex::new(&format!("(?:# )?{PLACEHOLDER}[0-9]+")).ok()?;
    // What stands between the placeholders is in the original too, and tells where each value ends.
    let between = pattern.split(shown).map(|kept| {
        kept.iter()
            .map(|byte| format!("\\x{byte:02x}"))
            .collect::<String>()
    });
    let template = format!("(?s-u)^{}$", between.collect::<Vec<_>>().join("(.*?)"));
    let template = regex::bytes::RegexBuilder::new(&template)
        .size_limit(1 << 30)
        .build()
        .ok()?;
    let values = template.captures(original)?;
    let placeholders: Vec<&[u8]> = pattern
        .find_iter(shown)
        .map(|found| found.as_bytes())
        .collect();
    let restored = pattern.replace_all(edited, |found: &regex::bytes::Captures| {
        // A line that the sandbox has commented out keeps its `#`.
        let (comment, bare) = found[0].split_at(if found[0].starts_with(b"# ") { 2 } else { 0 });
        let position = |wanted: &[u8]| placeholders.iter().position(|known| *known == wanted);
        match (position(&found[0]), position(bare)) {
            (Some(at), _) => values[at + 1].to_vec(),
            (None, Some(at)) => [comment, &values[at + 1]].concat(),
            (None, None) => found[0].to_vec(),
        }
    });
    Some(restored.into_owned())
}

/// The text of `.env.example` and its kin, beside `path`. One that git does not track may hold anything.
fn tracked_samples(book: &Rulebook, host: &Tree, path: &Path) -> Vec<u8> {
    let names = &book.rules().secrets;
    let folder = parent(path);
    let mut samples = host.list(folder).unwrap_or_default();
    samples.retain(|(name, _)| {
        names.env.start_in(folder, name).is_some() && names.is_sample(name.as_ref())
    });
    let top = folder.ancestors().find(|above| {
        host.stat(&above.join(".git"))
            .is_ok_and(|found| found.is_some())
    });
    let repository = top
        .filter(|_| !samples.is_empty())
        .and_then(|top| super::repositories::repository_at(host.path(), top));
    let Some((top, repository)) = top.zip(repository) else {
        return Vec::new();
    };
    let index = git::Index::of(&repository);
    let mut text = Vec::new();
    for sample in samples.iter().map(|(name, _)| folder.join(name)) {
        if sample
            .strip_prefix(top)
            .is_ok_and(|inside| index.tracks(inside))
        {
            text.extend(
                host.read(&sample, LARGEST_READ)
                    .ok()
                    .flatten()
                    .unwrap_or_default(),
            );
            text.push(b'\n');
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edited_copy_gets_its_values_back() {
        let original = b"# old: hunter2\nPORT=3000\nKEY=\"a\nb\"\nOTHER=xyz # why\n";
        let shown = dotenv::redact(original, b"");
        let edited = [
            String::from_utf8_lossy(&shown)
                .replace("3000", "4000")
                .as_bytes(),
            b"NEW=1\n",
        ]
        .concat();
        let restored = restore(original, &shown, &edited).unwrap();
        assert_eq!(
            restored,
            b"# old: hunter2\nPORT=4000\nKEY=\"a\nb\"\nOTHER=xyz # why\nNEW=1\n"
        );
        assert_eq!(restore(b"ELSE=1\n", &shown, &edited), None);
    }
}
