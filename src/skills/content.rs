//! A skill's files, in memory: the bytes that are checked are the bytes that are hashed and stored.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::digest::Digest;
use crate::staging::{Kind, Limits, Manifest, Node, Tree, upper};
use crate::text;

pub const MAIN_FILE: &str = "SKILL.md";
const LIMITS: Limits = Limits {
    entries: 1000,
    bytes: 16 << 20,
    depth: 8,
};
/// What tools leave in a folder that they have used. It is no part of a skill, and is never stored.
const LITTER: [&str; 5] = [".DS_Store", ".git", ".venv", "__pycache__", "node_modules"];

#[derive(Clone, PartialEq)]
pub struct File {
    pub bytes: Vec<u8>,
    pub is_executable: bool,
}

impl File {
    fn mode(&self) -> u32 {
        if self.is_executable { 0o755 } else { 0o644 }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Content {
    /// By path below the skill's folder.
    pub files: BTreeMap<PathBuf, File>,
}

impl Content {
    /// Reads the folder at `folder`. Only regular files may be in it.
    pub fn read(tree: &Tree, folder: &Path) -> Result<Self> {
        let mut content = Self::default();
        let visited = tree.visit(folder, LIMITS, |path, found| {
            let inside = path.strip_prefix(folder)?;
            let shown = text::path(if path == folder { path } else { inside });
            match Kind::of(found) {
                _ if upper::is_whiteout(found)
                    || LITTER.iter().any(|name| inside.ends_with(name)) =>
                {
                    return Ok(false);
                }
                Kind::Folder => {}
                Kind::Link => bail!("{shown} is a symlink"),
                Kind::Special => bail!("{shown} is a device, socket or pipe"),
                Kind::File => {
                    ensure!(
                        path != folder,
                        "it is a file, and a skill is a folder with a {MAIN_FILE}"
                    );
                    let bytes = tree
                        .read(path, found.len())?
                        .with_context(|| format!("{shown} has gone"))?;
                    content.files.insert(
                        inside.into(),
                        File {
                            bytes,
                            is_executable: tree.mode(found) & 0o111 != 0,
                        },
                    );
                }
            }
            Ok(true)
        });
        // The person who reads the reason knows the skill, and not where it was staged.
        let place = text::path(&tree.path().join(folder)).to_string();
        visited.map_err(|error| anyhow::anyhow!(format!("{error:#}").replace(&place, "it")))?;
        Ok(content)
    }

    /// What a sandbox had at `folder`, with `self` under the overlay's upper layer.
    pub fn overlaid(mut self, upper: &Tree, folder: &Path) -> Result<Self> {
        let mut merged = Self::read(upper, folder)?;
        while let Some((path, file)) = self.files.pop_first() {
            if upper::shows_lower(upper, &folder.join(&path))? {
                merged.files.insert(path, file);
            }
        }
        let names: std::collections::BTreeSet<_> = merged
            .files
            .keys()
            .flat_map(|path| path.ancestors())
            .collect();
        ensure!(
            names.len() <= LIMITS.entries,
            "it holds more than the limit of {} files",
            LIMITS.entries
        );
        ensure!(
            merged.size() <= LIMITS.bytes,
            "it holds more than the limit of {} bytes",
            LIMITS.bytes
        );
        Ok(merged)
    }

    pub fn size(&self) -> u64 {
        self.files
            .values()
            .map(|file| file.bytes.len() as u64)
            .sum()
    }

    /// Stands for every path, byte and executable bit.
    pub fn digest(&self) -> Result<Digest> {
        let node = |file: &File| Node::File {
            digest: Digest::of(&file.bytes),
            size: file.bytes.len() as u64,
            mode: file.mode(),
        };
        Manifest(
            self.files
                .iter()
                .map(|(path, file)| (path.into(), node(file)))
                .collect(),
        )
        .digest()
    }

    pub fn write(&self, tree: &Tree) -> Result<()> {
        self.files.iter().try_for_each(|(path, file)| {
            tree.put_file(path, file.mode(), &file.bytes[..]).map(drop)
        })
    }
}
