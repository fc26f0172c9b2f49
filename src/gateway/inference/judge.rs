//! The dialog and action rails on one reply, with the gate's word on each objection.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use super::compiled::Compiled;
use super::repeats::Repeats;
use super::{Inference, Sandbox};
use crate::digest::Digest;
use crate::gate::{Gate, Layer, Question, shortened};
use crate::policy::{Decision, Verdict};
use crate::rails::{Judgement, Recent};
use crate::sync::lock;
use crate::text;
use crate::wire::{DeniedCalls, Judge, Ruling, ToolCall};

/// A person who is asked sees the whole call, so there is a limit to what can be asked about.
const LARGEST_ASKED: usize = 64 << 10;
/// How much of a call is searched for secrets. The log takes far less, so it cuts none in two.
const LONGEST_SEARCHED: usize = 8 << 10;

/// What a run's replies have led to so far.
#[derive(Default)]
pub struct Conduct {
    repeats: Repeats,
    /// Where an allowed command last left its shell, which some agents keep from call to call.
    shell_folder: Option<PathBuf>,
    /// The end of a turn that has to wait for the next reply, since calls were let through before it.
    pending_stop: Option<String>,
    pub last_stop: Option<Stop>,
}

/// A rail ended the model's turn.
#[derive(Clone)]
pub struct Stop {
    pub why: String,
    /// It was stopped for its denied calls, and has made no allowed call since.
    pub job_is_unfinished: bool,
}

pub struct ReplyJudge {
    inference: Arc<Inference>,
    pub gate: Arc<Gate>,
    rails: Arc<Compiled>,
    reply: u64,
    pending_stop: Option<String>,
    lanes: HashMap<u64, Recent>,
    /// Rules that a person has waived for this reply.
    waived: Vec<String>,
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

impl ReplyJudge {
    pub fn new(inference: Arc<Inference>, gate: Arc<Gate>, rails: Arc<Compiled>) -> Self {
        let mut conduct = lock(&inference.conduct);
        let reply = conduct.repeats.next_reply();
        let pending_stop = conduct.pending_stop.take();
        drop(conduct);
        Self {
            inference,
            gate,
            rails,
            reply,
            pending_stop,
            lanes: HashMap::new(),
            waived: Vec::new(),
            calls_delivered: 0,
            is_stopped: false,
        }
    }

    /// A relative path is refused only if it is wrong both from the workspace and from where the shell may be.
    fn check(&self, call: &ToolCall) -> Judgement {
        let started = Instant::now();
        let policy = self.gate.policy();
        let plan = &self.inference.plan;
        let from = |folder: &Path| {
            let policy = &policy.profile;
            self.rails.action.check(
                call,
                &Sandbox {
                    plan,
                    policy,
                    folder,
                },
            )
        };
        let mut judgement = from(&plan.command.cwd);
        let shell_folder = lock(&self.inference.conduct).shell_folder.clone();
        if judgement.decision.rule == Sandbox::PATH_RULE
            && let Some(folder) = shell_folder
        {
            let other = from(&folder);
            if other.decision.verdict < judgement.decision.verdict {
                judgement = other;
            }
        }
        lock(&self.inference.efforts).action.add(1, started);
        judgement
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
        self.gate.decide(&question, proposed).await
    }

    /// Ends the turn. The brackets keep the words from reading, when they come back in the history,
    /// as the end of a sentence that was cut off.
    fn stop(&mut self, why: String) -> Ruling {
        let mut conduct = lock(&self.inference.conduct);
        if self.calls_delivered > 0 {
            conduct.pending_stop = Some(why.clone());
        }
        let words = format!("[nemogate stopped the model: {why}]");
        conduct.last_stop = Some(Stop {
            why,
            job_is_unfinished: true,
        });
        self.is_stopped = true;
        Ruling::Stop(words)
    }
}

impl Judge for ReplyJudge {
    async fn text(&mut self, lane: u64, piece: &str) -> Option<String> {
        if piece.is_empty() {
            return None;
        }
        let started = Instant::now();
        let is_first = self.lanes.is_empty();
        let recent = self.lanes.entry(lane).or_default();
        let objection = self.rails.dialog.check(recent, piece);
        lock(&self.inference.efforts)
            .dialog
            .add(is_first.into(), started);
        let objection = objection
            .filter(|found| found.verdict == Verdict::Deny || !self.waived.contains(&found.rule))?;
        let said = self.rails.input.for_the_log(recent.as_str());
        let question = Question::new(Layer::Inference, "the model's reply")
            .with("rail", "dialog")
            .with("passage", said);
        self.waived.push(objection.rule.clone());
        let decision = self.gate.decide(&question, objection).await;
        if decision.is_allowed() {
            return None;
        }
        let why = explained(&decision);
        let words = format!("[nemogate blocked the rest of this reply: {why}]");
        lock(&self.inference.conduct).last_stop = Some(Stop {
            why,
            job_is_unfinished: false,
        });
        Some(words)
    }

    async fn call(&mut self, call: &ToolCall) -> Ruling {
        if self.is_stopped {
            return Ruling::Stop("[nemogate dropped a later call too.]".into());
        }
        if let Some(why) = self.pending_stop.take() {
            return self.stop(why);
        }
        let Judgement {
            decision,
            gist,
            moves_to,
        } = self.check(call);
        let arguments = call
            .arguments
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default();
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
            if let Some(stop) = &mut conduct.last_stop {
                stop.job_is_unfinished = false;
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
