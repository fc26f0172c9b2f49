//! Reading what a sandbox did to a copy-on-write folder, from the overlay's upper layer.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::statfs::{
    BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, F2FS_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC, fstatfs,
};

use super::{Kind, Limits, Tree};
use crate::sys;

/// A path at which the sandbox's view differs from the lower layer.
#[derive(Debug, PartialEq)]
pub struct Difference {
    /// The same in both layers.
    pub path: PathBuf,
    /// The sandbox has nothing there. Otherwise its version is in the upper layer.
    pub deleted: bool,
}

/// Every difference, sorted by path, with one for each thing in a deleted folder. Sockets and pipes
/// count as absent. The overlay was mounted with `userxattr`, and is no longer in use.
pub fn differences(upper: &Tree, lower: &Tree, limits: Limits) -> Result<Vec<Difference>> {
    let mut found = Vec::new();
    // Below an opaque folder nothing of the lower layer shows, at any depth.
    let mut opaque: Option<PathBuf> = None;
    upper.visit(Path::new(""), limits, |path, above| {
        let below = lower.stat(path)?;
        if Kind::of(above) == Kind::Special {
            if is_whiteout(above)
                || below
                    .as_ref()
                    .is_some_and(|below| Kind::of(below) != Kind::Special)
            {
                delete(lower, path, &mut found)?;
            }
            return Ok(false);
        }
        if below
            .as_ref()
            .map(|below| same(upper, above, lower, below, path))
            .transpose()?
            != Some(true)
        {
            found.push(Difference {
                path: path.into(),
                deleted: false,
            });
        }
        if below.is_some_and(|below| below.is_dir()) {
            let in_opaque = opaque
                .as_ref()
                .is_some_and(|opaque| path.starts_with(opaque));
            if in_opaque || !above.is_dir() || is_opaque(upper, path)? {
                opaque = if in_opaque {
                    opaque.take()
                } else {
                    Some(path.into())
                };
                for (name, _) in lower.list(path)? {
                    if upper.stat(&path.join(&name))?.is_none() {
                        delete(lower, &path.join(name), &mut found)?;
                    }
                }
            }
        }
        Ok(true)
    })?;
    found.sort_unstable_by(|one, other| one.path.cmp(&other.path));
    Ok(found)
}

/// An upper layer needs a local file system with `user.` attributes, which tmpfs has from Linux 6.6. It
/// cannot be on another overlay, as in Docker.
pub fn can_be_held_in(folder: &Path) -> bool {
    let local = [
        EXT4_SUPER_MAGIC,
        XFS_SUPER_MAGIC,
        BTRFS_SUPER_MAGIC,
        F2FS_SUPER_MAGIC,
        TMPFS_MAGIC,
    ];
    let Some(folder) = folder
        .ancestors()
        .find_map(|folder| File::open(folder).ok())
    else {
        return false;
    };
    fstatfs(&folder).is_ok_and(|found| local.contains(&found.filesystem_type()))
        && sys::folder::attribute_byte(&folder, c"user.overlay.opaque").is_ok()
}

/// The mark of a deletion.
pub fn is_whiteout(found: &Metadata) -> bool {
    found.file_type().is_char_device() && found.rdev() == 0
}

/// Whether the sandbox still saw the lower layer's file at `path`.
pub fn shows_lower(upper: &Tree, path: &Path) -> Result<bool> {
    for above in path
        .ancestors()
        .filter(|above| !above.as_os_str().is_empty())
    {
        match upper.kind(above)? {
            None => {}
            Some(Kind::Folder) if above != path && !is_opaque(upper, above)? => {}
            Some(_) => return Ok(false),
        }
    }
    Ok(true)
}

fn delete(lower: &Tree, start: &Path, found: &mut Vec<Difference>) -> Result<()> {
    lower.visit(start, Limits::NONE, |path, _| {
        found.push(Difference {
            path: path.into(),
            deleted: true,
        });
        Ok(true)
    })
}

/// Opening a file for writing copies it up, whether or not it is then changed.
fn same(
    upper: &Tree,
    above: &Metadata,
    lower: &Tree,
    below: &Metadata,
    path: &Path,
) -> Result<bool> {
    let could_be =
        Kind::of(above) == Kind::of(below) && (above.is_dir() || above.len() == below.len());
    Ok(could_be && upper.node(path)? == lower.node(path)?)
}

fn is_opaque(upper: &Tree, path: &Path) -> Result<bool> {
    let Some(folder) = upper.folder(path)? else {
        return Ok(false);
    };
    let mark = sys::folder::attribute_byte(folder, c"user.overlay.opaque");
    Ok(mark.with_context(|| upper.cannot("examine", path))? == Some(b'y'))
}
