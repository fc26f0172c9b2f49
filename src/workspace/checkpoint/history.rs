//! What has happened in an area, with the checkpoints before and after: `history.jsonl`.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Blob, Checkpoint};
use crate::state::damage::{Damaged, OtherVersion};
use crate::state::{RunId, files};
use crate::workspace::Store;
use crate::workspace::area::{Area, Checkout};

const FORMAT_VERSION: u32 = 1;

/// A run, an `undo` or a `changes apply`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    pub id: RunId,
    pub cause: Cause,
    /// The keys of all its areas, the workspace's first.
    pub keys: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Run,
    Review,
    Undo,
    Apply,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Moment {
    Before,
    After,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Line {
    v: u32,
    #[serde(flatten)]
    pub event: Event,
    pub moment: Moment,
    pub area: Area,
    /// `None` under `--no-checkpoint`.
    pub checkpoint: Option<Blob>,
    pub added: u64,
}

/// The two lines of one event in one area. The second is missing while it lasts.
#[derive(Clone)]
pub struct Span {
    pub before: Line,
    pub after: Option<Line>,
}

impl Span {
    pub fn may_have_changes(&self) -> bool {
        self.after
            .as_ref()
            .is_none_or(|after| after.checkpoint != self.before.checkpoint)
    }

    pub fn lines(&self) -> impl Iterator<Item = &Line> {
        std::iter::once(&self.before).chain(&self.after)
    }
}

pub fn path(store: &Store) -> PathBuf {
    store.folder.join("history.jsonl")
}

/// The caller has the store's lock. Gives the size of the history.
pub fn record(
    checkout: &Checkout,
    event: &Event,
    moment: Moment,
    checkpoint: &Checkpoint,
) -> Result<u64> {
    let line = Line {
        v: FORMAT_VERSION,
        event: event.clone(),
        moment,
        area: checkout.area.clone(),
        checkpoint: checkpoint.blob,
        added: checkpoint.added,
    };
    let append = || -> Result<u64> {
        let mut file = files::private()
            .create(true)
            .append(true)
            .open(path(&checkout.store))?;
        file.write_all(&encode(&line)?)?;
        if checkpoint.added > 0 && checkpoint.snapshot.entries().next().is_some() {
            file.sync_data()?;
        }
        Ok(std::io::Seek::stream_position(&mut file)?)
    };
    append().context("cannot record the checkpoint")
}

/// Returns once the history is on disk.
pub fn flush(store: &Store) -> Result<()> {
    Ok(File::open(path(store))?.sync_all()?)
}

/// Oldest first. A line that a crash has damaged costs only itself.
pub fn read(store: &Store) -> Result<Vec<Span>> {
    let bytes = files::if_present(fs::read(path(store)))?.unwrap_or_default();
    let lines = bytes
        .split(|byte| *byte == b'\n')
        .filter_map(|line| serde_json::from_slice::<Line>(line).ok());
    let mut spans: Vec<Span> = Vec::new();
    for line in lines {
        anyhow::ensure!(
            line.v == FORMAT_VERSION,
            "another version of nemogate took these checkpoints"
        );
        match line.moment {
            Moment::Before => spans.push(Span {
                before: line,
                after: None,
            }),
            Moment::After => {
                if let Some(span) = spans
                    .iter_mut()
                    .rfind(|span| span.before.event.id == line.event.id)
                {
                    span.after.get_or_insert(line);
                }
            }
        }
    }
    Ok(spans)
}

/// Fails with [`Damaged`] if it is cut off, or has a line that cannot be read. The caller has the store's lock.
pub fn check(store: &Store) -> Result<()> {
    let Some(bytes) = files::if_present(fs::read(path(store)))? else {
        return Ok(());
    };
    let mut is_damaged = bytes.is_empty();
    for line in bytes.split(|byte| *byte == b'\n') {
        match serde_json::from_slice::<serde_json::Value>(line) {
            Ok(value) => match value["v"].as_u64().and_then(|v| u32::try_from(v).ok()) {
                Some(v) if v != FORMAT_VERSION => return Err(OtherVersion(v).into()),
                _ => is_damaged |= Line::deserialize(value).is_err(),
            },
            Err(_) => is_damaged |= !line.is_empty(),
        }
    }
    if is_damaged {
        return Err(Damaged(path(store)).into());
    }
    Ok(())
}

pub fn replace(store: &Store, spans: &[Span]) -> Result<()> {
    let lines = spans
        .iter()
        .flat_map(Span::lines)
        .map(encode)
        .collect::<Result<Vec<_>>>()?;
    files::replace(&path(store), &lines.concat())
}

/// A line starts with its break, which ends any half line before it.
fn encode(line: &Line) -> Result<Vec<u8>> {
    let mut bytes = vec![b'\n'];
    serde_json::to_writer(&mut bytes, line)?;
    Ok(bytes)
}
