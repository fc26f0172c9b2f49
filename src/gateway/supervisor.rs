//! The supervisor, as the gateway's process sees it. When it cannot be asked, the answer is no.

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Error, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::protocol::{Call, Errand, Fetched, Order, Reply};
use crate::channel::Channel;
use crate::channel::link::Link;
use crate::gate::{LivePolicy, Policy, Question, bounded, shortened};
use crate::machine::{Machine, Pending, Proxies};
use crate::policy::credential::Credential;
use crate::policy::inference::Api;
use crate::policy::network::Publish;
use crate::policy::{Decision, RuleName};
use crate::state::Name;
use crate::sync::lock;

pub const OUT_OF_TURN: &str = "the supervisor spoke out of turn";

pub struct Supervisor {
    pub sandbox: Name,
    pub live_policy: LivePolicy,
    pub link: Arc<Link<Call, Order>>,
    errands: Mutex<Channel<Errand, Fetched>>,
    proxies: Proxies,
    /// Taint only rises, so once it is on record it is never asked about again.
    is_taint_stored: AtomicBool,
}

impl Supervisor {
    pub fn new(
        sandbox: Name,
        policy: Policy,
        errands: Channel<Errand, Fetched>,
        proxies: Proxies,
    ) -> Self {
        Self {
            sandbox,
            live_policy: policy.into(),
            link: Link::new(),
            errands: errands.into(),
            proxies,
            is_taint_stored: false.into(),
        }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.live_policy.get()
    }

    /// Has the gate settle and record what policy proposes. The answer is never "ask".
    pub async fn decide(&self, question: &Question, proposed: Decision) -> Decision {
        let call = Call::Decide(question.into(), bounded(proposed));
        decision_in(self.link.call(&call).await)
    }

    /// The same for a request that counts against a route's budget.
    pub async fn spend(&self, api: Api, question: &Question, proposed: Decision) -> Decision {
        let call = Call::Spend(api, question.into(), bounded(proposed));
        decision_in(self.link.call(&call).await)
    }

    /// Hands a message to the actions' desk, and gives its answer.
    pub async fn action(&self, message: &[u8]) -> Result<String> {
        let call = Call::Action(BASE64_STANDARD.encode(message));
        text_in(self.link.call(&call).await?)
    }

    pub fn ask(&self, errand: &Errand) -> Result<Fetched> {
        let errands = lock(&self.errands);
        errands.send(errand)?;
        match errands.expect()? {
            Fetched::Failed(error) => Err(Error::msg(error)),
            fetched => Ok(fetched),
        }
    }

    pub fn tell(&self, errand: &Errand) -> Result<()> {
        match self.ask(errand)? {
            Fetched::Done => Ok(()),
            _ => bail!(OUT_OF_TURN),
        }
    }

    pub fn is_tainted(&self) -> bool {
        self.is_taint_stored.load(Ordering::Relaxed) || !self.denies(&Errand::Taint)
    }

    /// Call before untrusted data is delivered, and deliver nothing if it fails.
    pub fn raise_taint(&self, reason: impl FnOnce() -> String) -> Result<()> {
        if !self.is_taint_stored.load(Ordering::Relaxed) {
            self.tell(&Errand::RaiseTaint {
                reason: shortened(reason()),
            })?;
            self.is_taint_stored.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    pub fn listen_inside(&self, address: SocketAddr) -> Result<TcpListener> {
        Ok(self.socket(&Errand::Listen(address))?.into())
    }

    pub fn unconnected_inside(&self, ipv6: bool) -> Result<TcpStream> {
        Ok(self.socket(&Errand::Unconnected { ipv6 })?.into())
    }

    pub fn publish(&self, ports: Publish) -> Result<TcpListener> {
        Ok(self.socket(&Errand::Publish(ports))?.into())
    }

    fn socket(&self, errand: &Errand) -> Result<OwnedFd> {
        match self.ask(errand)? {
            Fetched::Socket(socket) => Ok(socket.into_owned()?),
            _ => bail!(OUT_OF_TURN),
        }
    }

    fn denies(&self, errand: &Errand) -> bool {
        matches!(self.ask(errand), Ok(Fetched::Truth(false)))
    }
}

fn decision_in(reply: Result<Reply>) -> Decision {
    let error = match reply {
        Ok(Reply::Decided(decision)) => return decision,
        Ok(_) => Error::msg(OUT_OF_TURN),
        Err(error) => error,
    };
    Decision::deny(
        RuleName::Audit,
        format!("it could not be recorded: {error:#}"),
    )
}

fn text_in(reply: Reply) -> Result<String> {
    match reply {
        Reply::Text(text) => text.map_err(Error::msg),
        _ => bail!(OUT_OF_TURN),
    }
}

impl Machine for Supervisor {
    fn resolve(&self, name: &str) -> Pending<Vec<IpAddr>> {
        let reply = self.link.call(&Call::Resolve(name.into()));
        Box::pin(async {
            match reply.await? {
                Reply::Addresses(found) => found.map_err(Error::msg),
                _ => bail!(OUT_OF_TURN),
            }
        })
    }

    fn credential(&self, source: &Credential) -> Pending<String> {
        let reply = self.link.call(&Call::Credential(source.clone()));
        Box::pin(async { text_in(reply.await?) })
    }

    fn roots(&self) -> Result<String> {
        match self.ask(&Errand::Roots)? {
            Fetched::Pem(roots) => Ok(roots),
            _ => bail!(OUT_OF_TURN),
        }
    }

    fn is_reserved(&self, port: u16) -> bool {
        !self.denies(&Errand::IsReserved { port })
    }

    fn proxies(&self) -> Proxies {
        self.proxies.clone()
    }
}
