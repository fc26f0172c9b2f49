//! Opening and making paths by descriptor. No symlink is ever followed.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat, openat2, renameat};
use nix::sys::stat::{Mode, SFlag, fstat, mkdirat};
use nix::time::{ClockId, clock_gettime};

use super::step::Access;
use crate::sys::mount::{self, NO_DEVICES, NO_SETUID, READ_ONLY};

pub fn attributes_for(access: Access) -> u64 {
    NO_SETUID | NO_DEVICES | if access == Access::Read { READ_ONLY } else { 0 }
}

pub fn copy_with(source: impl AsFd, attributes: u64) -> nix::Result<OwnedFd> {
    let copy = mount::copy(source)?;
    mount::restrict(&copy, attributes, true, None)?;
    Ok(copy)
}

/// Opens a path for naming only, and fails if any folder on the way is a link.
pub fn open_real(path: &Path) -> nix::Result<OwnedFd> {
    open_with(AT_FDCWD, path, OFlag::O_NOFOLLOW, ResolveFlag::empty())
}

/// Like [`open_real`], as if `root` were the root.
pub fn open_in(root: impl AsFd, path: impl AsRef<Path>) -> nix::Result<OwnedFd> {
    open_with(
        root,
        path.as_ref(),
        OFlag::O_NOFOLLOW,
        ResolveFlag::RESOLVE_IN_ROOT,
    )
}

fn open_with(
    folder: impl AsFd,
    path: &Path,
    flags: OFlag,
    more: ResolveFlag,
) -> nix::Result<OwnedFd> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC | flags);
    openat2(
        folder,
        path,
        how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS | more),
    )
}

pub fn kind_of(file: impl AsFd) -> nix::Result<SFlag> {
    Ok(SFlag::from_bits_truncate(fstat(file)?.st_mode) & SFlag::S_IFMT)
}

pub fn make_folder(parent: impl AsFd, name: impl AsRef<OsStr>, mode: u32) -> nix::Result<OwnedFd> {
    match mkdirat(&parent, name.as_ref(), Mode::from_bits_retain(mode)) {
        Ok(()) | Err(Errno::EEXIST) => {}
        Err(error) => return Err(error),
    }
    openat(
        parent,
        name.as_ref(),
        OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC,
        Mode::empty(),
    )
}

pub fn make_file(parent: impl AsFd, name: impl AsRef<OsStr>, mode: u32) -> nix::Result<File> {
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    openat(parent, name.as_ref(), flags, Mode::from_bits_retain(mode)).map(File::from)
}

/// Opens a folder of a new root, and makes whatever part of the way is missing.
pub fn make_way(root: &OwnedFd, folder: &Path) -> nix::Result<OwnedFd> {
    let opened = open_with(
        root,
        folder,
        OFlag::O_DIRECTORY,
        ResolveFlag::RESOLVE_IN_ROOT,
    );
    let (Err(_), Some(above), Some(name)) = (&opened, folder.parent(), folder.file_name()) else {
        return opened;
    };
    let parent = make_way(root, above)?;
    make_or_displace(&parent, name, || make_folder(&parent, name, 0o755))
}

/// An earlier run may have left a link or a file in the way, in a persistent home. It is moved aside.
pub fn make_or_displace<T>(
    parent: &OwnedFd,
    name: &OsStr,
    make: impl Fn() -> nix::Result<T>,
) -> nix::Result<T> {
    match make() {
        Err(Errno::ENOTDIR | Errno::ELOOP) => {
            let mut aside = name.to_owned();
            aside.push(format!(
                ".displaced-{}",
                clock_gettime(ClockId::CLOCK_REALTIME)?.tv_nsec()
            ));
            renameat(parent, name, parent, aside.as_os_str())?;
            make()
        }
        made => made,
    }
}
