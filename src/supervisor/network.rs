//! The gateway as a service of a run. Its thread and runtime start with the first packet or the
//! first change of policy, so a run that uses no network pays for neither.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use serde_json::{Map, Value, json};
use tokio::sync::oneshot;

use super::control::Request;
use super::reload::{self, Change};
use super::{Outcome, Run, Service};
use crate::gate::Gate;
use crate::gateway::{Authority, Gateway, Handler, secret};
use crate::policy::Profile;
use crate::policy::network::{Edit, WEB_PORTS};
use crate::sandbox::network::FirstSockets;
use crate::wait;

/// For lookups and credential commands.
const MOST_BLOCKING_THREADS: usize = 16;

pub struct Network {
    gate: Arc<Gate>,
    dormant: Option<Dormant>,
    running: Option<Running>,
    /// The policy as the profiles last gave it, and what the operator has changed on top of that.
    planned: Profile,
    edits: Vec<Edit>,
}

struct Dormant {
    sockets: FirstSockets,
    authority: Authority,
    handlers: Vec<Arc<dyn Handler>>,
}

struct Running {
    gateway: Arc<Gateway>,
    runtime: tokio::runtime::Handle,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Network {
    pub fn start(
        run: &Run,
        gate: Arc<Gate>,
        authority: Authority,
        handlers: Vec<Arc<dyn Handler>>,
    ) -> Result<Self> {
        let planned = run.plan.policy.clone();
        planned.credentials().try_for_each(secret::check)?;
        let sockets = run
            .sandbox
            .as_ref()
            .context("there is no sandbox")?
            .network()
            .take_first_sockets()?;
        let mut service = Self {
            gate,
            dormant: Some(Dormant {
                sockets,
                authority,
                handlers,
            }),
            running: None,
            planned,
            edits: Vec::new(),
        };
        // These are reached with no lookup, so their ports must be open before the command starts.
        let network = &run.plan.policy.network;
        if !network.publish.is_empty()
            || network
                .allow
                .iter()
                .any(|rule| rule.host.addresses().is_some())
        {
            let network = network.clone();
            service.on_gateway(
                run,
                |gateway| async move { gateway.prepare(&network).await },
            )??;
        }
        Ok(service)
    }

    fn running(&mut self, run: &Run) -> Result<&Running> {
        if let Some((
            Dormant {
                sockets,
                authority,
                handlers,
            },
            sandbox,
        )) = self.dormant.take().zip(run.sandbox.as_ref())
        {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .max_blocking_threads(MOST_BLOCKING_THREADS)
                .build()?;
            let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
            let gateway = {
                let _in_runtime = handle.enter();
                Gateway::start(
                    self.gate.clone(),
                    authority,
                    handlers,
                    sandbox.network().clone(),
                    sockets,
                )?
            };
            let thread = std::thread::Builder::new()
                .name("gateway".into())
                .spawn(move || {
                    // A log that outgrows `ulimit -f` then gives an error, which denies, instead of a crash.
                    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
                    let _ = runtime.block_on(stopped);
                    runtime.shutdown_background();
                })?;
            self.running = Some(Running {
                gateway,
                runtime: handle,
                stop,
                thread,
            });
        }
        self.running.as_ref().context("the gateway has stopped")
    }

    /// Does something on the gateway's thread, and waits for it.
    fn on_gateway<F>(
        &mut self,
        run: &Run,
        work: impl FnOnce(Arc<Gateway>) -> F,
    ) -> Result<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let Running {
            gateway, runtime, ..
        } = self.running(run)?;
        let (work, (done, result)) = (work(gateway.clone()), mpsc::channel());
        runtime.spawn(async move { done.send(work.await).is_ok() });
        result.recv().context("the gateway has stopped")
    }

    fn change(&mut self, run: &Run, change: &Change) -> Result<Value> {
        let (mut planned, mut edits) = (self.planned.clone(), self.edits.clone());
        match change {
            Change::Reload => planned = reload::plan_again(run)?,
            Change::Edit(edit) => edits.push(edit.clone()),
        }
        let mut profile = planned.clone();
        edits.iter().for_each(|edit| profile.network.edit(edit));
        profile.network.check()?;
        change.check_effect(&profile)?;
        let description = change.to_string();
        let closed = self.on_gateway(run, |gateway| async move {
            let changed = gateway
                .prepare(&profile.network)
                .await
                .and_then(|()| gateway.gate.set_policy(profile, &description));
            // After a failure too, to close what was opened for a policy that never came.
            let closed = gateway.enforce().await;
            changed.map(|()| closed)
        })??;
        (self.planned, self.edits) = (planned, edits);
        Ok(serde_json::to_value(reload::Changed {
            digest: self.gate.policy().digest,
            closed,
            edits: self.edits.clone(),
        })?)
    }

    /// The ports on which the sandbox's own programs listen.
    fn listening(&self, run: &Run) -> BTreeSet<u16> {
        let tables = run.sandbox.iter().flat_map(|sandbox| {
            ["tcp", "tcp6"].map(|table| format!("/proc/{}/net/{table}", sandbox.init_pid()))
        });
        let tables: String = tables
            .filter_map(|table| std::fs::read_to_string(table).ok())
            .collect();
        let is_ours = |address: &SocketAddr| match &self.running {
            Some(running) => running.gateway.listens_at(address),
            None => address.is_ipv4() && WEB_PORTS.contains(&address.port()),
        };
        tables
            .lines()
            .filter_map(listener)
            .filter(|address| !is_ours(address))
            .map(|address| address.port())
            .collect()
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
        self.dormant
            .iter()
            .flat_map(|Dormant { sockets: first, .. }| {
                [first.dns.as_fd(), first.http.as_fd(), first.https.as_fd()]
            })
            .collect()
    }

    fn wake(&mut self, run: &Run) -> Result<()> {
        self.running(run).map(drop)
    }

    fn answer(&mut self, run: &Run, request: &Request) -> Option<Result<Value>> {
        let Request::Policy(change) = request else {
            return None;
        };
        Some(self.change(run, change))
    }

    fn describe(&self, run: &Run, details: &mut Map<String, Value>) {
        let policy = self.gate.policy();
        let network = &policy.profile.network;
        let hosts: BTreeSet<_> = network.allow.iter().map(|rule| rule.to_string()).collect();
        let described = [
            ("policy", json!(policy.digest)),
            ("hosts", json!(hosts)),
            ("denied", json!(network.deny)),
            ("listening", json!(self.listening(run))),
            ("published", json!(network.publish)),
            ("tainted", json!(self.gate.taint())),
        ];
        details.extend(described.map(|(topic, value)| (topic.into(), value)));
    }

    fn finish(&mut self, run: &Run, _: &mut Outcome) -> Result<()> {
        // A program may send and exit without waiting, and what it sent still counts.
        let has_traffic = self.running.is_some()
            || wait::until_readable(self.wake_on(), Some(Instant::now()))?.contains(&true);
        if has_traffic && run.sandbox.is_some() {
            self.on_gateway(run, |gateway| async move { gateway.drain().await })?;
        }
        if let Some(Running { stop, thread, .. }) = self.running.take() {
            drop(stop);
            thread.join().ok().context("the gateway failed")?;
        }
        Ok(())
    }
}
