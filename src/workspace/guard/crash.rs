//! The last check of a run whose supervisor was killed.

use std::sync::Arc;

use anyhow::Result;

use super::{Guard, Guarded, Launch, survey_as_it_stands};
use crate::state::{RunId, State};
use crate::workspace::Rulebook;
use crate::workspace::area::{Area, Checkout};
use crate::workspace::checkpoint::Checkpoint;
use crate::workspace::checkpoint::history;
use crate::workspace::summary::Findings;

pub fn finish_after_crash(
    state: &State,
    run: &RunId,
    launch: &Launch,
    is_tainted: bool,
) -> Result<Findings> {
    let book = Arc::new(Rulebook::recalled(launch.rules.as_deref())?);
    let mut guard = Guard::new(run, launch, book.clone(), is_tainted);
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
            guarded.named = survey_as_it_stands(
                &guarded.checkout,
                &before.snapshot,
                &book,
                &roots,
                is_tainted,
            )?
            .0;
            guarded.before = before;
        } else {
            guarded.first_survey(&book, &roots, is_tainted)?;
            // Nothing says which links were there before, so those that lead out are left alone.
            let is_a_link = |entry: &crate::workspace::snapshot::Entry| {
                entry.kind() == crate::staging::Kind::Link
            };
            guarded.before = Checkpoint {
                snapshot: guarded.snapshot.only(is_a_link),
                ..Checkpoint::default()
            };
        }
        guard.areas.push(guarded);
    }
    Ok(guard.finish(false, true))
}
