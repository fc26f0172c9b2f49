//! Decisions as they happen, read from the ends of the logs.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::Panel;
use super::sandboxes::recent_runs;
use crate::audit::{Kind, Lines, Record};
use crate::gate::ticket::Stage;
use crate::state::{Name, RunId, State};

const ENDED_RUNS: usize = 8;
/// For each run, so that a busy one does not push out the others.
const EVENTS_KEPT: usize = 60;
const BYTES_READ: u64 = 256 << 10;

#[derive(Default)]
pub struct Activity(HashMap<RunId, Tail>);

#[derive(Default)]
struct Tail {
    offset: u64,
    events: VecDeque<Event>,
}

#[derive(Serialize)]
struct Event {
    time: String,
    sandbox: Name,
    /// `allow`, `deny`, `ask`, `taint` or `policy`.
    verdict: String,
    subject: String,
    reason: String,
    remedy: String,
    count: u64,
}

impl Event {
    fn of(record: Record) -> Option<Self> {
        let field = |name| record.text(name).unwrap_or_default().to_owned();
        let (verdict, subject) = match &record.kind {
            Kind::Decision => (field("decision"), field("subject")),
            Kind::Approval if record.field("state") == Some(Stage::Asked) => {
                ("ask".into(), field("subject"))
            }
            Kind::Taint => ("taint".into(), "the run is now tainted".into()),
            Kind::GatewayFailed => (
                "deny".into(),
                "every open connection: the gateway failed".into(),
            ),
            Kind::Policy => ("policy".into(), field("change")),
            _ => return None,
        };
        let (reason, remedy) = (field("reason"), field("remedy"));
        Some(Self {
            time: record.time,
            sandbox: record.run.name,
            verdict,
            subject,
            reason,
            remedy,
            count: 1,
        })
    }
}

impl Tail {
    fn catch_up(&mut self, state: &State, run: &RunId) -> Result<()> {
        let path = state.log_path(run);
        let length = path.metadata()?.len();
        if length == self.offset {
            return Ok(());
        }
        let mut lines = Lines::open_at(&path, self.offset.max(length.saturating_sub(BYTES_READ)))?;
        while lines.offset()? < length
            && let Some(line) = lines.next_whole()?
        {
            // After a jump, the first line is only the end of one.
            let Some(mut event) = Record::parse(line).ok().and_then(Event::of) else {
                continue;
            };
            let is_repeat = |last: &mut Event| {
                (&last.verdict, &last.subject) == (&event.verdict, &event.subject)
            };
            event.count += self
                .events
                .pop_back_if(is_repeat)
                .map_or(0, |last| last.count);
            self.events.push_back(event);
        }
        self.events
            .drain(..self.events.len().saturating_sub(EVENTS_KEPT));
        self.offset = lines.offset()?;
        Ok(())
    }
}

impl Panel for Activity {
    fn name(&self) -> &'static str {
        "activity"
    }

    fn script(&self) -> &'static str {
        include_str!("page/activity.js")
    }

    fn view(&mut self, state: &State) -> Result<Value> {
        let ((live, ended), mut known) =
            (recent_runs(state, ENDED_RUNS)?, std::mem::take(&mut self.0));
        for run in live.into_iter().chain(ended) {
            let mut tail = known.remove(&run).unwrap_or_default();
            // A log that has been pruned or damaged is `log verify`'s to report.
            let _ = tail.catch_up(state, &run);
            self.0.insert(run, tail);
        }
        let mut events: Vec<_> = self
            .0
            .values()
            .flat_map(|tail| tail.events.iter().rev())
            .collect();
        events.sort_by(|one, other| (&other.time, &other.sandbox).cmp(&(&one.time, &one.sandbox)));
        Ok(json!(events))
    }
}
