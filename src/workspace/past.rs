//! Finding the run, `undo` or `apply` that the operator means, with its checkpoints.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::Store;
use super::area::{Area, below};
use super::checkpoint::history::{self, Event, Span};
use super::checkpoint::{Blob, Checkpoint, Pack};
use super::snapshot::Snapshot;
use crate::state::State;
use crate::text;

pub struct Past {
    pub event: Event,
    /// The workspace's is the first.
    pub areas: Vec<PastArea>,
    pub is_live: bool,
    /// The last event before it that changed something, if it changed nothing itself.
    pub last_with_changes: Option<Event>,
}

pub struct PastArea {
    pub area: Area,
    before: Option<Blob>,
    /// `None` while it lasts, or if its end was never recorded.
    after: Option<Blob>,
}

impl Past {
    /// The last event in the workspace around `here`, or the last with this name or id. `workspace_of`
    /// gives the workspace of a run elsewhere.
    pub fn find(
        state: &State,
        here: &Path,
        name: Option<&str>,
        workspace_of: impl Fn(&str) -> Option<PathBuf>,
    ) -> Result<Option<Self>> {
        let is_meant = |span: &Span| {
            let id = &span.before.event.id;
            name.is_none_or(|name| id.name.as_str() == name || id.to_string() == name)
        };
        let elsewhere = name.into_iter().filter_map(&workspace_of);
        for root in here.ancestors().map(Path::to_owned).chain(elsewhere) {
            let Ok(key) = Store::key_of(&root) else {
                continue;
            };
            let spans = history::read(&Store::new(state, &key))?;
            if let Some(at) = spans.iter().rposition(is_meant) {
                let mut past = Self::of(state, spans[at].before.event.clone(), &key, &root)?;
                let earlier = spans[..at].iter().rfind(|span| span.may_have_changes());
                past.last_with_changes = earlier.map(|span| span.before.event.clone());
                return Ok(Some(past));
            }
        }
        Ok(None)
    }

    /// The area with the key `found` is now at `root`.
    fn of(state: &State, event: Event, found: &str, root: &Path) -> Result<Self> {
        let is_live = state.is_unfinished(&event.id) && state.is_live(&event.id.name)?;
        let mut areas = Vec::new();
        for key in &event.keys {
            let spans = history::read(&Store::new(state, key))?;
            let Some(at) = spans
                .iter()
                .rposition(|span| span.before.event.id == event.id)
            else {
                continue;
            };
            let span = &spans[at];
            let mut area = span.after.as_ref().unwrap_or(&span.before).area.clone();
            if key == found {
                area.root = root.into();
            }
            // After a power cut, the next checkpoint is the nearest there is to its end.
            let next = spans
                .get(at + 1)
                .map(|next| &next.before)
                .filter(|_| !is_live);
            let after = span
                .after
                .as_ref()
                .or(next)
                .and_then(|line| line.checkpoint);
            areas.push(PastArea {
                area,
                before: span.before.checkpoint,
                after,
            });
        }
        Ok(Self {
            event,
            areas,
            is_live,
            last_with_changes: None,
        })
    }

    /// A review changes nothing on the host.
    pub fn is_review(&self) -> bool {
        self.event.cause == history::Cause::Review
    }

    pub fn may_have_changes(&self) -> bool {
        self.areas.iter().any(|past| past.before != past.after)
    }

    /// Whether one of its checkpoints has an absolute path, or one of its held changes could.
    pub fn has_known(&self, state: &State, path: &Path) -> Result<bool> {
        for past in &self.areas {
            let Some(inside) = below(&past.area.root, path) else {
                continue;
            };
            let (before, after) = past.load(&Pack::open(&Store::new(state, &past.area.key))?)?;
            if before.get(inside).is_some()
                || after.is_some_and(|after| after.get(inside).is_some())
            {
                return Ok(true);
            }
        }
        Ok(self.is_review() || super::held::Held::of(state, &self.event.id)?.is_some())
    }
}

impl PastArea {
    /// How the area stood before, and afterwards if that is known.
    pub fn load(&self, pack: &Pack) -> Result<(Snapshot, Option<Snapshot>)> {
        let Some(before) = self.before else {
            bail!("it ran with --no-checkpoint, so there is nothing to compare with")
        };
        let before = Checkpoint::load(pack, before)?.snapshot;
        let after = self
            .after
            .map(|after| pack.load_beside(after, &before))
            .transpose()?;
        Ok((before, after))
    }
}

/// Files and folders that the operator has named, as absolute paths. None means all.
#[derive(Default)]
pub struct Selection(pub Vec<PathBuf>);

impl Selection {
    /// A relative path starts from `here` if that is in the workspace, and otherwise from its root.
    pub fn new(paths: &[PathBuf], here: &Path, workspace: &Path) -> Result<Self> {
        let start = if here.starts_with(workspace) {
            here
        } else {
            workspace
        };
        let absolute = |path: &PathBuf| {
            let path = start.join(path);
            // Its last name may be a link, which is then what is meant.
            let (folder, name) = path
                .parent()
                .zip(path.file_name())
                .unwrap_or((&path, "".as_ref()));
            let folder = crate::resolve::resolve(folder)
                .with_context(|| format!("cannot look up {}", text::path(&path)))?;
            Ok(folder.real.join(name).components().collect())
        };
        paths.iter().map(absolute).collect::<Result<_>>().map(Self)
    }

    pub fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn includes(&self, root: &Path, path: &Path) -> bool {
        self.is_all()
            || self.0.iter().any(|named| {
                root.starts_with(named)
                    || below(root, named).is_some_and(|named| path.starts_with(named))
            })
    }

    /// Whether this folder, or something in it, has been named.
    pub fn reaches_into(&self, root: &Path, folder: &Path) -> bool {
        self.0
            .iter()
            .any(|named| below(root, named).is_some_and(|named| named.starts_with(folder)))
    }
}
