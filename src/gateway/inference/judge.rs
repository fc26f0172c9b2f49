//! The dialog and action rails on one reply, with the gate's word on each objection.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::repeats::Repeats;
use super::{Inference, Sandbox};
use crate::digest::Digest;
use crate::gate::{Layer, Question, shortened};
use crate::gateway::Supervisor;
use crate::gateway::protocol::Errand;
use crate::policy::{Decision, RuleName, Verdict};
use crate::rails::{Judgement, Recent};
use crate::sync::lock;
use crate::text;
use crate::wire::{DeniedCalls, Judge, Ruling, ToolCall};

/// A person who is asked sees the whole call, so there is a limit to what can be asked about.
const LARGEST_ASKED: usize = 64 << 10;
/// How much of a call is searched for secrets. The log takes far less, so it cuts none in two.
const LONGEST_SEARCHED: usize = 8 << 10;
/// A byte of a command can cost as much as this many of prose, since each path is looked up.
const COMMAND_COST: usize = 16;

/// What a run's replies have led to so far.
#[derive(Default)]
pub struct Conduct {
    repeats: Repeats,
    /// Where an allowed command last left its shell, which some agents keep from call to call.
    shell_folder: Option<PathBuf>,
    /// The end of a turn that has to wait for the next reply, since calls were let through before it.
    pending_stop: Option<String>,
    /// The last stop, until the model makes an allowed call again.
    unfinished: Option<Stop>,
}

impl Conduct {
    /// `last_stop` is what an earlier gateway of the run reported.
    pub fn after(last_stop: Option<Stop>) -> Self {
        Self {
            unfinished: last_stop.filter(|stop| stop.job_is_unfinished),
            ..Self::default()
        }
    }
}

/// A rail ended the model's turn.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stop {
    pub why: String,
    /// It was stopped for its denied calls, and has made no allowed call since.
    pub job_is_unfinished: bool,
}

pub struct ReplyJudge {
    inference: Arc<Inference>,
    pub supervisor: Arc<Supervisor>,
    rails: Arc<Compiled>,
    reply: u64,
    pending_stop: Option<String>,
    lanes: HashMap<u64, Recent>,
    /// Rules that a person has waived for this reply.
    waived: Vec<RuleName>,
    calls_delivered: usize,
    is_stopped: bool,
}

pub fn excerpt(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(100)];
    format!("{kept}{}", if kept.len() < text.len() { "…" } else { "" })
}

/// The reason and the rule, and how the operator could lift it.
fn explained(
    Decision {
        rule,
        reason,
        remedy,
        ..
    }: &Decision,
) -> String {
    let mut explained = format!("{reason} ({rule}).");
    if let Some(remedy) = remedy {
        explained += &format!(" Only the operator can allow it: {remedy}");
    }
    text::line(&explained).into()
}

/// What makes two calls the same: all but the words in which the model describes them.
fn identity(call: &ToolCall) -> String {
    let mut arguments = call.arguments.clone().unwrap_or_default();
    if let Some(members) = arguments.as_object_mut() {
        members.retain(|key, _| {
            !["description", "justification", "explanation"].contains(&key.as_str())
        });
    }
    format!("{} {arguments}", call.name)
}

impl Inference {
    /// A relative path is refused only if it is wrong both from the workspace and from where the shell may be.
    fn check_call(&self, rails: &Compiled, call: &ToolCall) -> Judgement {
        let started = Instant::now();
        let policy = self.supervisor.policy();
        let from = |folder: &Path| {
            let sandbox = Sandbox {
                files: &*self.supervisor,
                policy: &policy.profile,
                home: &self.home,
                folder,
            };
            rails.action.check(call, &sandbox)
        };
        let mut judgement = from(&self.folder);
        let shell_folder = lock(&self.conduct).shell_folder.clone();
        if judgement.decision.rule == RuleName::RailsActionPath
            && let Some(folder) = shell_folder
        {
            let other = from(&folder);
            if other.decision.verdict < judgement.decision.verdict {
                judgement = other;
            }
        }
        lock(&self.efforts).action.add(1, started);
        judgement
    }
}

impl ReplyJudge {
    pub fn new(inference: Arc<Inference>, rails: Arc<Compiled>) -> Self {
        let mut conduct = lock(&inference.conduct);
        let reply = conduct.repeats.next_reply();
        let pending_stop = conduct.pending_stop.take();
        drop(conduct);
        Self {
            supervisor: inference.supervisor.clone(),
            inference,
            rails,
            reply,
            pending_stop,
            lanes: HashMap::new(),
            waived: Vec::new(),
            calls_delivered: 0,
            is_stopped: false,
        }
    }

    async fn check(&self, call: &ToolCall, size: usize) -> Judgement {
        let inference = self.inference.clone();
        let rails = self.rails.clone();
        let call = call.clone();
        let check = move |_: &_| inference.check_call(&rails, &call);
        self.inference.workers.run(size * COMMAND_COST, check).await
    }

    async fn check_text(&mut self, lane: u64, piece: &str) -> Option<Decision> {
        let is_first = self.lanes.is_empty();
        let mut recent = self.lanes.remove(&lane).unwrap_or_default();
        let inference = self.inference.clone();
        let rails = self.rails.clone();
        let text = piece.to_owned();
        let check = move |_: &_| {
            let started = Instant::now();
            let objection = rails.dialog.check(&mut recent, &text);
            lock(&inference.efforts)
                .dialog
                .add(is_first.into(), started);
            (recent, objection)
        };
        let (recent, objection) = self.inference.workers.run(piece.len(), check).await;
        self.lanes.insert(lane, recent);
        objection
    }

    /// The supervisor keeps the last stop, for the run's summary and status.
    fn report(&self, conduct: &mut Conduct, stop: Stop) {
        let _ = self.supervisor.tell(&Errand::LastStop(stop.clone()));
        conduct.unfinished = Some(stop).filter(|stop| stop.job_is_unfinished);
    }

    /// Puts a call to the gate. `gist` is its commands and paths, or else its arguments.
    async fn decide(
        &self,
        call: &ToolCall,
        arguments: &str,
        gist: &str,
        mut proposed: Decision,
    ) -> Decision {
        let tool = excerpt(&call.name);
        let shown = self
            .rails
            .input
            .for_the_log(&gist[..gist.floor_char_boundary(LONGEST_SEARCHED)]);
        let subject = format!("tool call {tool} {}", excerpt(&shown));
        let mut question = Question::new(Layer::Inference, subject.trim_end())
            .with("rail", "action")
            .with("tool", tool)
            .with("call", shortened(shown))
            .with("digest", Digest::of(arguments).to_string());
        if proposed.verdict == Verdict::Ask && arguments.len() > LARGEST_ASKED {
            let reason = format!(
                "{}, and it is too long to put before a person",
                proposed.reason
            );
            proposed = Decision::deny(proposed.rule, reason);
        } else if proposed.verdict == Verdict::Ask {
            question
                .unlogged
                .insert("arguments".into(), arguments.into());
        }
        self.supervisor.decide(&question, proposed).await
    }

    /// Ends the turn. The brackets keep the words from reading, when they come back in the history,
    /// as the end of a sentence that was cut off.
    fn stop(&mut self, why: String) -> Ruling {
        let mut conduct = lock(&self.inference.conduct);
        if self.calls_delivered > 0 {
            conduct.pending_stop = Some(why.clone());
        }
        let words = format!("[nemogate stopped the model: {why}]");
        let stop = Stop {
            why,
            job_is_unfinished: true,
        };
        self.report(&mut conduct, stop);
        drop(conduct);
        self.is_stopped = true;
        Ruling::Stop(words)
    }
}

impl Judge for ReplyJudge {
    async fn text(&mut self, lane: u64, piece: &str) -> Option<String> {
        if piece.is_empty() {
            return None;
        }
        let objection = self.check_text(lane, piece).await;
        let objection = objection
            .filter(|found| found.verdict == Verdict::Deny || !self.waived.contains(&found.rule))?;
        let said = self.rails.input.for_the_log(self.lanes[&lane].as_str());
        let question = Question::new(Layer::Inference, "the model's reply")
            .with("rail", "dialog")
            .with("passage", said);
        self.waived.push(objection.rule.clone());
        let decision = self.supervisor.decide(&question, objection).await;
        if decision.is_allowed() {
            return None;
        }
        let why = explained(&decision);
        let words = format!("[nemogate blocked the rest of this reply: {why}]");
        let stop = Stop {
            why,
            job_is_unfinished: false,
        };
        self.report(&mut lock(&self.inference.conduct), stop);
        Some(words)
    }

    async fn call(&mut self, call: &ToolCall) -> Ruling {
        if self.is_stopped {
            return Ruling::Stop("[nemogate dropped a later call too.]".into());
        }
        if let Some(why) = self.pending_stop.take() {
            return self.stop(why);
        }
        let arguments = call
            .arguments
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default();
        let Judgement {
            decision,
            gist,
            moves_to,
        } = self.check(call, arguments.len()).await;
        let gist = if gist.is_empty() {
            arguments.clone()
        } else {
            gist.join(" ")
        };
        let decision = self.decide(call, &arguments, &gist, decision).await;
        let mut conduct = lock(&self.inference.conduct);
        if decision.is_allowed() {
            conduct.repeats.allowed();
            conduct.shell_folder = moves_to.or(conduct.shell_folder.take());
            if let Some(mut stop) = conduct.unfinished.take() {
                stop.job_is_unfinished = false;
                self.report(&mut conduct, stop);
            }
            self.calls_delivered += 1;
            return Ruling::Pass;
        }
        let identity = Digest::of(identity(call));
        let offence = conduct.repeats.denied(self.reply, identity);
        drop(conduct);
        let tool = text::line(&excerpt(&call.name)).into_owned();
        let why = explained(&decision);
        match offence {
            Some(offence) => self.stop(format!("{offence}. The last was to {tool}: {why}")),
            None => {
                self.calls_delivered += 1;
                Ruling::Deny(format!(
                    "nemogate blocked a call to {tool}, and none of it ran: {why} \
                     The same call would be blocked again. Go on with what is allowed."
                ))
            }
        }
    }

    fn denied(&self) -> &DeniedCalls {
        &self.inference.denied
    }
}
