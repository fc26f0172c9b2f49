//! A request's body, put through the input rail and the guards before any of it goes on.

use std::collections::BTreeSet;
use std::sync::{Arc, PoisonError};
use std::time::Instant;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::http::request::Parts;
use tokio::sync::OwnedSemaphorePermit;

use super::compiled::Compiled;
use super::guards::{Client, Unanswered};
use super::judge::excerpt;
use super::workers::Wanted;
use super::{Call, Inference, is_compressed};
use crate::digest::Digest;
use crate::gate::{Layer, Question};
use crate::gateway::Body;
use crate::gateway::reply::Refusal;
use crate::policy::inference::Route;
use crate::policy::{Decision, Remedy, RuleName, Verdict};
use crate::rails::{Effect, Finding, withhold};
use crate::sync::lock;
use crate::wire::{Kind, Review, Reviewed, Source, Text, WayOut};

/// Findings of one kind past these numbers have their effect with no record of their own.
const MOST_NEW_FINDINGS: usize = 100;
const MOST_DECIDED: usize = 10_000;
const LONGEST_LOGGED: usize = 4096;

pub struct Screened {
    pub body: Bytes,
    /// The conversation to which it brings the results that were owed.
    pub paid_to: Option<String>,
    reviewed: Reviewed,
    skills: BTreeSet<usize>,
    _room: Arc<OwnedSemaphorePermit>,
}

impl Screened {
    pub fn was_sent(self, rails: &Compiled, inference: &Inference) {
        // While another request is being read, this one is forgotten, and not waited for.
        if let Ok(mut remembered) = rails.remembered.try_write() {
            remembered.add(&self.reviewed);
        }
        if let Some(spotter) = inference.spotter.get() {
            for skill in self.skills {
                spotter.report(&inference.supervisor, skill);
            }
        }
    }
}

/// All that a pass needs, so that it can be made on another thread.
#[derive(Clone)]
struct Reading {
    inference: Arc<Inference>,
    rails: Arc<Compiled>,
    route: Route,
    kind: Kind,
    /// Counts the body against the run's memory for as long as any thread has it.
    room: Arc<OwnedSemaphorePermit>,
}

/// One pass of the input rail over a request.
#[derive(Default)]
struct Pass {
    new: Vec<NewFinding>,
    unanswered: Unanswered,
    skills: BTreeSet<usize>,
}

/// One that the gate has not heard of.
struct NewFinding {
    id: Digest,
    finding: Finding,
    question: Question,
    source: Source,
}

impl Pass {
    /// Notes a finding for the gate if it is new. Gives whether a person has let its passage through.
    fn note(&mut self, rails: &Compiled, text: Text, finding: &Finding) -> bool {
        let passage = &text.content[finding.range.clone()];
        let id = Digest::of(format!(
            "{:?} {} {passage}",
            text.source, finding.decision.rule
        ));
        if let Some(let_through) = lock(&rails.decided).get(&id) {
            return *let_through;
        }
        // Findings of one kind must not crowd out the one that raises the taint.
        let is_alike = |other: &&NewFinding| {
            other.source == text.source && other.finding.effect == finding.effect
        };
        let alike = || self.new.iter().filter(is_alike);
        if alike().count() < MOST_NEW_FINDINGS && alike().all(|other| other.id != id) {
            self.new.push(NewFinding {
                id,
                finding: finding.clone(),
                question: about(rails, finding.effect, passage).with("rail", "input"),
                source: text.source,
            });
        }
        false
    }
}

impl Reading {
    fn review(&self, body: &[u8], pass: &mut Pass, wanted: &Wanted) -> anyhow::Result<Reviewed> {
        let Self {
            inference,
            rails,
            route,
            ..
        } = self;
        let is_generation = matches!(self.kind, Kind::Generate(_));
        let screen = &mut |text: Text| {
            if !wanted.still() {
                return None;
            }
            let mut findings = rails.input.check(text.content, text.source);
            if text.source == Source::Untrusted && text.is_whole {
                let guards = &inference.guards;
                let by_guards =
                    guards.findings(&rails.guards, text.content, &findings, &mut pass.unanswered);
                findings.extend(by_guards);
                findings.sort_by_key(|finding| (finding.range.start, finding.effect));
            }
            findings.retain(|finding| {
                !pass.note(rails, text, finding) && finding.effect != Effect::Flag
            });
            let shown = (!findings.is_empty()).then(|| withhold(text.content, &findings));
            if is_generation && let Some(spotter) = inference.spotter.get() {
                let sent = shown.as_deref().unwrap_or(text.content);
                pass.skills.extend(spotter.find(sent));
            }
            shown
        };
        let is_embedding = self.kind == Kind::Embed;
        Review {
            api: route.api,
            // An override names a chat model, which cannot embed.
            model: if is_embedding {
                None
            } else {
                route.model.as_deref()
            },
            allowed: &route.allow,
            user: if is_embedding {
                Source::Conversation
            } else {
                rails.user
            },
            remembered: &rails
                .remembered
                .read()
                .unwrap_or_else(PoisonError::into_inner),
            screen,
        }
        .run(body)
    }
}

impl Call {
    pub(super) async fn screen(
        &self,
        rails: &Arc<Compiled>,
        route: &Route,
        kind: Kind,
        head: &Parts,
        body: &mut Body,
    ) -> Result<Screened, Refusal> {
        let unreadable =
            |status, reason: String| self.refuse(status, RuleName::InferenceBody, reason);
        if is_compressed(&head.headers) {
            return Err(unreadable(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "its body is compressed; send it plain".into(),
            )
            .await);
        }
        let (bytes, room) = match self.read_body(body).await {
            Ok(read) => read,
            Err(unread) => {
                let (status, reason) = unread.explained();
                return Err(unreadable(status, reason).await);
            }
        };
        let reading = Reading {
            inference: self.inference.clone(),
            rails: rails.clone(),
            route: route.clone(),
            kind,
            room: room.into(),
        };
        let workers = &self.inference.workers;
        self.inference.guards.tidy();
        let mut bytes = Bytes::from(bytes);
        let mut paid_to = None;
        let mut is_first_pass = true;
        let (mut reviewed, skills) = loop {
            let reading = reading.clone();
            let size = bytes.len();
            let read = move |wanted: &Wanted| {
                let started = Instant::now();
                let inference = &reading.inference;
                if is_first_pass && let Some(restored) = inference.denied.restore(&bytes) {
                    bytes = restored.body.into();
                    paid_to = restored.paid_to;
                }
                let mut pass = Pass::default();
                let reviewed = reading.review(&bytes, &mut pass, wanted);
                let checks = is_first_pass.into();
                lock(&inference.efforts).input.add(checks, started);
                (bytes, paid_to, pass, reviewed)
            };
            let (pass, reviewed);
            (bytes, paid_to, pass, reviewed) = workers.run(size, read).await;
            is_first_pass = false;
            let reviewed = match reviewed {
                Ok(reviewed) => reviewed,
                Err(error) => {
                    let reason = format!("its body cannot be read: {error}");
                    return Err(unreadable(StatusCode::BAD_REQUEST, reason).await);
                }
            };
            // The request is read again with what a guard has said, or with what a person let through.
            if !pass.unanswered.is_empty() {
                let client = Client {
                    upstream: self.gateway.upstream.clone(),
                    secrets: self.gateway.secrets.clone(),
                };
                self.inference.guards.ask(pass.unanswered, &client).await;
            } else if !self.decide_on(rails, pass.new).await? {
                break (reviewed, pass.skills);
            }
        };
        if let Some(way) = &reviewed.refused {
            return Err(self
                .gateway
                .refuse(&self.question, closed(way, route))
                .await);
        }
        for way in reviewed.removed.iter().take(MOST_NEW_FINDINGS) {
            let question =
                Question::new(Layer::Inference, format!("the provider's tool {}", way.0));
            self.gateway
                .supervisor
                .decide(&question, closed(way, route))
                .await;
        }
        let body = reviewed.body.take().map_or(bytes, Bytes::from);
        Ok(Screened {
            body,
            paid_to,
            reviewed,
            skills,
            _room: reading.room,
        })
    }

    /// Puts new findings to the gate. Gives whether it let any passage through that would have been changed.
    async fn decide_on(
        &self,
        rails: &Compiled,
        findings: Vec<NewFinding>,
    ) -> Result<bool, Refusal> {
        let supervisor = &self.gateway.supervisor;
        let mut any_let_through = false;
        for NewFinding {
            id,
            finding,
            question,
            source,
        } in findings
        {
            let Finding {
                mut decision,
                effect,
                ..
            } = finding;
            if effect != Effect::Redact && source != Source::Conversation {
                supervisor
                    .raise_taint(|| {
                        format!("the input rail flagged a passage: {}", decision.reason)
                    })
                    .map_err(|error| self.failed(error))?;
            }
            if effect == Effect::Flag {
                decision.verdict = Verdict::Allow;
            }
            let let_through = supervisor.decide(&question, decision).await.is_allowed();
            let mut decided = lock(&rails.decided);
            if decided.len() >= MOST_DECIDED {
                decided.retain(|_, let_through| *let_through);
            }
            decided.insert(id, let_through && effect != Effect::Flag);
            any_let_through |= let_through && effect != Effect::Flag;
        }
        Ok(any_let_through)
    }
}

fn about(rails: &Compiled, effect: Effect, passage: &str) -> Question {
    let adjective = match effect {
        Effect::Redact => {
            return Question::new(Layer::Inference, "a secret on its way to the model");
        }
        Effect::Withhold => "",
        Effect::Flag => "suspect ",
    };
    let passage = rails.input.for_the_log(passage);
    let subject = format!(
        "the {adjective}passage {:?} on its way to the model",
        excerpt(&passage)
    );
    Question::new(Layer::Inference, subject).with(
        "passage",
        &passage[..passage.floor_char_boundary(LONGEST_LOGGED)],
    )
}

fn closed(WayOut(name): &WayOut, route: &Route) -> Decision {
    Decision::deny(
        RuleName::InferenceAllow,
        format!("{name} would have the provider reach out, past the gateway"),
    )
    .with_remedy(Remedy::Step(format!(
        "add {name:?} to the {} route's `allow`",
        route.api
    )))
}
