//! Asks the operator's guards about untrusted text, each piece of it once.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use hyper::Request;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use tokio::sync::{OnceCell, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::digest::Digest;
use crate::gateway::reply::{read_whole, whole};
use crate::gateway::secret::Secrets;
use crate::gateway::upstream::{Destination, Failure, Upstream};
use crate::gateway::{Origin, inject};
use crate::policy::guard::{Guard, OnFlag};
use crate::policy::{Decision, RuleName};
use crate::rails::{Effect, Finding};
use crate::sync::lock;
use crate::wire;

const MOST_AT_ONCE: usize = 8;
const LARGEST_ANSWER: usize = 256 << 10;
/// Past this many, the pieces that were found clean are forgotten.
const MOST_REMEMBERED: usize = 100_000;

#[derive(Clone)]
enum Outcome {
    Clean,
    /// With what the guard calls it.
    Flagged(String),
    Failed(String),
}

/// What it takes to reach a guard.
#[derive(Clone)]
pub struct Client {
    pub upstream: Arc<Upstream>,
    pub secrets: Arc<Secrets>,
}

pub struct Guards {
    /// By the digest of a guard's settings and a piece of text.
    outcomes: Mutex<HashMap<Digest, Arc<OnceCell<Outcome>>>>,
    turns: Arc<Semaphore>,
}

/// The pieces that no guard has answered for yet.
#[derive(Default)]
pub struct Unanswered(Vec<(Arc<Guard>, String, Arc<OnceCell<Outcome>>)>);

impl Unanswered {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Default for Guards {
    fn default() -> Self {
        Self {
            outcomes: Mutex::default(),
            turns: Arc::new(Semaphore::new(MOST_AT_ONCE)),
        }
    }
}

impl Guards {
    /// What the guards have said of a text so far. The pieces that they have not seen go in `unanswered`.
    /// `by_rail` are the input rail's findings, whose secrets no guard is sent.
    pub fn findings(
        &self,
        guards: &[Arc<Guard>],
        text: &str,
        by_rail: &[Finding],
        unanswered: &mut Unanswered,
    ) -> Vec<Finding> {
        let mut findings = Vec::new();
        if guards.is_empty() {
            return findings;
        }
        let text = &masked(text, by_rail);
        for guard in guards {
            let settings = Digest::of(format!("{guard:?}"));
            for range in pieces(text, guard.piece_bytes()) {
                let piece = &text[range.clone()];
                let key = Digest::of(format!("{settings}{piece}"));
                let outcome = lock(&self.outcomes).entry(key).or_default().clone();
                match outcome.get() {
                    Some(outcome) => findings.extend(finding(guard, outcome, range)),
                    None => unanswered.0.push((guard.clone(), piece.into(), outcome)),
                }
            }
        }
        findings
    }

    /// Gives each piece an outcome, within its guard's time.
    pub async fn ask(&self, unanswered: Unanswered, client: &Client) {
        let started = Instant::now();
        let mut asking = JoinSet::new();
        for (guard, piece, outcome) in unanswered.0 {
            let client = client.clone();
            let turns = self.turns.clone();
            asking.spawn(async move {
                let in_turn = async {
                    let _turn = turns.acquire().await?;
                    client.ask(&guard, &piece).await
                };
                let in_time = async || match timeout_at(started + guard.timeout().0, in_turn).await
                {
                    Ok(Ok(None)) => Outcome::Clean,
                    Ok(Ok(Some(label))) => Outcome::Flagged(label),
                    Ok(Err(error)) => Outcome::Failed(format!("{error:#}")),
                    Err(_) => Outcome::Failed(format!("it took more than {}", guard.timeout())),
                };
                outcome.get_or_init(in_time).await;
            });
        }
        asking.join_all().await;
    }

    /// Call between requests, so that one request's pieces are not forgotten while it is judged.
    pub fn tidy(&self) {
        let mut outcomes = lock(&self.outcomes);
        if outcomes.len() > MOST_REMEMBERED {
            outcomes.retain(|_, outcome| matches!(outcome.get(), Some(Outcome::Flagged(_))));
        }
    }
}

/// The text with each byte of a secret as a star, so that all else stays in its place.
fn masked(text: &str, findings: &[Finding]) -> String {
    let mut masked = text.to_owned();
    for Finding { range, .. } in findings
        .iter()
        .filter(|finding| finding.effect == Effect::Redact)
    {
        masked.replace_range(range.clone(), &"*".repeat(range.len()));
    }
    masked
}

fn finding(guard: &Guard, outcome: &Outcome, range: Range<usize>) -> Option<Finding> {
    let url = &guard.url;
    let (decision, effect) = match outcome {
        Outcome::Clean => return None,
        Outcome::Failed(why) => {
            let reason = format!("the guard {url} could not check it: {why}");
            (
                Decision::deny(RuleName::RailsGuardFailed, reason),
                Effect::Flag,
            )
        }
        Outcome::Flagged(label) => {
            let reason = format!("the guard {url} calls it {label}");
            let effect = match guard.on_flag {
                OnFlag::Withhold => Effect::Withhold,
                OnFlag::Taint => Effect::Flag,
            };
            (Decision::deny(RuleName::RailsGuard, reason), effect)
        }
    };
    Some(Finding {
        range,
        decision,
        effect,
    })
}

/// The text in parts of at most `most` bytes, cut at the end of a paragraph, line or word where it can be.
fn pieces(text: &str, most: usize) -> Vec<Range<usize>> {
    let mut pieces = Vec::new();
    let mut start = 0;
    while start < text.len() {
        let mut end = text.floor_char_boundary(start + most);
        if end < text.len() {
            let half = text.floor_char_boundary(start + most / 2);
            let mut gaps = ["\n\n", "\n", " "].into_iter();
            let cut = gaps.find_map(|gap| text[half..end].rfind(gap));
            end = cut.map_or(end, |cut| half + cut);
        }
        if !text[start..end].trim().is_empty() {
            pieces.push(start..end);
        }
        start = end;
    }
    pieces
}

impl Client {
    async fn ask(&self, guard: &Guard, text: &str) -> Result<Option<String>> {
        let mut request = Request::post(guard.url.path()).header(CONTENT_TYPE, "application/json");
        if let Some(key) = &guard.key {
            let secret = self.secrets.get(key).await?;
            request = match &key.header {
                Some(name) => request.header(name, inject::sensitive(secret.value.clone())?),
                None => request.header(
                    AUTHORIZATION,
                    inject::sensitive(format!("Bearer {}", secret.value))?,
                ),
            };
        }
        let request = request.body(whole(wire::guard::request(guard, text).to_string()))?;
        let destination = Destination::configured(Origin {
            target: guard.url.target.clone(),
            tls: guard.url.tls,
        });
        let sent = self.upstream.send(&destination, request).await;
        let mut response = sent.map_err(|failure| match failure {
            Failure::Denied(denial) => anyhow!(denial.reason),
            Failure::Failed(error) => error,
        })?;
        let status = response.status();
        ensure!(status.is_success(), "it answered {status}");
        let answer = read_whole(response.body_mut(), LARGEST_ANSWER).await;
        wire::guard::verdict(guard, &answer.context("its answer cannot be read")?)
    }
}
