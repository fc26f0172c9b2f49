//! Compares what was seen in a live area with its baseline, and has the keeper take what may not stay.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::baseline::{Baseline, Known, covers};
use super::judge::{self, Judge, Objection};
use super::keeper::Keeper;
use super::shelf::Shelf;
use crate::plan::guard::rules::tool_settings;
use crate::plan::guard::{Found, Role, instructions};
use crate::staging::{Kind, Tree};
use crate::state::State;
use crate::text::OsText;

pub struct Check<'a> {
    pub state: &'a State,
    pub baseline: &'a Baseline,
    pub judge: Judge<'a>,
    pub is_tainted: bool,
}

/// What was taken from the host.
pub struct Caught {
    pub path: PathBuf,
    pub reason: String,
}

impl Check<'_> {
    /// Goes through `seen` and every known file, but for those that `is_due` puts off. It is told
    /// whether the operator has a version of the file.
    pub fn run(
        &self,
        seen: Vec<Found>,
        keeper: &mut Keeper,
        mut is_due: impl FnMut(&Found, bool) -> bool,
    ) -> Vec<Caught> {
        let (tree, shelf) = (
            self.judge.host,
            Shelf::of(self.state, &self.baseline.area.root),
        );
        let shields = self.baseline.intact_shields(tree);
        let mut accepted = self
            .baseline
            .accepted(&shelf)
            .unwrap_or_else(|_| self.baseline.as_it_began());
        let mut suspects = suspects(seen, &accepted);
        suspects.retain(|found| self.is_tainted || found.role != Role::Instructions);
        suspects.retain(|found| !shields.iter().any(|shield| covers(shield, &found.path)));
        // A folder in a known file's place is renamed, so what is in it has to be dealt with first.
        suspects.sort_by_cached_key(|found| {
            tree.kind(&found.path)
                .is_ok_and(|kind| kind == Some(Kind::Folder))
        });
        let (mut turn, mut caught, mut rulings) = (None, Vec::new(), Vec::new());
        for found in suspects {
            let key = OsText::from(&found.path);
            let is_known = accepted.get(&key).is_some_and(Option::is_some);
            if matches!(self.objection(&found, accepted.get(&key)), Ok(None))
                || !is_due(&found, is_known)
            {
                continue;
            }
            if turn.is_none() {
                // Another run may have dealt with it while we waited. A full disk must not stop us here.
                turn = Some(shelf.lock());
                accepted = self.baseline.accepted(&shelf).unwrap_or(accepted);
            }
            match self.take(&found, accepted.get(&key), &shelf, keeper) {
                Ok(None) => {}
                Ok(Some(reason)) => {
                    caught.push(Caught {
                        path: tree.path().join(&found.path),
                        reason,
                    });
                    // What a configuration has now is not read back: the sandbox may be writing it again.
                    rulings.push((key.clone(), accepted.get(&key).cloned().flatten()));
                }
                Err(error) => drop(
                    keeper
                        .problems
                        .insert(tree.path().join(&found.path), format!("{error:#}")),
                ),
            }
        }
        if !rulings.is_empty() {
            let noted = shelf.rule(tree, self.baseline.started(), rulings);
            if let Err(error) = noted.and_then(|()| shelf.prune_originals(&self.baseline.known)) {
                keeper.problems.insert(
                    tree.path().into(),
                    format!("was put right, but other runs were not told: {error:#}"),
                );
            }
        }
        caught
    }

    /// Gives the reason, if there is still one. A file that the operator saves meanwhile is judged anew.
    fn take(
        &self,
        found: &Found,
        accepted: Option<&Option<Known>>,
        shelf: &Shelf,
        keeper: &mut Keeper,
    ) -> Result<Option<String>> {
        for tries_left in (0..8).rev() {
            let Some(objection) = self.objection(found, accepted)? else {
                break;
            };
            let reason = objection.reason.clone();
            if keeper.take(
                self.judge.host,
                shelf,
                found,
                accepted.and_then(Option::as_ref),
                objection,
                tries_left > 0,
            )? {
                return Ok(Some(reason));
            }
        }
        Ok(None)
    }

    /// `accepted` is `Some(None)` where it is settled that nothing belongs.
    fn objection(
        &self,
        found: &Found,
        accepted: Option<&Option<Known>>,
    ) -> Result<Option<Objection>> {
        let (tree, known) = (self.judge.host, accepted.and_then(Option::as_ref));
        match tree.kind(&found.path)? {
            None | Some(Kind::Folder) if known.is_some() && self.deletion_matters(found) => {
                Ok(Some(Objection {
                    reason: judge::reason(found).into(),
                    harmless_part: None,
                }))
            }
            Some(_) if accepted.is_some() || self.is_new(found)? => {
                self.judge.objection(found, tree, &found.path, known)
            }
            _ => Ok(None),
        }
    }

    fn deletion_matters(&self, found: &Found) -> bool {
        let is_still_there = |site| {
            self.judge
                .host
                .kind(site)
                .is_ok_and(|kind| kind == Some(Kind::Folder))
        };
        (found.role == Role::Instructions && is_still_there(found.site()))
            || deletion_matters(found, |path| self.baseline.area.rules.names(path))
    }

    /// Whether a file that the survey did not see can have come there during the run.
    fn is_new(&self, found: &Found) -> Result<bool> {
        if self.baseline.is_complete && !found.is_unsurveyed {
            return Ok(true);
        }
        let is_fresh = |path: &Path| {
            anyhow::Ok(
                self.judge
                    .host
                    .stat(path)?
                    .is_some_and(|at| self.baseline.is_fresh(&at)),
            )
        };
        // A rename stamps a folder and its new parent, and leaves the files in it looking old.
        for folder in found
            .path
            .ancestors()
            .skip(1)
            .take_while(|folder| *folder != found.site())
        {
            if is_fresh(folder)? && folder.parent().map_or(Ok(false), is_fresh)? {
                return Ok(true);
            }
        }
        // Adding HEAD or objects turns an old folder into a repository.
        if let Some(git_dir) = found
            .git_dir
            .as_ref()
            .filter(|git_dir| !git_dir.ends_with(".git"))
        {
            let has_fresh = |name| is_fresh(&git_dir.join(name));
            if has_fresh("HEAD")?
                || (is_fresh(git_dir)? && (has_fresh("objects")? || has_fresh("commondir")?))
            {
                return Ok(true);
            }
        }
        is_fresh(&found.path)
    }
}

/// Removing the workspace's own settings changes what runs. Removing a subfolder is ordinary work.
pub fn deletion_matters(found: &Found, is_named: impl Fn(&Path) -> bool) -> bool {
    matches!(found.role, Role::Settings | Role::Instructions)
        && (is_at_root(found) || is_named(&found.path))
}

fn is_at_root(found: &Found) -> bool {
    tool_settings(&found.path).or(instructions::in_workspace(&found.path)) == Some(Path::new(""))
}

/// Shallowest first: a link goes before what is restored behind it, and the root's settings before their copies.
fn suspects(seen: Vec<Found>, accepted: &BTreeMap<OsText, Option<Known>>) -> Vec<Found> {
    let known = accepted.iter().filter_map(|(path, known)| {
        let Known { role, git_dir, .. } = known.as_ref()?;
        let git_dir = git_dir.as_ref().map(|git_dir| git_dir.to_path_buf());
        Some(Found {
            path: path.to_path_buf(),
            kind: Kind::File,
            role: *role,
            git_dir,
            is_unsurveyed: false,
        })
    });
    let mut paths = BTreeSet::new();
    let mut suspects: Vec<Found> = seen
        .into_iter()
        .chain(known)
        .filter(|found| paths.insert(found.path.clone()))
        .collect();
    suspects.sort_by_cached_key(|found| (found.path.iter().count(), found.path.clone()));
    suspects
}

/// Removes the folders that held nothing but what was taken, such as a planted `.vscode`.
pub fn remove_emptied(tree: &Tree, baseline: &Baseline, taken: &Path) {
    for folder in taken.ancestors().skip(1).take_while(|folder| {
        tool_settings(folder)
            .or(instructions::in_workspace(folder))
            .is_some()
    }) {
        let born = tree.stat(folder).ok().flatten().and_then(|found| {
            found
                .created()
                .ok()?
                .duration_since(std::time::UNIX_EPOCH)
                .ok()
        });
        let is_new = born.is_some_and(|born| born.as_nanos() as i64 >= baseline.started());
        if !is_new
            || tree.kind(folder).ok() != Some(Some(Kind::Folder))
            || tree.remove(folder).is_err()
        {
            return;
        }
    }
}
