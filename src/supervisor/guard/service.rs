//! The guard's place in a run, and in the clean-up after a crash.

use std::fs;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Findings, Guard};
use crate::audit::Log;
use crate::state::{State, files};
use crate::supervisor::{Outcome, Run, Service};
use crate::{exit, text};

/// The guard of a run that has a sandbox and a workspace. It must start before the command does.
pub fn start(run: &Run) -> Result<Option<Box<dyn Service>>> {
    let Some(sandbox) = run.sandbox.as_ref().filter(|_| !run.plan.guarded.is_empty()) else { return Ok(None) };
    Ok(Some(Box::new(Guard::start(&run.state, &run.log, &run.plan.guarded, sandbox.init_pid())?)))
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
        let findings = self.last_check();
        outcome.summary.extend(findings.messages(&self.run.name));
        // A script that goes on after a success must be able to trust the workspace.
        if !findings.problems.is_empty() && outcome.end.exit_code == Some(0) {
            outcome.end.exit_code = Some(exit::REFUSED);
        }
        record(&run.log, &findings)
    }
}

/// Makes the last check of a run whose supervisor was killed.
pub fn finish_after_crash(state: &State, log: &Log) -> Result<()> {
    let Some(mut guard) = Guard::resume(state, log.run())? else {
        // Its command never started.
        return files::remove_tree(&state.scratch_of(log.run()));
    };
    wait_for_death(guard.start.init);
    let (findings, name) = (guard.last_check(), &log.run().name);
    for message in findings.messages(name) {
        text::say(format_args!("{name} crashed; {message}"));
    }
    record(log, &findings)
}

/// A sandbox dies a moment after its supervisor, and can write until then. The number may have gone
/// to another sandbox's init since, so the wait has an end.
fn wait_for_death(init: i32) {
    let is_dying = || {
        let status = fs::read_to_string(format!("/proc/{init}/status")).unwrap_or_default();
        let is_an_init = status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"));
        is_an_init && !status.contains("State:\tZ")
    };
    let deadline = Instant::now() + Duration::from_secs(10);
    while is_dying() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn record(log: &Log, findings: &Findings) -> Result<()> {
    if findings.is_empty() { Ok(()) } else { log.append("changes", findings) }
}
