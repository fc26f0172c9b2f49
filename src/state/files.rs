//! Private, atomic and bounded file access.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::damage::{Damaged, OtherVersion};
use crate::text;

pub fn make_private_folder(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot create {}", text::path(path)))
}

pub fn private() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

/// Replaces a file's content, with no promise about a crash.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = private()
        .create(true)
        .truncate(true)
        .open(path)
        .and_then(|mut file| file.write_all(bytes));
    written.with_context(|| format!("cannot write {}", text::path(path)))
}

/// Turns "not found" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    Ok(random
        .ok()
        .context("the kernel gave no random bytes")?
        .expose())
}

/// An unused name beside `path`, for something that will be renamed over it.
pub fn scratch_beside(path: &Path) -> Result<PathBuf> {
    Ok(path.with_file_name(format!(".new-{}", hex::encode(random::<8>()?))))
}

/// After a crash the file holds either the old bytes or the new ones.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    publish(path, bytes, |scratch| fs::rename(scratch, path))
}

/// Writes the file whole unless it exists. Of several racing writers, one wins.
pub fn create_once(path: &Path, bytes: &[u8]) -> Result<()> {
    publish(path, bytes, |scratch| match fs::hard_link(scratch, path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        other => other,
    })
}

fn publish(
    path: &Path,
    bytes: &[u8],
    put_in_place: impl Fn(&Path) -> io::Result<()>,
) -> Result<()> {
    let folder = path
        .parent()
        .filter(|folder| *folder != Path::new(""))
        .unwrap_or(Path::new("."));
    make_private_folder(folder)?;
    let scratch = scratch_beside(path)?;
    let written = private()
        .create_new(true)
        .open(&scratch)
        .and_then(|mut file| {
            file.write_all(bytes)?;
            file.sync_all()?;
            put_in_place(&scratch)?;
            File::open(folder)?.sync_all()
        });
    let _ = fs::remove_file(&scratch);
    written.with_context(|| format!("cannot write {}", text::path(path)))
}

/// Reads everything, and refuses more than `limit` bytes.
pub fn read_limited(source: impl Read, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    source.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= limit,
        "it is larger than the limit of {} KiB",
        limit / 1024
    );
    Ok(bytes)
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    v: u32,
    #[serde(flatten)]
    value: T,
}

/// Stores a struct as JSON, with its format version.
pub fn store(path: &Path, version: u32, value: &impl Serialize) -> Result<()> {
    replace(
        path,
        &serde_json::to_vec_pretty(&Versioned { v: version, value })?,
    )
}

/// Loads what [`store`] wrote, or `None` if there is no such file. It can fail with [`Damaged`] or
/// [`OtherVersion`].
pub fn load<T: DeserializeOwned>(path: &Path, version: u32) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Version {
        v: u32,
    }
    let context = || format!("cannot read {}", text::path(path));
    let Some(bytes) = if_present(fs::read(path)).with_context(context)? else {
        return Ok(None);
    };
    let damaged = |_| Damaged(path.into());
    let Version { v } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if v != version {
        return Err(OtherVersion(v)).with_context(context);
    }
    let stored: Versioned<T> = serde_json::from_slice(&bytes).map_err(damaged)?;
    Ok(Some(stored.value))
}

/// How long ago it was last modified. `None` if it is not there.
pub fn unchanged_for(path: &Path) -> Option<Duration> {
    let modified = path.symlink_metadata().ok()?.modified().ok()?;
    Some(modified.elapsed().unwrap_or_default())
}

/// The names in a folder; none if it does not exist.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let context = || format!("cannot list {}", text::path(folder));
    let entries = if_present(fs::read_dir(folder))
        .with_context(context)?
        .into_iter()
        .flatten();
    entries
        .filter_map(|entry| entry.map(|e| e.file_name().into_string().ok()).transpose())
        .collect::<Result<_, _>>()
        .with_context(context)
}

/// Removes a folder that nothing is using, however deep or closed a sandbox has made the folders in it.
pub fn remove_tree(path: &Path) -> Result<()> {
    let removed = path.symlink_metadata().and_then(|found| {
        if found.is_dir() {
            remove_folders(path)
        } else {
            fs::remove_file(path)
        }
    });
    if_present(removed)
        .map(drop)
        .with_context(|| format!("cannot remove {}", text::path(path)))
}

/// `fs::remove_dir_all` takes a descriptor and a stack frame for each level, and runs out of them.
fn remove_folders(root: &Path) -> io::Result<()> {
    const LONGEST_BELOW: usize = 1024;
    // If this fails, what needed it reports the denial.
    let open_up = |folder: &Path| {
        drop(fs::set_permissions(
            folder,
            fs::Permissions::from_mode(0o700),
        ))
    };
    open_up(root);
    let mut pending = vec![root.to_owned()];
    while let Some(folder) = pending.last().cloned() {
        let waiting = pending.len();
        for entry in if_present(fs::read_dir(&folder))?.into_iter().flatten() {
            let entry = entry?;
            let path = entry.path();
            if !entry.file_type()?.is_dir() {
                if_present(fs::remove_file(path))?;
                continue;
            }
            open_up(&path);
            if path.as_os_str().len() < root.as_os_str().len() + LONGEST_BELOW {
                pending.push(path);
            } else {
                let nearer = scratch_beside(&root.join("any")).map_err(io::Error::other)?;
                fs::rename(path, &nearer)?;
                pending.insert(1, nearer);
            }
        }
        if pending.len() == waiting {
            if_present(fs::remove_dir(folder))?;
            pending.pop();
        }
    }
    Ok(())
}
