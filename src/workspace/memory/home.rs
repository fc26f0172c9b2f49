//! The files in a persistent home that later runs follow.
//!
//! A run that has the home to itself first notes how they stand, and a tainted run ends by comparing them
//! with that. All it takes is on disk, so the check outlives a crash.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::originals::Originals;
use super::servers::{self, Servers};
use super::{Examiner, Holder, Written, ledger, links, on_disk, unchecked};
use crate::policy::home::{Purpose, purpose_of};
use crate::staging::{Kind, Node, Tree, changed_at};
use crate::state::damage::{Checkup, is_damaged, unless_damaged};
use crate::state::{RunId, State, files, key_for};
use crate::text::OsText;
use crate::workspace::held::Held;
use crate::workspace::summary::Findings;
use crate::workspace::version::{Data, FileVersion, Version};

const FORMAT_VERSION: u32 = 1;
const STANDING: &str = "instructions.json";
const USERS: &str = "home-users";

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Standing {
    files: Vec<(OsText, Noted)>,
    servers: Servers,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Noted {
    /// Its inode, length and change time, so that an unchanged file is not read at every start.
    stamp: (u64, u64, i64),
    /// `None` if it is too large to keep.
    known: Option<Known>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Known {
    node: Node,
}

/// `home-users/HOME@RUN`, for as long as the run may have something in the home to answer for.
#[derive(Serialize, Deserialize)]
pub struct User {
    v: u32,
    pub init: i32,
    /// Links that nemogate itself makes in the home at every start.
    links: Vec<OsText>,
    /// The profile's, beside those that are known anyway.
    #[serde(default)]
    logins: Vec<OsText>,
}

impl User {
    pub fn new(init: i32, links: Vec<OsText>, logins: Vec<OsText>) -> Self {
        Self {
            v: FORMAT_VERSION,
            init,
            links,
            logins,
        }
    }
}

pub(super) fn check(checkup: &mut Checkup) {
    let state = checkup.state;
    for folder in checkup.paths_in(&state.root.join("workspaces")) {
        let path = folder.join(STANDING);
        let read = files::load::<Standing>(&path, FORMAT_VERSION);
        let cost = "the home's next run notes its instructions again";
        checkup.examine(&path, read, cost, || state.set_aside(&path));
    }
}

/// One run's use of a home.
pub struct Home {
    pub state: State,
    pub run: RunId,
    pub root: PathBuf,
}

impl Home {
    fn standing_file(&self) -> PathBuf {
        self.state.notes_on_home(&self.root).join(STANDING)
    }

    fn originals(&self) -> Originals {
        Originals(self.state.notes_on_home(&self.root).join("originals"))
    }

    fn user_file(&self) -> PathBuf {
        self.state
            .root
            .join(format!("{USERS}/{}@{}", key_for(&self.root), self.run))
    }

    /// With no record, every file counts as new. The caller has the lock on [`USERS`].
    fn standing(&self) -> Result<Standing> {
        let read = files::load(&self.standing_file(), FORMAT_VERSION);
        if is_damaged(&read) {
            self.state.set_aside(&self.standing_file())?;
        }
        Ok(unless_damaged(read)?.unwrap_or_default())
    }

    /// What a crashed run gave [`Home::enter`]. With `None`, it never started its command.
    pub fn stored_user(&self) -> Result<Option<User>> {
        let Some(bytes) = files::if_present(fs::read(self.user_file()))? else {
            return Ok(None);
        };
        // A damaged record still says that the run was there.
        let user =
            serde_json::from_slice(&bytes).unwrap_or_else(|_| User::new(0, Vec::new(), Vec::new()));
        ensure!(
            user.v == FORMAT_VERSION,
            "another version of nemogate ran it"
        );
        Ok(Some(user))
    }

    pub fn enter(&self, user: &User) -> Result<()> {
        let users = self.state.folder(USERS)?;
        let prefix = key_for(&self.root) + "@";
        let turn = File::open(&users)?;
        turn.lock()?;
        // What another run has written and not yet answered for must not pass for the way things stood.
        let mut is_alone = true;
        for name in files::names_in(&users)? {
            let Some(Ok(run)) = name.strip_prefix(&prefix).map(str::parse::<RunId>) else {
                continue;
            };
            if self.state.is_unfinished(&run) {
                is_alone = false;
            } else if users.join(&name).exists() {
                // It crashed and its marker or key was lost, so nobody has recorded what it wrote.
                crate::gate::taint::mark_as_unrecorded(&self.state, &self.root)?;
                files::remove_tree(&users.join(name))?;
            }
        }
        if is_alone {
            self.note(user)?;
        }
        Ok(fs::write(self.user_file(), serde_json::to_vec(user)?)?)
    }

    fn note(&self, user: &User) -> Result<()> {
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
        for path in walk(&self.state, &tree, &user.logins, |_, _| {}).into_keys() {
            let Some(stamp) = stamp(&tree, &path)? else {
                continue;
            };
            let known = match noted.get(&*path).filter(|noted| noted.stamp == stamp) {
                Some(noted) => noted.known.clone(),
                None if stamp.1 > ledger::LARGEST_BEFORE => None,
                None => tree.node(&path)?.map(|node| Known { node }),
            };
            if let Some(known) = &known {
                self.originals().keep(&tree, &path, &known.node)?;
            }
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

    /// A tainted run has an `examiner`. Nothing in the sandbox may be alive. Doing it twice is harmless.
    pub fn leave(&self, user: &User, examiner: Option<&Examiner>) -> Result<Findings> {
        let findings = match examiner {
            Some(examiner) if self.root.exists() => self.examine(user, examiner)?,
            _ => Findings::default(),
        };
        files::if_present(fs::remove_file(self.user_file()))?;
        Ok(findings)
    }

    fn examine(&self, user: &User, examiner: &Examiner) -> Result<Findings> {
        let tree = Tree::open(&self.root)?.insistent();
        let turn = File::open(self.state.folder(USERS)?)?;
        turn.lock()?;
        let mut problems = BTreeMap::new();
        let followed = walk(&self.state, &tree, &user.logins, |path, error| {
            problems.extend([unchecked(&self.root.join(path), &error)]);
        });
        let changes = self.changes(&tree, user, &followed)?;
        let mut loaded = Vec::new();
        for Written { path, before, .. } in &changes {
            if followed.get(path) == Some(&Purpose::Agent) {
                loaded.push((path.clone(), before.clone()));
            }
        }
        if let Err(error) = ledger::record(&self.state, &self.run, &self.root, changes) {
            crate::gate::taint::mark_as_unrecorded(&self.state, &self.root)?;
            problems.extend([unchecked(&self.root, &error)]);
        }
        let holder = Holder {
            state: &self.state,
            run: &self.run,
            root: &self.root,
            tree: &tree,
            held_back: false,
        };
        for (path, before) in loaded {
            if let Err(error) = holder.hold_poison(examiner, &path, before.as_ref()) {
                problems.extend([unchecked(&self.root.join(path), &error)]);
            }
        }
        let mut held =
            Held::of(&self.state, &self.run)?.map_or(Ok(Vec::new()), |held| held.changes())?;
        held.retain(|change| *change.root == *self.root);
        let mut findings = Findings::default();
        findings.add_held(&self.root, held);
        findings.add_problems(&self.root, &problems);
        Ok(findings)
    }

    fn changes<'a>(
        &self,
        tree: &'a Tree,
        user: &User,
        followed: &BTreeMap<PathBuf, Purpose>,
    ) -> Result<Vec<Written<'a>>> {
        let standing = self.standing()?;
        let mut suspects: BTreeMap<&Path, Option<&Noted>> =
            followed.keys().map(|path| (&**path, None)).collect();
        for (path, noted) in &standing.files {
            suspects.insert(path, Some(noted));
        }
        suspects.retain(|path, _| !user.links.iter().any(|link| **link == **path));
        let mut changes = vec![Written {
            path: servers::FILE.into(),
            before: servers::as_version(&standing.servers),
            after: present(tree, servers::FILE.as_ref())?,
        }];
        for (path, noted) in suspects {
            let after = on_disk(tree, path)?;
            let is_unchanged = match noted {
                Some(noted) => stamp(tree, path)? == Some(noted.stamp),
                None => after.as_ref().is_some_and(says_nothing),
            };
            if !is_unchanged {
                changes.push(Written {
                    path: path.into(),
                    before: noted.map(|noted| self.original(noted)),
                    after,
                });
            }
        }
        Ok(changes)
    }

    fn original(&self, noted: &Noted) -> Version<'static> {
        let known = noted.known.as_ref();
        let kept = known.and_then(|known| self.originals().version(&known.node));
        kept.unwrap_or(Version::File(FileVersion {
            data: Data::Unknown,
            size: noted.stamp.1,
            mode: 0o644,
            modified: None,
        }))
    }
}

/// What counts of the file at a path.
pub(super) fn present<'a>(tree: &'a Tree, path: &Path) -> Result<Option<Version<'a>>> {
    if path == Path::new(servers::FILE)
        && let Ok(servers) = servers::read(tree)
    {
        return Ok(servers::as_version(&servers));
    }
    on_disk(tree, path)
}

/// Whatever has no purpose by its own name may be a profile's login.
pub(super) fn is_login(path: &Path) -> bool {
    let is_prose = path.extension().is_some_and(|ending| ending == "md");
    purpose_of(path).map_or(!is_prose, |purpose| purpose == Purpose::Login)
        && path != Path::new(servers::FILE)
}

pub(super) fn followed_files(state: &State, tree: &Tree) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(walk(state, tree, &[], |_, _| {}).into_keys());
    paths.push(servers::FILE.into());
    paths
}

fn stamp(tree: &Tree, path: &Path) -> Result<Option<(u64, u64, i64)>> {
    Ok(tree
        .stat(path)?
        .map(|found| (found.ino(), found.len(), changed_at(&found))))
}

/// An empty file is what a granted one is mounted on, and opencode starts its settings with their schema alone.
fn says_nothing(version: &Version) -> bool {
    let bare = serde_json::json!({ "$schema": "https://opencode.ai/config.json" });
    version.read(1024).is_some_and(|bytes| {
        bytes.is_empty()
            || serde_json::from_slice(&bytes)
                .is_ok_and(|settings: serde_json::Value| settings == bare)
    })
}

/// The files and links that a later run would follow, and what those links lead to in the home.
fn walk(
    state: &State,
    tree: &Tree,
    logins: &[OsText],
    mut failed: impl FnMut(&Path, anyhow::Error),
) -> BTreeMap<PathBuf, Purpose> {
    let target_at = |path: &Path| tree.link_target(path).ok().flatten();
    let mut found = BTreeMap::new();
    let mut links_followed = BTreeSet::new();
    // Each has its real path, its kind, and the path under which a program would find it.
    let mut pending = vec![(PathBuf::new(), Kind::Folder, PathBuf::new())];
    while let Some((path, kind, apparent)) = pending.pop() {
        let purpose = purpose_of(&apparent);
        match kind {
            Kind::Folder => {
                let listed = tree.list(&path).map_err(|error| failed(&path, error));
                for (name, kind) in listed.unwrap_or_default() {
                    let inner = apparent.join(&name);
                    if purpose_of(&inner).is_some() {
                        pending.push((path.join(name), kind, inner));
                    }
                }
            }
            Kind::Link if links_followed.insert(path.clone()) => {
                let roots = [&*state.home, Path::new("/home/sandbox")];
                if let Some(real) = links::follow(&path, &roots, target_at)
                    && let Ok(Some(kind)) = tree.kind(&real)
                {
                    pending.push((real, kind, apparent));
                }
                found.insert(path, Purpose::OnTheWay);
            }
            Kind::File if purpose != Some(Purpose::OnTheWay) => {
                found.extend(purpose.map(|purpose| (path, purpose)));
            }
            _ => {}
        }
    }
    for login in logins {
        if tree.kind(login).is_ok_and(|kind| kind == Some(Kind::File)) {
            found.insert(login.to_path_buf(), Purpose::Login);
        }
    }
    found.remove(Path::new(servers::FILE));
    found
}
