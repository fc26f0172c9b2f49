//! How a folder stood at one moment: every name in it, and where each file's content is stored.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::sys::stat::FileStat;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::checkpoint::Blob;
use crate::staging::{Kind, changed_at};
use crate::text::OsText;

const SECOND: i64 = 1_000_000_000;

/// Times are in nanoseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub mode: u32,
    pub owner: u32,
    pub group: u32,
    pub inode: u64,
    pub links: u64,
    pub size: u64,
    /// What it takes on disk, which for a sparse file is less than its size.
    pub allocated: u64,
    pub modified: i64,
    /// No process can set this one.
    pub changed: i64,
}

impl From<&Metadata> for Stat {
    fn from(found: &Metadata) -> Self {
        Self {
            mode: found.mode(),
            owner: found.uid(),
            group: found.gid(),
            inode: found.ino(),
            links: found.nlink(),
            size: found.size(),
            allocated: found.blocks() * 512,
            modified: found
                .mtime()
                .saturating_mul(SECOND)
                .saturating_add(found.mtime_nsec()),
            changed: changed_at(found),
        }
    }
}

impl From<FileStat> for Stat {
    #[allow(
        clippy::useless_conversion,
        reason = "the width of st_nlink depends on the processor"
    )]
    fn from(found: FileStat) -> Self {
        Self {
            mode: found.st_mode,
            owner: found.st_uid,
            group: found.st_gid,
            inode: found.st_ino,
            links: found.st_nlink.into(),
            size: found.st_size as u64,
            allocated: found.st_blocks as u64 * 512,
            modified: found
                .st_mtime
                .saturating_mul(SECOND)
                .saturating_add(found.st_mtime_nsec),
            changed: found
                .st_ctime
                .saturating_mul(SECOND)
                .saturating_add(found.st_ctime_nsec),
        }
    }
}

impl Stat {
    pub fn kind(&self) -> Kind {
        Kind::of_mode(self.mode)
    }

    /// Without setuid, setgid and sticky.
    pub fn permissions(&self) -> u32 {
        self.mode & 0o777
    }

    /// How much there is to read.
    pub fn data_size(&self) -> u64 {
        self.size.min(self.allocated.max(4096))
    }

    /// Blocks are allocated some time after a write, with no change to the file.
    pub fn is_same(&self, other: &Self) -> bool {
        *self
            == Self {
                allocated: self.allocated,
                ..*other
            }
    }

    /// Whether a write after `now` could leave the same times. Some filesystems keep only even seconds.
    pub fn is_racy(&self, now: i64) -> bool {
        let granularity = if self.changed % SECOND == 0 {
            2 * SECOND
        } else {
            0
        };
        self.changed.saturating_add(granularity) >= now
    }
}

/// No file has yet been stamped with a later time.
pub fn exact_now() -> i64 {
    clock_gettime(ClockId::CLOCK_REALTIME)
        .map_or(i64::MAX, |now| Duration::from(now).as_nanos() as i64)
}

/// No file will be stamped with an earlier time. It lags the true time by up to a tick.
pub fn now() -> i64 {
    clock_gettime(ClockId::CLOCK_REALTIME_COARSE)
        .map_or(0, |now| Duration::from(now).as_nanos() as i64)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub name: OsText,
    /// Of a folder, this has only the type. The rest is in its own [`Folder`].
    pub stat: Stat,
    pub is_racy: bool,
    pub content: Content,
    pub finding: Finding,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    /// A folder, socket or pipe.
    None,
    Link(OsText),
    /// A file that is new or changed, and that no checkpoint has looked at yet.
    Unread,
    Stored(Blob),
    /// A dependency, a build's output, or large and ignored.
    LeftOut,
    TooLarge,
}

/// What reading a file has shown.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Finding {
    NotExamined,
    Nothing,
    /// It has the name of a key, and holds only certificates or public keys.
    Public,
    Token,
    /// It is a copy of a hidden file.
    Placeholder,
}

impl Entry {
    pub fn kind(&self) -> Kind {
        self.stat.kind()
    }

    pub fn blob(&self) -> Option<Blob> {
        if let Content::Stored(blob) = self.content {
            Some(blob)
        } else {
            None
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Folder {
    pub stat: Stat,
    pub is_racy: bool,
    /// Sorted by name.
    pub entries: Vec<Entry>,
    /// Where this is stored, once it is.
    #[serde(skip)]
    pub blob: OnceLock<Blob>,
}

/// A copy is made to be changed, so it is not the one that is stored.
impl Clone for Folder {
    fn clone(&self) -> Self {
        Self {
            entries: self.entries.clone(),
            blob: OnceLock::new(),
            ..*self
        }
    }
}

impl Folder {
    pub fn position(&self, name: &OsStr) -> Result<usize, usize> {
        self.entries
            .binary_search_by(|entry| entry.name.0.as_os_str().cmp(name))
    }

    pub fn get(&self, name: impl AsRef<OsStr>) -> Option<&Entry> {
        self.position(name.as_ref())
            .ok()
            .map(|at| &self.entries[at])
    }
}

/// Flat, so that no depth is too much for it. A folder sorts before all that is in it, and the root's path
/// is empty. Snapshots share the folders in which they agree.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub folders: BTreeMap<OsText, Arc<Folder>>,
}

/// A path at which two snapshots may differ.
pub struct Difference<'a> {
    pub path: PathBuf,
    pub old: Option<&'a Entry>,
    pub new: Option<&'a Entry>,
}

impl Snapshot {
    pub fn folder(&self, path: &Path) -> Option<&Arc<Folder>> {
        self.folders.get(path.as_os_str())
    }

    pub fn get(&self, path: &Path) -> Option<&Entry> {
        self.folder(path.parent()?)?.get(path.file_name()?)
    }

    pub fn get_mut(&mut self, path: &Path) -> Option<&mut Entry> {
        let folder = self.folders.get_mut(path.parent()?.as_os_str())?;
        let at = folder.position(path.file_name()?).ok()?;
        Some(&mut Arc::make_mut(folder).entries[at])
    }

    /// The folder at `path`, and all below it.
    pub fn folders_from<'a>(
        &'a self,
        path: &'a Path,
    ) -> impl Iterator<Item = (&'a OsText, &'a Arc<Folder>)> {
        under(&self.folders, path)
    }

    /// Every entry, with the folder that holds it.
    pub fn entries(&self) -> impl Iterator<Item = (&Path, &Entry)> {
        self.folders
            .iter()
            .flat_map(|(path, folder)| folder.entries.iter().map(move |entry| (&**path, entry)))
    }

    /// The same folders with only some of their entries. A scan takes nothing over from it unexamined.
    pub fn only(&self, is_kept: impl Fn(&Entry) -> bool) -> Self {
        let reduce = |folder: &Folder| Folder {
            is_racy: true,
            entries: folder
                .entries
                .iter()
                .filter(|entry| is_kept(entry))
                .cloned()
                .collect(),
            ..Folder::default()
        };
        Self {
            folders: self
                .folders
                .iter()
                .map(|(path, folder)| (path.clone(), Arc::new(reduce(folder))))
                .collect(),
        }
    }

    /// Whether the two are known to be the same, without a look at any entry.
    pub fn is_shared_with(&self, other: &Self) -> bool {
        let mut pairs = self.folders.iter().zip(&other.folders);
        self.folders.len() == other.folders.len()
            && pairs.all(|(own, other)| own.0 == other.0 && is_shared(own.1, other.1))
    }

    /// Sorted by path. A file whose content is not stored on both sides may be the same after all.
    pub fn differences<'a>(&'a self, new: &'a Self) -> Vec<Difference<'a>> {
        let mut found = Vec::new();
        let added = new
            .folders
            .keys()
            .filter(|path| !self.folders.contains_key(*path));
        for path in self.folders.keys().chain(added) {
            let old_folder = self.folders.get(path);
            let new_folder = new.folders.get(path);
            if let Some((old_folder, new_folder)) = old_folder.zip(new_folder) {
                if is_shared(old_folder, new_folder) {
                    continue;
                }
                if old_folder.stat.permissions() != new_folder.stat.permissions()
                    && path.parent().is_some()
                {
                    found.push(Difference {
                        path: path.to_path_buf(),
                        old: self.get(path),
                        new: new.get(path),
                    });
                }
            }
            for old in old_folder.iter().flat_map(|folder| &folder.entries) {
                let new = new_folder.and_then(|folder| folder.get(&old.name.0));
                if new.is_none_or(|new| !is_same(old, new)) {
                    found.push(Difference {
                        path: path.join(&old.name),
                        old: Some(old),
                        new,
                    });
                }
            }
            for new in new_folder.iter().flat_map(|folder| &folder.entries) {
                if old_folder.is_none_or(|folder| folder.get(&new.name.0).is_none()) {
                    found.push(Difference {
                        path: path.join(&new.name),
                        old: None,
                        new: Some(new),
                    });
                }
            }
        }
        found.sort_unstable_by(|one, other| one.path.cmp(&other.path));
        found
    }
}

/// What a map has at `path`, and below it.
pub fn under<'a, T>(
    map: &'a BTreeMap<OsText, T>,
    path: &'a Path,
) -> impl Iterator<Item = (&'a OsText, &'a T)> {
    // With its slash at the end, unless it is the root.
    let inside = OsText::from(path.join(""));
    let is_root = inside.0.is_empty();
    let below = map
        .range(inside..)
        .take_while(move |(key, _)| key.starts_with(path));
    map.get_key_value(path.as_os_str())
        .filter(|_| !is_root)
        .into_iter()
        .chain(below)
}

fn is_shared(one: &Arc<Folder>, other: &Arc<Folder>) -> bool {
    Arc::ptr_eq(one, other)
        || one
            .blob
            .get()
            .is_some_and(|blob| Some(blob) == other.blob.get())
}

fn is_same(old: &Entry, new: &Entry) -> bool {
    old.stat.mode == new.stat.mode
        && match (&old.content, &new.content) {
            (Content::Stored(old), Content::Stored(new)) => old.hash == new.hash,
            (Content::Stored(_), Content::Unread) => false,
            (Content::None | Content::Link(_), _) => old.content == new.content,
            _ => old.stat.is_same(&new.stat),
        }
}
