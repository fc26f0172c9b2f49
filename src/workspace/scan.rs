//! The one walk through a folder. It reads no file, and lists only the folders that have changed.

use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;

use super::area::{Area, parent};
use super::snapshot::{self, Content, Entry, Finding, Folder, Snapshot, Stat};
use crate::parallel;
use crate::staging::{Kind, Listing, Tree};
use crate::state::files;

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Finds new and removed names, and takes the files of an unchanged folder to be unchanged.
    Names,
    /// Examines every file but git's loose objects, which never change unless they are damaged.
    Files,
    Everything,
}

pub struct Scan<'a> {
    pub tree: &'a Tree,
    pub area: &'a Area,
    pub depth: Depth,
    /// Is shown each folder before it is read. An error ends the scan.
    pub on_folder: &'a (dyn Fn(&Path, &Listing) -> Result<()> + Sync),
}

impl<'a> Scan<'a> {
    pub fn new(tree: &'a Tree, area: &'a Area, depth: Depth) -> Self {
        Self {
            tree,
            area,
            depth,
            on_folder: &|_, _| Ok(()),
        }
    }

    /// What is unchanged since `previous` is taken over from it, with its stored content.
    pub fn all(&self, previous: &Snapshot) -> Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        self.walk(PathBuf::new(), previous, &mut snapshot)?;
        Ok(snapshot)
    }

    /// Brings one path up to date. Gives the folders in which something has changed.
    pub fn update(&self, snapshot: &mut Snapshot, path: &Path) -> Result<Vec<PathBuf>> {
        let folder = parent(path);
        let (Some(name), Some(listing)) = (path.file_name(), self.tree.folder(folder)?) else {
            return Ok(Vec::new());
        };
        let Some(known) = snapshot.folders.get_mut(folder.as_os_str()) else {
            return Ok(Vec::new());
        };
        let entry = self.entry(folder, &listing, name, None, snapshot::now())?;
        let is_folder = entry
            .as_ref()
            .is_some_and(|entry| entry.kind() == Kind::Folder);
        let position = known.position(name);
        let entries = &mut Arc::make_mut(known).entries;
        match (position, entry) {
            (Ok(at), Some(entry)) => entries[at] = entry,
            (Ok(at), None) => drop(entries.remove(at)),
            (Err(at), Some(entry)) => entries.insert(at, entry),
            (Err(_), None) => {}
        }
        let below: Vec<_> = snapshot
            .folders_from(path)
            .map(|(path, _)| path.clone())
            .collect();
        let previous = Snapshot {
            folders: below
                .iter()
                .filter_map(|path| snapshot.folders.remove_entry(path))
                .collect(),
        };
        if is_folder {
            self.walk(path.into(), &previous, snapshot)?;
        }
        let below = snapshot
            .folders_from(path)
            .map(|(path, _)| path.to_path_buf());
        Ok(below.chain([folder.into()]).collect())
    }

    fn walk(&self, start: PathBuf, previous: &Snapshot, snapshot: &mut Snapshot) -> Result<()> {
        let now = snapshot::now();
        let mut level = vec![start];
        while !level.is_empty() {
            let calls = |path: &PathBuf| {
                previous
                    .folder(path)
                    .map_or(30, |folder| 3 + folder.entries.len())
            };
            let calls = level.iter().take(200).map(calls).sum();
            let is_alone = level.len() == 1;
            let read = parallel::map(&level, calls, |path| {
                self.folder(path, previous.folder(path), is_alone, now)
            });
            let mut deeper = Vec::new();
            for (path, folder) in level.into_iter().zip(read) {
                let folder = folder?;
                let inner = folder
                    .entries
                    .iter()
                    .filter(|entry| entry.kind() == Kind::Folder);
                deeper.extend(inner.map(|entry| path.join(&entry.name)));
                snapshot.folders.insert(path.into(), folder);
            }
            level = deeper;
        }
        Ok(())
    }

    /// A folder that `is_alone` on its level has every core to itself.
    fn folder(
        &self,
        path: &Path,
        previous: Option<&Arc<Folder>>,
        is_alone: bool,
        now: i64,
    ) -> Result<Arc<Folder>> {
        let listing = match self.tree.folder(path) {
            Ok(Some(listing)) => listing,
            Ok(None) => return Ok(Arc::default()),
            // Another user's closed folder is as closed to the sandbox, and no program opens so long a path.
            Err(error) if is_out_of_reach(&error) => return Ok(Arc::default()),
            Err(error) => return Err(error),
        };
        (self.on_folder)(path, &listing)?;
        let metadata = listing.metadata()?;
        let stat = Stat {
            mode: (Stat::from(&metadata).mode & !0o777) | self.tree.mode(&metadata),
            ..Stat::from(&metadata)
        };
        let with_same_names =
            previous.filter(|previous| !previous.is_racy && previous.stat.is_same(&stat));
        let calls = |count: usize| if is_alone { count } else { 0 };
        let entries = if let Some(previous) = with_same_names {
            let is_unchanged = |entry: &Entry| self.is_unchanged(path, &listing, entry);
            let examined = match self.depth {
                Depth::Names => 0,
                // A local clone links them all, so one stands for the rest.
                Depth::Files if holds_loose_objects(path) => previous.entries.len().min(1),
                _ => previous.entries.len(),
            };
            if !parallel::map(&previous.entries[..examined], calls(examined), is_unchanged)
                .contains(&false)
            {
                return Ok(previous.clone());
            }
            let refresh =
                |entry: &Entry| self.entry(path, &listing, &entry.name.0, Some(entry), now);
            parallel::map(&previous.entries, calls(previous.entries.len()), refresh)
        } else {
            // A folder that has been removed since it was opened cannot be listed.
            let names = files::if_present(names_in(&listing))
                .map(Option::unwrap_or_default)
                .with_context(|| self.tree.cannot("list", path))?;
            let describe = |name: &OsString| {
                let earlier = previous.and_then(|previous| previous.get(name));
                self.entry(path, &listing, name, earlier, now)
            };
            parallel::map(&names, calls(names.len()), describe)
        };
        let entries = entries
            .into_iter()
            .filter_map(Result::transpose)
            .collect::<Result<_>>()?;
        // A later scan may leave out less, and must then find the names that this one dropped.
        let left_out = self.area.hidden.iter().chain(&self.area.foreign);
        let is_partial = left_out
            .into_iter()
            .any(|left_out| parent(left_out) == path);
        Ok(Arc::new(Folder {
            stat,
            is_racy: stat.is_racy(now) || is_partial,
            entries,
            ..Folder::default()
        }))
    }

    fn is_unchanged(&self, folder: &Path, listing: &Listing, entry: &Entry) -> bool {
        if self.leaves_out(folder, &entry.name.0) {
            return false;
        }
        let stat = || fstatat(listing, &*entry.name.0, AtFlags::AT_SYMLINK_NOFOLLOW);
        entry.kind() == Kind::Folder
            || (!entry.is_racy && stat().is_ok_and(|now| entry.stat.is_same(&now.into())))
    }

    fn leaves_out(&self, folder: &Path, name: &OsStr) -> bool {
        let mut left_out = self.area.hidden.iter().chain(&self.area.foreign);
        left_out.any(|path| {
            path.0.as_encoded_bytes().ends_with(name.as_encoded_bytes())
                && **path == folder.join(name)
        })
    }

    fn entry(
        &self,
        folder: &Path,
        listing: &Listing,
        name: &OsStr,
        earlier: Option<&Entry>,
        now: i64,
    ) -> Result<Option<Entry>> {
        if self.leaves_out(folder, name) {
            return Ok(None);
        }
        let stat = match fstatat(listing, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            Ok(found) => Stat::from(found),
            Err(Errno::ENOENT) => return Ok(None),
            // The folder may be readable and yet closed.
            Err(_) => match self.tree.stat(&folder.join(name)) {
                Ok(Some(found)) => Stat::from(&found),
                Err(error) if !is_out_of_reach(&error) => return Err(error),
                _ => return Ok(None),
            },
        };
        if let Some(earlier) =
            earlier.filter(|earlier| !earlier.is_racy && earlier.stat.is_same(&stat))
        {
            return Ok(Some(earlier.clone()));
        }
        let mut entry = Entry {
            name: name.into(),
            stat,
            is_racy: stat.is_racy(now),
            content: Content::None,
            finding: Finding::Nothing,
        };
        match stat.kind() {
            Kind::File => {
                entry.content = Content::Unread;
                entry.finding = Finding::NotExamined;
            }
            Kind::Link => match nix::fcntl::readlinkat(listing, name) {
                Ok(target) => entry.content = Content::Link(target.into()),
                Err(_) => return Ok(None),
            },
            Kind::Folder => {
                entry.stat = Stat {
                    mode: libc::S_IFDIR,
                    ..Stat::default()
                };
                entry.is_racy = false;
            }
            Kind::Special => {}
        }
        Ok(Some(entry))
    }
}

/// What one folder holds.
pub fn stats_in(tree: &Tree, folder: &Path) -> Result<Vec<(OsString, Stat)>> {
    let Some(listing) = tree.folder(folder)? else {
        return Ok(Vec::new());
    };
    let mut stats = Vec::new();
    for name in files::if_present(names_in(&listing))?.unwrap_or_default() {
        let stat = match fstatat(&listing, &*name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            Ok(found) => Some(Stat::from(found)),
            // It has gone, or the folder is readable and yet closed.
            Err(_) => tree.stat(&folder.join(&name))?.as_ref().map(Stat::from),
        };
        stats.extend(stat.map(|stat| (name, stat)));
    }
    Ok(stats)
}

fn names_in(listing: &Listing) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    listing.each(|name, _| {
        names.push(name.to_owned());
        ControlFlow::Continue(())
    })?;
    names.sort_unstable();
    Ok(names)
}

pub fn is_out_of_reach(error: &anyhow::Error) -> bool {
    let code = error
        .downcast_ref::<io::Error>()
        .and_then(io::Error::raw_os_error);
    matches!(code, Some(libc::EACCES | libc::ENAMETOOLONG))
}

fn holds_loose_objects(folder: &Path) -> bool {
    let is_fan_out =
        |name: &OsStr| name.len() == 2 && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit);
    let objects = parent(folder);
    folder.file_name().is_some_and(is_fan_out)
        && (objects.ends_with(".git/objects") || objects == Path::new("objects"))
}
