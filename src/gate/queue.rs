//! The one queue for every "ask". It lives in the supervisor's memory, and is answered only through
//! the control socket. Each run has its own, so no sandbox can crowd out another.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result, ensure};
use nix::sys::eventfd::{EfdFlags, EventFd};
use serde::{Deserialize, Serialize};

use super::ticket::{Stage, Ticket, Waiting, denial, unlisted_host};
use super::{Gate, Policy, Question};
use crate::policy::network::Allow;
use crate::policy::{Decision, RuleName, Verdict};
use crate::state::files;
use crate::sync::lock;

/// For each layer, so that a flood of hosts leaves room for an action.
const MOST_WAITING: usize = 16;
/// Asking and hanging up, over and over, must not fill the log.
const MOST_UNANSWERED: usize = 1000;

/// How far an approval reaches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    #[default]
    Once,
    Run,
    Always,
}

pub struct Queue {
    may_ask: bool,
    held: Mutex<Held>,
    bell: EventFd,
}

#[derive(Default)]
struct Held {
    tickets: Vec<Weak<Ticket>>,
    /// The hosts that were approved for the run, and by whom. They answer an "ask", and so never a denial.
    hosts: Vec<(Allow, String)>,
    unanswered: usize,
}

impl Held {
    fn open(&mut self) -> Vec<Arc<Ticket>> {
        let open: Vec<_> = self
            .tickets
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|t| t.answer().is_none())
            .collect();
        self.tickets = open.iter().map(Arc::downgrade).collect();
        open
    }
}

/// Random, so that a sandbox can neither choose an id nor make one come back.
pub fn new_id() -> Result<String> {
    Ok(hex::encode(files::random::<5>()?))
}

impl Queue {
    pub fn new(may_ask: bool) -> Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self {
            may_ask,
            held: Mutex::default(),
            bell,
        })
    }

    /// Can be read once something new waits, until [`Queue::hush`].
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub fn hush(&self) {
        let _ = self.bell.read();
    }

    /// Oldest first.
    pub fn waiting(&self) -> Vec<Waiting> {
        lock(&self.held)
            .open()
            .iter()
            .map(|ticket| ticket.waiting.clone())
            .collect()
    }

    /// What was asked under one policy is not answered under another. A host can be judged again.
    pub(super) fn reconsider(&self, policy: &Policy) {
        for ticket in lock(&self.held).open() {
            let access = ticket
                .waiting
                .host
                .as_ref()
                .map(|target| policy.profile.network.access(target));
            let is_plain = access
                .as_ref()
                .is_some_and(|rules| !rules.is_inspected() && rules.connect_to().is_none());
            match access.map(|access| access.connection()) {
                Some(decision) if decision.verdict == Verdict::Ask => false,
                Some(decision) if decision.is_allowed() && is_plain => {
                    ticket.allow(decision, None, policy.digest)
                }
                _ => ticket.refuse(Stage::Void, "the policy changed while it waited", None),
            };
        }
    }
}

impl Gate {
    /// The one place where a live request's "ask" is settled. It waits for as long as that takes.
    pub(super) async fn ask(&self, question: &Question, proposed: Decision) -> Decision {
        let approved = unlisted_host(question, &proposed).and_then(|target| {
            lock(&self.queue.held)
                .hosts
                .iter()
                .find(|(rule, _)| rule.covers(&target))
                .map(|(_, by)| by.clone())
        });
        if let Some(by) = approved {
            return Decision::allow(RuleName::Approval, format!("approved for this run by {by}"));
        }
        let answer = match self.enqueue(None, question, &proposed) {
            Ok(ticket) => ticket.answered().await,
            Err(denial) => return denial,
        };
        if answer.decision.is_allowed() && answer.policy != self.policy().digest {
            return denial(&proposed, "the policy changed after it was given");
        }
        answer.decision
    }

    /// Puts a request before the operator, under `id` if it has one. Gives a denial if it cannot.
    pub fn enqueue(
        &self,
        id: Option<&str>,
        question: &Question,
        proposed: &Decision,
    ) -> Result<Arc<Ticket>, Decision> {
        self.open_ticket(id, question, proposed)
            .map_err(|why| denial(proposed, &format!("{why:#}")))
    }

    fn open_ticket(
        &self,
        id: Option<&str>,
        question: &Question,
        proposed: &Decision,
    ) -> Result<Arc<Ticket>> {
        ensure!(self.queue.may_ask, "this run has --no-ask");
        let mut held = lock(&self.queue.held);
        let mut alike = held.open();
        alike.retain(|ticket| ticket.waiting.layer == question.layer);
        // Programs open many connections to one host at once, and one of them can carry as much as all.
        let host = unlisted_host(question, proposed);
        let is_same = |waiting: &Waiting| {
            host.is_some() && waiting.host == host && waiting.subject == question.subject
        };
        if let Some(same) = alike.iter().find(|ticket| is_same(&ticket.waiting)) {
            return Ok(same.clone());
        }
        ensure!(
            alike.len() < MOST_WAITING,
            "{MOST_WAITING} requests of this kind are waiting already"
        );
        ensure!(
            held.unanswered < MOST_UNANSWERED,
            "{MOST_UNANSWERED} requests of this run have gone unanswered"
        );
        let id = id.map_or_else(new_id, |id| Ok(id.into()))?;
        let timeout = self.policy().profile.approvals.timeout().0;
        let ticket = Arc::new(Ticket::open(
            self.log.clone(),
            id,
            question,
            proposed.clone(),
            timeout,
            self.taint(),
        )?);
        held.tickets.push(Arc::downgrade(&ticket));
        held.unanswered += 1;
        self.queue.bell.write(1)?;
        Ok(ticket)
    }

    fn ticket(&self, id: &str) -> Result<Arc<Ticket>> {
        let found = lock(&self.queue.held)
            .open()
            .into_iter()
            .find(|ticket| ticket.waiting.id == id);
        found.with_context(|| no_longer_waits(id))
    }

    /// `remember` stores a host's rule for later runs. It is called before anything is released.
    pub fn approve(
        &self,
        id: &str,
        scope: Scope,
        by: &str,
        remember: impl FnOnce(&Allow) -> Result<()>,
    ) -> Result<()> {
        let (ticket, policy) = (self.ticket(id)?, self.policy());
        let allow = |ticket: &Ticket, reach: &str| {
            ticket.allow(
                Decision::allow(RuleName::Approval, format!("approved {reach} by {by}")),
                Some(by),
                policy.digest,
            )
        };
        if scope == Scope::Once {
            ensure!(allow(&ticket, "once"), no_longer_waits(id));
        } else {
            let target = ticket
                .waiting
                .host
                .as_ref()
                .context("only an unlisted host can be allowed more than once")?;
            let mut endpoint = target.endpoint();
            // A rule for both web ports would lift the limits of a rule that the host has for one.
            if !policy.profile.network.open_ports(&target.host).is_empty() {
                endpoint.port = Some(target.port);
            }
            let rule = Allow::from(endpoint);
            if scope == Scope::Always {
                remember(&rule)?;
            }
            let mut held = lock(&self.queue.held);
            for covered in held.open().iter().filter(|t| {
                t.waiting
                    .host
                    .as_ref()
                    .is_some_and(|host| rule.covers(host))
            }) {
                allow(
                    covered,
                    if scope == Scope::Run {
                        "for this run"
                    } else {
                        "for good"
                    },
                );
            }
            held.hosts.push((rule, by.into()));
        }
        self.count_answer();
        Ok(())
    }

    pub fn reject(&self, id: &str, by: &str, reason: Option<&str>) -> Result<()> {
        let why = reason.map_or("the operator denied it".into(), |reason| {
            format!("the operator denied it: {reason}")
        });
        ensure!(
            self.ticket(id)?.refuse(Stage::Denied, &why, Some(by)),
            no_longer_waits(id)
        );
        self.count_answer();
        Ok(())
    }

    fn count_answer(&self) {
        let mut held = lock(&self.queue.held);
        held.unanswered = held.unanswered.saturating_sub(1);
    }
}

pub fn no_longer_waits(id: &str) -> String {
    format!(
        "no request {id:?} is waiting: it may have been answered, timed out or withdrawn; see `nemogate approvals`"
    )
}
