//! The gateway's process, from its start to its end. It is this program executed again, so it has
//! none of the supervisor's memory, and it is confined before it reads a byte from the sandbox.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;

use super::actions::Actions;
use super::authority::Certifier;
use super::inference::Inference;
use super::protocol::{Errand, Order, Report, Setup, outcome};
use super::{Gateway, Handler, Supervisor};
use crate::channel::Channel;
use crate::channel::link::Served;
use crate::gate::Policy;
use crate::sandbox::gateway::confine;
use crate::sandbox::network::FirstSockets;
use crate::sys;

pub const VERB: &str = "gateway";
/// For heavy work of the rails.
const MOST_WORKERS: usize = 16;

/// Serves until the supervisor goes.
pub fn main() -> Result<()> {
    sys::process::forbid_dumps()?;
    nix::sys::prctl::set_name(c"nemogate-gw")?;
    // A panic's message can quote a request or a key, and the supervisor logs what is written here.
    std::panic::set_hook(Box::new(|panic| {
        if let Some(place) = panic.location() {
            eprintln!("it panicked at {place}");
        }
    }));
    SigSet::empty().thread_set_mask()?;
    sys::fd::close_from(3, &[])?;
    // The sandbox was started with the user's own limit.
    let (_, most_descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_descriptors, most_descriptors)?;
    let channel = Channel::<Errand, Setup>::new(sys::fd::STANDARD[0].try_clone_to_owned()?);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MOST_WORKERS)
        .build()?;
    confine().context("cannot confine the gateway")?;
    let served = runtime.block_on(serve(channel, most_descriptors));
    runtime.shutdown_background();
    served
}

async fn serve(channel: Channel<Errand, Setup>, most_descriptors: u64) -> Result<()> {
    let setup = channel.expect()?;
    let supervisor = Arc::new(Supervisor::new(
        setup.sandbox,
        setup.policy.into(),
        channel.switch(),
        setup.proxies,
    ));
    let inference = Inference::new(
        supervisor.clone(),
        setup.home,
        setup.folder,
        setup.last_stop,
    );
    let handlers: Vec<Arc<dyn Handler>> = vec![inference.clone(), Arc::new(Actions)];
    let gateway = Gateway::new(
        supervisor.clone(),
        Certifier::new(&setup.authority_key)?,
        handlers,
        setup.names,
        most_descriptors,
    );
    gateway.start(FirstSockets {
        dns: setup.dns.into_owned()?.into(),
        http: setup.http.into_owned()?.into(),
        https: setup.https.into_owned()?.into(),
    })?;
    let link = tokio::net::UnixStream::from_std(UnixStream::from(setup.link.into_owned()?))?;
    let obey = move |order| Ok(obey(gateway.clone(), inference.clone(), order));
    // As a task it takes its turn after the connections that are ready, whose calls then go together.
    tokio::spawn(supervisor.link.clone().serve(link, obey)).await?
}

fn obey(gateway: Arc<Gateway>, inference: Arc<Inference>, order: Order) -> Served<Report> {
    match order {
        Order::Prepare(terms) => Served::later(async move {
            let network = Policy::from(terms).profile.network;
            Report::Prepared(outcome(gateway.prepare(&network).await))
        }),
        Order::Enforce(terms) => {
            // At once, since the replies that follow this order were given under the new policy.
            gateway.supervisor.live_policy.set(terms.into());
            Served::later(async move {
                let closed = gateway.enforce().await;
                Report::Enforced { closed }
            })
        }
        Order::Drain => Served::later(async move {
            gateway.drain().await;
            Report::Drained(inference.efforts())
        }),
    }
}
