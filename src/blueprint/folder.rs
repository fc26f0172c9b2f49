//! A blueprint on disk. It is read once, by descriptor, and no link in it is followed.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use super::{Files, MANIFEST};
use crate::state::files::read_limited;
use crate::text;

const MOST_ENTRIES: usize = 1000;
const LARGEST_FILE: u64 = 1 << 20;
const DEEPEST: usize = 8;

/// The manifest's bytes, and every other file.
pub fn read(path: &Path) -> Result<(Vec<u8>, Files)> {
    let root = File::open(path)?;
    let (mut files, mut entries) = (Files::new(), 0);
    ensure!(
        path.join(MANIFEST).symlink_metadata().is_ok(),
        "it has no {MANIFEST}; `nemogate blueprint new` makes a blueprint"
    );
    read_into(&mut files, &root, "", &mut entries)?;
    let manifest = files
        .remove(MANIFEST)
        .with_context(|| format!("its {MANIFEST} is not a file"))?;
    Ok((manifest.into_owned(), files))
}

fn read_into(files: &mut Files, folder: &File, prefix: &str, entries: &mut usize) -> Result<()> {
    ensure!(
        prefix.matches('/').count() <= DEEPEST,
        "its folders nest deeper than {DEEPEST}"
    );
    for entry in Dir::from_fd(folder.try_clone()?.into())? {
        let entry = entry?;
        let name = std::ffi::OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        let plain = name
            .to_str()
            .filter(|name| !name.contains(|c: char| c.is_control() || c == '\\'));
        let path = format!(
            "{prefix}{}",
            plain.with_context(|| format!("the file name {name:?} is not plain text"))?
        );
        *entries += 1;
        ensure!(
            *entries <= MOST_ENTRIES,
            "it has more than {MOST_ENTRIES} files and folders"
        );
        let file = match openat(
            folder,
            name,
            OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC,
            Mode::empty(),
        ) {
            Err(Errno::ELOOP) => bail!("{path} is a symlink"),
            opened => File::from(opened.with_context(|| format!("cannot open {path}"))?),
        };
        let kind = file.metadata()?.file_type();
        if kind.is_dir() {
            read_into(files, &file, &format!("{path}/"), entries)?;
        } else {
            ensure!(kind.is_file(), "{path} is not a regular file");
            let bytes =
                read_limited(file, LARGEST_FILE).with_context(|| format!("cannot read {path}"))?;
            files.insert(path, bytes.into());
        }
    }
    Ok(())
}

pub fn write(folder: &Path, manifest: &[u8], files: &Files) -> Result<()> {
    for (name, bytes) in files
        .iter()
        .map(|(name, bytes)| (name.as_str(), &**bytes))
        .chain([(MANIFEST, manifest)])
    {
        let path = folder.join(name);
        let written = fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| fs::write(&path, bytes));
        written.with_context(|| format!("cannot write {}", text::path(&path)))?;
    }
    Ok(())
}
