//! A description of a whole folder, whose digest stands for its exact content.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Node, Tree};
use crate::digest::Digest;
use crate::text::{self, OsText};

/// How much a folder may hold. Each is checked before the work that it bounds.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub entries: usize,
    pub bytes: u64,
    pub depth: usize,
}

impl Limits {
    pub const NONE: Self = Self {
        entries: usize::MAX,
        bytes: u64::MAX,
        depth: usize::MAX,
    };
}

/// Nodes by path. A folder sorts before what is in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Vec<(OsText, Node)>", from = "Vec<(OsText, Node)>")]
pub struct Manifest(pub BTreeMap<OsText, Node>);

impl Manifest {
    pub fn digest(&self) -> Result<Digest> {
        Ok(Digest::of(serde_json::to_vec(
            &self.0.iter().collect::<Vec<_>>(),
        )?))
    }

    pub fn bytes(&self) -> u64 {
        self.0.values().map(Node::size).sum()
    }
}

// Paths need not be UTF-8, so they cannot be the keys of a JSON object.
impl From<Vec<(OsText, Node)>> for Manifest {
    fn from(nodes: Vec<(OsText, Node)>) -> Self {
        Self(nodes.into_iter().collect())
    }
}

impl From<Manifest> for Vec<(OsText, Node)> {
    fn from(manifest: Manifest) -> Self {
        manifest.0.into_iter().collect()
    }
}

impl Tree {
    /// Shows `visit` what is at `start` and below it, in sorted order, a folder before its content.
    /// It skips the content of a folder for which `visit` gives false.
    pub fn visit(
        &self,
        start: &Path,
        limits: Limits,
        mut visit: impl FnMut(&Path, &std::fs::Metadata) -> Result<bool>,
    ) -> Result<()> {
        let (mut pending, mut entries, mut bytes) = (vec![(start.to_owned(), 0)], 0, 0u64);
        let whole = text::path(&self.path().join(start));
        while let Some((path, depth)) = pending.pop() {
            let Some(metadata) = self.stat(&path)? else {
                continue;
            };
            bytes = bytes.saturating_add(if metadata.is_file() {
                metadata.len()
            } else {
                0
            });
            ensure!(
                bytes <= limits.bytes,
                "{whole} holds more than the limit of {} bytes",
                limits.bytes
            );
            ensure!(
                depth <= limits.depth,
                "{whole} is nested deeper than the limit of {}",
                limits.depth
            );
            let is_root = path.as_os_str().is_empty();
            if (is_root || visit(&path, &metadata)?) && metadata.is_dir() {
                let names = self.list(&path)?;
                entries += names.len();
                ensure!(
                    entries <= limits.entries,
                    "{whole} holds more than the limit of {} files",
                    limits.entries
                );
                pending.extend(
                    names
                        .into_iter()
                        .rev()
                        .map(|(name, _)| (path.join(name), depth + 1)),
                );
            }
        }
        Ok(())
    }

    /// Describes what is at `start` and below it.
    pub fn scan(&self, start: &Path, limits: Limits) -> Result<Manifest> {
        self.describe(start, limits, |path| self.node(path))
    }

    /// Copies what is at `start` and below it to the same paths in `frozen`, a folder of our own.
    /// The manifest describes the copy, so it holds even if the source changes meanwhile.
    pub fn freeze(&self, start: &Path, limits: Limits, frozen: &Tree) -> Result<Manifest> {
        self.describe(start, limits, |path| frozen.copy_from(self, path, path))
    }

    fn describe(
        &self,
        start: &Path,
        limits: Limits,
        node: impl Fn(&Path) -> Result<Option<Node>>,
    ) -> Result<Manifest> {
        let mut manifest = Manifest::default();
        self.visit(start, limits, |path, _| {
            manifest
                .0
                .extend(node(path)?.map(|node| (path.into(), node)));
            Ok(true)
        })?;
        Ok(manifest)
    }
}
