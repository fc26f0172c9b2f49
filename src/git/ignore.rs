//! What git ignores in one work tree.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// Gives the content of a file in the work tree.
type Reader<'a> = Box<dyn Fn(&Path) -> Option<Vec<u8>> + 'a>;

/// Paths are relative to the top of the work tree. Each list is read on first need.
pub struct Ignores<'a> {
    read: Reader<'a>,
    /// The user's list and the repository's `info/exclude`.
    excludes: Gitignore,
    lists: HashMap<PathBuf, Gitignore>,
    ignored_folders: HashMap<PathBuf, bool>,
}

impl<'a> Ignores<'a> {
    pub fn new(excludes: &[u8], read: impl Fn(&Path) -> Option<Vec<u8>> + 'a) -> Self {
        Self {
            read: Box::new(read),
            excludes: compile(excludes),
            lists: HashMap::new(),
            ignored_folders: HashMap::new(),
        }
    }

    pub fn ignores_file(&mut self, path: &Path) -> bool {
        path.parent()
            .and_then(|folder| self.ignored_folder(folder))
            .is_some()
            || self.is_listed(path, false)
    }

    /// The outermost ignored folder that `folder` is, or lies in.
    pub fn ignored_folder<'p>(&mut self, folder: &'p Path) -> Option<&'p Path> {
        let mut folders: Vec<&Path> = folder.ancestors().collect();
        folders.pop();
        folders.into_iter().rev().find(|folder| {
            if let Some(is_ignored) = self.ignored_folders.get(*folder) {
                return *is_ignored;
            }
            let is_ignored = self.is_listed(folder, true);
            self.ignored_folders.insert(folder.into(), is_ignored);
            is_ignored
        })
    }

    /// The nearest list that speaks of a path decides.
    fn is_listed(&mut self, path: &Path, is_folder: bool) -> bool {
        for folder in path.ancestors().skip(1) {
            let list = self.lists.entry(folder.into()).or_insert_with(|| {
                compile(&(self.read)(&folder.join(".gitignore")).unwrap_or_default())
            });
            match list.matched(path.strip_prefix(folder).unwrap_or(path), is_folder) {
                Match::None => {}
                decided => return decided.is_ignore(),
            }
        }
        self.excludes.matched(path, is_folder).is_ignore()
    }
}

fn compile(text: &[u8]) -> Gitignore {
    if text.is_empty() {
        return Gitignore::empty();
    }
    let mut builder = GitignoreBuilder::new(".");
    for line in String::from_utf8_lossy(text)
        .trim_start_matches('\u{feff}')
        .lines()
    {
        // A line that is no pattern ignores nothing.
        let _ = builder.add_line(None, line);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
