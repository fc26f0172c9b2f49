//! Turns what a sandbox wrote to its copies and copy-on-write folders into held changes.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::baseline::{Baseline, Known};
use super::check::deletion_matters;
use super::judge::{self, Judge};
use super::keeper::Keeper;
use crate::plan::git::Index;
use crate::plan::guard::rules::{is_one_of, is_run_by};
use crate::plan::guard::{Area, Cover, Found, Role};
use crate::staging::upper::{self, Difference};
use crate::staging::{self, Change, Kind, Limits, Outcome, Tree};
use crate::state::files;

pub struct Layers<'a> {
    pub scratch: &'a Path,
    /// Where the run's held changes are, or will be.
    pub held: &'a Path,
    /// The true time at which the run began. A file stamped after it was changed after it.
    pub began: i64,
    pub baselines: &'a [Baseline],
    pub is_tainted: bool,
}

impl Layers<'_> {
    pub fn collect(&self, baseline: &Baseline, host: &Tree, keeper: &mut Keeper) {
        let area = &baseline.area;
        let review = area
            .review
            .iter()
            .map(|store| (Path::new(""), Cover::Overlay(store.clone())));
        for (path, cover) in review.chain(
            area.shields
                .iter()
                .map(|shield| (&*shield.path, shield.cover.clone())),
        ) {
            let collected = match &cover {
                Cover::ReadOnly => Ok(()),
                Cover::Copy(name) => self.copy(baseline, host, path, name, keeper),
                Cover::Overlay(name) => self.overlay(baseline, host, path, name, keeper),
            };
            if let Err(error) = collected {
                keeper.give_up_on(&host.path().join(path), self.scratch, &error);
            }
        }
    }

    fn copy(
        &self,
        baseline: &Baseline,
        host: &Tree,
        path: &Path,
        name: &str,
        keeper: &mut Keeper,
    ) -> Result<()> {
        if !self.scratch.join(name).exists() {
            return Ok(());
        }
        let (scratch, name) = (Tree::open(self.scratch)?.insistent(), Path::new(name));
        let before = baseline
            .known
            .iter()
            .find(|(known, _)| **known == *path)
            .map(|(_, known)| known.node.clone());
        let size = scratch.stat(name)?.map(|found| found.len());
        if size != before.as_ref().map(|node| node.size()) || scratch.node(name)? != before {
            let held = keeper.held()?;
            let place = held.new_place()?;
            held.tree().make_folders(place.parent().unwrap_or(&place))?;
            fs::hard_link(self.scratch.join(name), held.tree().path().join(&place))?;
            held.record(&[Change {
                reason: Some(judge::reason_for_settings(path).into()),
                ..Change::new(host.path(), path, before, Some(place))
            }])?;
        }
        Ok(())
    }

    /// `folder` is the part of the area that the overlay covered.
    fn overlay(
        &self,
        baseline: &Baseline,
        host: &Tree,
        folder: &Path,
        name: &str,
        keeper: &mut Keeper,
    ) -> Result<()> {
        let area = &baseline.area;
        let upper_path = self.scratch.join(name).join("upper");
        if !upper_path.exists() {
            return Ok(());
        }
        let mut changes = {
            let upper = Tree::open(&upper_path)?.insistent();
            if upper.list(Path::new(""))?.is_empty() {
                return Ok(());
            }
            // If the host has lost the folder, everything in the upper layer is new.
            let lower =
                Tree::open_resolved(&host.path().join(folder)).or_else(|_| self.nothing())?;
            let reader = Reader {
                layers: self,
                area,
                host,
                upper: &upper,
                folder,
                name,
                git_dirs: RefCell::default(),
            };
            let differences = upper::differences(&upper, &lower.insistent(), Limits::NONE)?;
            let changes = differences
                .iter()
                .map(|difference| reader.change(difference))
                .collect::<Result<Vec<_>>>()?;
            let is_index = |change: &Change| area.index.as_ref() == Some(&change.path);
            let settle = |change| {
                if is_index(&change) {
                    settle_index(change, baseline, host, &upper)
                } else {
                    Some(change)
                }
            };
            changes.into_iter().filter_map(settle).collect()
        };
        if area.review.is_none() {
            changes = pass_on(&upper_path, name, changes)?;
        }
        if !changes.is_empty() {
            let held = keeper.held()?;
            held.record(&changes)?;
            fs::rename(&upper_path, held.tree().path().join(name)).context("cannot move them")?;
        }
        Ok(())
    }

    /// A layer moves when it has been recorded.
    fn upper(&self, name: &str) -> Option<PathBuf> {
        [self.scratch.join(name).join("upper"), self.held.join(name)]
            .into_iter()
            .find(|path| path.exists())
    }

    fn nothing(&self) -> Result<Tree> {
        let empty = self.scratch.join("nothing");
        files::make_private_folder(&empty)?;
        Tree::open(&empty)
    }

    /// Whether the sandbox saw a repository at an absolute path in a reviewed area.
    fn saw_git_dir(&self, real: &Path) -> bool {
        self.baselines.iter().any(|Baseline { area, .. }| {
            let Ok(path) = real.strip_prefix(&area.root) else {
                return false;
            };
            let upper = area.review.as_ref().and_then(|name| self.upper(name));
            let has = |name| {
                [Some(area.root.to_path_buf()), upper.clone()]
                    .iter()
                    .flatten()
                    .any(|layer| layer.join(path).join(name).symlink_metadata().is_ok())
            };
            has("") && area.is_git_dir(path, has)
        })
    }
}

/// `git status` rewrites the index without changing what it stages, inside and on the host alike.
fn settle_index(change: Change, baseline: &Baseline, host: &Tree, upper: &Tree) -> Option<Change> {
    let essence_in = |tree: &Tree| Index::essence(&tree.file(&change.path).ok()??);
    let (essence, first) = (
        essence_in(host),
        baseline.first_index.as_ref().and_then(Index::essence),
    );
    let is_unchanged =
        essence_in(upper).is_some_and(|inside| [essence, first].contains(&Some(inside)));
    let stale = change.stale && (first.is_none() || first != essence);
    (!is_unchanged).then_some(Change {
        essence,
        stale,
        ..change
    })
}

/// In a live workspace, what is not protected goes straight to the host. Gives the rest.
fn pass_on(upper: &Path, name: &str, changes: Vec<Change>) -> Result<Vec<Change>> {
    let (mut waiting, free): (Vec<Change>, Vec<Change>) =
        changes.into_iter().partition(|change| change.held_back);
    let in_upper = |change: &Change| {
        let after = change
            .after
            .as_ref()
            .map(|after| after.strip_prefix(name).unwrap_or(after).into());
        Change {
            after,
            ..change.clone()
        }
    };
    let direct: Vec<Change> = free.iter().map(in_upper).collect();
    let applied = staging::apply(
        &Tree::open(upper)?.insistent(),
        &direct.iter().collect::<Vec<_>>(),
        false,
    )?;
    let failed: BTreeSet<_> = applied
        .iter()
        .filter(|applied| !matches!(applied.outcome, Outcome::Done(_)))
        .map(|applied| &applied.change.path)
        .collect();
    waiting.extend(
        free.iter()
            .filter(|change| failed.contains(&change.path))
            .cloned(),
    );
    // The summary asks about these by name, so a plain `apply` is the operator's yes.
    Ok(waiting
        .into_iter()
        .map(|change| Change {
            held_back: false,
            ..change
        })
        .collect())
}

struct Reader<'a> {
    layers: &'a Layers<'a>,
    area: &'a Area,
    host: &'a Tree,
    upper: &'a Tree,
    folder: &'a Path,
    name: &'a str,
    /// For each folder, the repository folder that it is or lies in.
    git_dirs: RefCell<HashMap<PathBuf, Option<PathBuf>>>,
}

impl Reader<'_> {
    fn change(&self, difference: &Difference) -> Result<Change> {
        let path = self.folder.join(&difference.path);
        let after =
            (!difference.deleted).then(|| Path::new(self.name).join(&difference.path).into());
        let reason = self.reason_to_hold_back(&path, difference)?;
        Ok(Change {
            stale: difference
                .lower_changed_at
                .is_some_and(|time| time > self.layers.began),
            held_back: reason.is_some(),
            reason,
            ..Change::new(self.host.path(), &path, self.host.node(&path)?, after)
        })
    }

    fn reason_to_hold_back(&self, path: &Path, difference: &Difference) -> Result<Option<String>> {
        let kind = if difference.deleted {
            self.host.kind(path)?
        } else {
            self.upper.kind(&difference.path)?
        };
        let (kind, git_dir) = (kind.unwrap_or(Kind::File), self.git_dir_above(path));
        let git_dir = git_dir.as_deref();
        let is_own_git_dir = path.starts_with(".git") || self.area.is_git_dir;
        if difference.deleted
            && is_own_git_dir
            && path.iter().take(2).any(|name| name == "worktrees")
        {
            return Ok(Some("another worktree's record".into()));
        }
        if !difference.deleted && self.wakes_repository(path) {
            return Ok(Some("makes git read the files beside it".into()));
        }
        let matters = |role: &Role| self.layers.is_tainted || *role != Role::Instructions;
        let Some(role) = self.area.rules.role(path, kind, git_dir).filter(matters) else {
            return Ok(None);
        };
        let found = Found {
            path: path.into(),
            kind,
            role,
            git_dir: git_dir.map(Into::into),
            is_unsurveyed: false,
        };
        if role == Role::Instructions && kind == Kind::Folder && !difference.deleted {
            // A planted skill must not leave its folder behind.
            return Ok(self
                .host
                .kind(path)?
                .is_none()
                .then(|| judge::reason(&found).into()));
        }
        if difference.deleted || kind == Kind::Folder {
            let matters = deletion_matters(&found, |path| self.area.rules.names(path))
                || (difference.deleted && is_own_git_dir && role != Role::RebasePlan);
            return Ok(matters.then(|| judge::reason(&found).into()));
        }
        let roots: Vec<&Path> = self
            .layers
            .baselines
            .iter()
            .map(|baseline| &*baseline.area.root)
            .collect();
        let judge = Judge {
            host: self.host,
            roots: &roots,
            is_checked_git_dir: &|real| self.layers.saw_git_dir(real),
        };
        let known = Known::read(self.host, path, role, git_dir)?;
        Ok(judge
            .objection(&found, self.upper, &difference.path, known.as_ref())?
            .map(|objection| objection.reason))
    }

    /// Whether this path makes a repository of a folder in which the host already has git's risky names.
    fn wakes_repository(&self, path: &Path) -> bool {
        let is_telling = path
            .file_name()
            .is_some_and(|name| is_one_of(name, &["HEAD", "objects", "commondir"]));
        let Some(folder) = path
            .parent()
            .filter(|folder| is_telling && self.is_git_dir(folder))
        else {
            return false;
        };
        let has = |name: &str| {
            self.host
                .stat(&folder.join(name))
                .is_ok_and(|found| found.is_some())
        };
        !self.area.is_git_dir(folder, has) && ["config", "hooks", "commondir"].into_iter().any(has)
    }

    /// Each folder is judged once, from the answer for the one above it, since a sandbox can nest thousands.
    fn git_dir_above(&self, path: &Path) -> Option<PathBuf> {
        let mut known = self.git_dirs.borrow_mut();
        let new: Vec<&Path> = path
            .ancestors()
            .skip(1)
            .take_while(|folder| !known.contains_key(*folder))
            .collect();
        let above_new = new.last().unwrap_or(&path).parent();
        let mut git_dir = above_new.and_then(|folder| known[folder].clone());
        for folder in new.into_iter().rev() {
            if self.is_git_dir(folder) && !is_run_by(git_dir.as_deref(), folder) {
                git_dir = Some(folder.into());
            }
            known.insert(folder.into(), git_dir.clone());
        }
        git_dir
    }

    fn is_git_dir(&self, folder: &Path) -> bool {
        let in_upper = |path: &Path| {
            path.strip_prefix(self.folder)
                .ok()
                .and_then(|inside| self.upper.stat(inside).ok()?)
        };
        let has = |name| {
            in_upper(&folder.join(name))
                .or_else(|| self.host.stat(&folder.join(name)).ok()?)
                .is_some()
        };
        self.area.is_git_dir(folder, has)
    }
}
