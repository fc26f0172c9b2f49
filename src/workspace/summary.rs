//! What the operator is told about the workspace.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::checkpoint::{Checkpoint, LARGEST_CHECKPOINT, LARGEST_FILE};
use super::held::{Change, Held};
use super::losses::Losses;
use crate::progress::size;
use crate::state::{Name, RunId, State};
use crate::text::{self, OsText};

pub const MOST_NAMED: usize = 20;
/// A sandbox chooses the paths, and must not be able to make a record too long for the log.
const LONGEST_SHOWN: usize = 600;
pub(super) const NO_CHECKPOINT: &str = "cannot take a checkpoint, so nothing could be undone \
    (free some space in nemogate's state folder, or pass --no-checkpoint for a checkout that you can spare)";

#[derive(Debug, Default, Serialize)]
pub struct Findings {
    /// How many paths have a held change.
    pub held: usize,
    /// The first of them, protected ones foremost.
    pub named: Vec<Listed>,
    pub losses: Losses,
    /// Hidden files that a command read before it failed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub read_hidden: Vec<OsText>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub copies_of_hidden: Vec<OsText>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
}

/// One line in a list of held changes.
#[derive(Debug, Serialize)]
pub struct Listed {
    #[serde(skip)]
    pub root: OsText,
    pub path: OsText,
    pub change: &'static str,
    /// Why it is protected, if it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

impl Listed {
    pub fn of(change: Change) -> Self {
        Self {
            change: change.verb(),
            root: change.root,
            path: change.path,
            reason: change.reason,
            note: None,
        }
    }

    /// What stands after the path.
    pub fn remark(&self) -> String {
        let remark = self.note.as_ref().or(self.reason.as_ref());
        remark
            .map(|remark| format!("({})", text::line(remark)))
            .unwrap_or_default()
    }
}

impl Findings {
    /// Adds what a run holds, and its problems. Paths under `root` are shown relative to it.
    pub(super) fn complete(
        &mut self,
        state: &State,
        run: &RunId,
        root: &Path,
        problems: &BTreeMap<PathBuf, String>,
    ) {
        let changes = Held::of(state, run)
            .and_then(|held| held.map_or(Ok(Vec::new()), |held| held.changes()));
        match changes {
            Ok(changes) => self.add_held(root, changes),
            Err(error) => self.problems.push(format!("{error:#}")),
        }
        self.add_problems(root, problems);
    }

    pub fn add_held(&mut self, root: &Path, changes: Vec<Change>) {
        let last: BTreeMap<PathBuf, Change> = changes
            .into_iter()
            .map(|change| (change.host_path(), change))
            .collect();
        self.add_listing(root, last.into_values().map(Listed::of).collect());
    }

    pub(super) fn add_listing(&mut self, root: &Path, listing: Vec<Listed>) {
        self.held += listing.len();
        let shorten = |listed: Listed| Listed {
            path: if *listed.root == *root {
                shortened(&listed.path)
            } else {
                shortened(&listed.root.join(&listed.path))
            },
            note: listed.note.map(|note| shortened(note.as_ref()).to_string()),
            ..listed
        };
        self.named
            .extend(listing.into_iter().take(MOST_NAMED).map(shorten));
    }

    pub fn add_problems(&mut self, root: &Path, problems: &BTreeMap<PathBuf, String>) {
        let line = |(path, problem): (&PathBuf, &String)| {
            format!("{} {}", shown(root, path), shortened(problem.as_ref()))
        };
        self.problems
            .extend(problems.iter().take(MOST_NAMED).map(line));
    }

    /// One message for each thing to say.
    pub fn messages(&self, name: &Name) -> Vec<String> {
        let problems = self
            .problems
            .iter()
            .map(|problem| format!("look at this before you use the workspace: {problem}"));
        let mut messages: Vec<String> = problems.chain(self.notes.iter().cloned()).collect();
        if let Some(destroyed) = self.losses.describe() {
            messages.push(format!(
                "the run destroyed {destroyed}; to get it back: nemogate undo {name}"
            ));
        }
        if let Some(first) = self.read_hidden.first() {
            let word = text::shell_word(&first.0);
            messages.push(format!(
                "the command read {}, whose secrets are hidden; if it needs them: --reveal {word}",
                listed(&self.read_hidden)
            ));
        }
        if !self.copies_of_hidden.is_empty() {
            let copies = listed(&self.copies_of_hidden);
            messages.push(format!("what was copied from a hidden file into {copies} has placeholders for its secrets; --reveal PATH shows a file"));
        }
        if self.held > 0 {
            messages.push(self.held_message(name));
        }
        messages
    }

    fn held_message(&self, name: &Name) -> String {
        let mut message = format!(
            "holding {} for you to review",
            text::counted(self.held, "change")
        );
        for listed in &self.named {
            message += format!(
                "\n  {:8}{}  {}",
                listed.change,
                listed.path,
                listed.remark()
            )
            .trim_end();
        }
        if self.held > self.named.len() {
            let _ = write!(message, "\n  and {} more", self.held - self.named.len());
        }
        let _ = write!(
            message,
            "\n  see them:    nemogate changes {name} diff\n  then either: nemogate changes {name} apply\n  or:          nemogate changes {name} discard"
        );
        message
    }
}

pub(super) fn tell_of_too_large(checkpoint: &Checkpoint) {
    if !checkpoint.newly_too_large.is_empty() {
        let paths: Vec<OsText> = checkpoint
            .newly_too_large
            .iter()
            .map(|path| shortened(path))
            .collect();
        text::say(format_args!(
            "`undo` cannot bring back {}: a checkpoint takes files of up to {}, and {} in all",
            listed(&paths),
            size(LARGEST_FILE),
            size(LARGEST_CHECKPOINT)
        ));
    }
}

/// The first few, and how many more there are.
pub fn listed(paths: &[OsText]) -> String {
    let first: Vec<String> = paths.iter().take(3).map(OsText::to_string).collect();
    match paths.len() - first.len() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

fn shown(root: &Path, path: &Path) -> OsText {
    shortened(super::area::below(root, path).unwrap_or(path))
}

pub fn shortened(path: &Path) -> OsText {
    let text = path.as_os_str().as_bytes();
    let ends = || {
        [
            &text[..LONGEST_SHOWN / 2],
            b"...",
            &text[text.len() - LONGEST_SHOWN / 2..],
        ]
        .concat()
    };
    OsString::from_vec(if text.len() > LONGEST_SHOWN {
        ends()
    } else {
        text.into()
    })
    .into()
}

pub(super) fn is_full_disk(error: &anyhow::Error) -> bool {
    let codes = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>()?.raw_os_error());
    codes
        .into_iter()
        .any(|code| matches!(code, libc::ENOSPC | libc::EDQUOT))
}
