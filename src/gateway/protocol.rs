//! All that the gateway's process and the supervisor say to each other. The gateway reads what a
//! hostile program sends, so the supervisor takes nothing from it on trust: see
//! `supervisor/gateway/answers.rs`. Any other message ends the gateway.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Names;
use super::inference::{Efforts, Material, Stop};
use crate::channel::{Descriptor, Message, link};
use crate::digest::Digest;
use crate::gate::{Layer, Policy, Question};
use crate::machine::Proxies;
use crate::policy::credential::Credential;
use crate::policy::host::Host;
use crate::policy::inference::{Api, Inference};
use crate::policy::network::{Network, Publish, Unlisted};
use crate::policy::rails::Rails;
use crate::policy::{Decision, Profile};
use crate::skills::activations::Trace;
use crate::state::Name;
use crate::text::OsText;

/// Room for the largest message to the actions' endpoint, as base64.
const MOST_FROM_GATEWAY: usize = 2 << 20;
/// Room for a full table of names, for roots, and for a receipt.
const MOST_FROM_SUPERVISOR: usize = 64 << 20;

/// What became of something that can fail, with the error as the user would read it.
pub type Outcome<T> = Result<T, String>;

pub fn outcome<T>(result: Result<T>) -> Outcome<T> {
    result.map_err(|error| format!("{error:#}"))
}

/// The first message, on the gateway's standard input. [`Errand`]s follow on the same socket.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub sandbox: Name,
    pub policy: Terms,
    /// The key of the run's certificate authority, as PEM.
    pub authority_key: String,
    pub proxies: Proxies,
    /// The addresses that an earlier process gave out, which programs may still use.
    pub names: Names,
    pub last_stop: Option<Stop>,
    pub home: OsText,
    pub folder: OsText,
    /// The socket for [`Call`]s and [`Order`]s.
    pub link: Descriptor,
    pub dns: Descriptor,
    pub http: Descriptor,
    pub https: Descriptor,
}

impl Message for Setup {
    const MAX_BYTES: usize = MOST_FROM_SUPERVISOR;
}

/// The gateway's share of a policy.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    digest: Digest,
    network: Network,
    /// Apart, because nothing that is parsed may set it within `network`.
    is_learning: bool,
    inference: Inference,
    rails: Rails,
}

impl From<&Policy> for Terms {
    fn from(Policy { profile, digest }: &Policy) -> Self {
        let mut network = profile.network.clone();
        let learning = network
            .unlisted
            .take_if(|unlisted| *unlisted == Unlisted::Learn);
        Self {
            digest: *digest,
            network,
            is_learning: learning.is_some(),
            inference: profile.inference.clone(),
            rails: profile.rails.clone(),
        }
    }
}

impl From<Terms> for Policy {
    fn from(mut terms: Terms) -> Self {
        if terms.is_learning {
            terms.network.unlisted = Some(Unlisted::Learn);
        }
        Self {
            digest: terms.digest,
            profile: Profile {
                network: terms.network,
                inference: terms.inference,
                rails: terms.rails,
                ..Profile::default()
            },
        }
    }
}

/// What the gateway asks for and may have to wait for. Its other work goes on meanwhile.
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// The reply comes once the decision is on record.
    Decide(Asked, Decision),
    /// The same for a model request, which is counted against the route's budget first.
    Spend(Api, Asked, Decision),
    Resolve(String),
    Credential(Credential),
    /// A message to the actions' endpoint, as base64.
    Action(String),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Decided(Decision),
    Addresses(Outcome<Vec<IpAddr>>),
    Text(Outcome<String>),
}

impl Message for Call {
    const MAX_BYTES: usize = MOST_FROM_GATEWAY;
}

impl link::Call for Call {
    type Reply = Reply;
}

/// A [`Question`] on its way to the gate.
#[derive(Serialize, Deserialize)]
pub struct Asked(
    Layer,
    String,
    Option<Host>,
    Option<u16>,
    Map<String, Value>,
    Map<String, Value>,
);

impl From<&Question> for Asked {
    fn from(question: &Question) -> Self {
        let Question {
            layer,
            subject,
            host,
            port,
            details,
            unlogged,
        } = question.clone();
        Self(layer, subject, host, port, details, unlogged)
    }
}

impl TryFrom<Asked> for Question {
    type Error = anyhow::Error;

    /// Details become fields of a record, so another name could make it pass for another record.
    fn try_from(Asked(layer, subject, host, port, details, unlogged): Asked) -> Result<Self> {
        const DETAILS: [&str; 8] = [
            "api",
            "call",
            "credential",
            "digest",
            "passage",
            "rail",
            "tool",
            "upstream",
        ];
        ensure!(
            matches!(layer, Layer::Network | Layer::Inference),
            "a question is for a layer that is not the gateway's"
        );
        let is_known = |(name, value): (&String, &Value)| {
            DETAILS.contains(&name.as_str()) && value.is_string()
        };
        ensure!(
            details.iter().all(is_known),
            "a question has an unknown detail"
        );
        Ok(Self {
            host,
            port,
            details,
            unlogged,
            ..Self::new(layer, subject)
        })
    }
}

/// What the gateway asks for and gets at once. The asking thread waits.
#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// Whether the run is tainted.
    Taint,
    RaiseTaint {
        reason: String,
    },
    /// A name has been given the next made-up address.
    Named {
        host: Host,
        is_allowed: bool,
    },
    /// A listener inside the sandbox.
    Listen(SocketAddr),
    /// Makes a range of addresses local inside the sandbox.
    Route {
        address: IpAddr,
        prefix: u8,
    },
    /// A socket for connecting to a server inside.
    Unconnected {
        ipv6: bool,
    },
    /// A listener on the host's loopback.
    Publish(Publish),
    IsReserved {
        port: u16,
    },
    Roots,
    /// What the rails are compiled from.
    Material,
    /// Why the sandbox could not write there, if it could not.
    RefuseWrite {
        path: OsText,
        makes_folder: bool,
    },
    /// How the run's skills are known in a text.
    SkillTraces,
    /// The skill at this place in that list has gone to a model.
    SkillSeen(usize),
    LastStop(Stop),
}

#[derive(Serialize, Deserialize)]
pub enum Fetched {
    Done,
    Failed(String),
    Truth(bool),
    Socket(Descriptor),
    Pem(String),
    Material(Material),
    Refusal(Option<Decision>),
    SkillTraces(Vec<Trace>),
}

impl Message for Errand {
    const MAX_BYTES: usize = MOST_FROM_GATEWAY;
}

impl Message for Fetched {
    const MAX_BYTES: usize = MOST_FROM_SUPERVISOR;
}

/// What the supervisor tells the gateway to do.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Open the ports that this policy needs. It is not in force yet.
    Prepare(Terms),
    /// Obey this policy from now on, and close what it denies.
    Enforce(Terms),
    /// The sandbox has ended: pass on what it sent last.
    Drain,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Prepared(Outcome<()>),
    Enforced { closed: usize },
    Drained(Efforts),
}

impl Message for Order {
    const MAX_BYTES: usize = MOST_FROM_SUPERVISOR;
}

impl link::Call for Order {
    type Reply = Report;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_cannot_pass_for_another_record() {
        let arrives = |question: Question| Question::try_from(Asked::from(&question)).is_ok();
        let plain = || Question::new(Layer::Network, "connection");
        assert!(arrives(plain().with("credential", "$TOKEN")));
        for field in ["kind", "verdict", "seq", "sig"] {
            assert!(!arrives(plain().with(field, "forged")), "{field}");
        }
        assert!(!arrives(Question::new(Layer::Actions, "deploy")));
    }
}
