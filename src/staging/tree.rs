//! Reading below a root without following a link.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::Mode;

use crate::state::files;
use crate::sync::lock;
use crate::sys::folder::{Kind, Listing};
use crate::text;

/// Paths may be longer than the kernel's limit, so that depth hides nothing, but not without end.
const LONGEST_PATH: usize = 32 << 10;
const FOLDER: OFlag = OFlag::O_PATH.union(OFlag::O_DIRECTORY);

/// A folder, and relative paths below it. The empty path is the folder itself.
pub struct Tree {
    path: PathBuf,
    root: File,
    /// What had its mode loosened, in order. `None` if the tree may not do that.
    loosened: Option<Mutex<Loosened>>,
}

#[derive(Default)]
struct Loosened {
    paths: Vec<PathBuf>,
    mode_by_inode: HashMap<u64, u32>,
}

/// When the inode last changed, in nanoseconds since 1970. No process can set this time.
pub fn changed_at(metadata: &Metadata) -> i64 {
    metadata
        .ctime()
        .saturating_mul(1_000_000_000)
        .saturating_add(metadata.ctime_nsec())
}

impl Tree {
    /// Opens a folder of ours or of the operator's choosing. Links in `path` itself are followed.
    pub fn open(path: &Path) -> Result<Self> {
        let flags = FOLDER | OFlag::O_CLOEXEC;
        Self::opened(
            path,
            openat(AT_FDCWD, path, flags, Mode::empty())
                .map(File::from)
                .map_err(io::Error::from),
        )
    }

    /// Opens a folder whose path was resolved earlier, and refuses if a link has appeared in it since.
    pub fn open_resolved(path: &Path) -> Result<Self> {
        let below_top = path
            .strip_prefix("/")
            .context("a resolved path is absolute")?
            .as_os_str()
            .as_bytes();
        Self::opened(
            path,
            Self::open(Path::new("/"))
                .map(|top| open_below(top.root.as_fd(), below_top, FOLDER))?,
        )
    }

    /// A folder that is open already. `path` is only what messages call it.
    pub fn of_descriptor(root: std::os::fd::OwnedFd, path: &Path) -> Self {
        Self {
            path: path.into(),
            root: root.into(),
            loosened: None,
        }
    }

    fn opened(path: &Path, root: io::Result<File>) -> Result<Self> {
        let root = root.with_context(|| format!("cannot open the folder {}", text::path(path)))?;
        Ok(Self {
            path: path.into(),
            root,
            loosened: None,
        })
    }

    /// Lets the tree get past modes such as 000 on what the user owns, which a sandbox can set to
    /// hide something. The modes are put back when the tree is dropped.
    pub fn insistent(mut self) -> Self {
        self.loosened = Some(Mutex::default());
        self
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn descriptor(&self) -> Result<std::os::fd::OwnedFd> {
        Ok(self.root.try_clone()?.into())
    }

    /// A descriptor that only names what is at `path`, and opens nothing.
    pub fn name_only(&self, path: &Path) -> Result<Option<File>> {
        self.handle(path, OFlag::O_PATH)
            .with_context(|| self.cannot("examine", path))
    }

    pub fn cannot(&self, verb: &str, path: &Path) -> String {
        format!("cannot {verb} {}", text::path(&self.path.join(path)))
    }

    /// What is at `path`. A link is described, not followed, and nothing lies behind one.
    pub fn stat(&self, path: &Path) -> Result<Option<Metadata>> {
        let found = self
            .handle(path, OFlag::O_PATH)
            .and_then(|found| found.map(|file| file.metadata()).transpose());
        found.with_context(|| self.cannot("examine", path))
    }

    pub fn kind(&self, path: &Path) -> Result<Option<Kind>> {
        Ok(self.stat(path)?.as_ref().map(Kind::of))
    }

    /// Opens the regular file at `path` for reading, if there is one.
    pub fn file(&self, path: &Path) -> Result<Option<File>> {
        // Without O_NONBLOCK a pipe would hold us here. A sandbox cannot make a device.
        let file = self
            .handle(path, OFlag::O_NONBLOCK | OFlag::O_NOCTTY)
            .with_context(|| self.cannot("read", path))?;
        Ok(file.filter(|file| file.metadata().is_ok_and(|metadata| metadata.is_file())))
    }

    /// The bytes of the regular file at `path`, which may have `limit` of them.
    pub fn read(&self, path: &Path, limit: u64) -> Result<Option<Vec<u8>>> {
        let bytes = self
            .file(path)?
            .map(|file| files::read_limited(file, limit));
        bytes.transpose().with_context(|| self.cannot("read", path))
    }

    /// Opens the folder at `path`, if there is one.
    pub fn folder(&self, path: &Path) -> Result<Option<Listing>> {
        Ok(self
            .handle(path, OFlag::O_DIRECTORY)
            .with_context(|| self.cannot("list", path))?
            .map(Listing))
    }

    /// The sorted names in the folder at `path`; none if there is no such folder.
    pub fn list(&self, path: &Path) -> Result<Vec<(OsString, Kind)>> {
        let mut names = Vec::new();
        if let Some(folder) = self.folder(path)? {
            let listed = folder.each(|name, kind| {
                names.push((name.to_owned(), kind));
                ControlFlow::Continue(())
            });
            listed.with_context(|| self.cannot("list", path))?;
        }
        names.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        Ok(names)
    }

    /// The permission bits, as they were before this tree loosened them.
    pub fn mode(&self, metadata: &Metadata) -> u32 {
        let earlier = self
            .loosened()
            .and_then(|loosened| loosened.mode_by_inode.get(&metadata.ino()).copied());
        earlier.unwrap_or(metadata.mode()) & 0o777
    }

    pub(super) fn handle(&self, path: &Path, flags: OFlag) -> io::Result<Option<File>> {
        match self.insisting(path, || {
            open_below(self.root.as_fd(), path.as_os_str().as_bytes(), flags)
        }) {
            Err(error) if is_absence(&error) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Tries once more, with the way to `path` opened up, if the first attempt is denied.
    pub(super) fn insisting<T>(
        &self,
        path: &Path,
        attempt: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        match attempt() {
            Err(error)
                if error.kind() == ErrorKind::PermissionDenied && self.loosened.is_some() =>
            {
                // If this fails, the second attempt reports the denial.
                let _ = self.loosen(path);
                attempt()
            }
            other => other,
        }
    }

    fn loosened(&self) -> Option<MutexGuard<'_, Loosened>> {
        self.loosened.as_ref().map(lock)
    }

    fn loosen(&self, path: &Path) -> io::Result<()> {
        let Some(mut loosened) = self.loosened() else {
            return Ok(());
        };
        let (mut here, mut handle, mut names) =
            (PathBuf::new(), self.root.try_clone()?, path.iter());
        loop {
            let metadata = handle.metadata()?;
            let needed = if metadata.is_dir() { 0o700 } else { 0o400 };
            if metadata.mode() & needed != needed
                && set_mode(&handle, metadata.mode() | needed).is_ok()
            {
                loosened
                    .mode_by_inode
                    .insert(metadata.ino(), metadata.mode());
                loosened.paths.push(here.clone());
            }
            let Some(name) = names.next() else {
                return Ok(());
            };
            handle = open_below(handle.as_fd(), name.as_bytes(), OFlag::O_PATH)?;
            here.push(name);
        }
    }

    /// Sets a mode that stays, whatever was loosened.
    pub(super) fn settle_mode(&self, handle: &File, mode: u32) -> io::Result<()> {
        if let Some(mut loosened) = self.loosened() {
            loosened.mode_by_inode.remove(&handle.metadata()?.ino());
        }
        set_mode(handle, mode)
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let Some(loosened) = self.loosened() else {
            return;
        };
        for path in loosened.paths.iter().rev() {
            let Ok(handle) = open_below(
                self.root.as_fd(),
                path.as_os_str().as_bytes(),
                OFlag::O_PATH,
            ) else {
                continue;
            };
            if let Some(mode) = handle
                .metadata()
                .ok()
                .and_then(|now| loosened.mode_by_inode.get(&now.ino()))
            {
                let _ = set_mode(&handle, *mode);
            }
        }
    }
}

/// A descriptor that only names a file refuses `fchmod`, so this goes through its name in /proc.
fn set_mode(handle: &File, mode: u32) -> io::Result<()> {
    fs::set_permissions(
        format!("/proc/self/fd/{}", handle.as_raw_fd()),
        Permissions::from_mode(mode & 0o7777),
    )
}

fn is_absence(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENXIO)
    )
}

fn open_below(folder: BorrowedFd, path: &[u8], flags: OFlag) -> io::Result<File> {
    const ONE_CALL: usize = libc::PATH_MAX as usize - 1;
    if path.len() > ONE_CALL {
        let cut = memchr::memrchr(b'/', &path[..ONE_CALL]).filter(|_| path.len() <= LONGEST_PATH);
        let cut = cut.ok_or(Errno::ENAMETOOLONG)?;
        let nearer = open_below(folder, &path[..cut], FOLDER)?;
        return open_below(nearer.as_fd(), &path[cut + 1..], flags);
    }
    if path.is_empty() && flags.contains(OFlag::O_PATH) {
        return Ok(folder.try_clone_to_owned()?.into());
    }
    let (path, flags) = (
        if path.is_empty() { &b"."[..] } else { path },
        flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC,
    );
    let how = OpenHow::new()
        .flags(flags)
        .resolve(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS);
    match openat2(folder, path, how) {
        // A sandbox that root started has no `openat2`, and this project is worked on in one too.
        Err(Errno::ENOSYS) => open_name_by_name(folder, path, flags),
        opened => Ok(opened?.into()),
    }
}

fn open_name_by_name(folder: BorrowedFd, path: &[u8], flags: OFlag) -> io::Result<File> {
    let (mut here, mut names) = (
        folder.try_clone_to_owned()?,
        path.split(|&byte| byte == b'/').peekable(),
    );
    while let Some(name) = names.next() {
        if matches!(name, b"" | b"..") {
            return Err(Errno::EXDEV.into());
        }
        let flags = if names.peek().is_some() {
            FOLDER | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC
        } else {
            flags
        };
        here = openat(&here, name, flags, Mode::empty())?;
    }
    Ok(here.into())
}
