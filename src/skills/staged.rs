//! What a run writes in its skills folders: a layer for each, under `staged/RUN`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::commit::{Author, Commit};
use super::content::Content;
use super::decided::Decided;
use super::ledger::{Ledger, Scope};
use super::store::Store;
use super::view::View;
use crate::plan::Plan;
use crate::plan::skills::ACTIVE;
use crate::rails::MemoryRail;
use crate::sandbox::step::{self, Access, Action, Owner, Step};
use crate::staging::{Limits, Tree, upper};
use crate::state::{RepositoryId, RunId, State, files};

/// What one run may propose, so that it can neither fill the store nor keep it locked.
const MOST_SKILLS: usize = 2000;
const MOST_BYTES: u64 = 256 << 20;

/// All that is needed to find a run's proposals. It goes in the log, and so outlives a crash.
#[derive(Clone, Serialize, Deserialize)]
pub struct Staged {
    pub store: String,
    /// The length of the store's journal when the run began.
    pub began_at: u64,
    #[serde(default)]
    pub repository: Option<RepositoryId>,
    layers: Vec<Layer>,
}

/// What one skills folder is made of.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Layer {
    Overlay,
    /// The whole store, copied, where the state's file system can hold no overlay: NFS, or a container's root.
    Copy,
    Empty,
}

/// Keeps the skills that a run sees from changing, until it is dropped.
pub struct Snapshot {
    pub staged: Staged,
    _view: View,
}

impl Snapshot {
    /// Points the plan's skills folders at the store as it is now. `None` if the plan has none.
    pub fn take(
        state: &State,
        plan: &Plan,
        run: &RunId,
        steps: &mut [Step],
    ) -> Result<Option<Self>> {
        let store = Store::named(state, plan.policy.skills.store());
        let is_ours = |action: &&mut Action| {
            action
                .source()
                .is_some_and(|lower| lower.starts_with(&store.root))
        };
        let actions: Vec<&mut Action> = steps
            .iter_mut()
            .map(|step| &mut step.action)
            .filter(is_ours)
            .collect();
        if actions.is_empty() {
            return Ok(None);
        }
        let view = store.view(plan.repository.as_ref())?;
        let mut layers = Vec::new();
        for action in actions {
            let shows_store = action.source().is_some_and(|lower| lower.ends_with(ACTIVE));
            let staging = staging_of(&store, run).join(layers.len().to_string());
            let layer = match shows_store {
                false => Layer::Empty,
                true if upper::can_be_held_in(&store.root) => Layer::Overlay,
                true => Layer::Copy,
            };
            *action = layer.prepare(&view.folder, &staging)?;
            layers.push(layer);
        }
        Ok(Some(Self {
            staged: Staged {
                store: store.name,
                began_at: view.shows,
                repository: plan.repository.clone(),
                layers,
            },
            _view: view,
        }))
    }
}

impl Layer {
    /// Whichever it is, the run's writes end up in `staging/upper`.
    fn prepare(self, view: &Path, staging: &Path) -> Result<Action> {
        if self == Self::Overlay {
            return Ok(Action::Overlay {
                lower: view.canonicalize()?.into(),
                store: step::Store::Once(staging.into()),
            });
        }
        let own = staging.join("upper");
        files::make_private_folder(&own)?;
        if self == Self::Copy {
            Tree::open(view)?.freeze(Path::new(""), Limits::NONE, &Tree::open(&own)?)?;
        }
        Ok(Action::Bind {
            source: own.canonicalize()?.into(),
            access: Access::Write,
            owner: Owner::Caller,
        })
    }
}

fn staging_of(store: &Store, run: &RunId) -> PathBuf {
    store.root.join(format!("staged/{run}"))
}

/// One skills folder in which something was written.
struct Written {
    upper: Tree,
    layer: Layer,
    names: BTreeSet<OsString>,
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
        let mut written = self.written(&staging_of(&store, run))?;
        if written.is_empty() {
            return Ok(Vec::new());
        }
        let began = store.ledger_at(self.began_at)?;
        let scope = began.scope_of(self.repository.as_ref());
        let all = written
            .iter_mut()
            .flat_map(|folder| folder.changes(&store, &began, &scope));
        let mut changes = all.enumerate().peekable();
        if changes.peek().is_none() {
            return Ok(Vec::new());
        }
        let (rail, author) = judge()?;
        let (mut commit, mut decided, mut bytes) = (Commit::begin(&store)?, Vec::new(), 0);
        let scope = commit.ledger.scope_of(self.repository.as_ref());
        for (count, (name, base, content)) in changes {
            bytes += content.as_ref().map_or(0, Content::size);
            if count >= MOST_SKILLS || bytes > MOST_BYTES {
                let refusal = anyhow!(
                    "it and all after it are past a run's limit of {MOST_SKILLS} skills or 256 MiB"
                );
                decided.extend(commit.propose(
                    &rail,
                    &author,
                    &scope,
                    &name,
                    base,
                    Err(refusal),
                )?);
                break;
            }
            decided.extend(commit.propose(&rail, &author, &scope, &name, base, content)?);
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
        for (index, &layer) in self.layers.iter().enumerate() {
            let upper = staging.join(format!("{index}/upper"));
            if upper.exists() {
                let upper = Tree::open(&upper)?.insistent();
                // Agents unpack their own bundled skills into dot-folders at every start.
                let names = upper.list(Path::new(""))?.into_iter().map(|(name, _)| name);
                let names: BTreeSet<_> = names
                    .filter(|name| !name.as_encoded_bytes().starts_with(b"."))
                    .collect();
                written.extend(
                    (!names.is_empty() || layer == Layer::Copy).then_some(Written {
                        upper,
                        layer,
                        names,
                    }),
                );
            }
        }
        Ok(written)
    }
}

impl Written {
    /// Each skill that the run changed, with the version that it began with and what it left. One is in memory at a time.
    fn changes<'a>(
        &'a mut self,
        store: &'a Store,
        began: &'a Ledger,
        scope: &'a Scope,
    ) -> impl Iterator<Item = (String, Option<usize>, Result<Content>)> {
        if self.layer == Layer::Copy {
            self.names.extend(
                began
                    .skills
                    .keys()
                    .filter(|name| began.active(name, scope).is_some())
                    .map(Into::into),
            );
        }
        self.names.iter().filter_map(|name| {
            let (folder, name) = (Path::new(name), name.to_string_lossy().into_owned());
            // If the stored version is damaged, the run's writes stand alone and count as a conflict.
            let active = match self.layer {
                Layer::Empty => None,
                Layer::Overlay | Layer::Copy => began.active(&name, scope),
            };
            let (base, before) = active
                .and_then(|(number, digest)| Some((Some(number), store.content(digest).ok()?)))
                .unwrap_or_default();
            let after = match self.layer {
                Layer::Overlay => before.clone().overlaid(&self.upper, folder),
                Layer::Copy | Layer::Empty => Content::read(&self.upper, folder),
            };
            (after.as_ref().ok() != Some(&before)).then_some((name, base, after))
        })
    }
}
