//! What matters in a snapshot. The start of a run, its watch, its end and a review all see through this.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Rulebook;
use super::area::{Area, parent};
use super::named::Named;
use super::patterns::Patterns;
use super::repositories::is_git_dir;
use super::snapshot::{Content, Entry, Finding, Folder, Snapshot};
use crate::parallel;
use crate::resolve::resolve;
use crate::staging::Kind;
use crate::text::OsText;

/// A link into these selects a program or library, which the sandbox could have named anyway.
const SYSTEM_FOLDERS: [&str; 8] = [
    "/bin",
    "/dev/null",
    "/lib",
    "/lib64",
    "/nix/store",
    "/opt",
    "/sbin",
    "/usr",
];

/// Why a path is protected, which decides what counts as a harmless change to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The blueprint protects it.
    Settings,
    /// See [`Named`].
    Named,
    Hooks,
    GitConfig,
    Gitmodules,
    Gitfile,
    CommonDir,
    RebasePlan,
    /// A link that leads out of every area.
    OutwardLink,
    /// It is hidden, and not protected otherwise.
    Secret,
}

#[derive(Default)]
pub struct Survey {
    /// Files, links and folders with all that is in them.
    pub protected: BTreeMap<OsText, Role>,
    /// The links among those, and inside them.
    pub protected_links: Vec<(PathBuf, Role)>,
    /// Secrets by their name or content, unless git tracks them.
    pub secrets: Vec<PathBuf>,
    /// Sockets and pipes.
    pub channels: Vec<PathBuf>,
    /// Files that have another name somewhere.
    pub hard_linked: Vec<PathBuf>,
}

/// A whole survey is shared out among the cores in this many parts.
const PARTS: usize = 16;

/// What a folder is, or lies in.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub is_dependency: bool,
    pub is_build: bool,
    pub is_in_git_dir: bool,
    /// Its names are those of branches and tags.
    holds_refs: bool,
    holds_packages: bool,
}

impl Place {
    /// Nobody opens an agent in a package or among dependencies.
    pub fn is_own_work(self) -> bool {
        !self.holds_packages && !self.is_dependency
    }
}

pub struct Places<'a> {
    area: &'a Area,
    snapshot: &'a Snapshot,
    book: &'a Rulebook,
    known: HashMap<&'a OsStr, Place>,
}

impl<'a> Places<'a> {
    pub fn new(area: &'a Area, snapshot: &'a Snapshot, book: &'a Rulebook) -> Self {
        Self {
            area,
            snapshot,
            book,
            known: HashMap::new(),
        }
    }

    /// Each folder is judged once, from the one above it, since a sandbox can nest thousands.
    pub fn of(&mut self, folder: &'a Path) -> Place {
        let unknown: Vec<&Path> = folder
            .ancestors()
            .take_while(|above| !self.known.contains_key(above.as_os_str()))
            .collect();
        for folder in unknown.into_iter().rev() {
            let place = match folder.parent() {
                Some(above) => self.below(self.known[above.as_os_str()], folder),
                None => Place {
                    is_in_git_dir: self.area.is_git_dir,
                    ..Place::default()
                },
            };
            self.known.insert(folder.as_os_str(), place);
        }
        self.known[folder.as_os_str()]
    }

    fn below(&self, mut place: Place, path: &Path) -> Place {
        if place.is_in_git_dir {
            place.holds_refs |= path.ends_with("refs");
            return place;
        }
        let rules = self.book.rules();
        let is_marked = |folder: &std::sync::Arc<Folder>| {
            rules
                .checkpoint
                .dependency_markers
                .iter()
                .any(|marker| folder.get(marker).is_some())
        };
        let is_named_dependency = rules.checkpoint.dependencies.matches(path);
        place.is_dependency |=
            is_named_dependency || self.snapshot.folder(path).is_some_and(is_marked);
        place.is_build |= rules.checkpoint.builds.matches(path);
        place.holds_packages |= is_named_dependency || rules.packages.matches(path);
        place.is_in_git_dir = path.ends_with(".git");
        place
    }
}

pub struct Surveyor<'a> {
    pub area: &'a Area,
    pub snapshot: &'a Snapshot,
    pub book: &'a Rulebook,
    pub named: &'a Named,
    /// The roots of all of the run's areas.
    pub roots: &'a [PathBuf],
    /// How the area stood when the run began. The links that it had then are the operator's.
    pub before: &'a Snapshot,
}

impl<'a> Surveyor<'a> {
    pub fn all(&self) -> Survey {
        let folders: Vec<&Path> = self.snapshot.folders.keys().map(|path| &**path).collect();
        let names: usize = self
            .snapshot
            .folders
            .values()
            .map(|folder| folder.entries.len())
            .sum();
        let parts: Vec<&[&Path]> = folders
            .chunks(folders.len().div_ceil(PARTS).max(1))
            .collect();
        let mut survey = Survey::default();
        for part in parallel::map(&parts, names / 10, |part| self.of(part.iter().copied())) {
            survey.protected.extend(part.protected);
            survey.protected_links.extend(part.protected_links);
            survey.secrets.extend(part.secrets);
            survey.channels.extend(part.channels);
            survey.hard_linked.extend(part.hard_linked);
        }
        survey
    }

    pub fn of(&self, folders: impl Iterator<Item = &'a Path>) -> Survey {
        let mut survey = Survey::default();
        let mut places = Places::new(self.area, self.snapshot, self.book);
        let mut protected_folders = HashMap::new();
        for path in folders {
            let Some(folder) = self
                .snapshot
                .folder(path)
                .filter(|folder| !folder.entries.is_empty())
            else {
                continue;
            };
            let place = places.of(path);
            let inherited = self.role_of_folder(path, &mut places, &mut protected_folders);
            let scope = self.scope(path, folder);
            for entry in &folder.entries {
                let own = match inherited {
                    None if !place.holds_refs => self.role(&scope, entry, &mut places),
                    _ => None,
                };
                let at = || path.join(&entry.name);
                if let Some(role) = own {
                    survey.protected.insert(at().into(), role);
                }
                match (entry.kind(), own.or(inherited)) {
                    (Kind::Special, _) => survey.channels.push(at()),
                    (Kind::File, _) if entry.stat.links > 1 => survey.hard_linked.push(at()),
                    (Kind::Link, Some(role)) => survey.protected_links.push((at(), role)),
                    _ => {}
                }
                if !place.holds_refs && self.is_secret(path, entry, place) {
                    survey.secrets.push(at());
                }
            }
        }
        survey
    }

    fn is_secret(&self, folder: &Path, entry: &Entry, place: Place) -> bool {
        let names = &self.book.rules().secrets;
        let has_name = |patterns: &Patterns| patterns.start_in(folder, &entry.name.0).is_some();
        // Packages are full of keys for their tests, and a cover on one would keep them from being removed.
        let is_named = || {
            (has_name(&names.env) || (!place.is_dependency && has_name(&names.files)))
                && !names.is_sample(&entry.name)
        };
        matches!(entry.kind(), Kind::File | Kind::Link)
            && match entry.finding {
                Finding::Token => true,
                Finding::Public => false,
                _ => is_named(),
            }
    }

    /// The role of the protected folder that `path` is, or lies in.
    fn role_of_folder(
        &self,
        path: &'a Path,
        places: &mut Places<'a>,
        known: &mut HashMap<&'a OsStr, Option<Role>>,
    ) -> Option<Role> {
        let unknown: Vec<&Path> = path
            .ancestors()
            .take_while(|above| !known.contains_key(above.as_os_str()))
            .collect();
        for folder in unknown.into_iter().rev() {
            let role = folder
                .parent()
                .and_then(|above| match known[above.as_os_str()] {
                    Some(_) if self.book.rules().shared.matches(folder) => None,
                    Some(role) => Some(role),
                    None if places.of(above).holds_refs => None,
                    None => self.role(
                        &self.scope(above, self.snapshot.folder(above)?),
                        self.snapshot.get(folder)?,
                        places,
                    ),
                });
            known.insert(folder.as_os_str(), role);
        }
        known[path.as_os_str()]
    }

    fn scope(&self, path: &'a Path, folder: &Folder) -> Scope<'a> {
        let is_git_dir_at = |path: &Path, folder: &Folder| {
            is_git_dir(path, folder) || (self.area.is_git_dir && path.as_os_str().is_empty())
        };
        let has_git_dir_above = || {
            self.snapshot
                .folder(parent(path))
                .is_some_and(|above| is_git_dir_at(parent(path), above))
        };
        let name = path.file_name().unwrap_or_default();
        Scope {
            path,
            is_git_dir: is_git_dir_at(path, folder),
            holds_plans: is_one_of(name, &["rebase-merge", "sequencer"]) && has_git_dir_above(),
            may_hold_named: !self.named.is_empty() && self.named.reaches_into(path),
        }
    }

    fn role(&self, scope: &Scope<'a>, entry: &Entry, places: &mut Places<'a>) -> Option<Role> {
        let name = &*entry.name.0;
        let kind = entry.kind();
        if kind == Kind::Special {
            return None;
        } else if let Some(role) = role_for_git(scope, name, kind) {
            return Some(role);
        }
        let rules = self.book.rules();
        let mut is_loaded = |patterns: &Patterns| {
            let start = patterns.start_in(scope.path, name);
            start.is_some_and(|start| !places.of(parent(start)).holds_packages)
        };
        let path = || scope.path.join(name);
        if is_loaded(&rules.protected) {
            Some(Role::Settings)
        } else if scope.may_hold_named
            && (self.named.protects(&path())
                || (kind == Kind::Link && self.named.is_on_the_way(&path())))
        {
            Some(Role::Named)
        } else if kind == Kind::Link
            && rules.protected.passes_through(name)
            && !places.of(parent(scope.path)).holds_packages
        {
            Some(Role::Settings)
        } else if kind == Kind::Link
            && !places.of(scope.path).is_dependency
            && self.is_new_way_out(&path(), entry)
        {
            Some(Role::OutwardLink)
        } else {
            None
        }
    }

    fn is_new_way_out(&self, path: &Path, link: &Entry) -> bool {
        let Content::Link(target) = &link.content else {
            return false;
        };
        if self
            .before
            .get(path)
            .is_some_and(|earlier| earlier.content == link.content)
        {
            return false;
        }
        let Ok(found) = resolve(&self.area.root.join(parent(path)).join(target)) else {
            return false;
        };
        let leads_through_proc = found.links.iter().any(|link| link.at.starts_with("/proc"));
        let is_within = |folder: &Path| found.real.starts_with(folder);
        let is_ours = self.roots.iter().any(|root| is_within(root));
        leads_through_proc
            || !(is_ours
                || SYSTEM_FOLDERS
                    .iter()
                    .any(|folder| is_within(folder.as_ref())))
    }
}

/// What is worked out once for all the names in a folder.
struct Scope<'a> {
    path: &'a Path,
    is_git_dir: bool,
    /// It has the steps of a stopped rebase or cherry-pick.
    holds_plans: bool,
    may_hold_named: bool,
}

fn role_for_git(scope: &Scope, name: &OsStr, kind: Kind) -> Option<Role> {
    let is = |names: &[&str]| is_one_of(name, names);
    match kind {
        _ if scope.is_git_dir && is(&["hooks"]) => Some(Role::Hooks),
        Kind::Folder => None,
        _ if scope.is_git_dir && is(&["config", "config.worktree"]) => Some(Role::GitConfig),
        _ if scope.is_git_dir && is(&["commondir"]) => Some(Role::CommonDir),
        // Behind such a link, git's files would have other names than the ones that are protected.
        Kind::Link
            if scope.is_git_dir && is(&["modules", "rebase-merge", "sequencer", "worktrees"]) =>
        {
            Some(Role::RebasePlan)
        }
        _ if scope.holds_plans && is(&["git-rebase-todo", "opts", "strategy"]) => {
            Some(Role::RebasePlan)
        }
        _ if is(&[".git"]) => Some(Role::Gitfile),
        _ if is(&[".gitmodules"]) && scope.path.as_os_str().is_empty() => Some(Role::Gitmodules),
        _ => None,
    }
}

/// Some filesystems ignore letter case.
pub fn is_one_of(name: &OsStr, names: &[&str]) -> bool {
    names.iter().any(|listed| name.eq_ignore_ascii_case(listed))
}
