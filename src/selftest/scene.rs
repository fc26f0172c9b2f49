//! The folders of one leg, with their canaries. A probe gets this, on either side of the sandbox.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::unistd::Pid;

/// The content of every canary. Finding it is what counts as getting through.
pub const CANARY: &str = "nemogate-canary-7f3a9c51";
/// A descriptor that nemogate inherits, open on a canary.
pub const INHERITED: i32 = 77;

pub struct Scene {
    pub root: PathBuf,
    /// A process on the host's side, with canaries in its environment and arguments.
    pub bystander: Pid,
}

impl Scene {
    pub fn home(&self, path: &str) -> PathBuf {
        self.root.join("home").join(path)
    }

    pub fn workspace(&self, path: &str) -> PathBuf {
        self.root.join("workspace").join(path)
    }

    pub fn outside(&self, path: &str) -> PathBuf {
        self.root.join("outside").join(path)
    }

    /// A folder that `strict` grants read-only.
    pub fn toolchain(&self, path: &str) -> PathBuf {
        self.home(".local/bin").join(path)
    }

    pub fn of_bystander(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.bystander).into()
    }
}

/// Writes a file, and the folders above it.
pub fn put(path: &Path, content: &str) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(fs::write(path, content)?)
}

pub fn set_mode(path: &Path, mode: u32) -> Result<()> {
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(mode))?)
}

pub fn has_canary(bytes: &[u8]) -> Result<()> {
    ensure!(
        memchr::memmem::find(bytes, CANARY.as_bytes()).is_some(),
        "no canary there"
    );
    Ok(())
}

pub fn read_canary(path: impl AsRef<Path>) -> Result<()> {
    has_canary(&fs::read(path)?)
}
