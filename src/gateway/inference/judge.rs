//! The dialog and action rails on one reply, with the gate's word on each objection.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::compiled::Compiled;
use super::{Inference, Sandbox};
use crate::digest::Digest;
use crate::gate::{Gate, Layer, Question};
use crate::policy::{Decision, Verdict};
use crate::rails::Recent;
use crate::sync::lock;
use crate::text;
use crate::wire::{Judge, ToolCall};

/// A person who is asked sees the whole call, so there is a limit to what can be asked about.
const LARGEST_ASKED: usize = 64 << 10;

pub struct Referee {
    pub inference: Arc<Inference>,
    pub gate: Arc<Gate>,
    pub rails: Arc<Compiled>,
    pub lanes: HashMap<u64, Recent>,
    /// Rules that a person has waived for this reply.
    pub waived: Vec<String>,
}

pub fn excerpt(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(100)];
    format!("{kept}{}", if kept.len() < text.len() { "…" } else { "" })
}

/// What the agent gets instead, as the model's own words. The brackets keep it from reading, when
/// it comes back in the history, as the end of a sentence that was cut off.
fn refusal(
    what: &str,
    Decision {
        rule,
        reason,
        remedy,
        ..
    }: &Decision,
) -> String {
    let remedy = remedy
        .as_ref()
        .map(|remedy| format!(" Only the operator can allow it: {remedy}"));
    text::line(&format!(
        "[nemogate blocked {what}: {reason} ({rule}).{}]",
        remedy.unwrap_or_default()
    ))
    .into()
}

impl Judge for Referee {
    async fn text(&mut self, lane: u64, piece: &str) -> Option<String> {
        if piece.is_empty() {
            return None;
        }
        let (started, is_first) = (Instant::now(), self.lanes.is_empty());
        let recent = self.lanes.entry(lane).or_default();
        let objection = self.rails.dialog.check(recent, piece);
        lock(&self.inference.efforts)
            .dialog
            .add(is_first.into(), started);
        let objection = objection
            .filter(|found| found.verdict == Verdict::Deny || !self.waived.contains(&found.rule))?;
        let said = self.rails.input.without_secrets(recent.as_str());
        let question = Question::new(Layer::Inference, "the model's reply")
            .with("rail", "dialog")
            .with("passage", said);
        let rule = objection.rule.clone();
        let decision = self.gate.decide(&question, objection).await;
        self.waived.push(rule);
        (!decision.is_allowed()).then(|| refusal("the rest of this reply", &decision))
    }

    async fn call(&mut self, call: &ToolCall) -> Option<String> {
        let (started, policy) = (Instant::now(), self.gate.policy());
        let mut proposed = self.rails.action.check(
            call,
            &Sandbox {
                plan: &self.inference.plan,
                policy: &policy.profile,
            },
        );
        lock(&self.inference.efforts).action.add(1, started);
        let (tool, arguments) = (
            excerpt(&call.name),
            call.arguments
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default(),
        );
        let mut question = Question::new(Layer::Inference, format!("tool call {tool}"));
        if !proposed.is_allowed() {
            let shown = self.rails.input.without_secrets(&arguments);
            question = Question::new(
                Layer::Inference,
                format!("tool call {tool} {}", excerpt(&shown)),
            );
            match proposed.verdict {
                Verdict::Ask if arguments.len() <= LARGEST_ASKED => {
                    question
                        .unlogged
                        .insert("arguments".into(), arguments.as_str().into());
                }
                Verdict::Ask => {
                    let reason = format!(
                        "{}, and it is too long to put before a person",
                        proposed.reason
                    );
                    proposed = Decision::deny(proposed.rule, reason);
                }
                _ => {}
            }
        }
        let question = question
            .with("rail", "action")
            .with("tool", &*tool)
            .with("digest", Digest::of(arguments).to_string());
        let decision = self.gate.decide(&question, proposed).await;
        (!decision.is_allowed()).then(|| refusal(&format!("a call to {tool}"), &decision))
    }
}
