//! The guard's place in a run, and in the clean-up after a crash.

use std::os::fd::BorrowedFd;

use anyhow::Result;

use super::{Findings, Guard};
use crate::audit::Log;
use crate::state::{State, files};
use crate::supervisor::{Outcome, Run, Service};
use crate::{exit, text};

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
    let (findings, name) = (guard.last_check(), &log.run().name);
    for message in findings.messages(name) {
        text::say(format_args!("{name} crashed; {message}"));
    }
    record(log, &findings)
}

fn record(log: &Log, findings: &Findings) -> Result<()> {
    if findings.is_empty() { Ok(()) } else { log.append("changes", findings) }
}
