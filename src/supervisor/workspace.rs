//! The workspace guard's place in a run, and in the clean-up after a crash.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use super::recovery::Crashed;
use super::{Outcome, Run, Service, memory_rail};
use crate::audit::{Kind, Log};
use crate::gate::Gate;
use crate::state::damage::unless_damaged;
use crate::sync::lock;
use crate::workspace::review::Review;
use crate::workspace::summary::{self, Findings};
use crate::workspace::{self, Guard, Launch, Mode, Rulebook, Watch};
use crate::{exit, text};

/// A sandbox can plant without end, and must not fill the log or the terminal that way.
const MOST_LOGGED: usize = 1000;

struct Workspace {
    gate: Arc<Gate>,
    watch: Option<Watch>,
    review: Option<Review>,
    /// Each path is logged once, however often it is planted.
    logged: BTreeSet<PathBuf>,
}

/// Must come before the command starts. `review` is the run's, if it has one.
pub fn start(
    run: &Run,
    gate: &Arc<Gate>,
    review: Option<Review>,
) -> Result<Option<Box<dyn Service>>> {
    let Some(sandbox) = run
        .sandbox
        .as_ref()
        .filter(|_| !run.plan.guarded.is_empty())
    else {
        return Ok(None);
    };
    let book = Arc::new(Rulebook::of(run.blueprint.clone())?);
    let launch = Launch {
        areas: run
            .plan
            .guarded
            .iter()
            .filter(|area| area.mode != Mode::Review)
            .cloned()
            .collect(),
        takes_checkpoints: run.plan.policy.filesystem.checkpoint != Some(false),
        init: sandbox.init_pid().as_raw(),
        rules: book.own_text.clone(),
    };
    run.log.append(Kind::Workspace, &launch)?;
    let mut watch = None;
    if !launch.areas.is_empty() {
        let guard = Guard::start(&run.state, run.log.run(), &launch, book)?;
        watch = Some(Watch::start(
            guard,
            sandbox.mounts(),
            run.plan.covered.clone(),
        )?);
    }
    lock(&run.plan.covered).extend(review.iter().flat_map(Review::covered));
    Ok(Some(Box::new(Workspace {
        gate: gate.clone(),
        watch,
        review,
        logged: BTreeSet::new(),
    })))
}

impl Service for Workspace {
    fn wake_on(&self) -> Vec<BorrowedFd<'_>> {
        self.watch.iter().map(Watch::alarm).collect()
    }

    fn wake(&mut self, run: &Run) -> Result<()> {
        for (path, reason) in self
            .watch
            .as_mut()
            .map(Watch::wake)
            .transpose()?
            .unwrap_or_default()
        {
            if self.logged.len() < MOST_LOGGED && self.logged.insert(path.clone()) {
                run.log.append(
                    Kind::Held,
                    &json!({ "path": summary::shortened(&path), "reason": reason }),
                )?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, run: &Run, outcome: &mut Outcome) -> Result<()> {
        let examiner = memory_rail::if_tainted(run, &self.gate);
        if let Some(watch) = &mut self.watch {
            report(
                run,
                &watch.finish(examiner.as_ref(), outcome.end.exit_code != Some(0)),
                outcome,
            )?;
        }
        self.review.take().map_or(Ok(()), |review| {
            report(run, &review.finish(examiner.as_ref(), false)?, outcome)
        })
    }
}

pub(super) fn report(run: &Run, findings: &Findings, outcome: &mut Outcome) -> Result<()> {
    let messages = findings.messages(&run.log.run().name);
    // A script that goes on after a success must be able to trust the workspace.
    if !findings.problems.is_empty() && outcome.end.exit_code == Some(0) {
        outcome.end.exit_code = Some(exit::REFUSED);
    }
    let has_news = !messages.is_empty();
    outcome.summary.extend(messages);
    if has_news {
        run.log.append(Kind::Changes, findings)
    } else {
        Ok(())
    }
}

/// Makes the last check of a run whose supervisor was killed.
pub fn finish_after_crash(crashed: &Crashed) -> Result<()> {
    let run = crashed.log.run();
    let examiner = || memory_rail::if_tainted_after_crash(crashed);
    if let Some(launch) = crashed
        .record(Kind::Workspace)?
        .map(|record| record.body_as::<Launch>())
        .transpose()?
    {
        wait_for_death(launch.init);
        report_after_crash(
            crashed.log,
            &workspace::finish_after_crash(crashed.state, run, &launch, examiner().as_ref())?,
        )?;
    }
    match unless_damaged(Review::named(crashed.state, &run.name))?
        .filter(|review| review.run() == run)
    {
        Some(review) => report_after_crash(crashed.log, &review.finish(examiner().as_ref(), true)?),
        None => Ok(()),
    }
}

pub(super) fn report_after_crash(log: &Log, findings: &Findings) -> Result<()> {
    let name = &log.run().name;
    let messages = findings.messages(name);
    for message in &messages {
        text::say(format_args!("{name} crashed; {message}"));
    }
    if messages.is_empty() {
        Ok(())
    } else {
        log.append(Kind::Changes, findings)
    }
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
