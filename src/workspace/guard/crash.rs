//! The last check of a run whose supervisor was killed.

use std::sync::Arc;

use anyhow::Result;

use super::{Guard, Guarded, Launch, survey_as_it_stands};
use crate::staging::Kind;
use crate::state::{RunId, State};
use crate::workspace::Rulebook;
use crate::workspace::area::{Area, Checkout};
use crate::workspace::checkpoint::Checkpoint;
use crate::workspace::checkpoint::history;
use crate::workspace::layer;
use crate::workspace::memory::authors::{Author, Authors};
use crate::workspace::memory::{Examiner, left};
use crate::workspace::scan::Depth;
use crate::workspace::snapshot::{Entry, Stat};
use crate::workspace::summary::Findings;
use crate::workspace::watch::HEARTBEAT;

pub fn finish_after_crash(
    state: &State,
    run: &RunId,
    launch: &Launch,
    examiner: Option<&Examiner>,
) -> Result<Findings> {
    let book = Arc::new(Rulebook::recalled(launch.rules.as_deref())?);
    let mut guard = Guard::new(run, launch, book.clone());
    let roots = launch.roots();
    for area in &launch.areas {
        // If it has been moved far away, the next run there finds that this one never left, and checks it.
        let Some(root) = crate::workspace::Store::find_folder(&area.root, &area.key) else {
            continue;
        };
        let checkout = Checkout::open(
            state,
            Area {
                root: root.into(),
                ..area.clone()
            },
        )?;
        let _turn = checkout.store.lock()?;
        let mut guarded = Guarded::open(checkout)?;
        let span = history::read(&guarded.checkout.store)?
            .into_iter()
            .rfind(|span| span.before.event.id == *run);
        let Some(span) = span.filter(|span| span.after.is_none()) else {
            continue;
        };
        if let Some(before) = span
            .before
            .checkpoint
            .and_then(|blob| Checkpoint::load(&guarded.pack, blob).ok())
        {
            guarded.named =
                survey_as_it_stands(&guarded.checkout, &before.snapshot, &book, &roots)?.0;
            guarded.before = before;
        } else {
            guarded.first_survey(&book, &roots)?;
            // Nothing says which links were there before, so those that lead out are left alone.
            let is_as_before = |entry: &Entry| {
                entry.kind() == Kind::Link
                    || (entry.kind() == Kind::File && entry.stat.changed < left::start_of(run))
            };
            guarded.before = Checkpoint {
                snapshot: guarded.snapshot.only(is_as_before),
                ..Checkpoint::default()
            };
        }
        guarded.authors = Authors::load(&guarded.checkout.store, run);
        if examiner.is_some() {
            note_edits_since_crash(&mut guarded, &book, run);
        }
        guard.areas.push(guarded);
    }
    Ok(guard.finish(examiner, false, true))
}

/// The operator may have gone on working for days.
fn note_edits_since_crash(guarded: &mut Guarded, book: &Rulebook, run: &RunId) {
    let Some(alive_at) = layer::last_heartbeat(&guarded.checkout.store, run) else {
        return;
    };
    // If this fails, so does the last check, which says why.
    if let Ok(snapshot) = guarded.scan(Depth::Files).all(&guarded.snapshot) {
        guarded.snapshot = snapshot;
    }
    let dead_at = alive_at + 4 * HEARTBEAT.as_nanos() as i64;
    let author_of = |stat: &Stat| {
        if stat.changed > dead_at {
            Author::ProbablyOperator
        } else {
            Author::Sandbox
        }
    };
    guarded.note_authors(book, run, &author_of);
}
