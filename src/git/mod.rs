//! Reads and writes git's formats. Nothing here obeys a repository's configuration, because a
//! sandbox may have written it.

pub mod config;
pub mod credentials;
pub mod edit;
mod ignore;
mod includes;
mod index;
mod program;
mod repository;
pub mod risk;

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub use ignore::Ignores;
pub use includes::{Setting, Settings, expand_path, user_file};
pub use index::{Index, ObjectId, blob_id};
pub use program::{Git, Head, Refs, is_installed};
pub use repository::{Repository, gitfile_target, pointer};

use crate::resolve::{Link, resolve};
use crate::state::files;

/// No configuration or pointer file of git's comes near this.
pub const LARGEST_FILE: u64 = 4 << 20;

/// Whether `folder` is a subfolder of the project at `top`. A scratch folder that merely lies
/// somewhere in a work tree is not.
pub fn is_part_of(folder: &Path, top: &Path) -> bool {
    let Some(above) = folder.strip_prefix(top).ok().and_then(Path::parent) else {
        return false;
    };
    let owner = |path: &Path| path.metadata().map(|found| found.uid()).ok();
    let Some(repository) = Repository::at(top, top) else {
        return false;
    };
    owner(folder) == owner(&top.join(".git"))
        && (above.as_os_str().is_empty() || Index::of(&repository).tracks(above))
}

/// Opens a regular file, without waiting if it turns out to be a pipe.
fn open(path: &Path) -> Option<File> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
        .ok()?;
    file.metadata().ok()?.is_file().then_some(file)
}

pub fn read(path: &Path) -> Option<Vec<u8>> {
    files::read_limited(open(path)?, LARGEST_FILE).ok()
}

/// A pattern of git's that matches this path. No pattern can hold a line break, so `?` stands for one.
pub fn literal_pattern(path: &Path) -> Vec<u8> {
    let mut pattern = Vec::new();
    for &byte in path.as_os_str().as_bytes() {
        match byte {
            b'\n' | b'\r' => pattern.push(b'?'),
            b'*' | b'?' | b'[' | b'\\' | b' ' => pattern.extend([b'\\', byte]),
            _ => pattern.push(byte),
        }
    }
    pattern
}

/// A file of the user's, or nothing if a link in one of the `writable` folders leads to it.
pub fn read_unless_planted(path: &Path, writable: &[PathBuf]) -> Vec<u8> {
    let is_planted = |link: &Link| writable.iter().any(|folder| link.at.starts_with(folder));
    let content =
        read(path).filter(|_| resolve(path).is_ok_and(|found| !found.links.iter().any(is_planted)));
    content.unwrap_or_default()
}
