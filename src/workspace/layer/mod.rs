//! The private layer: a copy of each protected or secret path, which the sandbox has in its place.
//!
//! Each such path is a *site*. Its files are in three places: on the host, in `view/files/` (the private
//! version, which is mounted inside) and in `base/` (the host's version when the two last agreed). So a
//! change on either side is known for what it is, and [`sync`] carries it over or holds it.
//!
//! A site that appears during a run was not covered, and either side may have written it. What is not
//! harmless there is *taken*: moved from the host into the layer.

mod admit;
mod checkouts;
mod config;
mod covers;
mod git_lists;
mod guests;
mod hidden;
mod publish;
mod state;
mod sync;
mod take;
mod tracked;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

pub use git_lists::GIT_CONFIG;
pub use state::{flush_guest, heartbeat, last_heartbeat};

use super::area::Checkout;
use super::judge::Judge;
use super::named::Named;
use super::secrets::Redaction;
use super::snapshot::{self, Snapshot, under};
use super::survey::{Role, Survey};
use super::version::Version;
use super::{Rulebook, Store};
use crate::staging::Tree;
use crate::state::RunId;
use crate::text::OsText;
pub(super) use state::check;
use state::{Guest, LayerState, Site, SkipBit};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// The run's command has not started.
    Start,
    Live,
    /// Nothing in the run's sandbox is alive.
    End,
    /// No run, but a command of the operator's.
    Command,
}

/// Who is looking at the layer, and when.
pub struct Visit<'a> {
    pub run: &'a RunId,
    pub phase: Phase,
    /// Whether none of the sandbox's processes has run since before this time. What changed then is
    /// the operator's work.
    pub was_idle_at: &'a dyn Fn(i64) -> bool,
    /// The sandbox has just written to a file, and so is probably the maker of a new secret.
    pub has_written: &'a dyn Fn() -> bool,
    pub roots: &'a [PathBuf],
    /// Is called before anything is taken. The sandbox must then stand still until it has its covers.
    pub freeze: &'a dyn Fn() -> Result<()>,
}

impl<'a> Visit<'a> {
    /// One with no live sandbox to ask about or to freeze.
    pub fn new(run: &'a RunId, phase: Phase, roots: &'a [PathBuf]) -> Self {
        Self {
            run,
            phase,
            roots,
            was_idle_at: &|_| false,
            has_written: &|| false,
            freeze: &|| Ok(()),
        }
    }
}

/// An area's layer, for as long as its store is locked.
pub struct Layer<'a> {
    checkout: &'a Checkout,
    book: &'a Rulebook,
    visit: Visit<'a>,
    /// The store's folder. A sandbox writes below `view/`.
    stored: Tree,
    state: LayerState,
    saved: LayerState,
    guests: BTreeMap<RunId, Guest>,
    /// Where the host's present version is known to be the operator's.
    vouched_for: BTreeSet<OsText>,
    /// Where the operator has just applied or discarded a held change.
    answered: BTreeSet<OsText>,
    pub news: News,
}

#[derive(Default)]
pub struct News {
    /// What was moved from the host into the layer, and why.
    pub taken: Vec<(PathBuf, String)>,
    pub problems: Vec<(PathBuf, String)>,
    /// What the sandbox has written in an agent's folder, and the host has been given.
    pub passed_prose: Vec<PathBuf>,
    /// git was busy with a file, so another look is needed soon.
    pub is_unfinished: bool,
    /// Without this, nothing on the host has been written.
    pub has_changed: bool,
    /// The tracked files of which git has a newer version than the host.
    pub behind: Vec<PathBuf>,
}

fn private(path: &Path) -> PathBuf {
    Path::new("view/files").join(path)
}

fn base(path: &Path) -> PathBuf {
    Path::new("base").join(path)
}

/// Whether a run is using the layer, or it holds something that still waits for the operator.
pub fn is_in_use(state: &crate::state::State, store: &Store) -> bool {
    let is_waiting = |record: &state::Record| {
        let published = record.published.as_ref();
        record.held.is_some()
            && published.is_none_or(|it| super::held::Held::folder(state, &it.run).exists())
    };
    let is_idle = || {
        let guests = state::guests(store)?;
        let has_live_guest = guests.keys().any(|run| state.is_unfinished(run));
        anyhow::Ok(!has_live_guest && !LayerState::load(store)?.files.values().any(is_waiting))
    };
    !is_idle().unwrap_or(false)
}

pub fn has_guests(store: &Store) -> bool {
    !state::guests(store).is_ok_and(|guests| guests.is_empty())
}

/// A held change that sandboxes see in place of the host's version.
pub struct PrivateChange {
    pub path: OsText,
    pub run: RunId,
    /// The change's `after`.
    pub place: Option<OsText>,
    /// When a sandbox last wrote it.
    pub changed: i64,
}

/// Those to hidden files are left out.
pub fn private_changes(store: &Store) -> Result<Vec<PrivateChange>> {
    let state = LayerState::load(store)?;
    let mut changes = Vec::new();
    for (path, record) in &state.files {
        let role = state.site_of(path).map(|(_, site)| site.role);
        if let Some(published) = &record.published
            && role != Some(Role::Secret)
        {
            changes.push(PrivateChange {
                path: path.clone(),
                run: published.run.clone(),
                place: published.place.clone(),
                changed: record.private.as_ref().map_or(0, |seen| seen.stat.changed),
            });
        }
    }
    Ok(changes)
}

/// The secrets that a run would hide now. Nothing is stored.
pub fn would_hide(
    checkout: &Checkout,
    book: &Rulebook,
    survey: &Survey,
    snapshot: &Snapshot,
    named: &Named,
) -> Result<BTreeMap<PathBuf, Redaction>> {
    let mut state = LayerState::load(&checkout.store)?;
    let finder = hidden::Finder {
        checkout,
        book,
        snapshot,
        phase: Phase::Start,
        has_written: &|| false,
    };
    finder.update(&mut state, survey, named)?;
    Ok(state.hidden_from(&checkout.area))
}

impl<'a> Layer<'a> {
    /// The caller has the store's lock.
    pub fn open(checkout: &'a Checkout, book: &'a Rulebook, visit: Visit<'a>) -> Result<Self> {
        let state = LayerState::load(&checkout.store)?;
        Ok(Self {
            stored: Tree::open(&checkout.store.folder)?.insistent(),
            saved: state.clone(),
            guests: state::guests(&checkout.store)?,
            vouched_for: BTreeSet::new(),
            answered: BTreeSet::new(),
            news: News::default(),
            checkout,
            book,
            visit,
            state,
        })
    }

    /// Takes the host's present version of a path for the operator's own.
    pub fn vouch_for(&mut self, path: &Path) {
        self.vouched_for.insert(path.into());
    }

    /// Like [`Layer::vouch_for`], for what a command has written. A live run must not take it for a plant.
    pub fn approve(&mut self, path: &Path, version: Option<&Version>) {
        self.vouch_for(path);
        let seen = if self.has_guests() {
            state::Seen::now(&self.checkout.tree, path).ok().flatten()
        } else {
            None
        };
        let on_host = Version::on_disk(&self.checkout.tree, path).ok().flatten();
        if let Some(seen) = seen.filter(|_| super::version::are_same(version, on_host.as_ref())) {
            self.state.approved.insert(path.into(), seen.fingerprint);
        }
    }

    /// Makes this the sandbox's version of a file in a site, as if the sandbox had written it.
    /// `redaction` is what it was shown of a secret.
    pub fn offer(
        &mut self,
        site: &Path,
        role: Role,
        redaction: Option<Redaction>,
        path: &Path,
        version: Option<&Version>,
    ) -> Result<()> {
        if let Some((redaction, found)) = redaction.zip(self.checkout.tree.stat(path)?) {
            self.state.secrets.insert(
                path.into(),
                state::Secret {
                    redaction,
                    inode: snapshot::Stat::from(&found).inode,
                },
            );
        }
        if !self.state.sites.contains_key(site.as_os_str()) {
            self.state.sites.insert(
                site.into(),
                Site {
                    role,
                    is_disposable: false,
                },
            );
            self.vouch_for(site);
        }
        self.sync_site(site)?;
        // What the layer held there stays among its own run's changes.
        if let Some(record) = self.state.files.get_mut(path.as_os_str()) {
            record.published = None;
        }
        self.set_private(path, version)
    }

    /// Brings every site and git's view of them up to date, and stores the result.
    pub fn update(&mut self, snapshot: &Snapshot) -> Result<()> {
        if self.state == LayerState::default() && self.checkout.area.hidden.is_empty() {
            return self.register();
        }
        if self.visit.phase == Phase::Start {
            self.drop_hidden_copies()?;
        }
        let mut work_trees = self.work_trees(snapshot);
        for work_tree in &work_trees {
            self.follow_checkouts(work_tree)?;
        }
        let mut sites: Vec<OsText> = self.state.sites.keys().cloned().collect();
        // A site that has been moved is known by its old record, so the new ones go first.
        sites.sort_by_cached_key(|site| self.saved.sites.contains_key(site));
        for site in sites {
            if let Err(error) = self.sync_site(&site) {
                self.news.problems.push((
                    site.to_path_buf(),
                    format!("could not be guarded: {error:#}"),
                ));
            }
        }
        self.drop_finished_sites()?;
        self.register()?;
        if !self.has_guests() {
            self.state.approved.clear();
        }
        self.update_placeholders()?;
        let tracked = self.state.tracked.clone();
        let is_changed: Vec<bool> = work_trees
            .iter_mut()
            .map(|work_tree| self.update_skip_bits(work_tree))
            .collect();
        // git must never find a bit that the patterns do not account for.
        self.update_git_lists(&work_trees)?;
        for (work_tree, _) in work_trees
            .iter()
            .zip(is_changed)
            .filter(|(_, is_changed)| *is_changed)
        {
            if !self.write_index(work_tree)? {
                self.news.is_unfinished = true;
                let ours = tracked
                    .iter()
                    .filter(|(_, earlier)| earlier.skip_bit == SkipBit::Ours);
                for (path, earlier) in ours {
                    self.state
                        .tracked
                        .entry(path.clone())
                        .or_insert_with(|| earlier.clone())
                        .skip_bit = SkipBit::Ours;
                }
            }
        }
        self.save()
    }

    /// An earlier run may have been shown what this one's profile hides.
    fn drop_hidden_copies(&mut self) -> Result<()> {
        for hidden in &self.checkout.area.hidden {
            self.stored.remove_all(&private(hidden))?;
            self.state.files.retain(|path, _| !path.starts_with(hidden));
        }
        Ok(())
    }

    pub fn save(&mut self) -> Result<()> {
        if self.state != self.saved {
            self.state.save(&self.checkout.store)?;
            self.saved = self.state.clone();
            self.news.has_changed = true;
        }
        Ok(())
    }

    /// Whether a change at this path could matter to a site.
    pub fn concerns(sites: &BTreeMap<OsText, Role>, path: &Path) -> bool {
        path.ancestors()
            .any(|above| sites.contains_key(above.as_os_str()))
            || under(sites, path).next().is_some()
    }

    pub fn sites(&self) -> BTreeMap<OsText, Role> {
        self.state
            .sites
            .iter()
            .map(|(path, site)| (path.clone(), site.role))
            .collect()
    }

    fn drop_finished_sites(&mut self) -> Result<()> {
        let is_last = !self.guests.keys().any(|run| run != self.visit.run);
        let is_between_runs = is_last && self.visit.phase == Phase::End;
        let mut finished = Vec::new();
        for (path, site) in &self.state.sites {
            let is_only_for_a_run = matches!(site.role, Role::Named | Role::OutwardLink);
            let is_gone = || {
                !self
                    .checkout
                    .tree
                    .stat(path)
                    .is_ok_and(|found| found.is_some())
                    || self.state.placeholders.contains(path)
            };
            if !self.state.holds_anything_in(path)
                && ((is_only_for_a_run && is_between_runs) || is_gone())
            {
                finished.push(path.clone());
            }
        }
        finished.retain(|path| !self.news.problems.iter().any(|(site, _)| **path == *site));
        // The cover of a site whose folder has been moved is about to show nothing, until it is replaced.
        let has_moved = |site: &OsText| {
            self.guests.values().any(|guest| {
                guest
                    .covered
                    .get(site)
                    .is_some_and(|inode| *inode != self.folder_inode(site))
            })
        };
        if finished.iter().any(has_moved) {
            (self.visit.freeze)()?;
        }
        finished.iter().try_for_each(|path| self.forget_site(path))
    }

    fn forget_site(&mut self, site: &Path) -> Result<()> {
        self.state.sites.remove(site.as_os_str());
        if self.state.site_of(site).is_some() || under(&self.state.sites, site).next().is_some() {
            return Ok(());
        }
        self.state.files.retain(|path, _| !path.starts_with(site));
        self.stored.remove_all(&private(site))?;
        self.stored.remove_all(&base(site))
    }

    fn judge(&self) -> Judge<'a> {
        Judge {
            book: self.book,
            host: &self.checkout.tree,
            roots: self.visit.roots,
        }
    }

    /// Whether any sandbox may be using the layer now, or is about to.
    fn has_guests(&self) -> bool {
        !self.guests.is_empty()
    }
}
