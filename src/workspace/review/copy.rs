//! Making the copy of an area that a reviewed sandbox works in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Branch;
use crate::git::{Index, LARGEST_FILE, Repository, credentials};
use crate::parallel;
use crate::progress::Progress;
use crate::staging::{Kind, Tree, upper};
use crate::state::files;
use crate::text::OsText;
use crate::workspace::area::{Area, Checkout, parent};
use crate::workspace::checkpoint::{self, Appender, Checkpoint, Pack};
use crate::workspace::guard::survey_as_it_stands;
use crate::workspace::repositories::repository_at;
use crate::workspace::scan::{Depth, Scan, is_out_of_reach};
use crate::workspace::secrets::{self, LARGEST_READ};
use crate::workspace::snapshot::{Content, Snapshot};
use crate::workspace::survey::{Places, Role};
use crate::workspace::version::{Side, Version};
use crate::workspace::{Rulebook, layer, summary};

/// Up to this many files or bytes, a folder of dependencies is copied like any other, and can be removed inside.
const MOST_FILES_COPIED: usize = 5000;
const MOST_BYTES_COPIED: u64 = 128 << 20;

/// Takes a checkpoint, and makes a copy of it at `folder`. `earlier` are the review's copies so far, whose
/// repositories may lie in this one. The caller has the store's lock.
pub fn make(
    checkout: &Checkout,
    book: &Rulebook,
    roots: &[PathBuf],
    earlier: &[Branch],
    folder: &Path,
) -> Result<Branch> {
    let Checkout { area, tree, .. } = checkout;
    let pack = Pack::open(&checkout.store)?;
    let latest = Checkpoint::latest(checkout, &pack);
    let mut snapshot = Scan::new(tree, area, Depth::Files).all(&latest.snapshot)?;
    secrets::examine(area, tree, book, &mut snapshot, None)?;
    let base = latest.next(checkout, book, &pack, snapshot, None)?;
    summary::tell_of_too_large(&base);
    let snapshot = &base.snapshot;
    let (named, survey) = survey_as_it_stands(checkout, snapshot, book, roots)?;
    let hidden = layer::would_hide(checkout, book, &survey, snapshot, &named)?;
    let overlaid = if upper::can_be_held_in(&checkout.state.root) {
        large_folders(area, snapshot, book)
    } else {
        Vec::new()
    };

    files::make_private_folder(folder)?;
    let copy = Tree::open(folder)?;
    let side = Side::present(snapshot, &pack, tree);
    let mut replaced = BTreeMap::new();
    for (path, redaction) in &hidden {
        replaced.insert(
            path.clone(),
            redaction.apply(book, tree, path, side.read(path, LARGEST_READ).as_deref())?,
        );
    }
    for (path, _) in survey
        .protected
        .iter()
        .filter(|(_, role)| **role == Role::GitConfig)
    {
        replaced.insert(
            path.to_path_buf(),
            credentials::removed_from(&side.read(path, LARGEST_FILE).unwrap_or_default()),
        );
    }
    fill(&copy, side, &overlaid, &replaced)?;
    let own = hidden
        .keys()
        .map(|path| &**path)
        .chain(area.hidden.iter().map(|path| &**path));
    let mut all_hidden: Vec<(&Area, &Path)> = own.map(|path| (area, path)).collect();
    for branch in earlier {
        let paths = branch
            .hidden
            .iter()
            .map(|(path, _)| path)
            .chain(&branch.area.hidden);
        all_hidden.extend(paths.map(|path| (&branch.area, &**path)));
    }
    replaced.extend(skip_hidden_files(area, &copy, &all_hidden)?);
    // After a power cut, a file that is missing or empty would pass for the sandbox's work.
    nix::unistd::syncfs(std::fs::File::open(folder)?)?;

    let mut start =
        Scan::new(&copy, &scope(area, &overlaid), Depth::Everything).all(&Snapshot::default())?;
    adopt_content(&mut start, snapshot);
    let appender = Appender::new(&pack, std::iter::empty())?;
    let own: Vec<(PathBuf, u64)> = replaced
        .into_iter()
        .filter(|(path, _)| start.get(path).is_some())
        .map(|(path, text)| (path, text.len() as u64))
        .collect();
    checkpoint::store_files(&copy, &appender, &mut start, &own)?;
    let start = appender.add_snapshot(&start)?;
    appender.commit(true)?;
    Ok(Branch {
        area: area.clone(),
        base: base
            .blob
            .ok_or_else(|| anyhow::anyhow!("the checkpoint was not stored"))?,
        start,
        overlaid,
        hidden: hidden
            .into_iter()
            .map(|(path, redaction)| (path.into(), redaction))
            .collect(),
    })
}

/// What a scan of the copy covers.
pub fn scope(area: &Area, overlaid: &[OsText]) -> Area {
    Area {
        foreign: [&area.foreign[..], overlaid].concat(),
        ..area.clone()
    }
}

fn large_folders(area: &Area, snapshot: &Snapshot, book: &Rulebook) -> Vec<OsText> {
    let mut places = Places::new(area, snapshot, book);
    let mut is_bulk = |path| {
        let place = places.of(path);
        place.is_dependency || place.is_build
    };
    let outermost = snapshot
        .folders
        .keys()
        .filter(|path| is_bulk(path) && !is_bulk(parent(path)));
    let is_large = |path: &&OsText| {
        let entries = || {
            snapshot
                .folders_from(path)
                .flat_map(|(_, folder)| &folder.entries)
        };
        let bytes: u64 = entries().map(|entry| entry.stat.data_size()).sum();
        entries().all(|entry| entry.blob().is_none())
            && (entries().count() > MOST_FILES_COPIED || bytes > MOST_BYTES_COPIED)
    };
    outermost.filter(is_large).cloned().collect()
}

fn fill(
    copy: &Tree,
    side: Side,
    overlaid: &[OsText],
    replaced: &BTreeMap<PathBuf, Vec<u8>>,
) -> Result<()> {
    let is_copied = |folder: &Path| !overlaid.iter().any(|overlaid| folder.starts_with(overlaid));
    let folders: Vec<_> = side
        .snapshot
        .folders
        .iter()
        .filter(|(path, _)| is_copied(parent(path)))
        .collect();
    let mut paths = Vec::new();
    let mut bytes = 0;
    for (path, folder) in &folders {
        copy.make_folders(path)?;
        for entry in folder
            .entries
            .iter()
            .filter(|entry| entry.kind() != Kind::Folder && is_copied(path))
        {
            paths.push(path.join(&entry.name));
            bytes += entry.stat.data_size();
        }
    }
    let progress = Progress::new("copying the workspace for review:", bytes).of_files(paths.len());
    let copy_one = |path: &PathBuf| {
        let Some(mut version) = side.version(path) else {
            return Ok(());
        };
        if let Some((text, file)) = replaced.get(path).zip(version.file()) {
            version = Version::of_bytes(text.clone(), file.mode).dated(file.modified);
        }
        progress.count_file();
        progress.advance(
            side.snapshot
                .get(path)
                .map_or(0, |entry| entry.stat.data_size() as usize),
        );
        // Another user's closed file stays empty.
        version.create(copy, path).or_else(|error| {
            if is_out_of_reach(&error) {
                Ok(())
            } else {
                Err(error)
            }
        })
    };
    parallel::map(&paths, 6 * paths.len(), copy_one)
        .into_iter()
        .collect::<Result<()>>()?;
    folders
        .iter()
        .rev()
        .try_for_each(|(path, folder)| match folder.stat.mode {
            0 => Ok(()),
            _ => copy.set_mode(path, folder.stat.permissions()),
        })
}

/// Keeps git inside from committing what is hidden as changed, removed or new. Gives the files that it
/// has written, with their content.
fn skip_hidden_files(
    area: &Area,
    copy: &Tree,
    hidden: &[(&Area, &Path)],
) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
    let mut by_git_dir: BTreeMap<PathBuf, (Repository, Vec<&Path>)> = BTreeMap::new();
    for (owner, path) in hidden {
        let repository_of = |top| {
            Some((
                repository_at(&owner.root, top)?,
                path.strip_prefix(top).ok()?,
            ))
        };
        if let Some((repository, inside)) = parent(path).ancestors().find_map(repository_of) {
            by_git_dir
                .entry(repository.git_dir.clone())
                .or_insert((repository, Vec::new()))
                .1
                .push(inside);
        }
    }
    let mut written = BTreeMap::new();
    for (repository, paths) in by_git_dir.values() {
        let in_copy = |path: &Path| {
            Some(path.strip_prefix(&area.root).ok()?.to_owned())
                .filter(|path| copy.kind(path).is_ok_and(|kind| kind.is_some()))
        };
        let Some((git_dir, common)) = in_copy(&repository.git_dir).zip(in_copy(&repository.common))
        else {
            continue;
        };
        let mut index = Index::of(repository);
        let tracked: Vec<PathBuf> = paths
            .iter()
            .flat_map(|path| index.files_under(path))
            .map(Path::to_owned)
            .collect();
        tracked
            .iter()
            .for_each(|path| index.set_skipped(path, true));
        if !tracked.is_empty() {
            written.insert(git_dir.join("index"), index.to_bytes());
        }
        let exclude = common.join("info/exclude");
        let found = copy.read(&exclude, LARGEST_FILE)?.unwrap_or_default();
        let patterns = paths
            .iter()
            .flat_map(|path| [b"\n/", &crate::git::literal_pattern(path)[..], b"\n"].concat());
        written.entry(exclude).or_insert(found).extend(patterns);
    }
    for (path, content) in &written {
        copy.put_file(path, 0o644, &content[..])?;
    }
    Ok(written)
}

/// The copy's files have the content that the checkpoint has stored.
fn adopt_content(start: &mut Snapshot, base: &Snapshot) {
    for (path, folder) in &mut start.folders {
        let Some(original) = base.folder(path) else {
            continue;
        };
        for entry in &mut std::sync::Arc::make_mut(folder).entries {
            if let Some(original) = original
                .get(&entry.name.0)
                .filter(|_| entry.content == Content::Unread)
            {
                entry.content = original.content.clone();
            }
        }
    }
}

/// What a plan covers has to exist, also where the copy has left it out.
pub fn make_mount_point(copy: &Tree, path: &Path, is_folder: bool) -> Result<()> {
    match copy.kind(path)? {
        Some(_) => Ok(()),
        None if is_folder => copy.make_folders(path),
        None => copy.put_file(path, 0o644, &b""[..]).map(drop),
    }
}
