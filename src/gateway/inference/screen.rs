//! A request's body: read whole, and put through the input rail before any of it goes on.

use std::time::Instant;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Body as _;
use hyper::http::request::Parts;
use tokio::sync::OwnedSemaphorePermit;

use super::compiled::Compiled;
use super::{Call, Observer, is_compressed};
use crate::digest::Digest;
use crate::gate::{Layer, Question};
use crate::gateway::Body;
use crate::gateway::reply::Refusal;
use crate::policy::Decision;
use crate::policy::inference::Route;
use crate::rails::{Finding, Provenance, withhold};
use crate::sync::lock;
use crate::wire::{Kind, MAX_BODY_BYTES, Review, Reviewed, WayOut};

/// Findings past these numbers are withheld with no record of their own.
const MOST_NEW_FINDINGS: usize = 100;
const MOST_SETTLED: usize = 10_000;
const LONGEST_LOGGED: usize = 4096;

pub struct Screened {
    pub body: Bytes,
    reviewed: Reviewed,
    texts: Vec<String>,
    _room: OwnedSemaphorePermit,
}

impl Screened {
    pub fn was_sent(self, rails: &Compiled, observer: Option<&Observer>) {
        lock(&rails.remembered).add(&self.reviewed);
        observer
            .into_iter()
            .for_each(|observe| self.texts.iter().for_each(|text| observe(text)));
    }
}

pub enum Unread {
    TooLarge,
    NoRoom,
    Cut,
}

/// One pass of the input rail over a request.
#[derive(Default)]
struct Pass {
    unsettled: Vec<(Digest, Finding, String)>,
    texts: Vec<String>,
}

impl Call {
    pub(super) async fn read_body(
        &self,
        body: &mut Body,
    ) -> Result<(Vec<u8>, OwnedSemaphorePermit), Unread> {
        let take = |bytes: usize| {
            self.inference
                .room
                .clone()
                .try_acquire_many_owned(bytes as u32)
                .or(Err(Unread::NoRoom))
        };
        let announced = usize::try_from(body.size_hint().lower())
            .ok()
            .filter(|size| *size <= MAX_BODY_BYTES);
        let announced = announced.ok_or(Unread::TooLarge)?;
        let (mut room, mut bytes) = (take(announced)?, Vec::with_capacity(announced));
        while let Some(frame) = body.frame().await {
            let data = frame.or(Err(Unread::Cut))?.into_data().unwrap_or_default();
            if bytes.len() + data.len() > MAX_BODY_BYTES {
                return Err(Unread::TooLarge);
            }
            room.merge(take(
                (bytes.len() + data.len()).saturating_sub(room.num_permits()),
            )?);
            bytes.extend_from_slice(&data);
        }
        Ok((bytes, room))
    }

    pub(super) async fn screen(
        &self,
        rails: &Compiled,
        route: &Route,
        kind: Kind,
        head: &Parts,
        body: &mut Body,
    ) -> Result<Screened, Refusal> {
        let unreadable = |status, reason: String| self.refuse(status, "inference.body", reason);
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
        let (mut pass, mut checks) = (Pass::default(), 1);
        let mut reviewed = loop {
            let started = Instant::now();
            let reviewed = self.review(rails, route, kind, &bytes, &mut pass);
            lock(&self.inference.efforts)
                .input
                .add(std::mem::take(&mut checks), started);
            let reviewed = match reviewed {
                Ok(reviewed) => reviewed,
                Err(error) => {
                    return Err(unreadable(
                        StatusCode::BAD_REQUEST,
                        format!("its body cannot be read: {error}"),
                    )
                    .await);
                }
            };
            // A passage that a person let through must be put back.
            if !self
                .settle(rails, std::mem::take(&mut pass.unsettled))
                .await?
            {
                break reviewed;
            }
            pass.texts.clear();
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
                .gate
                .decide(&question, closed(way, route))
                .await;
        }
        let body = reviewed
            .body
            .take()
            .map_or(bytes, String::into_bytes)
            .into();
        Ok(Screened {
            body,
            reviewed,
            texts: pass.texts,
            _room: room,
        })
    }

    fn review(
        &self,
        rails: &Compiled,
        route: &Route,
        kind: Kind,
        body: &[u8],
        pass: &mut Pass,
    ) -> anyhow::Result<Reviewed> {
        let is_observed =
            self.inference.observer.get().is_some() && matches!(kind, Kind::Generate(_));
        let screen = &mut |text: &str| {
            let mut findings = rails.input.check(text, Provenance::Untrusted);
            findings.retain(|finding| {
                let passage = &text[finding.range.clone()];
                let id = Digest::of([&finding.decision.rule, passage].concat());
                let let_through = lock(&rails.settled).get(&id).copied();
                let is_new =
                    let_through.is_none() && pass.unsettled.iter().all(|(other, ..)| *other != id);
                // Secrets must not crowd out the finding that raises the taint.
                let room = MOST_NEW_FINDINGS * if finding.is_secret { 1 } else { 2 };
                if is_new && pass.unsettled.len() < room {
                    pass.unsettled.push((id, finding.clone(), passage.into()));
                }
                let_through != Some(true)
            });
            let shown = (!findings.is_empty()).then(|| withhold(text, &findings));
            if is_observed {
                pass.texts.push(shown.as_deref().unwrap_or(text).into());
            }
            shown
        };
        // An override names a chat model, which cannot embed.
        let model = route.model.as_deref().filter(|_| kind != Kind::Embed);
        Review {
            api: route.api,
            model,
            allowed: &route.allow,
            remembered: &lock(&rails.remembered),
            screen,
        }
        .run(body)
    }

    /// Puts new findings to the gate. Gives whether it let any through.
    async fn settle(
        &self,
        rails: &Compiled,
        findings: Vec<(Digest, Finding, String)>,
    ) -> Result<bool, Refusal> {
        let (gate, mut any_let_through) = (&self.gateway.gate, false);
        for (
            id,
            Finding {
                decision,
                is_secret,
                ..
            },
            passage,
        ) in findings
        {
            let question = if is_secret {
                Question::new(Layer::Inference, "a secret on its way to the model")
            } else {
                gate.raise_taint(|| {
                    format!("the input rail flagged a passage: {}", decision.reason)
                })
                .map_err(|error| self.failed(error))?;
                let passage = rails.input.without_secrets(&passage);
                Question::new(
                    Layer::Inference,
                    format!(
                        "the passage {:?} on its way to the model",
                        super::judge::excerpt(&passage)
                    ),
                )
                .with(
                    "passage",
                    &passage[..passage.floor_char_boundary(LONGEST_LOGGED)],
                )
            };
            let let_through = gate
                .decide(&question.with("rail", "input"), decision)
                .await
                .is_allowed();
            let mut settled = lock(&rails.settled);
            if settled.len() >= MOST_SETTLED {
                settled.retain(|_, let_through| *let_through);
            }
            settled.insert(id, let_through);
            any_let_through |= let_through;
        }
        Ok(any_let_through)
    }
}

impl Unread {
    pub fn explained(&self) -> (StatusCode, String) {
        match self {
            Self::TooLarge => (
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("its body is over the limit of {} MiB", MAX_BODY_BYTES >> 20),
            ),
            Self::NoRoom => (
                StatusCode::SERVICE_UNAVAILABLE,
                "too many large bodies are in flight; try again".into(),
            ),
            Self::Cut => (StatusCode::BAD_REQUEST, "its body was cut short".into()),
        }
    }
}

fn closed(WayOut(name): &WayOut, route: &Route) -> Decision {
    Decision::deny(
        "inference.allow",
        format!("{name} would have the provider reach out, past the gateway"),
    )
    .with_remedy(format!("add {name:?} to the {} route's `allow`", route.api))
}
