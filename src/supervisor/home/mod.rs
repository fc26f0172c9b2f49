//! Holds what a tainted run did to the memory files, hooks and settings in its persistent home.
//!
//! A run that has the home to itself first notes how they stand. A tainted run ends by putting them
//! back that way. All that takes is on disk, so the check outlives a crash.

mod originals;
mod servers;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::workspace::{report, report_after_crash, wait_for_death};
use crate::digest::Digest;
use crate::gate::Gate;
use crate::policy::home::{InHome, in_home};
use crate::resolve::resolve;
use crate::sandbox::step::Action;
use crate::staging::{Kind, Node, Tree, changed_at};
use crate::state::{RunId, State, files, key_for};
use crate::supervisor::recovery::Crashed;
use crate::supervisor::{Outcome, Run, Service};
use crate::text::OsText;
use crate::workspace::Version;
use crate::workspace::held::{Change, Held};
use crate::workspace::summary::Findings;
use originals::Originals;
use servers::Servers;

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

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Known {
    node: Node,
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
        self.state
            .notes_on_home(&self.root)
            .join("instructions.json")
    }

    fn originals(&self) -> Originals {
        Originals(self.state.notes_on_home(&self.root).join("originals"))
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
        let is_unfinished = |run: RunId| self.state.is_unfinished(&run);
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
        let tree = Tree::open(&self.root)?.insistent();
        let earlier = self.standing()?;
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
                None => tree.node(&path)?.map(|node| Known { node }),
            };
            known
                .iter()
                .try_for_each(|known| self.originals().keep(&tree, &path, &known.node))?;
            now.files.push((path.into(), Noted { stamp, known }));
        }
        if now != earlier {
            files::store(&self.standing_file(), FORMAT_VERSION, &now)?;
            self.originals().keep_only(
                now.files
                    .iter()
                    .filter_map(|(_, noted)| Some(&noted.known.as_ref()?.node)),
            )?;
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
        let tree = Tree::open(&self.root)?.insistent();
        let turn = File::open(self.state.folder(USERS)?)?;
        turn.lock()?;
        let standing = self.standing()?;
        let mut problems = BTreeMap::new();
        let seen = loaded(&tree, |path, error| {
            drop(problems.insert(self.root.join(path), format!("{error:#}")))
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
            if let Err(error) = self.hold_one(&tree, &path, known, harmless_part) {
                problems.insert(self.root.join(path), format!("{error:#}"));
            }
        }
        let mut changes =
            Held::of(&self.state, &self.run)?.map_or(Ok(Vec::new()), |held| held.changes())?;
        changes.retain(|change| *change.root == *self.root);
        let mut findings = Findings::default();
        findings.add_held(&self.root, changes);
        findings.add_problems(&self.root, &problems);
        Ok(findings)
    }

    /// Holds what is at the path, or its absence, and puts back the `harmless_part` or else what was `known`.
    fn hold_one(
        &self,
        tree: &Tree,
        path: &Path,
        known: Option<&Known>,
        harmless_part: Option<Vec<u8>>,
    ) -> Result<()> {
        let written = Version::on_disk(tree, path)?.filter(|version| !version.is_folder());
        let mode = written
            .as_ref()
            .and_then(Version::file)
            .map_or(0o644, |file| file.mode);
        let before = match &harmless_part {
            Some(kept) => Some(Node::File {
                digest: Digest::of(kept),
                size: kept.len() as u64,
                mode,
            }),
            None => known.map(|known| known.node.clone()),
        };
        let hold = || {
            let held = Held::create(&self.state, &self.run)?;
            let after = written
                .as_ref()
                .map(|version| held.store(version))
                .transpose()?;
            held.record(&[Change {
                reason: Some(REASON.into()),
                ..Change::new(&self.root, path, before, after)
            }])
        };
        let held = hold();
        if tree.kind(path)? == Some(Kind::Folder) || (held.is_err() && written.is_some()) {
            // A new name needs no free space, and no agent loads it.
            tree.rename(
                path,
                format!("held-by-nemogate-{}", hex::encode(files::random::<4>()?)).as_ref(),
            )?;
        }
        tree.remove(path)?;
        match (harmless_part, known) {
            (Some(kept), _) => drop(tree.put_file(path, mode, &kept[..])?),
            (None, Some(known)) => self.originals().restore(tree, path, &known.node)?,
            (None, None) => {}
        }
        held.context("it could not be held, and has been renamed")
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
