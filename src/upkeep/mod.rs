//! Looks after the state folder: finds damage, prunes, and measures. See `docs/state.md`.

mod logs;
mod scratch;
pub mod usage;

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::Result;

use crate::gate::taint;
use crate::state::State;
use crate::state::damage::{Checkup, Finding};
use crate::{actions, audit, blueprint, plan, skills, snapshot, sys, workspace};

/// The hidden verb that [`prune_in_background`] runs.
pub const VERB: &str = "prune-state";

/// Reads all that nemogate itself has stored. With `repairs`, what is damaged is set aside.
pub fn check(state: &State, repairs: bool) -> Result<Vec<Finding>> {
    let mut checkup = Checkup::begin(state, repairs)?;
    taint::check(&mut checkup);
    audit::check(&mut checkup);
    workspace::check(&mut checkup);
    plan::home_owners::check_lists(&mut checkup);
    skills::check_stores(&mut checkup);
    snapshot::check(&mut checkup);
    actions::check_keys(&mut checkup);
    blueprint::check(&mut checkup);
    checkup.finish()
}

/// In a process of its own, so that neither the run nor its exit waits for it.
pub fn prune_in_background(state: &State) -> Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("nemogate")
        .arg(VERB)
        .arg(&state.root)
        .env_clear()
        .env("HOME", &state.home)
        .current_dir("/")
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut child = sys::process::with_signals_unblocked(&mut command).spawn()?;
    std::thread::Builder::new().spawn(move || child.wait())?;
    Ok(())
}

/// What [`VERB`] does.
pub fn prune_unless_busy(state: &State) -> Result<()> {
    // Whoever waits for a descriptor that the run inherited must not wait for this.
    sys::fd::close_from(3, &[])?;
    let turn = pruners_lock(state)?;
    if turn.try_lock().is_err() {
        return Ok(());
    }
    prune_all(state)
}

pub fn prune(state: &State) -> Result<()> {
    if !state.root.exists() {
        return Ok(());
    }
    let turn = pruners_lock(state)?;
    turn.lock()?;
    prune_all(state)
}

fn pruners_lock(state: &State) -> Result<File> {
    Ok(File::open(state.folder("runs")?)?)
}

/// A part that fails does not keep the others from being pruned.
fn prune_all(state: &State) -> Result<()> {
    let results = [
        taint::prune(state),
        logs::prune(state),
        workspace::prune_stores(state),
        workspace::memory::prune_ledgers(state),
        scratch::prune(state),
    ];
    results.into_iter().collect()
}
