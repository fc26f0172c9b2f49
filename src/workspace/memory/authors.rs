//! Who has changed an area's instructions during one run. The operator edits them too, in the same folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::lines::{LineEdits, text_of};
use super::on_disk;
use crate::staging::Tree;
use crate::state::{RunId, files};
use crate::text::OsText;
use crate::workspace::Store;
use crate::workspace::area::parent;
use crate::workspace::snapshot::Stat;
use crate::workspace::version::{Side, Version};

const LARGEST_COPIED: u64 = 4 << 20;
/// In bytes. A sandbox must not keep the watch busy with this, so what comes after it counts as the sandbox's.
const MOST_EFFORT: usize = 128 << 20;
const EFFORT_OF_A_LOOK: usize = 1 << 10;

/// From the most trusted to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Author {
    /// The sandbox was not running.
    Operator,
    /// The sandbox was not writing, as far as can be seen. A hostile one can fake that.
    ProbablyOperator,
    Sandbox,
}

/// It is on disk while the run lives, so that the last check can outlive a crash.
#[derive(Default, Serialize, Deserialize)]
pub struct Authors {
    /// For a run with no checkpoint: each file's mode and content at its start.
    copies: BTreeMap<OsText, (u32, Vec<u8>)>,
    files: BTreeMap<OsText, History>,
    is_stored: bool,
    #[serde(skip)]
    effort: usize,
}

#[derive(Serialize, Deserialize)]
struct History {
    /// As of the last look.
    stat: Option<Stat>,
    text: Option<Vec<u8>>,
    least_trusted: Author,
    operators: LineEdits,
    /// These include the former.
    probably_operators: LineEdits,
}

fn file_of(store: &Store, run: &RunId) -> PathBuf {
    store.folder.join(format!("authors-{run}"))
}

impl Authors {
    pub fn load(store: &Store, run: &RunId) -> Self {
        let bytes = fs::read(file_of(store, run)).unwrap_or_default();
        postcard::from_bytes(&bytes).unwrap_or_default()
    }

    pub fn save(&mut self, store: &Store, run: &RunId) -> Result<()> {
        if self.copies.is_empty() && self.files.is_empty() {
            return Ok(());
        }
        self.is_stored = true;
        let draft = file_of(store, run).with_added_extension("draft");
        let bytes = postcard::to_stdvec(self)?;
        self.effort += bytes.len();
        files::write(&draft, &bytes)?;
        Ok(fs::rename(draft, file_of(store, run))?)
    }

    pub fn remove(&self, store: &Store, run: &RunId) -> Result<()> {
        if self.is_stored {
            files::if_present(fs::remove_file(file_of(store, run)))?;
        }
        Ok(())
    }

    /// Stands in for a checkpoint of these files.
    pub fn copy(&mut self, present: Side, paths: BTreeSet<PathBuf>) {
        for path in paths {
            if let Some(whole @ Version::File(file)) = &present.version(&path)
                && let Some(content) = whole.read(LARGEST_COPIED)
            {
                self.copies.insert(path.into(), (file.mode, content));
            }
        }
    }

    pub fn copied(&self) -> impl Iterator<Item = PathBuf> {
        self.copies.keys().map(|path| path.to_path_buf())
    }

    /// How a file stood when the run began.
    pub fn original<'a>(&self, before: Side<'a>, path: &Path) -> Option<Version<'a>> {
        match self.copies.get(path.as_os_str()) {
            Some((mode, content)) => Some(Version::of_bytes(content.clone(), *mode)),
            None => before.version(path).filter(|found| !found.is_folder()),
        }
    }

    /// Puts any change to a file since the last look down to its author, and tells whether there was one.
    /// `author_of` is given the file's stat, or its folder's if it is gone.
    pub fn look_at(
        &mut self,
        before: Side,
        tree: &Tree,
        path: &Path,
        author_of: &dyn Fn(&Stat) -> Author,
    ) -> Result<bool> {
        if self.effort > MOST_EFFORT {
            return Ok(false);
        }
        self.effort += EFFORT_OF_A_LOOK;
        let stat_of = |path: &Path| anyhow::Ok(tree.stat(path)?.map(|found| Stat::from(&found)));
        let earlier = match self.files.get(path.as_os_str()) {
            Some(history) => history.stat,
            None => before.snapshot.get(path).map(|entry| entry.stat),
        };
        let stat = stat_of(path)?;
        if is_same(earlier, stat) {
            return Ok(false);
        }
        // It is read before the author is asked for, so that no later write passes for the same author's.
        let text = text_of(on_disk(tree, path)?.as_ref());
        self.effort += text.as_ref().map_or(0, Vec::len);
        let author = match stat.or(stat_of(parent(path))?) {
            Some(stat) => author_of(&stat),
            None => Author::Sandbox,
        };
        // A file that is being saved is missing or empty for a moment.
        if author != Author::Operator && text.as_ref().is_some_and(Vec::is_empty) {
            return Ok(false);
        }
        let original = self.original(before, path);
        let history = self.files.entry(path.into()).or_insert_with(|| History {
            stat: None,
            text: text_of(original.as_ref()),
            least_trusted: Author::Operator,
            operators: LineEdits::default(),
            probably_operators: LineEdits::default(),
        });
        if let Some((old, new)) = history.text.as_ref().zip(text.as_ref()) {
            if author == Author::Operator {
                history.operators.add(old, new);
            }
            if author != Author::Sandbox {
                history.probably_operators.add(old, new);
            }
        }
        history.stat = stat;
        history.text = text;
        history.least_trusted = history.least_trusted.max(author);
        Ok(true)
    }

    /// A file with only the changes of `trusted`, and of whoever is trusted more.
    pub fn with_only<'a>(
        &self,
        trusted: Author,
        before: Side<'a>,
        tree: &'a Tree,
        path: &Path,
    ) -> Result<Option<Version<'a>>> {
        let original = self.original(before, path);
        let Some(history) = self.files.get(path.as_os_str()) else {
            return Ok(original);
        };
        let now = on_disk(tree, path)?;
        let stat = tree.stat(path)?.map(|found| Stat::from(&found));
        if history.least_trusted <= trusted && is_same(history.stat, stat) {
            return Ok(now);
        }
        let edits = match trusted {
            Author::Operator => &history.operators,
            _ => &history.probably_operators,
        };
        let texts = text_of(original.as_ref()).zip(text_of(now.as_ref()));
        let file = original.as_ref().or(now.as_ref()).and_then(Version::file);
        Ok(match texts.zip(file) {
            Some(((old, new), file)) if !edits.is_empty() => {
                Some(Version::of_bytes(edits.clone().keep(&old, &new), file.mode))
            }
            _ => original,
        })
    }
}

fn is_same(one: Option<Stat>, other: Option<Stat>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) => one.is_same(&other),
        _ => one.is_none() && other.is_none(),
    }
}
