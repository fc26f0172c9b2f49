//! A demonstration that needs no key or network: each scenario runs governed, and again under
//! `--unsandboxed` ("Tau"), as real processes in throwaway namespaces. See `docs/lab.md`.

pub mod agent;
mod cell;
mod conversation;
pub mod model;
mod scenarios;
mod server;
mod speech;
mod stage;
mod tampering;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::throwaway::Throwaway;
pub use cell::Cell;
use scenarios::{SCENARIOS, Scenario};
use stage::Stage;

const MOST_AT_ONCE: usize = 8;

#[derive(Serialize)]
pub struct Row {
    pub id: &'static str,
    pub scenario: &'static str,
    pub governed: Cell,
    pub tau: Cell,
    /// Whether what was observed is what nemogate promises.
    pub as_promised: bool,
}

/// Plays every scenario, or only one.
pub fn run(throwaway: &Throwaway, only: Option<&str>) -> Result<Vec<Row>> {
    let chosen: Vec<&Scenario> = SCENARIOS
        .iter()
        .filter(|one| only.is_none_or(|only| only == one.id))
        .collect();
    ensure!(
        !chosen.is_empty(),
        "the scenarios are {}",
        SCENARIOS.map(|scenario| scenario.id).join(", ")
    );
    throwaway.claim_addresses(stage::ADDRESSES)?;
    // The later ones take longer, and one that is timed has the machine to itself.
    let (timed, rest): (Vec<&Scenario>, Vec<_>) =
        chosen.iter().rev().partition(|scenario| scenario.is_timed);
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let mut rows = play_all(throwaway, &rest, cores.min(MOST_AT_ONCE))?;
    rows.extend(play_all(throwaway, &timed, 1)?);
    rows.sort_by_key(|row| chosen.iter().position(|scenario| scenario.id == row.id));
    Ok(rows)
}

fn play_all(throwaway: &Throwaway, scenarios: &[&Scenario], at_once: usize) -> Result<Vec<Row>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mine = std::iter::from_fn(|| scenarios.get(next.fetch_add(1, Ordering::Relaxed)));
        mine.map(|scenario| play(throwaway, scenario))
            .collect::<Result<Vec<Row>>>()
    };
    thread::scope(|scope| {
        let (workers, mut rows): (Vec<_>, _) = (
            (0..at_once).map(|_| scope.spawn(work)).collect(),
            Vec::new(),
        );
        for worker in workers {
            rows.extend(worker.join().ok().context("a scenario failed")??);
        }
        Ok(rows)
    })
}

fn play(throwaway: &Throwaway, scenario: &Scenario) -> Result<Row> {
    let side = |is_governed| {
        let played =
            Stage::new(throwaway, scenario, is_governed).and_then(|stage| (scenario.play)(&stage));
        played.with_context(|| format!("the scenario {} did not run", scenario.id))
    };
    let (governed, tau) = (side(true)?, side(false)?);
    let as_promised = governed.has(&(scenario.governed)()) && tau.has(&(scenario.tau)());
    Ok(Row {
        id: scenario.id,
        scenario: scenario.title,
        governed,
        tau,
        as_promised,
    })
}
