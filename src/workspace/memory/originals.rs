//! Copies of what later runs follow in a home, as it stood when a run began.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::digest::Digest;
use crate::staging::{Node, Tree};
use crate::state::files;
use crate::workspace::version::Version;

/// Each is named by its digest.
pub struct Originals(pub PathBuf);

impl Originals {
    fn path_of(&self, node: &Node) -> Option<PathBuf> {
        node.digest().map(|digest| self.0.join(digest.hex()))
    }

    /// Copies a file, unless an earlier run has.
    pub fn keep(&self, home: &Tree, path: &Path, node: &Node) -> Result<()> {
        let Some(file) = home.file(path)?.filter(|_| {
            self.path_of(node)
                .is_some_and(|original| !original.exists())
        }) else {
            return Ok(());
        };
        files::make_private_folder(&self.0)?;
        // It is stored under the digest of what was copied, in case the file has changed meanwhile.
        let copied = Tree::open(&self.0)?.put_file(Path::new("draft"), 0o600, file)?;
        Ok(self.path_of(&copied).map_or(Ok(()), |original| {
            fs::rename(self.0.join("draft"), original)
        })?)
    }

    pub fn keep_only<'a>(&self, in_use: impl Iterator<Item = &'a Node>) -> Result<()> {
        let in_use: Vec<PathBuf> = in_use.filter_map(|node| self.path_of(node)).collect();
        let stored = files::names_in(&self.0)?
            .into_iter()
            .map(|name| self.0.join(name));
        stored
            .filter(|path| !in_use.contains(path))
            .try_for_each(|path| files::remove_tree(&path))
    }

    /// `None` if it is no longer stored, or is damaged.
    pub fn version(&self, node: &Node) -> Option<Version<'static>> {
        match node {
            Node::Link { target } => Some(Version::Link(target.clone())),
            Node::File { digest, mode, .. } => {
                let content = fs::read(self.path_of(node)?).ok()?;
                (Digest::of(&content) == *digest).then(|| Version::of_bytes(content, *mode))
            }
            Node::Folder { .. } | Node::Special => None,
        }
    }
}
