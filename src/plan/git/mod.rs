//! Facts about a git repository, read from its files. git itself is never run: a sandbox may have
//! written the configuration that it would obey.

pub mod config;
mod includes;
mod index;
mod inside;
mod repository;
pub mod risk;

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

pub use includes::Settings;
pub use index::Index;
pub use inside::configure;
pub use repository::{Repository, gitfile_target, pointer};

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
    let repository = Repository::at(top, top).filter(|_| owner(folder) == owner(&top.join(".git")));
    repository.is_some_and(|repository| {
        above.as_os_str().is_empty() || Index::of(&repository).tracks(above)
    })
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
