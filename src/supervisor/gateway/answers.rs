//! What the supervisor does for the gateway. A gateway that has been taken over gets no more from it
//! than the policy names: no other credential, command, file or port of the host.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use nix::sys::socket::{Backlog, listen};

use crate::actions::Desk;
use crate::blueprint::Verified;
use crate::channel::link::Served;
use crate::gate::{Gate, Question, shortened};
use crate::gateway::inference::{Material, Stop};
use crate::gateway::protocol::{Call, Errand, Fetched, Reply, outcome};
use crate::gateway::{Names, every_address};
use crate::machine::{Direct, Machine};
use crate::plan::Plan;
use crate::policy::inference::Api;
use crate::policy::network::Publish;
use crate::policy::{Decision, Remedy, RuleName, Verdict};
use crate::sandbox::network::{GATEWAY_RANGE, Network};
use crate::supervisor::skills::Usage;
use crate::sync::lock;

pub struct Answers {
    pub gate: Arc<Gate>,
    pub plan: Arc<Plan>,
    pub blueprint: Arc<Verified>,
    pub machine: Direct,
    pub inside: Network,
    pub desk: Arc<Desk>,
    pub skills: Option<Usage>,
    pub kept: Mutex<Kept>,
}

/// What must outlast a gateway's process.
#[derive(Default)]
pub struct Kept {
    /// Model requests so far, which neither a reload nor a crash resets.
    spent: HashMap<Api, u64>,
    pub names: Names,
    routed: Vec<IpNet>,
    /// The gateway's listeners inside, apart from those on made-up addresses, and on the host by port.
    /// They stay open between two gateways, or a program could take a port and keep it from the next.
    listeners: HashMap<SocketAddr, TcpListener>,
    published: HashMap<u16, TcpListener>,
    /// The ports of the policy that is in force, or is being prepared.
    publishable: Vec<Publish>,
    /// The last time that a rail ended the model's turn.
    pub last_stop: Option<Stop>,
    pub failures: usize,
    pub last_failure: String,
}

impl Kept {
    pub fn is_gateways(&self, listener: &SocketAddr) -> bool {
        is_made_up(listener) || self.listeners.contains_key(listener)
    }

    /// Lets the gateway open these ports, for a policy that is being prepared.
    pub fn allow_publishing(&mut self, ports: &[Publish]) {
        self.publishable = ports.into();
    }

    /// Lets go of every other port.
    pub fn publish_only(&mut self, ports: &[Publish]) {
        self.allow_publishing(ports);
        self.published
            .retain(|outside, _| ports.iter().any(|port| port.outside == *outside));
    }
}

fn is_made_up(address: &SocketAddr) -> bool {
    matches!(address.ip(), IpAddr::V4(ip) if GATEWAY_RANGE.contains(&ip))
}

impl Answers {
    pub fn kept(&self) -> MutexGuard<'_, Kept> {
        lock(&self.kept)
    }

    /// An error means that the gateway has broken the protocol.
    pub fn answer(&self, call: Call) -> Result<Served<Reply>> {
        Ok(match call {
            Call::Decide(asked, proposed) => self.decide(asked.try_into()?, proposed),
            Call::Spend(api, asked, proposed) => {
                let proposed = self.spend(api).err().unwrap_or(proposed);
                self.decide(asked.try_into()?, proposed)
            }
            Call::Resolve(name) => {
                let found = self.machine.resolve(&name);
                Served::later(async { Reply::Addresses(outcome(found.await)) })
            }
            Call::Credential(source) => {
                let value = self.machine.credential(&source);
                Served::later(async { Reply::Text(outcome(value.await)) })
            }
            Call::Action(message) => {
                let message = BASE64_STANDARD.decode(message)?;
                let desk = self.desk.clone();
                Served::later(async move { Reply::Text(outcome(desk.hear(&message).await)) })
            }
        })
    }

    fn decide(&self, question: Question, proposed: Decision) -> Served<Reply> {
        if proposed.verdict != Verdict::Ask {
            return Served::Now(Reply::Decided(self.gate.settle(&question, proposed)));
        }
        let gate = self.gate.clone();
        Served::later(async move { Reply::Decided(gate.decide(&question, proposed).await) })
    }

    /// Counts one request, or gives the denial of a route whose budget is spent.
    fn spend(&self, api: Api) -> Result<(), Decision> {
        let policy = self.gate.policy();
        let mut routes = policy.profile.inference.in_force();
        let route = routes.find(|route| route.api == api);
        let mut kept = self.kept();
        let spent = kept.spent.entry(api).or_default();
        if let Some(budget) = route.and_then(|route| route.max_requests)
            && *spent >= budget
        {
            let reason = format!("the {api} route's {budget} requests are spent");
            return Err(
                Decision::deny(RuleName::InferenceMaxRequests, reason).with_remedy(Remedy::Step(
                    "raise the route's `max_requests`, and run `nemogate policy reload`".into(),
                )),
            );
        }
        *spent += 1;
        Ok(())
    }

    pub fn fetch(&self, errand: Errand) -> Fetched {
        outcome(self.try_to_fetch(errand)).unwrap_or_else(Fetched::Failed)
    }

    fn try_to_fetch(&self, errand: Errand) -> Result<Fetched> {
        let socket = |socket: OwnedFd| Fetched::Socket(socket.into());
        Ok(match errand {
            Errand::Taint => Fetched::Truth(self.gate.taint().is_some()),
            Errand::RaiseTaint { reason } => {
                self.gate.raise_taint(|| reason)?;
                Fetched::Done
            }
            Errand::Named { host, is_allowed } => {
                self.kept().names.add(host, is_allowed);
                Fetched::Done
            }
            Errand::Listen(address) => socket(self.listen(address)?.into()),
            Errand::Route { address, prefix } => {
                self.route(IpNet::new(address, prefix)?)?;
                Fetched::Done
            }
            Errand::Unconnected { ipv6 } => socket(self.inside.unconnected(ipv6)?),
            Errand::Publish(ports) => socket(self.publish(ports)?.into()),
            Errand::IsReserved { port } => Fetched::Truth(self.machine.is_reserved(port)),
            Errand::Roots => Fetched::Pem(self.machine.roots()?),
            Errand::Material => Fetched::Material(Material::read(&self.blueprint, &self.plan)),
            Errand::RefuseWrite { path, makes_folder } => {
                Fetched::Refusal(self.plan.refuse_write(&path, makes_folder))
            }
            Errand::SkillTraces => {
                Fetched::SkillTraces(self.skills.as_ref().map(Usage::traces).unwrap_or_default())
            }
            Errand::SkillSeen(index) => {
                let skills = self.skills.as_ref();
                skills.context("the run has no skills")?.record(index);
                Fetched::Done
            }
            Errand::LastStop(stop) => {
                let why = shortened(stop.why);
                self.kept().last_stop = Some(Stop { why, ..stop });
                Fetched::Done
            }
        })
    }

    fn listen(&self, address: SocketAddr) -> Result<TcpListener> {
        if is_made_up(&address) {
            return self.inside.listen(address);
        }
        let mut kept = self.kept();
        for covering in [address, every_address(address)] {
            if let Some(listener) = kept.listeners.get(&covering) {
                return Ok(listener.try_clone()?);
            }
        }
        // One on a single address would be in the way.
        kept.listeners
            .retain(|open, _| every_address(*open) != address);
        drop(kept);
        let listener = self.inside.listen(address)?;
        self.kept().listeners.insert(address, listener.try_clone()?);
        Ok(listener)
    }

    fn route(&self, range: IpNet) -> Result<()> {
        if !self.kept().routed.contains(&range) {
            self.inside.route(range)?;
            self.kept().routed.push(range);
        }
        Ok(())
    }

    fn publish(&self, ports: Publish) -> Result<TcpListener> {
        let mut kept = self.kept();
        ensure!(
            kept.publishable.contains(&ports),
            "the policy does not publish it"
        );
        if let Some(listener) = kept.published.get(&ports.outside) {
            return Ok(listener.try_clone()?);
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, ports.outside))?;
        listen(&listener, Backlog::MAXCONN)?;
        kept.published.insert(ports.outside, listener.try_clone()?);
        Ok(listener)
    }
}
