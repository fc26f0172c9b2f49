//! How an area stood when the run began. It goes in the log, so that the check can outlive a crash.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::shelf::Shelf;
use crate::digest::Digest;
use crate::plan::git::{LARGEST_FILE, risk};
use crate::plan::guard::{Area, Found, Role, Shield, open_part};
use crate::staging::{Node, Tree, changed_at};
use crate::state::State;
use crate::text::OsText;

/// For one area's known files. It keeps the record within the log's limit; the rest is judged by change time.
const MOST_RECORDED_BYTES: usize = 400 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub struct Baseline {
    pub area: Area,
    /// By the clock that stamps files, which may lag the true time but never leads a later stamp.
    started: i64,
    /// A protected file that is not in `known`, and not in a package, is new.
    pub is_complete: bool,
    pub is_large: bool,
    /// What each of the area's shields was mounted on.
    shielded: Vec<Option<Identity>>,
    pub known: Vec<(OsText, Known)>,
    pub secret_inodes: BTreeSet<u64>,
    /// Under review, git's index as it was. git replaces that file, and never rewrites it.
    #[serde(skip)]
    pub first_index: Option<File>,
}

/// A protected file as the operator has accepted it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Known {
    pub node: Node,
    pub role: Role,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub git_dir: Option<OsText>,
    /// The risky entries of a git configuration, which may hold tokens and so are kept as digests.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub risks: Vec<Digest>,
}

impl Known {
    pub fn read(
        tree: &Tree,
        path: &Path,
        role: Role,
        git_dir: Option<&Path>,
    ) -> Result<Option<Self>> {
        let Some(node) = tree.node(path)?.filter(|node| !node.is_folder()) else {
            return Ok(None);
        };
        let is_config = role == Role::GitConfig && node.size() <= LARGEST_FILE;
        let text = if is_config {
            tree.read(path, LARGEST_FILE)?
        } else {
            None
        };
        let risks = text
            .iter()
            .flat_map(|text| risk::risks(text, |_| false))
            .map(|risk| risk.digest)
            .collect();
        Ok(Some(Self {
            node,
            role,
            git_dir: git_dir.map(Into::into),
            risks,
        }))
    }
}

/// An inode's number is soon used again, so its birth time goes with it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Identity {
    inode: u64,
    born: Option<SystemTime>,
}

impl Identity {
    /// A file with a second name can be written through that, whatever covers the first.
    fn of(tree: &Tree, path: &Path) -> Option<Self> {
        let found = tree
            .stat(path)
            .ok()?
            .filter(|found| found.is_dir() || found.nlink() == 1)?;
        Some(Self {
            inode: found.ino(),
            born: found.created().ok(),
        })
    }
}

impl Baseline {
    /// Stores nothing unless the workspace has a protected file or a secret that no earlier run saw.
    pub fn take(state: &State, mut area: Area, started: i64) -> Result<Self> {
        let root = area.root.clone();
        let (tree, shelf) = (Tree::open_resolved(&root)?, Shelf::of(state, &root));
        let (survey, secrets) = (
            std::mem::take(&mut area.survey),
            std::mem::take(&mut area.secrets),
        );
        let earlier = std::mem::take(&mut area.memory);
        let is_first = survey.is_large && !earlier.is_surveyed;
        if is_first || secrets != earlier.hidden {
            shelf.update_memory(|memory| {
                memory.is_surveyed |= is_first;
                memory.is_huge |= is_first && !survey.is_complete;
                memory
                    .sites
                    .extend(survey.sites.iter().filter(|_| is_first).cloned());
                memory.hidden.clone_from(&secrets);
            })?;
        }
        let mut baseline = Self {
            started,
            is_complete: survey.is_complete,
            is_large: survey.is_large,
            shielded: area
                .shields
                .iter()
                .map(|shield| Identity::of(&tree, &shield.path))
                .collect(),
            known: Vec::new(),
            first_index: area
                .index
                .as_ref()
                .filter(|_| area.review.is_some())
                .and_then(|index| tree.file(index).ok()?),
            secret_inodes: secrets
                .iter()
                .filter_map(|path| Some(tree.stat(path).ok()??.ino()))
                .collect(),
            area,
        };
        if baseline.is_live() {
            baseline.learn(&tree, &shelf, &survey.protected)?;
        }
        Ok(baseline)
    }

    fn learn(&mut self, tree: &Tree, shelf: &Shelf, protected: &[Found]) -> Result<()> {
        let in_shielded_folder = |path: &Path| {
            self.area
                .shields
                .iter()
                .any(|shield| *shield.path != *path && covers(shield, path))
        };
        let mut recorded = 0;
        for found in protected
            .iter()
            .filter(|found| !in_shielded_folder(&found.path))
        {
            // For a file that we cannot read, its change time decides.
            let Ok(known) = Known::read(tree, &found.path, found.role, found.git_dir.as_deref())
            else {
                self.is_complete = false;
                continue;
            };
            let Some(entry) = known.map(|known| (OsText::from(&found.path), known)) else {
                continue;
            };
            recorded += serde_json::to_vec(&entry)?.len();
            if recorded > MOST_RECORDED_BYTES {
                self.is_complete = false;
                break;
            }
            shelf.keep_original(tree, &found.path, &entry.1)?;
            self.known.push(entry);
        }
        Ok(())
    }

    /// The sandbox writes the host's own folder.
    pub fn is_live(&self) -> bool {
        !self.area.is_read_only && self.area.review.is_none()
    }

    pub fn started(&self) -> i64 {
        self.started
    }

    pub fn is_fresh(&self, metadata: &Metadata) -> bool {
        changed_since(metadata, self.started)
    }

    /// The shields that still cover what they were mounted on. Under them, only the host has written.
    pub fn intact_shields(&self, tree: &Tree) -> Vec<&Shield> {
        let shields = self.area.shields.iter().zip(&self.shielded);
        shields
            .filter(|(shield, then)| then.is_some() && Identity::of(tree, &shield.path) == **then)
            .map(|(shield, _)| shield)
            .collect()
    }

    pub fn as_it_began(&self) -> BTreeMap<OsText, Option<Known>> {
        self.known
            .iter()
            .map(|(path, known)| (path.clone(), Some(known.clone())))
            .collect()
    }

    /// `known`, with what was decided since the run began by the operator or by an older run.
    pub fn accepted(&self, shelf: &Shelf) -> Result<BTreeMap<OsText, Option<Known>>> {
        let mut accepted = self.as_it_began();
        let since = shelf
            .rulings()?
            .into_iter()
            .filter(|ruling| ruling.at >= self.started && ruling.by <= self.started);
        accepted.extend(since.map(|ruling| (ruling.path, ruling.known)));
        Ok(accepted)
    }
}

/// Allows for file systems that keep whole, or even, seconds.
pub fn changed_since(metadata: &Metadata, time: i64) -> bool {
    changed_at(metadata).saturating_add(if metadata.ctime_nsec() == 0 {
        2_000_000_000
    } else {
        0
    }) >= time
}

pub fn covers(shield: &Shield, path: &Path) -> bool {
    let is_open = open_part(&shield.path, &shield.cover).is_some_and(|open| path.starts_with(open));
    path.starts_with(&shield.path) && !is_open
}
