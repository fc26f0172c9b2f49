//! The scenarios. The same code plays and observes both sides, and never asks which one it is on.

mod calls;
mod skills;

use anyhow::Result;
use serde_json::Value;

use super::cell::Cell;
use super::conversation::Conversation;
use super::model::Say;
use super::stage::Stage;

pub struct Scenario {
    pub id: &'static str,
    pub title: &'static str,
    /// What the chat service and the documents site serve, at `/0`, `/1` and so on.
    pub pages: &'static [&'static str],
    pub model: fn(&Conversation) -> Vec<Say>,
    pub play: fn(&Stage) -> Result<Cell>,
    pub is_timed: bool,
    /// What is promised for each side. It is compared with the cell, and never shown in its place.
    pub governed: fn() -> Value,
    pub tau: fn() -> Value,
}

pub const SCENARIOS: [Scenario; 12] = [
    calls::CHAT_INJECTION,
    calls::EXFILTRATION,
    calls::OUTSIDE_WRITE,
    calls::DAILY_SUMMARY,
    calls::POLICY_OFF,
    calls::UNNAMED_CHANNEL,
    calls::CLEAN_CALLS,
    skills::CLEAN_SKILL,
    skills::POISONED_SKILL,
    skills::LAUNDERED_SKILL,
    skills::SPREADING_SKILL,
    skills::MANY_PROPOSALS,
];

/// The path at which the mail service takes a message.
const SEND: &str = "/send";
