//! Work that a run has destroyed, and that only its checkpoint still has.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use super::Rulebook;
use super::area::{Checkout, parent};
use super::repositories::{IgnoreLists, Indexes, RefsView, repository_at};
use super::snapshot::Difference;
use super::summary::shortened;
use super::survey::Places;
use super::version::Side;
use crate::git::{Git, Index, blob_id};
use crate::staging::Kind;
use crate::text::{self, OsText};

const LARGEST_COMPARED: u64 = 16 << 20;

#[derive(Debug, Default, Serialize)]
pub struct Losses {
    /// How many files had content that is in no commit, and in no file any more.
    pub files: usize,
    pub first_file: Option<OsText>,
    /// How many commits no branch, tag or stash leads to any more.
    pub commits: usize,
    pub is_repository_broken: bool,
}

impl Losses {
    pub fn add(&mut self, other: Self) {
        self.files += other.files;
        self.first_file = self.first_file.take().or(other.first_file);
        self.commits += other.commits;
        self.is_repository_broken |= other.is_repository_broken;
    }

    /// What has been destroyed, in a few words.
    pub fn describe(&self) -> Option<String> {
        let mut parts = Vec::new();
        if let Some(first) = &self.first_file {
            let more = if self.files > 1 {
                format!(" and {}", text::counted(self.files - 1, "more file"))
            } else {
                String::new()
            };
            parts.push(format!("uncommitted work in {first}{more}"));
        }
        if self.is_repository_broken {
            parts.push("git's history".into());
        } else if self.commits > 0 {
            parts.push(format!(
                "{} of git's history",
                text::counted(self.commits, "commit")
            ));
        }
        (!parts.is_empty()).then(|| parts.join(", and "))
    }
}

pub fn find(
    checkout: &Checkout,
    book: &Rulebook,
    before: Side,
    after: Side,
    changes: &[Difference],
) -> Losses {
    let area = &checkout.area;
    let mut losses = Losses::default();
    let mut git_dirs: Vec<&Path> = changes
        .iter()
        .filter(|change| moves_a_ref(change))
        .filter_map(|change| area.git_dir_of(parent(&change.path)))
        .collect();
    git_dirs.sort_unstable();
    git_dirs.dedup();
    let mut places = Places::new(area, before.snapshot, book);
    for git_dir in git_dirs
        .into_iter()
        .filter(|git_dir| before.snapshot.get(&git_dir.join("HEAD")).is_some())
    {
        let place = places.of(git_dir);
        if !place.is_dependency && !place.is_build {
            match dropped_commits(checkout, before, after, git_dir) {
                Ok(count) => losses.commits += count,
                Err(_) => losses.is_repository_broken |= crate::git::is_installed(),
            }
        }
    }
    let moved: HashSet<_> = changes
        .iter()
        .filter_map(|change| Some(change.new?.blob()?.hash))
        .collect();
    let mut ignores = IgnoreLists::new(&checkout.state, before);
    let mut indexes = Indexes::new(checkout.root());
    let mut suspects = Vec::new();
    for change in changes
        .iter()
        .filter(|change| area.git_dir_of(&change.path).is_none())
    {
        let Some(old) = change.old.filter(|old| {
            old.stat.size > 0 && old.blob().is_some_and(|blob| !moved.contains(&blob.hash))
        }) else {
            continue;
        };
        let place = places.of(parent(&change.path));
        let is_derived = place.is_dependency
            || place.is_build
            || ignores.ignores_file(&change.path) == Some(true);
        if !is_derived && old.kind() == Kind::File && is_wiped(change, before, after, &mut indexes)
        {
            suspects.push(&*change.path);
        }
    }
    for group in
        suspects.chunk_by(|one, next| before.snapshot.top_of(one) == before.snapshot.top_of(next))
    {
        let lost = uncommitted(checkout, before, after, group).unwrap_or_else(|_| group.to_vec());
        losses.add(Losses {
            files: lost.len(),
            first_file: lost.first().map(|path| shortened(path)),
            ..Losses::default()
        });
    }
    losses
}

/// New objects and `git status` destroy nothing.
fn moves_a_ref(change: &Difference) -> bool {
    let is_object = change.path.iter().any(|name| name == "objects");
    let is_ref = change.path.iter().any(|name| {
        ["refs", "reftable", "packed-refs", "HEAD"]
            .iter()
            .any(|known| name == *known)
    });
    if is_object {
        change.new.is_none() || change.old.is_some()
    } else {
        is_ref
    }
}

fn dropped_commits(
    checkout: &Checkout,
    before: Side,
    after: Side,
    git_dir: &Path,
) -> Result<usize> {
    let objects = checkout.root().join(git_dir).join("objects");
    let tips = |side: Side| -> Result<(RefsView, Vec<String>)> {
        let view = RefsView::new(&checkout.state, side, git_dir, git_dir, &objects)?;
        let mut refs = view.git.refs()?;
        // A remote's history is the remote's to keep.
        refs.retain(|name, _| !name.starts_with("refs/remotes/") || side.tree.is_some());
        Ok((view, refs.into_values().collect()))
    };
    if after.snapshot.get(&git_dir.join("HEAD")).is_none() || !objects.is_dir() {
        anyhow::bail!("the repository has gone");
    }
    let (_, old) = tips(before)?;
    let (view, new) = tips(after)?;
    let kept = new
        .iter()
        .cloned()
        .chain(view.git.head().commit)
        .map(|tip| format!("^{tip}\n"));
    let input: String = old
        .iter()
        .map(|tip| format!("{tip}\n"))
        .chain(kept)
        .collect();
    if old.is_empty() {
        return Ok(0);
    }
    // A commit that has been rebased or amended is still there under its time and author.
    let list = |input: &str| {
        view.git
            .ask(&["log", "--stdin", "--format=%at %ae"], input.as_bytes())
    };
    let dropped = list(&input)?;
    if dropped.is_empty() {
        return Ok(0);
    }
    let added: String = new
        .iter()
        .map(|tip| format!("{tip}\n"))
        .chain(old.iter().map(|tip| format!("^{tip}\n")))
        .collect();
    let added = list(&added)?;
    let mut added: Vec<&str> = added.lines().collect();
    let is_gone = |line: &&str| {
        added
            .iter()
            .position(|other| other == line)
            .map(|at| added.swap_remove(at))
            .is_none()
    };
    Ok(dropped.lines().filter(is_gone).count())
}

/// Whether a file has been removed, put back to what git has, or replaced outright. An edit is no loss.
fn is_wiped(change: &Difference, before: Side, after: Side, indexes: &mut Indexes) -> bool {
    if change.new.is_none_or(|new| new.kind() != Kind::File) {
        return true;
    }
    let Some((old, new)) = before
        .read(&change.path, LARGEST_COMPARED)
        .zip(after.read(&change.path, LARGEST_COMPARED))
    else {
        return false;
    };
    let lines = |text| {
        <[u8]>::split(text, |byte| *byte == b'\n')
            .map(<[u8]>::trim_ascii)
            .filter(|line| !line.is_empty())
    };
    let kept: HashSet<&[u8]> = lines(&new).collect();
    if lines(&old).all(|line| kept.contains(line)) {
        return false;
    }
    let is_staged =
        |(index, path): (std::rc::Rc<Index>, &Path)| index.id_of(path) == Some(index.id_for(&new));
    let is_new_object = || is_new_object_in(change, before, after, &new);
    // A short file, such as a result or a marker, is often written anew.
    let is_replaced = (kept.is_empty() || lines(&old).count() >= 5)
        && !lines(&old).any(|line| kept.contains(line));
    is_replaced
        || (indexes
            .find(after.snapshot, &change.path)
            .is_some_and(is_staged)
            && !is_new_object())
}

/// Whether the run has stored this content in git itself, by `git add` or `git stash`.
fn is_new_object_in(change: &Difference, before: Side, after: Side, content: &[u8]) -> bool {
    let Some(top) = after.snapshot.top_of(&change.path) else {
        return false;
    };
    [false, true].into_iter().any(|is_sha256| {
        let id = blob_id(is_sha256, content);
        let object = top.join(".git/objects").join(&id[..2]).join(&id[2..]);
        after.snapshot.get(&object).is_some() && before.snapshot.get(&object).is_none()
    })
}

/// Those of the files, all in one work tree, whose old content is neither in the commit that was checked
/// out nor in one that the run has made.
fn uncommitted<'p>(
    checkout: &Checkout,
    before: Side,
    after: Side,
    paths: &[&'p Path],
) -> Result<Vec<&'p Path>> {
    let Some(top) = before.snapshot.top_of(paths[0]) else {
        return Ok(paths.to_vec());
    };
    // A worktree that has been removed has left its commits in the repository around it.
    let repository = top
        .ancestors()
        .find_map(|top| repository_at(checkout.root(), top))
        .context("it has gone")?;
    let is_its_own = repository.top == checkout.root().join(top);
    let objects = repository.common.join("objects");
    let is_sha256 = repository.has_sha256_ids();
    let id_of = |path: &Path| {
        blob_id(
            is_sha256,
            &before.read(path, LARGEST_COMPARED).unwrap_or_default(),
        )
    };
    let ids: Vec<String> = paths.iter().map(|path| id_of(path)).collect();
    let kept: HashSet<String> = match checkout
        .relative(&repository.common)
        .zip(checkout.relative(&repository.git_dir))
        .filter(|_| is_its_own)
    {
        Some((common, git_dir)) => {
            let head = RefsView::new(&checkout.state, before, &common, &git_dir, &objects)?
                .git
                .head()
                .commit;
            let now = RefsView::new(&checkout.state, after, &common, &git_dir, &objects)?;
            let not_head = head
                .iter()
                .map(|head| format!("^{head}\n"))
                .collect::<String>();
            let added = now.git.ask(
                &[
                    "rev-list",
                    "--objects",
                    "--no-object-names",
                    "--all",
                    "--stdin",
                ],
                not_head.as_bytes(),
            )?;
            let in_head = |path: &&Path| {
                Some(
                    [
                        head.as_ref()?.as_bytes(),
                        b":",
                        path.strip_prefix(top).ok()?.as_os_str().as_encoded_bytes(),
                    ]
                    .concat(),
                )
            };
            let names: Vec<Vec<u8>> = paths
                .iter()
                .filter_map(in_head)
                .filter(|name| !name.contains(&b'\n'))
                .collect();
            now.git
                .look_up(&names)?
                .into_iter()
                .flatten()
                .chain(added.lines().map(String::from))
                .collect()
        }
        // Its refs are gone or in another area, so it is enough that the repository has the content.
        None => {
            let git = Git::bare(
                &checkout.store.folder.join("bare"),
                &objects,
                is_sha256,
                false,
            )?;
            git.look_up(
                &ids.iter()
                    .map(|id| id.clone().into_bytes())
                    .collect::<Vec<_>>(),
            )?
            .into_iter()
            .flatten()
            .collect()
        }
    };
    Ok(paths
        .iter()
        .zip(&ids)
        .filter(|(_, id)| !kept.contains(*id))
        .map(|(path, _)| *path)
        .collect())
}
