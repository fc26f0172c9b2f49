//! What a run writes in its skills folders: an overlay's upper layer for each, under `staged/RUN`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::commit::{Author, Commit};
use super::content::Content;
use super::decided::Decided;
use super::ledger::Ledger;
use super::store::Store;
use super::view::View;
use crate::plan::skills::{ACTIVE, NOTHING};
use crate::plan::step::{self, Action, Step};
use crate::rails::MemoryRail;
use crate::staging::Tree;
use crate::state::{RunId, State, files};

/// What one run may propose, so that it can neither fill the store nor keep it locked.
const MOST_SKILLS: usize = 2000;
const MOST_BYTES: u64 = 256 << 20;

/// All that is needed to find a run's proposals. It goes in the log, and so outlives a crash.
#[derive(Clone, Serialize, Deserialize)]
pub struct Staged {
    pub store: String,
    /// The length of the store's journal when the run began.
    pub began_at: u64,
    /// For each folder, whether it showed the store.
    layers: Vec<bool>,
}

/// Keeps the skills that a run sees from changing, until it is dropped.
pub struct Snapshot {
    pub staged: Staged,
    _view: View,
}

impl Snapshot {
    /// Points the plan's skills folders at the store as it is now. `None` if the plan has none.
    pub fn take(state: &State, store: &str, run: &RunId, steps: &mut [Step]) -> Result<Option<Self>> {
        let store = Store::named(state, store);
        let mut overlays = steps.iter_mut().filter_map(|step| match &mut step.action {
            Action::Overlay { lower, store: upper } if lower.starts_with(&store.root) => Some((lower, upper)),
            _ => None,
        });
        let Some(first) = overlays.next() else { return Ok(None) };
        let (view, mut layers) = (store.view()?, Vec::new());
        for (lower, upper) in [first].into_iter().chain(overlays) {
            let shows_store = lower.ends_with(ACTIVE);
            let folder = if shows_store { view.folder.clone() } else { store.root.join("empty") };
            if lower.ends_with(NOTHING) {
                files::make_private_folder(&folder)?;
            }
            *lower = folder.canonicalize()?.into();
            *upper = step::Store::Once(staging_of(&store, run).join(layers.len().to_string()).into());
            layers.push(shows_store);
        }
        Ok(Some(Self { staged: Staged { store: store.name, began_at: view.shows, layers }, _view: view }))
    }
}

fn staging_of(store: &Store, run: &RunId) -> PathBuf {
    store.root.join(format!("staged/{run}"))
}

/// One skills folder in which something was written.
struct Written {
    upper: Tree,
    shows_store: bool,
    names: Vec<OsString>,
}

impl Staged {
    /// Puts what the run wrote to the gate. Nothing in its sandbox is alive, and doing it twice is
    /// harmless. `judge` is called only if it wrote something.
    pub fn propose(
        &self,
        state: &State,
        run: &RunId,
        judge: impl FnOnce() -> Result<(MemoryRail, Author)>,
    ) -> Result<Vec<Decided>> {
        let store = Store::named(state, &self.store);
        let written = self.written(&staging_of(&store, run))?;
        if written.is_empty() {
            return Ok(Vec::new());
        }
        let ((rail, author), began) = (judge()?, store.ledger_at(self.began_at)?);
        let (mut commit, mut decided, mut bytes) = (Commit::begin(&store)?, Vec::new(), 0);
        let all = written.iter().flat_map(|folder| folder.names.iter().map(move |name| (folder, name)));
        for (count, (folder, name)) in all.enumerate() {
            let shown = name.to_string_lossy();
            if count >= MOST_SKILLS || bytes > MOST_BYTES {
                let refusal = anyhow!("it and all after it are past a run's limit of {MOST_SKILLS} skills or 256 MiB");
                decided.extend(commit.propose(&rail, &author, &shown, None, Err(refusal))?);
                break;
            }
            let (base, before) = folder.base(&store, &began, &shown);
            let after = before.clone().overlaid(&folder.upper, Path::new(name));
            bytes += after.as_ref().map_or(0, Content::size);
            if after.as_ref().ok() != Some(&before) {
                decided.extend(commit.propose(&rail, &author, &shown, base, after)?);
            }
        }
        if !decided.is_empty() {
            state.keep_run(run)?;
        }
        commit.finish()?;
        Ok(decided)
    }

    /// Removes the run's layers, once the journal has all that was in them.
    pub fn clear(&self, state: &State, run: &RunId) {
        // What stays behind is only clutter in our own state.
        let _ = files::remove_tree(&staging_of(&Store::named(state, &self.store), run));
    }

    fn written(&self, staging: &Path) -> Result<Vec<Written>> {
        let mut written = Vec::new();
        for (index, &shows_store) in self.layers.iter().enumerate() {
            let upper = staging.join(format!("{index}/upper"));
            if upper.exists() {
                let upper = Tree::open(&upper)?.insistent();
                // Agents unpack their own bundled skills into dot-folders at every start.
                let names = upper.list(Path::new(""))?.into_iter().map(|(name, _)| name);
                let names: Vec<_> = names.filter(|name| !name.as_encoded_bytes().starts_with(b".")).collect();
                written.extend((!names.is_empty()).then_some(Written { upper, shows_store, names }));
            }
        }
        Ok(written)
    }
}

impl Written {
    /// What lay under the run's writes. If that is damaged, the writes stand alone and count as a conflict.
    fn base(&self, store: &Store, began: &Ledger, name: &str) -> (Option<usize>, Content) {
        let active = began.active(name).filter(|_| self.shows_store);
        active.and_then(|(number, digest)| Some((Some(number), store.content(digest).ok()?))).unwrap_or_default()
    }
}
