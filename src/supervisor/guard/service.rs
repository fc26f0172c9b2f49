//! The guard's place in a run, and in the clean-up after a crash.

use std::fs;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Findings, Guard};
use crate::audit::Log;
use crate::gate::Gate;
use crate::state::files;
use crate::supervisor::recovery::Crashed;
use crate::supervisor::{Outcome, Run, Service};
use crate::{exit, text};

/// The guard of a run that has a sandbox and a workspace. It must start before the command does.
pub fn start(run: &Run, gate: &Arc<Gate>) -> Result<Option<Box<dyn Service>>> {
    let Some(sandbox) = run
        .sandbox
        .as_ref()
        .filter(|_| !run.plan.guarded.is_empty())
    else {
        return Ok(None);
    };
    let guard = Guard::start(&run.state, &run.log, &run.plan.guarded, sandbox.init_pid())?;
    Ok(Some(Box::new(Guard {
        gate: Some(gate.clone()),
        ..guard
    })))
}

impl Service for Guard {
    fn wake_on(&self) -> Vec<BorrowedFd<'_>> {
        self.watch.iter().map(super::Watch::timer).collect()
    }

    fn wake(&mut self, run: &Run) -> Result<()> {
        self.look(&run.log, true)
    }

    fn notify(&mut self, run: &Run) -> Result<()> {
        self.look(&run.log, false)
    }

    fn finish(&mut self, run: &Run, outcome: &mut Outcome) -> Result<()> {
        report(
            run,
            &self.last_check(self.gate.as_ref().is_none_or(|gate| gate.taint().is_some())),
            outcome,
        )
    }
}

pub(super) fn report(run: &Run, findings: &Findings, outcome: &mut Outcome) -> Result<()> {
    outcome
        .summary
        .extend(findings.messages(&run.log.run().name));
    // A script that goes on after a success must be able to trust the workspace.
    if !findings.problems.is_empty() && outcome.end.exit_code == Some(0) {
        outcome.end.exit_code = Some(exit::REFUSED);
    }
    record(&run.log, findings)
}

/// Makes the last check of a run whose supervisor was killed.
pub fn finish_after_crash(crashed: &Crashed) -> Result<()> {
    let Some(mut guard) = Guard::resume(crashed.state, crashed.log.run())? else {
        // Its command never started.
        return files::remove_tree(&crashed.state.scratch_of(crashed.log.run()));
    };
    wait_for_death(guard.start.init);
    report_after_crash(crashed.log, &guard.last_check(crashed.taint().is_some()))
}

pub(super) fn report_after_crash(log: &Log, findings: &Findings) -> Result<()> {
    let name = &log.run().name;
    for message in findings.messages(name) {
        text::say(format_args!("{name} crashed; {message}"));
    }
    record(log, findings)
}

/// A sandbox dies a moment after its supervisor, and can write until then. The number may have gone
/// to another sandbox's init since, so the wait has an end.
pub(super) fn wait_for_death(init: i32) {
    let is_dying = || {
        let status = fs::read_to_string(format!("/proc/{init}/status")).unwrap_or_default();
        let is_an_init = status
            .lines()
            .any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"));
        is_an_init && !status.contains("State:\tZ")
    };
    let deadline = Instant::now() + Duration::from_secs(10);
    while is_dying() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn record(log: &Log, findings: &Findings) -> Result<()> {
    if findings.is_empty() {
        Ok(())
    } else {
        log.append("changes", findings)
    }
}
