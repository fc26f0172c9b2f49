//! The gateway as a service of a run. Its process starts with the first packet or the first change
//! of policy, so a run that uses no network pays nothing for it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value, json};

use super::clients::Connection;
use super::control::Response;
use super::gateway::{Answers, Equipment, Keeper, Orders};
use super::reload::{self, Change};
use super::{Outcome, Run, Service};
use crate::audit::Kind;
use crate::channel::Outgoing;
use crate::gateway::Authority;
use crate::gateway::protocol::outcome;
use crate::machine::credentials;
use crate::policy::Profile;
use crate::policy::network::{Edit, WEB_PORTS};
use crate::sandbox::network::FirstSockets;
use crate::{exit, text, wait};

pub struct Network {
    answers: Arc<Answers>,
    dormant: Option<(FirstSockets, Authority)>,
    keeper: Option<Keeper>,
    /// Changes go one at a time, in the order in which they came.
    sources: Arc<tokio::sync::Mutex<Sources>>,
}

/// What the policy in force is made of.
#[derive(Clone, Default)]
struct Sources {
    /// As the profiles gave it at the last reload, if there has been one.
    reloaded: Option<Profile>,
    /// What the operator has changed on top of the profiles.
    edits: Vec<Edit>,
}

impl Network {
    pub fn start(answers: Answers, authority: Authority) -> Result<Self> {
        let policy = answers.gate.policy();
        policy
            .profile
            .credentials()
            .try_for_each(credentials::check)?;
        let mut service = Self {
            dormant: Some((answers.inside.take_first_sockets()?, authority)),
            answers: answers.into(),
            keeper: None,
            sources: Arc::default(),
        };
        // These are reached with no lookup, so their ports must be open before the command starts.
        let network = &policy.profile.network;
        let mut rules = network.allow.iter();
        if !network.publish.is_empty() || rules.any(|rule| rule.host.addresses().is_some()) {
            let keeper = service.keeper()?;
            let orders = keeper.orders.clone();
            let prepared = keeper.wait_for(async move { orders.prepare(&policy).await });
            if let Err(error) = prepared.context("the gateway has stopped").flatten() {
                service.stop_keeper()?;
                return Err(error);
            }
        }
        Ok(service)
    }

    fn keeper(&mut self) -> Result<&Keeper> {
        if let Some((FirstSockets { dns, http, https }, authority)) = self.dormant.take() {
            let equipment = Equipment {
                authority_key: authority.key_pem(),
                dns: OwnedFd::from(dns).into(),
                http: OwnedFd::from(http).into(),
                https: OwnedFd::from(https).into(),
            };
            self.keeper = Some(Keeper::start(self.answers.clone(), equipment)?);
        }
        self.keeper.as_ref().context("the gateway has stopped")
    }

    fn stop_keeper(&mut self) -> Result<()> {
        self.keeper.take().map_or(Ok(()), Keeper::stop)
    }

    fn begin_change(&mut self, run: &Run, change: Change, client: Connection) -> Result<()> {
        let reloaded = match change {
            Change::Reload => Some(reload::plan_again(run)?),
            Change::Edit(_) => None,
        };
        let sources = self.sources.clone();
        let answers = self.answers.clone();
        let keeper = self.keeper()?;
        let orders = keeper.orders.clone();
        keeper.spawn(async move {
            let mut sources = sources.lock().await;
            let changed = sources.change(&answers, &orders, &change, reloaded).await;
            // This is the first thing that the socket has to hold, so it fits.
            if let Ok(mut response) = Outgoing::new(&Response(outcome(changed))) {
                let _ = client.try_send(&mut response);
            }
        });
        Ok(())
    }

    /// The ports on which the sandbox's own programs listen.
    fn listening(&self, run: &Run) -> BTreeSet<u16> {
        let tables = run.sandbox.iter().flat_map(|sandbox| {
            ["tcp", "tcp6"].map(|table| format!("/proc/{}/net/{table}", sandbox.init_pid()))
        });
        let tables: String = tables
            .filter_map(|table| std::fs::read_to_string(table).ok())
            .collect();
        let is_ours = |address: &SocketAddr| {
            let is_first = address.is_ipv4() && WEB_PORTS.contains(&address.port());
            is_first || self.answers.kept().is_gateways(address)
        };
        tables
            .lines()
            .filter_map(listener)
            .filter(|address| !is_ours(address))
            .map(|address| address.port())
            .collect()
    }

    /// A program may send and exit without waiting, and what it sent still counts.
    fn drain(&mut self, run: &Run) -> Result<()> {
        let has_traffic = self.keeper.is_some()
            || wait::until_readable(self.wake_on(), Some(Instant::now()))?.contains(&true);
        if !has_traffic || run.sandbox.is_none() && self.keeper.is_none() {
            return Ok(());
        }
        let keeper = self.keeper()?;
        let orders = keeper.orders.clone();
        let efforts = keeper.wait_for(async move { orders.drain().await });
        // A keeper that gives up this late has logged why, and the run's end must still be signed.
        let _ = self.stop_keeper();
        // A clean check has no record of its own, so the log ends with their count and cost.
        match efforts {
            Some(Ok(efforts)) if efforts.input.checks > 0 => run.log.append(Kind::Rails, &efforts),
            _ => Ok(()),
        }
    }
}

impl Sources {
    async fn change(
        &mut self,
        answers: &Answers,
        orders: &Orders,
        change: &Change,
        reloaded: Option<Profile>,
    ) -> Result<Value> {
        let mut next = self.clone();
        match change {
            Change::Reload => next.reloaded = reloaded,
            Change::Edit(edit) => next.edits.push(edit.clone()),
        }
        let planned = next.reloaded.as_ref().unwrap_or(&answers.plan.policy);
        let mut profile = planned.clone();
        for edit in &next.edits {
            profile.network.edit(edit);
        }
        profile.network.check()?;
        change.check_effect(&profile)?;
        let closed = orders.change_policy(profile, &change.to_string()).await?;
        *self = next;
        Ok(serde_json::to_value(reload::Changed {
            digest: answers.gate.policy().digest,
            closed,
            edits: self.edits.clone(),
        })?)
    }
}

/// The address in a line of `/proc/net/tcp`, if the socket listens. It is written as native words.
fn listener(line: &str) -> Option<SocketAddr> {
    let [_, local, _, "0A", ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let (address, port) = local.split_once(':')?;
    let words = hex::decode(address).ok()?;
    let bytes: Vec<u8> = words
        .as_chunks()
        .0
        .iter()
        .flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes())
        .collect();
    let address: IpAddr = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(four) => Ipv4Addr::from(four).into(),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?).into(),
    };
    Some((address, u16::from_str_radix(port, 16).ok()?).into())
}

impl Service for Network {
    fn wake_on(&self) -> Vec<BorrowedFd<'_>> {
        match &self.dormant {
            Some((first, _)) => vec![first.dns.as_fd(), first.http.as_fd(), first.https.as_fd()],
            None => self.keeper.iter().map(Keeper::has_given_up).collect(),
        }
    }

    fn wake(&mut self, _: &Run) -> Result<()> {
        if wait::is_readable(self.keeper()?.has_given_up()) {
            self.stop_keeper()?;
            bail!("the gateway has stopped");
        }
        Ok(())
    }

    fn change_policy(
        &mut self,
        run: &Run,
        change: &Change,
        client: &Connection,
    ) -> Option<Result<()>> {
        Some(self.begin_change(run, change.clone(), client.clone()))
    }

    fn describe(&self, run: &Run, details: &mut Map<String, Value>) {
        let gate = &self.answers.gate;
        let policy = gate.policy();
        let network = &policy.profile.network;
        let hosts: BTreeSet<_> = network.allow.iter().map(|rule| rule.to_string()).collect();
        let routes = policy.profile.inference.in_force();
        let routes: Vec<_> = routes
            .map(|route| format!("{}: {route}", route.api))
            .collect();
        let described = [
            ("policy", json!(policy.digest)),
            ("hosts", json!(hosts)),
            ("denied", json!(network.deny)),
            ("listening", json!(self.listening(run))),
            ("published", json!(network.publish)),
            ("tainted", json!(gate.taint())),
            ("routes", json!(routes)),
        ];
        details.extend(described.map(|(topic, value)| (topic.into(), value)));
    }

    fn finish(&mut self, run: &Run, outcome: &mut Outcome) -> Result<()> {
        let drained = self.drain(run);
        let kept = self.answers.kept();
        if kept.failures > 0 {
            outcome.summary.push(format!(
                "the gateway failed {}, which cut the connections that were open: {}",
                text::counted(kept.failures, "time"),
                kept.last_failure
            ));
        }
        if let Some(stop) = &kept.last_stop {
            let stopped = format!("stopped the model: {}", text::line(&stop.why));
            outcome.summary.insert(0, stopped);
            // An agent takes the end of its turn for the end of its job.
            if stop.job_is_unfinished && outcome.end.exit_code == Some(0) {
                outcome.end.exit_code = Some(exit::BLOCKED);
            }
        }
        drained
    }
}
