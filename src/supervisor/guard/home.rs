//! Holds what a tainted run did to the memory files, hooks and settings in its persistent home.
//!
//! A run that has the home to itself first notes how they stand. A tainted run ends by putting them
//! back that way. All that takes is on disk, so the check outlives a crash.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::baseline::Known;
use super::judge::Objection;
use super::keeper::Keeper;
use super::servers::{self, Servers};
use super::service::{report, report_after_crash, wait_for_death};
use super::shelf::Shelf;
use super::summary::Findings;
use crate::gate::Gate;
use crate::plan::guard::instructions::{InHome, in_home};
use crate::plan::guard::{Found, Memory, Role};
use crate::plan::resolve::resolve;
use crate::plan::step::Action;
use crate::staging::{Held, Kind, Tree, changed_at};
use crate::state::{RunId, State, files, key_for};
use crate::supervisor::recovery::Crashed;
use crate::supervisor::{Outcome, Run, Service};
use crate::text::OsText;

const FORMAT_VERSION: u32 = 1;
const USERS: &str = "home-users";
/// No copy is kept of a larger file, so a change to it is held and nothing is put back.
const LARGEST_KEPT: u64 = 64 << 20;
const REASON: &str = "in the sandbox's home: an agent loads it, and a tainted run wrote it";

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Standing {
    files: Vec<(OsText, Noted)>,
    servers: Servers,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Noted {
    /// Its inode, length and change time, so that an unchanged file is not read at every start.
    stamp: (u64, u64, i64),
    known: Option<Known>,
}

/// `home-users/HOME@RUN`, for as long as the run may have something in the home to answer for.
#[derive(Serialize, Deserialize)]
struct User {
    v: u32,
    init: i32,
    /// Links that nemogate itself makes in the home at every start.
    links: Vec<OsText>,
}

struct Home {
    state: State,
    run: RunId,
    root: PathBuf,
}

struct Watched {
    home: Home,
    user: User,
    gate: Arc<Gate>,
}

/// Must come after nemogate's own writes to the home, and before the command starts.
pub fn start(run: &Run, gate: &Arc<Gate>) -> Result<Option<Box<dyn Service>>> {
    let home = run.plan.steps.iter().find_map(|step| match &step.action {
        Action::Home { source } => Some((&step.path, source)),
        _ => None,
    });
    let Some(((at, root), sandbox)) = home.zip(run.sandbox.as_ref()) else {
        return Ok(None);
    };
    let links = run
        .plan
        .steps
        .iter()
        .filter(|step| matches!(step.action, Action::Link { .. }));
    let links = links
        .filter_map(|step| step.path.strip_prefix(at).ok())
        .map(Into::into)
        .collect();
    let user = User {
        v: FORMAT_VERSION,
        init: sandbox.init_pid().as_raw(),
        links,
    };
    let home = Home {
        state: run.state.clone(),
        run: run.log.run().clone(),
        root: root.to_path_buf(),
    };
    home.enter(&user)
        .context("cannot note the instructions in the sandbox's home")?;
    Ok(Some(Box::new(Watched {
        home,
        user,
        gate: gate.clone(),
    })))
}

impl Service for Watched {
    fn finish(&mut self, run: &Run, outcome: &mut Outcome) -> Result<()> {
        report(
            run,
            &self.home.leave(&self.user, self.gate.taint().is_some())?,
            outcome,
        )
    }
}

pub fn finish_after_crash(crashed: &Crashed) -> Result<()> {
    let Some(name) = crashed.start.as_ref().and_then(|start| start.home.as_ref()) else {
        return Ok(());
    };
    let root = resolve(&crashed.state.home_of(name))?.real;
    let home = Home {
        state: crashed.state.clone(),
        run: crashed.log.run().clone(),
        root,
    };
    // A run that was killed before it had written this never started its command.
    let written = files::if_present(fs::read(home.user_file()))?.filter(|bytes| !bytes.is_empty());
    let Some(user) = written
        .map(|bytes| serde_json::from_slice::<User>(&bytes))
        .transpose()?
    else {
        return Ok(());
    };
    anyhow::ensure!(
        user.v == FORMAT_VERSION,
        "another version of nemogate ran it"
    );
    wait_for_death(user.init);
    report_after_crash(crashed.log, &home.leave(&user, crashed.taint().is_some())?)
}

impl Home {
    fn standing_file(&self) -> PathBuf {
        Memory::folder(&self.state, &self.root).join("instructions.json")
    }

    fn user_file(&self) -> PathBuf {
        self.state
            .root
            .join(format!("{USERS}/{}@{}", key_for(&self.root), self.run))
    }

    fn standing(&self) -> Result<Standing> {
        Ok(files::load(&self.standing_file(), FORMAT_VERSION)?.unwrap_or_default())
    }

    fn enter(&self, user: &User) -> Result<()> {
        let (users, prefix) = (self.state.folder(USERS)?, key_for(&self.root) + "@");
        let turn = File::open(&users)?;
        turn.lock()?;
        // What another run has written and not yet answered for must not pass for the way things stood.
        let is_unfinished = |run: RunId| match self.state.marker(&run.name) {
            Ok(marker) => marker.is_some_and(|marker| marker.contains(&run.to_string())),
            Err(_) => true,
        };
        if !files::names_in(&users)?
            .iter()
            .filter_map(|name| name.strip_prefix(&prefix)?.parse().ok())
            .any(is_unfinished)
        {
            self.note()?;
        }
        Ok(fs::write(self.user_file(), serde_json::to_vec(user)?)?)
    }

    fn note(&self) -> Result<()> {
        let (tree, shelf, earlier) = (
            Tree::open(&self.root)?.insistent(),
            Shelf::of(&self.state, &self.root),
            self.standing()?,
        );
        let noted: BTreeMap<&Path, &Noted> = earlier
            .files
            .iter()
            .map(|(path, noted)| (&**path, noted))
            .collect();
        let mut now = Standing {
            files: Vec::new(),
            servers: servers::read(&tree).unwrap_or_default(),
        };
        for path in loaded(&tree, |_, _| {}) {
            let Some(stamp) = stamp(&tree, &path)? else {
                continue;
            };
            let known = match noted.get(&*path).filter(|noted| noted.stamp == stamp) {
                Some(noted) => noted.known.clone(),
                None if stamp.1 > LARGEST_KEPT => None,
                None => Known::read(&tree, &path, Role::Instructions, None)?,
            };
            known
                .iter()
                .try_for_each(|known| shelf.keep_original(&tree, &path, known))?;
            now.files.push((path.into(), Noted { stamp, known }));
        }
        if now != earlier {
            files::store(&self.standing_file(), FORMAT_VERSION, &now)?;
            let in_use = now
                .files
                .into_iter()
                .filter_map(|(path, noted)| Some((path, noted.known?)));
            shelf.prune_originals(&in_use.collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Nothing in the sandbox may be alive. Doing it twice is harmless.
    fn leave(&self, user: &User, is_tainted: bool) -> Result<Findings> {
        let findings = if is_tainted && self.root.exists() {
            self.hold(user)?
        } else {
            Findings::default()
        };
        files::if_present(fs::remove_file(self.user_file()))?;
        Ok(findings)
    }

    fn hold(&self, user: &User) -> Result<Findings> {
        let (tree, shelf) = (
            Tree::open(&self.root)?.insistent(),
            Shelf::of(&self.state, &self.root),
        );
        let (_turn, standing, mut keeper) = (
            shelf.lock()?,
            self.standing()?,
            Keeper::new(&self.state, &self.run),
        );
        let seen = loaded(&tree, |path, error| {
            drop(
                keeper
                    .problems
                    .insert(self.root.join(path), format!("{error:#}")),
            )
        });
        // In this order a link goes before what is put back behind it.
        let mut suspects: BTreeMap<PathBuf, Option<&Noted>> =
            seen.into_iter().map(|path| (path, None)).collect();
        suspects.extend(
            standing
                .files
                .iter()
                .map(|(path, noted)| (path.to_path_buf(), Some(noted))),
        );
        suspects.retain(|path, _| !user.links.iter().any(|link| **link == **path));
        let changed = suspects
            .into_iter()
            .filter(|(path, noted)| !is_as_noted(&tree, path, *noted).unwrap_or(false));
        let mut changed: Vec<_> = changed
            .map(|(path, noted)| (path, noted.and_then(|noted| noted.known.as_ref()), None))
            .collect();
        // A folder in a file's place is renamed, so what is in it has to be dealt with first.
        changed.sort_by_cached_key(|(path, ..)| {
            tree.kind(path).is_ok_and(|kind| kind == Some(Kind::Folder))
        });
        changed.extend(
            servers::put_back(&tree, &standing.servers)
                .map(|kept| (servers::FILE.into(), None, Some(kept))),
        );
        for (path, known, harmless_part) in changed {
            let found = Found {
                path,
                kind: Kind::File,
                role: Role::Instructions,
                git_dir: None,
                is_unsurveyed: false,
            };
            let objection = Objection {
                reason: REASON.into(),
                harmless_part,
            };
            if let Err(error) = keeper.take(&tree, &shelf, &found, known, objection, false) {
                keeper
                    .problems
                    .insert(self.root.join(&found.path), format!("{error:#}"));
            }
        }
        let mut changes = Vec::new();
        if Held::folder(&self.state, &self.run).exists() {
            changes = keeper
                .held()
                .and_then(|held| held.flush(None).and_then(|()| held.changes()))?;
            changes.retain(|change| *change.root == *self.root);
        }
        Ok(Findings::new(
            &self.root,
            changes,
            Vec::new(),
            &keeper.problems,
        ))
    }
}

fn stamp(tree: &Tree, path: &Path) -> Result<Option<(u64, u64, i64)>> {
    Ok(tree
        .stat(path)?
        .map(|found| (found.ino(), found.len(), changed_at(&found))))
}

fn is_as_noted(tree: &Tree, path: &Path, noted: Option<&Noted>) -> Result<bool> {
    let found = tree.stat(path)?.context("it has gone")?;
    Ok(match noted {
        None => {
            found.len() <= 1024
                && tree
                    .read(path, 1024)?
                    .is_some_and(|bytes| says_nothing(&bytes))
        }
        Some(Noted {
            stamp: then,
            known: None,
        }) => stamp(tree, path)? == Some(*then),
        Some(Noted {
            stamp: (_, length, _),
            known: Some(known),
        }) => found.len() == *length && tree.node(path)?.as_ref() == Some(&known.node),
    })
}

/// An empty file is what a granted one is mounted on, and opencode starts its settings with their schema alone.
fn says_nothing(bytes: &[u8]) -> bool {
    let bare = serde_json::json!({ "$schema": "https://opencode.ai/config.json" });
    bytes.is_empty()
        || serde_json::from_slice(bytes).is_ok_and(|settings: serde_json::Value| settings == bare)
}

/// The files and links that an agent would load, in order.
fn loaded(tree: &Tree, mut failed: impl FnMut(&Path, anyhow::Error)) -> Vec<PathBuf> {
    let (mut found, mut folders) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for (name, kind) in tree
            .list(&folder)
            .map_err(|error| failed(&folder, error))
            .unwrap_or_default()
        {
            let path = folder.join(name);
            match (in_home(&path), kind) {
                (InHome::Other, _) | (InHome::OnTheWay, Kind::File) | (_, Kind::Special) => {}
                (_, Kind::Folder) => folders.push(path),
                _ => found.push(path),
            }
        }
    }
    found.sort_unstable();
    found
}
