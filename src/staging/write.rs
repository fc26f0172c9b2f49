//! Writing below a root: each file appears whole or not at all, and no link is followed.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, RenameFlags, openat, renameat, renameat2};
use nix::sys::stat::{Mode, fstat, mkdirat};
use nix::unistd::{UnlinkatFlags, fchownat, geteuid, linkat, symlinkat, syncfs, unlinkat};

use super::{Hashing, Kind, Limits, Node, Tree};
use crate::digest::Digest;
use crate::state::files;
use crate::text;

impl Tree {
    /// Calls `act` with the folder that holds `path`, and the last name of `path`.
    fn in_parent<T>(
        &self,
        path: &Path,
        act: impl Fn(&File, &OsStr) -> nix::Result<T>,
    ) -> io::Result<T> {
        let (parent, name) = path
            .parent()
            .zip(path.file_name())
            .ok_or(ErrorKind::InvalidInput)?;
        let folder = self
            .handle(parent, OFlag::O_PATH | OFlag::O_DIRECTORY)?
            .ok_or(ErrorKind::NotFound)?;
        self.insisting(parent, || Ok(act(&folder, name)?))
    }

    /// What root makes in another user's folder, as under sudo, goes to that user.
    fn adopt(&self, path: &Path) -> io::Result<()> {
        self.in_parent(path, |parent, name| match fstat(parent)? {
            folder if folder.st_uid == 0 || !geteuid().is_root() => Ok(()),
            folder => fchownat(
                parent,
                name,
                Some(folder.st_uid.into()),
                Some(folder.st_gid.into()),
                AtFlags::AT_SYMLINK_NOFOLLOW,
            ),
        })
    }

    /// Makes the folder at `path` and those above it. A link or file in the way is an error.
    pub fn make_folders(&self, path: &Path) -> Result<()> {
        let mut missing = Vec::new();
        for folder in path.ancestors() {
            match self.kind(folder)? {
                Some(Kind::Folder) => break,
                Some(_) => bail!(
                    "{}: it is a link or a file",
                    self.cannot("use the folder", folder)
                ),
                None => missing.push(folder),
            }
        }
        for folder in missing.into_iter().rev() {
            match self.in_parent(folder, |parent, name| {
                mkdirat(parent, name, Mode::from_bits_truncate(0o777))
            }) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                made => made
                    .and_then(|()| self.adopt(folder))
                    .with_context(|| self.cannot("create", folder))?,
            }
        }
        Ok(())
    }

    /// Puts a file at `path`, in place of any file or link, and describes what was written.
    pub fn put_file(&self, path: &Path, mode: u32, content: impl Read) -> Result<Node> {
        let mut content = Hashing::new(content);
        self.put_with(path, mode, |mut file| {
            io::copy(
                &mut BufReader::with_capacity(64 << 10, &mut content),
                &mut file,
            )?;
            Ok(())
        })?;
        Ok(content.into_file(mode & 0o777))
    }

    /// Puts a file at `path`, in place of any file or link, once `fill` has written it.
    pub fn put_with(
        &self,
        path: &Path,
        mode: u32,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<()> {
        self.replace(path, |draft| fill(&self.create_file(draft, mode)?))
    }

    /// Makes an empty file at a free path, and opens it for writing.
    pub fn create_file(&self, path: &Path, mode: u32) -> Result<File> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let create = || {
            let file = File::from(self.in_parent(path, |parent, name| {
                openat(parent, name, flags, Mode::S_IRUSR)
            })?);
            file.set_permissions(Permissions::from_mode(mode & 0o777))
                .map(|()| file)
        };
        create().with_context(|| self.cannot("create", path))
    }

    /// Opens the regular file at `path` for writing, if there is one, and it has no other name.
    pub fn file_to_overwrite(&self, path: &Path) -> Result<Option<File>> {
        let file = self.handle(path, OFlag::O_WRONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY);
        let file = file.with_context(|| self.cannot("write", path))?;
        Ok(file.filter(|file| {
            file.metadata()
                .is_ok_and(|found| found.is_file() && found.nlink() == 1)
        }))
    }

    /// Gives what is at `path` to this user and group, as far as this process may.
    pub fn set_owner_if_allowed(&self, path: &Path, uid: u32, gid: u32) {
        let uid = geteuid().is_root().then_some(uid.into());
        let _ = self.in_parent(path, |parent, name| {
            fchownat(
                parent,
                name,
                uid,
                Some(gid.into()),
                AtFlags::AT_SYMLINK_NOFOLLOW,
            )
        });
    }

    /// With its setgid and sticky bits, which [`Tree::set_mode`] leaves out.
    pub fn set_folder_mode_if_allowed(&self, path: &Path, mode: u32) {
        if let Ok(Some(folder)) = self.handle(path, OFlag::O_DIRECTORY) {
            let _ =
                folder.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode & 0o3777));
        }
    }

    /// Renames across folders and trees, in place of any file or link at `to`.
    pub fn move_to(&self, from: &Path, target: &Tree, to: &Path) -> Result<()> {
        let moved = self.between(from, target, to, |source, old, folder, new| {
            renameat(source, old, folder, new)
        });
        moved.with_context(|| self.cannot("move", from))
    }

    /// Swaps what two paths have, in one step.
    pub fn exchange(&self, one: &Path, other: &Path) -> Result<()> {
        let swap = |source: &File, old: &OsStr, folder: &File, new: &OsStr| {
            renameat2(source, old, folder, new, RenameFlags::RENAME_EXCHANGE)
        };
        self.between(one, self, other, swap)
            .with_context(|| self.cannot("exchange", one))
    }

    /// Gives a file another name, which must be free.
    pub fn link_to(&self, from: &Path, target: &Tree, to: &Path) -> Result<()> {
        let linked = self.between(from, target, to, |source, old, folder, new| {
            linkat(source, old, folder, new, AtFlags::empty())
        });
        linked.with_context(|| self.cannot("link", from))
    }

    fn between(
        &self,
        from: &Path,
        target: &Tree,
        to: &Path,
        act: impl Fn(&File, &OsStr, &File, &OsStr) -> nix::Result<()>,
    ) -> io::Result<()> {
        self.in_parent(from, |source, old| {
            let acted = target.in_parent(to, |folder, new| act(source, old, folder, new));
            acted.map_err(|error| Errno::from_raw(error.raw_os_error().unwrap_or(libc::ENOENT)))
        })
    }

    /// Fails if it is no folder, or not empty.
    pub fn remove_empty_folder(&self, path: &Path) -> Result<()> {
        let removed = self.in_parent(path, |parent, name| {
            unlinkat(parent, name, UnlinkatFlags::RemoveDir)
        });
        removed.with_context(|| self.cannot("remove", path))
    }

    /// Removes whatever is at `path`, with all that is in it.
    pub fn remove_all(&self, path: &Path) -> Result<()> {
        let mut paths = Vec::new();
        self.visit(path, Limits::NONE, |path, _| {
            paths.push(path.to_owned());
            Ok(true)
        })?;
        paths.iter().rev().try_for_each(|path| self.remove(path))
    }

    /// Puts a link at `path`, in place of any file or link.
    pub fn put_link(&self, path: &Path, target: &Path) -> Result<()> {
        self.replace(path, |draft| {
            Ok(self.in_parent(draft, |parent, name| symlinkat(target, parent, name))?)
        })
    }

    fn replace(&self, path: &Path, write_draft: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        self.make_folders(path.parent().unwrap_or(path))?;
        // The draft's name depends on the path alone, so a second attempt clears what a killed one left.
        let draft_name = format!(
            ".nemogate-{}",
            &Digest::of(path.as_os_str().as_bytes()).hex()[..12]
        );
        let draft = path.with_file_name(&draft_name);
        self.remove(&draft)?;
        let write = || {
            write_draft(&draft)?;
            self.adopt(&draft)?;
            anyhow::Ok(self.in_parent(path, |parent, name| {
                renameat(parent, draft_name.as_str(), parent, name)
            })?)
        };
        let written = write();
        if written.is_err() {
            let _ = self.remove(&draft);
        }
        written.with_context(|| self.cannot("write", path))
    }

    /// Copies the file or link at `from` in `source` to `to`, or makes a folder like the one there.
    /// Describes the copy; `None` if there is nothing at `from`.
    pub fn copy_from(&self, source: &Tree, from: &Path, to: &Path) -> Result<Option<Node>> {
        let Some(metadata) = source.stat(from)? else {
            return Ok(None);
        };
        let mode = source.mode(&metadata);
        if let Some(target) = if metadata.is_symlink() {
            source.link_target(from)?
        } else {
            None
        } {
            self.put_link(to, &target)?;
            Ok(Some(Node::Link { target }))
        } else if metadata.is_dir() {
            self.make_folders(to)?;
            self.set_mode(to, mode)?;
            Ok(Some(Node::Folder { mode }))
        } else {
            let file = source
                .file(from)?
                .with_context(|| source.cannot("copy the socket or pipe", from))?;
            self.put_file(to, mode, file.take(metadata.len())).map(Some)
        }
    }

    /// Sets the permission bits of the file or folder at `path`.
    pub fn set_mode(&self, path: &Path, mode: u32) -> Result<()> {
        let set = || {
            self.settle_mode(
                &self
                    .handle(path, OFlag::O_PATH)?
                    .ok_or(ErrorKind::NotFound)?,
                mode & 0o777,
            )
        };
        set().with_context(|| self.cannot("set the mode of", path))
    }

    /// Removes the file, link or empty folder at `path`, if there is one.
    pub fn remove(&self, path: &Path) -> Result<()> {
        let removed = self.in_parent(path, |parent, name| {
            match unlinkat(parent, name, UnlinkatFlags::NoRemoveDir) {
                Err(Errno::EISDIR) => unlinkat(parent, name, UnlinkatFlags::RemoveDir),
                other => other,
            }
        });
        files::if_present(removed)
            .map(drop)
            .with_context(|| self.cannot("remove", path))
    }

    /// Gives what is at `path` another name in the same folder. That name must be free.
    pub fn rename(&self, path: &Path, new_name: &OsStr) -> Result<()> {
        let flags = RenameFlags::RENAME_NOREPLACE;
        let renamed = self.in_parent(path, |parent, name| {
            renameat2(parent, name, parent, new_name, flags)
        });
        renamed.with_context(|| self.cannot("rename", path))
    }

    /// Returns once what was written at these paths is on disk.
    pub fn sync(&self, paths: &[&Path]) -> Result<()> {
        let sync = || -> io::Result<()> {
            // Flushing the whole file system waits for other programs' writes too, so it is for big jobs.
            if paths.len() > 64 {
                return Ok(self
                    .handle(Path::new(""), OFlag::O_DIRECTORY)?
                    .map_or(Ok(()), syncfs)?);
            }
            let with_folders: std::collections::BTreeSet<&Path> = paths
                .iter()
                .flat_map(|path| path.ancestors().take(2))
                .collect();
            for path in with_folders {
                self.handle(path, OFlag::O_NONBLOCK)?
                    .map_or(Ok(()), |file| file.sync_all())?;
            }
            Ok(())
        };
        sync().with_context(|| self.cannot("flush", Path::new("")))
    }
}

/// Puts the folder `staged` at `target` in one step. What was at `target`, if anything, is then at
/// `staged`. Both are in nemogate's own state, and the caller has flushed `staged`.
pub fn commit_folder(staged: &Path, target: &Path) -> Result<()> {
    let parent = target.parent().unwrap_or(target);
    files::make_private_folder(parent)?;
    let rename = |flags| renameat2(AT_FDCWD, staged, AT_FDCWD, target, flags);
    let committed = match rename(RenameFlags::RENAME_NOREPLACE) {
        Err(Errno::EEXIST) => rename(RenameFlags::RENAME_EXCHANGE),
        other => other,
    };
    let flushed = committed
        .map_err(io::Error::from)
        .and_then(|()| File::open(parent)?.sync_all());
    flushed.with_context(|| format!("cannot put {} in place", text::path(target)))
}
