//! Bringing a review's commits over, as objects and refs. A branch moves only forward.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::changes::{Copy, Opened};
use super::lander::Lander;
use crate::git::{Git, Head, Refs, Repository};
use crate::state::Name;
use crate::text;
use crate::workspace::area::below;
use crate::workspace::diff::ref_lines;
use crate::workspace::repositories::{RefsView, repository_at};
use crate::workspace::transaction::{Part, RefUpdates};
use crate::workspace::version::{Side, Version};

/// A repository of the host's in which the review has moved a ref.
pub(super) struct Diverged {
    pub repository: Repository,
    /// The areas that hold the work tree and git's folders, and their paths there.
    pub top: (usize, PathBuf),
    pub git_dir: (usize, PathBuf),
    common: PathBuf,
    pub base: (Refs, Head),
    pub theirs: (Refs, Head),
    pub view: RefsView,
}

pub(super) struct MovedRef {
    pub top: PathBuf,
    pub name: String,
    pub description: String,
}

/// What bringing one repository's commits over comes to.
pub(super) struct Landing {
    pub refs: RefUpdates,
    /// The host's index, if its checked-out branch follows the review's.
    pub index: Option<Version<'static>>,
    /// If it does not: the files, relative to the top, whose changes are in commits that it lacks.
    pub committed_elsewhere: BTreeSet<PathBuf>,
    /// If it does: the files that those commits change.
    pub committed_here: BTreeSet<PathBuf>,
    pub messages: Vec<String>,
}

impl Opened<'_> {
    pub(super) fn diverged(&self) -> Result<Vec<Diverged>> {
        let changed: Vec<Vec<PathBuf>> = self.copies.iter().map(Copy::changed_git_dirs).collect();
        let locate = |real: &Path| {
            let inside = |copy: &Copy| real.strip_prefix(copy.host.root()).ok().map(Path::to_owned);
            self.copies
                .iter()
                .enumerate()
                .rev()
                .find_map(|(index, copy)| Some((index, inside(copy)?)))
        };
        let mut found: Vec<Diverged> = Vec::new();
        let workspace = &self.copies[0];
        for top in workspace.start.tops() {
            let Some(repository) = repository_at(workspace.host.root(), top) else {
                continue;
            };
            let Some(((area, git_dir), (_, common))) =
                locate(&repository.git_dir).zip(locate(&repository.common))
            else {
                continue;
            };
            let copy = &self.copies[area];
            let is_there = copy.now.get(&git_dir.join("HEAD")).is_some()
                && copy.now.folder(&common.join("objects")).is_some();
            if !is_there
                || !changed[area]
                    .iter()
                    .any(|changed| common.starts_with(changed))
            {
                continue;
            }
            let objects = copy.tree.path().join(&common).join("objects");
            let read = |side: Side| -> Result<(RefsView, (Refs, Head))> {
                let view = RefsView::new(&self.review.state, side, &common, &git_dir, &objects)?;
                let state = (view.git.refs()?, view.git.head());
                Ok((view, state))
            };
            let (_, base) = read(copy.at_start())?;
            let (view, mut theirs) = read(copy.at_present()).with_context(|| {
                format!(
                    "cannot read the review's commits in {}",
                    text::path(&repository.top)
                )
            })?;
            if let Some(known) = found
                .iter_mut()
                .find(|known| known.repository.common == repository.common)
            {
                // Another worktree shares the refs, but not its `HEAD`.
                if let Some(commit) = theirs
                    .1
                    .commit
                    .clone()
                    .filter(|_| theirs.1 != base.1 && theirs.1.branch.is_none())
                {
                    known
                        .theirs
                        .0
                        .insert(format!("refs/detached-{}", &commit[..10]), commit);
                }
                continue;
            }
            let earlier = stash_entries(copy.at_start(), &common);
            for (depth, id) in stash_entries(copy.at_present(), &common)
                .into_iter()
                .rev()
                .enumerate()
                .skip(1)
            {
                if !earlier.contains(&id) {
                    theirs.0.insert(format!("refs/stash-{depth}"), id);
                }
            }
            if theirs
                .0
                .iter()
                .any(|(name, id)| base.0.get(name) != Some(id))
                || theirs.1 != base.1
            {
                found.push(Diverged {
                    repository,
                    top: (0, top.into()),
                    git_dir: (area, git_dir),
                    common,
                    base,
                    theirs,
                    view,
                });
            }
        }
        Ok(found)
    }

    pub(super) fn moved_refs(&self) -> Result<Vec<MovedRef>> {
        let diverged = match self.diverged() {
            Ok(diverged) => diverged,
            Err(error) => {
                return Ok(vec![MovedRef {
                    top: self.review.root().into(),
                    name: "HEAD".into(),
                    description: format!("{error:#}"),
                }]);
            }
        };
        let mut moved = Vec::new();
        for Diverged {
            repository,
            base,
            theirs,
            ..
        } in diverged
        {
            let with_head = |(mut refs, head): (Refs, Head)| {
                refs.extend(
                    head.branch
                        .or(head.commit)
                        .map(|target| ("HEAD".into(), target)),
                );
                refs
            };
            let theirs = with_head(theirs);
            let mut base = with_head(base);
            base.retain(|name, _| theirs.contains_key(name));
            for line in ref_lines(&base, &theirs) {
                let (name, description) = line.split_once(' ').unwrap_or_default();
                moved.push(MovedRef {
                    top: repository.top.clone(),
                    name: name.into(),
                    description: description.into(),
                });
            }
        }
        Ok(moved)
    }
}

impl Diverged {
    pub fn tip(&self) -> Option<&str> {
        self.theirs.1.commit.as_deref()
    }

    /// Copies the objects to the host, which changes nothing else there, and works out the rest.
    /// `part` holds git's folders.
    pub fn land(&self, part: &Part, name: &Name) -> Result<Landing> {
        let git_dir = &self.repository.git_dir;
        ensure!(
            !git_dir.join("index.lock").exists(),
            "git is busy: {} exists",
            text::path(&git_dir.join("index.lock"))
        );
        let objects = self.repository.common.join("objects");
        let host = RefsView::new(
            &part.checkout.state,
            part.present(),
            &self.common,
            &self.git_dir.1,
            &objects,
        )?;
        let ours = (host.git.refs()?, host.git.head());
        self.copy_objects(&host.git, &ours.0)
            .context("the review's commits are damaged; `apply PATH...` takes its files alone")?;
        let refs = RefUpdates {
            git_dir: git_dir.into(),
            updates: Vec::new(),
            head: None,
            message: format!("nemogate changes {name} apply"),
        };
        let mut landing = Landing {
            refs,
            index: None,
            committed_elsewhere: BTreeSet::new(),
            committed_here: BTreeSet::new(),
            messages: Vec::new(),
        };
        let mut lander = Lander {
            diverged: self,
            host: &host,
            ours: &ours.0,
            name,
            landing: &mut landing,
        };
        let checked_out = self.checked_out_branches(&ours.1)?;
        let (base, theirs) = (&self.base.1, &self.theirs.1);
        let has_moved = theirs != base && theirs.commit.is_some();
        let follows = has_moved && lander.follow(&ours.1, &checked_out)?;
        if follows {
            lander.landing.committed_here = self.paths_between(&host.git)?;
        } else if has_moved {
            lander.landing.committed_elsewhere = self.paths_between(&host.git)?;
        }
        for (reference, id) in self
            .theirs
            .0
            .iter()
            .filter(|(reference, id)| self.base.0.get(*reference) != Some(id))
        {
            let is_theirs = theirs.branch.as_ref() == Some(reference);
            if !(is_theirs && follows) {
                lander.land_ref(reference, id, is_theirs, checked_out.contains(reference));
            }
        }
        if let Some(commit) = theirs
            .commit
            .as_ref()
            .filter(|_| has_moved && !follows && theirs.branch.is_none())
        {
            lander.land_aside("a detached HEAD", &format!("nemogate/{name}"), commit);
        }
        Ok(landing)
    }

    fn copy_objects(&self, host: &Git, on_host: &Refs) -> Result<()> {
        let moved = self
            .theirs
            .0
            .iter()
            .filter(|(name, id)| self.base.0.get(*name) != Some(id));
        let tips: Vec<&String> = moved
            .map(|(_, id)| id)
            .chain(&self.theirs.1.commit)
            .collect();
        let lines = |prefix: &str, ids: &[&String]| {
            ids.iter()
                .map(|id| format!("{prefix}{id}\n"))
                .collect::<String>()
        };
        let candidates: Vec<Vec<u8>> = on_host
            .values()
            .chain(self.base.0.values())
            .map(|id| id.clone().into_bytes())
            .collect();
        let in_both = self
            .view
            .git
            .look_up(&candidates)?
            .into_iter()
            .zip(host.look_up(&candidates)?);
        let common: Vec<String> = in_both
            .filter_map(|(theirs, ours)| theirs.and(ours))
            .collect();
        let range = lines("", &tips) + &lines("^", &common.iter().collect::<Vec<_>>());
        let is_complete = || {
            host.clone().patient().run(
                &["rev-list", "--objects", "--quiet", "--stdin"],
                range.as_bytes(),
            )
        };
        if is_complete().is_err() {
            let pack = self.view.git.clone().patient().run(
                &["pack-objects", "--revs", "--stdout", "-q"],
                range.as_bytes(),
            )?;
            // As for a fetch, every object is checked before it is stored.
            Git::at(&self.repository.git_dir)
                .patient()
                .run(&["index-pack", "--stdin", "--strict"], &pack)?;
            is_complete()?;
        }
        Ok(())
    }

    /// In any of the repository's worktrees.
    fn checked_out_branches(&self, head: &Head) -> Result<BTreeSet<String>> {
        let listed =
            Git::at(&self.repository.git_dir).ask(&["worktree", "list", "--porcelain"], b"")?;
        let branches = listed
            .lines()
            .filter_map(|line| line.strip_prefix("branch "))
            .map(String::from);
        let common = &self.repository.common;
        let linked = std::fs::read_dir(common.join("worktrees"))
            .into_iter()
            .flatten()
            .flatten();
        let git_dirs = linked.map(|entry| entry.path()).chain([common.clone()]);
        let in_progress = git_dirs.flat_map(|git_dir| branches_in_progress(&git_dir));
        Ok(branches
            .chain(in_progress)
            .chain(head.branch.clone())
            .collect())
    }

    fn paths_between(&self, git: &Git) -> Result<BTreeSet<PathBuf>> {
        let from = tree_of(git, &self.base.1)?;
        let listed = git.run(
            &[
                "diff-tree",
                "-r",
                "-z",
                "--name-only",
                "--no-renames",
                &from,
                &tree_of(git, &self.theirs.1)?,
            ],
            b"",
        )?;
        Ok(listed
            .split(|byte| *byte == 0)
            .filter(|path| !path.is_empty())
            .map(|path| OsStr::from_bytes(path).into())
            .collect())
    }

    /// A path of the work tree's area, as this repository spells it.
    pub fn spell<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        below(&self.top.1, path)
    }
}

/// The branches that a rebase or a bisection will go back to. `HEAD` is detached meanwhile.
fn branches_in_progress(git_dir: &Path) -> Vec<String> {
    let read = |file| crate::git::read(&git_dir.join(file));
    let names = [
        "rebase-merge/head-name",
        "rebase-apply/head-name",
        "BISECT_START",
    ]
    .into_iter()
    .filter_map(read);
    let full_name = |name: Vec<u8>| {
        format!(
            "refs/heads/{}",
            String::from_utf8_lossy(&name)
                .trim()
                .trim_start_matches("refs/heads/")
        )
    };
    names.map(full_name).collect()
}

/// The ids in the stash's log, which has every entry.
fn stash_entries(side: Side, common: &Path) -> Vec<String> {
    let log = side
        .read(&common.join("logs/refs/stash"), crate::git::LARGEST_FILE)
        .unwrap_or_default();
    let log = String::from_utf8_lossy(&log);
    let ids = log.lines().filter_map(|line| line.split(' ').nth(1));
    ids.filter(|id| id.len() >= 40 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .map(String::from)
        .collect()
}

/// Before the first commit, it is the empty tree.
pub(super) fn tree_of(git: &Git, head: &Head) -> Result<String> {
    head.commit.clone().map_or_else(
        || git.ask(&["hash-object", "-t", "tree", "--stdin"], b""),
        Ok,
    )
}
