//! Listing, watching and reading the attributes of an open folder.

use std::ffi::{CStr, OsStr};
use std::fs::{File, Metadata};
use std::io;
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    Link,
    /// A socket, pipe or device.
    Special,
}

impl Kind {
    pub fn of(metadata: &Metadata) -> Self {
        Self::of_mode(metadata.mode())
    }

    pub fn of_mode(mode: u32) -> Self {
        match mode & libc::S_IFMT {
            libc::S_IFREG => Self::File,
            libc::S_IFDIR => Self::Folder,
            libc::S_IFLNK => Self::Link,
            _ => Self::Special,
        }
    }
}

/// An open folder.
pub struct Listing(pub File);

impl Listing {
    pub fn metadata(&self) -> io::Result<Metadata> {
        self.0.metadata()
    }

    /// Shows each name to `visit`, in the file system's order, and tells whether it got to the end.
    pub fn each(&self, mut visit: impl FnMut(&OsStr, Kind) -> ControlFlow<()>) -> io::Result<bool> {
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        // A caller that stops early should not pay for a thousand names.
        let mut room = 2 << 10;
        loop {
            let mut entries = next_entries(self, &mut buffer[..room])?.peekable();
            if entries.peek().is_none() {
                return Ok(true);
            }
            for (name, kind) in entries.filter(|(name, _)| *name != "." && *name != "..") {
                let mode = match kind {
                    libc::DT_UNKNOWN => {
                        fstatat(self, name, AtFlags::AT_SYMLINK_NOFOLLOW).map_or(0, |at| at.st_mode)
                    }
                    known => u32::from(known) << 12,
                };
                if visit(name, Kind::of_mode(mode)).is_break() {
                    return Ok(false);
                }
            }
            room = (room * 2).min(32 << 10);
        }
    }
}

impl AsFd for Listing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The next names of a folder, each with its `DT_` type; none at the end. Unlike `readdir`, this
/// reads no further than `buffer` reaches, and allocates nothing.
fn next_entries(
    folder: impl AsFd,
    buffer: &mut [MaybeUninit<u8>],
) -> io::Result<impl Iterator<Item = (&OsStr, u8)>> {
    // SAFETY: the kernel writes at most `buffer.len()` bytes into `buffer`.
    let filled = unsafe {
        libc::syscall(
            libc::SYS_getdents64,
            folder.as_fd().as_raw_fd(),
            buffer.as_mut_ptr(),
            buffer.len(),
        )
    };
    let mut rest = &buffer[..Errno::result(filled)? as usize];
    Ok(std::iter::from_fn(move || {
        // A record is an inode (8 bytes), an offset (8), its own length (2), a type (1) and a name.
        let header = rest.get(16..19)?;
        // SAFETY: the kernel has written every header, and ended each name with a NUL inside its record.
        let ([low, high, kind], name) = unsafe {
            (
                header.as_ptr().cast::<[u8; 3]>().read(),
                CStr::from_ptr(rest[19..].as_ptr().cast()),
            )
        };
        rest = &rest[usize::from(u16::from_ne_bytes([low, high]))..];
        Some((OsStr::from_bytes(name.to_bytes()), kind))
    }))
}

/// The value of an extended attribute of one byte.
pub fn attribute_byte(folder: impl AsFd, name: &CStr) -> io::Result<Option<u8>> {
    let mut value = 0u8;
    // SAFETY: `name` ends in a NUL, and the kernel writes at most one byte into `value`.
    let length = unsafe {
        libc::fgetxattr(
            folder.as_fd().as_raw_fd(),
            name.as_ptr(),
            (&raw mut value).cast(),
            1,
        )
    };
    match Errno::result(length) {
        Err(Errno::ENODATA) => Ok(None),
        other => Ok(other.map(|length| (length == 1).then_some(value))?),
    }
}
