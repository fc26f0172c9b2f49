//! One version of a path, wherever its content is.

use std::fs::{File, FileTimes};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail};

use super::blocks;
use super::checkpoint::{Blob, Pack};
use super::snapshot::{Content, Difference, Snapshot, Stat};
use crate::staging::{Kind, Tree, diff};
use crate::text::OsText;

#[derive(Clone)]
pub enum Version<'a> {
    File(FileVersion<'a>),
    Link(OsText),
    Folder { mode: u32 },
}

#[derive(Clone)]
pub struct FileVersion<'a> {
    pub data: Data<'a>,
    pub size: u64,
    pub mode: u32,
    /// With `None`, it is the time of writing.
    pub modified: Option<i64>,
}

#[derive(Clone)]
pub enum Data<'a> {
    Stored(&'a Pack, Blob),
    OnDisk(&'a Tree, PathBuf),
    Bytes(Vec<u8>),
    /// No checkpoint covers it.
    Unknown,
}

impl<'a> Version<'a> {
    /// `None` if there is nothing at the path, or a socket or pipe.
    pub fn on_disk(tree: &'a Tree, path: &Path) -> Result<Option<Self>> {
        let Some(found) = tree.stat(path)? else {
            return Ok(None);
        };
        let mode = tree.mode(&found);
        Ok(match Kind::of(&found) {
            Kind::File => Some(Self::File(FileVersion {
                data: Data::OnDisk(tree, path.into()),
                size: found.len(),
                mode,
                modified: Some(Stat::from(&found).modified),
            })),
            Kind::Link => tree.link_target(path)?.map(Self::Link),
            Kind::Folder => Some(Self::Folder { mode }),
            Kind::Special => None,
        })
    }

    pub fn of_bytes(bytes: Vec<u8>, mode: u32) -> Self {
        Self::File(FileVersion {
            size: bytes.len() as u64,
            data: Data::Bytes(bytes),
            mode,
            modified: None,
        })
    }

    pub fn file(&self) -> Option<&FileVersion<'a>> {
        if let Self::File(file) = self {
            Some(file)
        } else {
            None
        }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }

    pub fn is_known(&self) -> bool {
        self.file()
            .is_none_or(|file| !matches!(file.data, Data::Unknown))
    }

    pub fn dated(mut self, modified: Option<i64>) -> Self {
        if let Self::File(file) = &mut self {
            file.modified = modified;
        }
        self
    }

    /// The content of a file that has at most `limit` bytes, and can be read.
    pub fn read(&self, limit: u64) -> Option<Vec<u8>> {
        match &self.file().filter(|file| file.size <= limit)?.data {
            Data::Stored(pack, blob) => pack.read_file(*blob).ok(),
            Data::OnDisk(tree, path) => tree.read(path, limit).ok()?,
            Data::Bytes(bytes) => Some(bytes.clone()),
            Data::Unknown => None,
        }
    }

    /// Whether type, mode and content are known to be the same.
    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File(one), Self::File(other)) => {
                one.mode == other.mode && one.has_same_content(other)
            }
            (Self::Link(one), Self::Link(other)) => one == other,
            (Self::Folder { mode }, Self::Folder { mode: other }) => mode == other,
            _ => false,
        }
    }

    /// Makes it at a path that is free, in a folder that exists. A folder stays open to its owner.
    pub fn create(&self, tree: &Tree, path: &Path) -> Result<()> {
        match self {
            Self::File(file) => file
                .write(&tree.create_file(path, file.mode)?)
                .with_context(|| tree.cannot("write", path)),
            Self::Link(target) => tree.put_link(path, target),
            Self::Folder { mode } => {
                tree.make_folders(path)?;
                tree.set_mode(path, mode | 0o700)
            }
        }
    }

    /// Puts it at a path in one step, in place of any file or link.
    pub fn put(&self, tree: &Tree, path: &Path) -> Result<()> {
        match self {
            Self::File(file) => tree.put_with(path, file.mode, |draft| file.write(draft)),
            _ => self.create(tree, path),
        }
    }

    pub fn shown(version: Option<&Self>) -> diff::Version {
        match version {
            None => diff::Version::default(),
            Some(Self::Link(target)) => diff::Version::link(target),
            Some(Self::Folder { mode }) => diff::Version::folder(*mode),
            Some(whole @ Self::File(file)) => {
                diff::Version::file(file.mode, file.size, whole.read(diff::LARGEST_SHOWN))
            }
        }
    }
}

impl FileVersion<'_> {
    /// Writes the content and the time into an empty file.
    pub fn write(&self, mut file: &File) -> Result<()> {
        match &self.data {
            Data::Stored(pack, blob) => {
                let size =
                    pack.each_block(*blob, |offset, block| file.write_all_at(block, offset))?;
                file.set_len(size)?;
            }
            Data::OnDisk(tree, path) => {
                blocks::copy(&tree.file(path)?.context("it has gone")?, file)?
            }
            Data::Bytes(bytes) => file.write_all(bytes)?,
            Data::Unknown => bail!("no checkpoint has its content"),
        }
        if let Some(modified) = self.modified {
            let modified = UNIX_EPOCH + Duration::from_nanos(modified.max(0) as u64);
            file.set_times(FileTimes::new().set_modified(modified))?;
        }
        Ok(())
    }

    pub fn has_same_content(&self, other: &Self) -> bool {
        if self.size != other.size {
            return false;
        }
        match (&self.data, &other.data) {
            (Data::Bytes(bytes), _) => {
                Version::File(other.clone()).read(self.size).as_ref() == Some(bytes)
            }
            (_, Data::Bytes(_)) => other.has_same_content(self),
            _ => self.hash().is_some_and(|hash| Some(hash) == other.hash()),
        }
    }

    fn hash(&self) -> Option<blocks::Hash> {
        match &self.data {
            Data::Stored(_, blob) => Some(blob.hash),
            Data::OnDisk(tree, path) => blocks::hash(&tree.file(path).ok()??).ok(),
            Data::Bytes(_) | Data::Unknown => None,
        }
    }
}

pub fn are_same(one: Option<&Version>, other: Option<&Version>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) => one.is_same(other),
        (one, other) => one.is_none() && other.is_none(),
    }
}

/// A snapshot, with the places where its content is.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub snapshot: &'a Snapshot,
    pub pack: &'a Pack,
    /// The folder itself, if the snapshot is of the present.
    pub tree: Option<&'a Tree>,
}

impl<'a> Side<'a> {
    pub fn past(snapshot: &'a Snapshot, pack: &'a Pack) -> Self {
        Self {
            snapshot,
            pack,
            tree: None,
        }
    }

    pub fn present(snapshot: &'a Snapshot, pack: &'a Pack, tree: &'a Tree) -> Self {
        Self {
            snapshot,
            pack,
            tree: Some(tree),
        }
    }

    /// `None` if there is nothing at the path, or a socket or pipe.
    pub fn version(&self, path: &Path) -> Option<Version<'a>> {
        let entry = self.snapshot.get(path)?;
        let data = match (&entry.content, self.tree) {
            (Content::None, _) => {
                return Some(Version::Folder {
                    mode: self.snapshot.folder(path)?.stat.permissions(),
                });
            }
            (Content::Link(target), _) => return Some(Version::Link(target.clone())),
            (Content::Stored(blob), _) => Data::Stored(self.pack, *blob),
            (_, Some(tree)) => Data::OnDisk(tree, path.into()),
            (_, None) => Data::Unknown,
        };
        let Stat { size, modified, .. } = entry.stat;
        Some(Version::File(FileVersion {
            data,
            size,
            mode: entry.stat.permissions(),
            modified: Some(modified),
        }))
    }

    pub fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        self.version(path)?.read(limit)
    }

    /// Where `new` differs from this side, sorted by path.
    pub fn changes_to(&self, new: &Side<'a>) -> Vec<Difference<'a>> {
        let mut differences = self.snapshot.differences(new.snapshot);
        differences.retain(|found| {
            !are_same(
                self.version(&found.path).as_ref(),
                new.version(&found.path).as_ref(),
            )
        });
        differences
    }
}
