//! Keeps a gateway's process alive and answers it, on a thread of its own, so that the supervisor's
//! loop never waits for it. Without a gateway nothing leaves the sandbox, and new connections queue.

mod answers;
mod child;

use std::io::PipeReader;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use nix::sys::signal::{SigSet, Signal};
use serde_json::json;
use tokio::sync::{Notify, oneshot, watch};

use crate::audit::Kind;
use crate::channel::link::Link;
use crate::gate::Policy;
use crate::gateway::inference::Efforts;
use crate::gateway::protocol::{Call, Order, Report};
use crate::policy::Profile;
pub use answers::Answers;
pub use child::Equipment;

/// For lookups, credential commands and actions.
const MOST_BLOCKING_THREADS: usize = 64;
/// A gateway that takes longer over an order is ended, which closes all that it carried.
const PATIENCE: Duration = Duration::from_secs(3);
const LEAST_BETWEEN_STARTS: Duration = Duration::from_millis(200);
/// The next one ends the run.
const MOST_FAILURES: usize = 100;
/// So many in a row that never got to work end it too.
const MOST_FALSE_STARTS: usize = 3;
const OUT_OF_TURN: &str = "the gateway spoke out of turn";

pub struct Keeper {
    pub orders: Orders,
    runtime: tokio::runtime::Handle,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<Result<()>>,
    /// Its other end closes with the thread.
    gone: PipeReader,
}

/// One life of the gateway's process.
struct Life {
    link: Arc<Link<Order, Call>>,
    must_end: Notify,
}

/// Gives orders to whichever process is the gateway at the time.
#[derive(Clone)]
pub struct Orders {
    answers: Arc<Answers>,
    life: watch::Receiver<Option<Arc<Life>>>,
}

impl Keeper {
    pub fn start(answers: Arc<Answers>, equipment: Equipment) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(MOST_BLOCKING_THREADS)
            .build()?;
        let handle = runtime.handle().clone();
        let policy = answers.gate.policy();
        answers.kept().publish_only(&policy.profile.network.publish);
        let (stop, stopped) = oneshot::channel();
        let (gone, alive) = std::io::pipe()?;
        let (lives, life) = watch::channel(None);
        let orders = Orders {
            answers: answers.clone(),
            life,
        };
        let keep = move || {
            let _alive = alive;
            // A log that outgrows `ulimit -f` then gives an error, which denies, instead of a crash.
            SigSet::from(Signal::SIGXFSZ).thread_block()?;
            let kept = runtime.block_on(async {
                // A failure that comes with the stop is still recorded.
                tokio::select! {
                    biased;
                    failed = keep_alive(&answers, equipment, lives) => failed,
                    _ = stopped => Ok(()),
                }
            });
            runtime.shutdown_background();
            kept
        };
        let thread = std::thread::Builder::new().name("keeper".into());
        Ok(Self {
            orders,
            runtime: handle,
            stop,
            thread: thread.spawn(keep)?,
            gone,
        })
    }

    /// Can be read once the keeper has given up. [`Keeper::stop`] then says why.
    pub fn has_given_up(&self) -> BorrowedFd<'_> {
        self.gone.as_fd()
    }

    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(work);
    }

    /// For before the command starts and after it has ended. Gives nothing if the keeper gives up.
    pub fn wait_for<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let (done, result) = std::sync::mpsc::channel();
        self.spawn(async move { drop(done.send(work.await)) });
        result.recv().ok()
    }

    /// Ends the gateway's process, and withdraws what it had asked.
    pub fn stop(self) -> Result<()> {
        drop(self.stop);
        self.thread
            .join()
            .ok()
            .context("the gateway's keeper failed")?
    }
}

async fn keep_alive(
    answers: &Arc<Answers>,
    equipment: Equipment,
    lives: watch::Sender<Option<Arc<Life>>>,
) -> Result<()> {
    let mut false_starts = 0;
    loop {
        let started = Instant::now();
        let process = child::Child::start(answers, &equipment);
        let process = process.context("cannot start the gateway")?;
        let life = Arc::new(Life {
            link: Link::new(),
            must_end: Notify::new(),
        });
        // Any ports of the policy in force closed with the last process.
        let prepared = life
            .link
            .call(&Order::Prepare((&*answers.gate.policy()).into()));
        lives.send_replace(Some(life.clone()));
        let why = process.serve(answers, &life).await;
        lives.send_replace(None);
        answers.kept().failures += 1;
        answers.kept().last_failure = why.clone();
        let record = json!({ "reason": why });
        answers.gate.log().append(Kind::GatewayFailed, &record)?;
        false_starts = match prepared.await {
            Ok(_) => 0,
            Err(_) => false_starts + 1,
        };
        ensure!(
            false_starts < MOST_FALSE_STARTS,
            "cannot start the gateway: {why}"
        );
        ensure!(
            answers.kept().failures <= MOST_FAILURES,
            "the gateway has failed {MOST_FAILURES} times, and now again: {why}"
        );
        tokio::time::sleep(LEAST_BETWEEN_STARTS.saturating_sub(started.elapsed())).await;
    }
}

impl Life {
    async fn in_time(&self, report: impl Future<Output = Result<Report>>) -> Result<Report> {
        let Ok(report) = tokio::time::timeout(PATIENCE, report).await else {
            self.must_end.notify_one();
            bail!("the gateway does not answer");
        };
        report
    }
}

impl Orders {
    async fn life(&self) -> Result<Arc<Life>> {
        let mut lives = self.life.clone();
        let life = lives.wait_for(Option::is_some).await.ok();
        let life = life.and_then(|life| life.clone());
        life.context("the gateway has stopped")
    }

    /// Opens the ports that a policy needs, which allows nothing yet. A gateway that fails over it
    /// is no obstacle to the policy, since the next one starts with that in force.
    pub async fn prepare(&self, policy: &Policy) -> Result<()> {
        let life = self.life().await?;
        let published = &policy.profile.network.publish;
        self.answers.kept().allow_publishing(published);
        let report = life.link.call(&Order::Prepare(policy.into()));
        match life.in_time(report).await {
            Ok(Report::Prepared(opened)) => opened.map_err(Error::msg),
            Ok(_) => bail!(OUT_OF_TURN),
            Err(_) => Ok(()),
        }
    }

    /// Puts a policy in force, and gives the number of connections that it closed.
    pub async fn change_policy(&self, profile: Profile, description: &str) -> Result<usize> {
        let policy = Policy::new(profile)?;
        let gate = &self.answers.gate;
        let prepared = self.prepare(&policy).await;
        let changed = prepared.and_then(|()| gate.set_policy(policy, description));
        // After a failure too, to close what was opened for a policy that never came.
        let in_force = gate.policy();
        self.answers
            .kept()
            .publish_only(&in_force.profile.network.publish);
        let life = self.life.borrow().clone();
        let Some(life) = life else {
            return changed.map(|()| 0);
        };
        let report = life.link.call(&Order::Enforce((&*in_force).into()));
        match life.in_time(report).await {
            Ok(Report::Enforced { closed }) => changed.map(|()| closed),
            _ => {
                life.must_end.notify_one();
                changed.map(|()| 0)
            }
        }
    }

    /// Lets what the sandbox sent last be judged and passed on.
    pub async fn drain(&self) -> Result<Efforts> {
        let life = self.life().await?;
        match life.in_time(life.link.call(&Order::Drain)).await? {
            Report::Drained(efforts) => Ok(efforts),
            _ => bail!(OUT_OF_TURN),
        }
    }
}
