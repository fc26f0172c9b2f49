//! Patterns for the ends of paths. Every name in a workspace is tried, and they are read at every
//! launch, so there is nothing to compile.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::Deserialize;

/// `*` stays within a name. Letter case is ignored, as some filesystems ignore it.
#[derive(Debug, Default, Deserialize)]
#[serde(from = "Vec<String>")]
pub struct Patterns {
    /// By the class of their last byte.
    by_ending: [Vec<String>; 32],
    /// Those that end in `*`.
    open_ended: Vec<String>,
    /// For each of `by_ending`, together with `open_ended`: a bit for the first byte of each one's last name.
    first_bytes: [u32; 32],
}

/// Both cases of a letter share it.
fn class_of(byte: u8) -> usize {
    usize::from(byte & 31)
}

impl From<Vec<String>> for Patterns {
    fn from(patterns: Vec<String>) -> Self {
        let mut sorted = Self::default();
        for pattern in patterns {
            let pattern = pattern.trim_matches('/').to_owned();
            let name = pattern.rsplit('/').next().unwrap_or_default().as_bytes();
            let Some((&first, &last)) = name.first().zip(name.last()) else {
                continue;
            };
            let bit = if first == b'*' {
                u32::MAX
            } else {
                1 << class_of(first)
            };
            if last == b'*' {
                sorted.first_bytes.iter_mut().for_each(|bits| *bits |= bit);
                sorted.open_ended.push(pattern);
            } else {
                sorted.first_bytes[class_of(last)] |= bit;
                sorted.by_ending[class_of(last)].push(pattern);
            }
        }
        sorted
    }
}

impl Patterns {
    /// If one matches the end of `folder/name`: the folder in which the match begins.
    pub fn start_in<'a>(&self, folder: &'a Path, name: &OsStr) -> Option<&'a Path> {
        let name = name.as_bytes();
        let ending = class_of(*name.last()?);
        if self.first_bytes[ending] & (1 << class_of(name[0])) == 0 {
            return None;
        }
        let candidates = self.by_ending[ending].iter().chain(&self.open_ended);
        candidates.into_iter().find_map(|pattern| {
            let mut parts = pattern.as_bytes().rsplit(|byte| *byte == b'/');
            if !matches(parts.next()?, name) {
                return None;
            }
            parts.try_fold(folder, |folder, part| {
                if matches(part, folder.file_name()?.as_bytes()) {
                    folder.parent()
                } else {
                    None
                }
            })
        })
    }

    pub fn start_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        self.start_in(path.parent()?, path.file_name()?)
    }

    pub fn matches(&self, path: &Path) -> bool {
        self.start_of(path).is_some()
    }

    /// Whether a pattern goes through a folder of this name, in whose place a link would lead elsewhere.
    pub fn passes_through(&self, name: &OsStr) -> bool {
        let patterns = self.by_ending.iter().flatten().chain(&self.open_ended);
        let mut folders = patterns.flat_map(|pattern| pattern.rsplit('/').skip(1));
        // `node_modules/.bin` has links named after programs, such as `mise`.
        folders.any(|folder| folder.starts_with('.') && matches(folder.as_bytes(), name.as_bytes()))
    }

    /// The paths directly inside `folder` that a pattern with no `*` at its end names.
    pub fn named_in(&self, folder: &Path) -> impl Iterator<Item = std::path::PathBuf> {
        let names = self
            .by_ending
            .iter()
            .flatten()
            .filter_map(|pattern| pattern.rsplit('/').next());
        names
            .map(move |name| folder.join(name))
            .filter(|path| self.matches(path))
    }
}

fn matches(pattern: &[u8], name: &[u8]) -> bool {
    match (pattern.split_first(), name.split_first()) {
        (Some((b'*', rest)), _) if !rest.contains(&b'*') => {
            name.len() >= rest.len() && name[name.len() - rest.len()..].eq_ignore_ascii_case(rest)
        }
        (Some((b'*', rest)), _) => (0..=name.len()).any(|skipped| matches(rest, &name[skipped..])),
        (Some((wanted, rest)), Some((found, name))) => {
            wanted.eq_ignore_ascii_case(found) && matches(rest, name)
        }
        (rest, name) => rest.is_none() && name.is_none(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_the_end_of_a_path() {
        let patterns = Patterns::from(
            [".envrc", ".hg/hgrc", "mise.*.toml", ".env.*"]
                .map(String::from)
                .to_vec(),
        );
        for (path, start) in [
            (".ENVRC", Some("")),
            ("a/b/.hg/hgrc", Some("a/b")),
            ("a/mise.local.toml", Some("a")),
            (".env.x", Some("")),
            ("hgrc", None),
            ("mise.toml", None),
            (".envrc/a", None),
            ("x.envrc", None),
        ] {
            assert_eq!(
                patterns.start_of(path.as_ref()),
                start.map(Path::new),
                "{path}"
            );
        }
    }
}
