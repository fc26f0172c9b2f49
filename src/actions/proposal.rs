//! A proposal: one exact action, with the policy and the evidence that it was made under.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use serde::Serialize;

use super::evidence::Evidence;
use super::receipt::{Digests, Place, Receipt};
use crate::digest::Digest;
use crate::gate::Question;
use crate::gate::ticket::Ticket;
use crate::policy::Profile;
use crate::policy::actions::Bound;
use crate::sync::lock;
use crate::text;

/// All that decides what an action does, but for its inputs.
#[derive(Serialize)]
pub(super) struct Exact {
    pub bound: Bound,
    /// Of its own sandbox.
    pub policy: Profile,
    pub taints: bool,
}

impl Exact {
    pub fn digest(&self) -> Result<Digest> {
        Ok(Digest::of(serde_json::to_vec(self)?))
    }
}

pub(super) struct Proposal {
    pub id: String,
    pub stage: Mutex<Stage>,
}

#[derive(Clone)]
pub(super) enum Stage {
    Open(Arc<Terms>, Option<Arc<Ticket>>),
    /// Its grant, if it had one, is gone. Asking again gives this receipt again.
    Closed(Place),
}

/// What was proposed. The agent refers to it by id alone, and cannot change it.
pub(super) struct Terms {
    pub bound: Bound,
    pub key: Option<String>,
    pub digests: Digests,
    pub evidence: Evidence,
}

impl Proposal {
    pub fn stage(&self) -> Stage {
        lock(&self.stage).clone()
    }

    pub fn ticket(&self) -> Option<Arc<Ticket>> {
        if let Stage::Open(_, ticket) = self.stage() {
            ticket
        } else {
            None
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.ticket()
            .is_some_and(|ticket| ticket.answer().is_none())
    }
}

impl Terms {
    pub fn receipt(&self, id: &str) -> Receipt {
        Receipt {
            action: Some(self.bound.name.clone()),
            params: self.bound.params.clone(),
            idempotency_key: self.key.clone(),
            digests: Some(self.digests),
            in_catalog: true,
            ..Receipt::new(id.into())
        }
    }

    /// What the operator is shown: every command, file and grant.
    pub fn question(&self, id: &str, sandbox: &Profile) -> Question {
        let line = |argv: &[String]| {
            argv.iter()
                .map(text::shell_word)
                .collect::<Vec<_>>()
                .join(" ")
        };
        let (files, network) = (&sandbox.filesystem, &sandbox.network);
        let grants = (files.write.iter().map(|path| format!("write {path}")))
            .chain(files.read.iter().map(|path| format!("read {path}")))
            .chain(files.devices.iter().map(|path| format!("use {path}")))
            .chain(
                network
                    .allow
                    .iter()
                    .map(|rule| format!("connect to {rule}")),
            )
            .chain(
                network
                    .credentials()
                    .map(|source| format!("the credential in {source}")),
            );
        let shown = [
            ("command", line(&self.bound.run)),
            ("verify", line(&self.bound.verify)),
            ("if it fails", line(&self.bound.compensate)),
            ("evidence", line(&self.bound.evidence)),
            ("evidence is", self.evidence.output.trim_end().into()),
            ("inputs", self.evidence.listing.clone()),
            ("grants", grants.collect::<Vec<_>>().join("\n")),
        ];
        let shown = shown.into_iter().filter(|(_, text)| !text.is_empty());
        let unlogged = shown
            .map(|(name, text)| (name.into(), text.into()))
            .collect();
        Question {
            unlogged,
            details: Default::default(),
            ..self.receipt(id).question()
        }
    }
}
