//! Files that also have a name outside the area, where a write in place would show too.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access, geteuid};

use super::snapshot::{Snapshot, Stat};
use super::survey::Survey;
use super::version::Version;
use crate::parallel;
use crate::progress::Progress;
use crate::staging::{Kind, Tree};

/// Those of the survey's hard links that have a name elsewhere. A protected or secret file counts even
/// if its other name is in the area, since no cover is over that one.
pub fn shared(snapshot: &Snapshot, survey: &Survey) -> Vec<PathBuf> {
    let stat_of = |path: &Path| {
        snapshot
            .get(path)
            .map(|entry| entry.stat)
            .unwrap_or_default()
    };
    let mut names: HashMap<u64, u64> = survey
        .hard_linked
        .iter()
        .map(|path| (stat_of(path).inode, 0))
        .collect();
    if names.is_empty() {
        return Vec::new();
    }
    for (_, entry) in snapshot
        .entries()
        .filter(|(_, entry)| entry.kind() == Kind::File)
    {
        names
            .entry(entry.stat.inode)
            .and_modify(|count| *count += 1);
    }
    let is_covered = |path: &PathBuf| {
        survey.secrets.contains(path)
            || path
                .ancestors()
                .any(|above| survey.protected.contains_key(above.as_os_str()))
    };
    let is_shared = |path: &&PathBuf| {
        let stat = stat_of(path);
        names[&stat.inode] < stat.links || is_covered(path)
    };
    survey
        .hard_linked
        .iter()
        .filter(is_shared)
        .cloned()
        .collect()
}

#[derive(Default)]
pub struct Outcome {
    pub copied: Vec<PathBuf>,
    /// These can be written and not replaced, so they have to be read-only inside.
    pub still_shared: Vec<PathBuf>,
}

enum Fate {
    Harmless,
    Copied,
    StillShared,
}

/// Gives each file content of its own, with the same mode and time.
pub fn unshare(tree: &Tree, snapshot: &Snapshot, paths: &[PathBuf]) -> Result<Outcome> {
    let stats = paths
        .iter()
        .filter_map(|path| snapshot.get(path))
        .map(|entry| entry.stat);
    let progress = Progress::new(
        "copying hard-linked files:",
        stats.map(|stat| stat.data_size()).sum(),
    )
    .of_files(paths.len());
    let unshare_one = |path: &PathBuf| -> Result<Fate> {
        let Some(found) = tree
            .stat(path)?
            .filter(|found| found.is_file() && found.nlink() > 1)
        else {
            return Ok(Fate::Harmless);
        };
        if found.uid() != geteuid().as_raw() && !geteuid().is_root() {
            let is_writable = access(&tree.path().join(path), AccessFlags::W_OK).is_ok();
            return Ok(if is_writable {
                Fate::StillShared
            } else {
                Fate::Harmless
            });
        }
        let Some(Version::File(version)) = Version::on_disk(tree, path)? else {
            return Ok(Fate::Harmless);
        };
        let stat = Stat::from(&found);
        let copied = tree.put_with(path, version.mode, |copy| {
            version.write(copy)?;
            // Its other name keeps the old content, and this one must not lose a write that came meanwhile.
            let now = tree.stat(path)?.map(|now| Stat::from(&now));
            let is_unchanged = now.is_some_and(|now| {
                (now.inode, now.size, now.modified) == (stat.inode, stat.size, stat.modified)
            });
            anyhow::ensure!(is_unchanged, "it is being written");
            Ok(())
        });
        progress.count_file();
        progress.advance(stat.data_size() as usize);
        match copied {
            Err(error) if super::summary::is_full_disk(&error) => Err(error),
            Err(_) => Ok(Fate::StillShared),
            Ok(()) => Ok(Fate::Copied),
        }
    };
    let mut outcome = Outcome::default();
    for (path, fate) in paths
        .iter()
        .zip(parallel::map(paths, 10 * paths.len(), unshare_one))
    {
        match fate.context("cannot part hard links from the files outside that they share")? {
            Fate::Harmless => {}
            Fate::Copied => outcome.copied.push(path.clone()),
            Fate::StillShared => outcome.still_shared.push(path.clone()),
        }
    }
    // A power cut must not leave empty files where whole ones were.
    tree.sync(
        &outcome
            .copied
            .iter()
            .map(|path| &**path)
            .collect::<Vec<_>>(),
    )?;
    Ok(outcome)
}
