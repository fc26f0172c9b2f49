//! The control socket, through which other nemogate commands reach a live run. It is in the state
//! folder, so nothing in a sandbox can name it. This is the client's end; `clients.rs` has the other.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::channel::{Channel, Message};
use crate::procfs::Process;
use crate::sandbox::message::{LARGE, Streams};
use crate::state::{Name, State};
use crate::sync::lock;
use crate::text::{self, OsText};
use crate::wait;

/// How often a client that waits looks whether the supervisor has been suspended.
pub(super) const CHECK_EVERY: Duration = Duration::from_millis(200);
/// After this long, a client says what it is waiting for.
const SILENT_FOR: Duration = Duration::from_secs(4);

/// Supervisors that were found suspended. Connections to one pile up until its socket takes no more,
/// so a program that keeps asking, as the console does, makes only the first.
static SUSPENDED: Mutex<BTreeMap<Name, Process>> = Mutex::new(BTreeMap::new());

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    /// The connection then goes to init, as that command's session.
    Exec {
        argv: Vec<OsText>,
        term: Option<OsText>,
        streams: Streams,
    },
    /// The connection closes when the run has ended.
    Stop,
    Approvals,
    Answer {
        id: String,
        reply: super::approvals::Reply,
        by: String,
    },
    Policy(super::reload::Change),
}

impl Message for Request {
    const MAX_BYTES: usize = LARGE;
}

/// What was asked for, or why that failed.
#[derive(Serialize, Deserialize)]
pub struct Response(pub Result<Value, String>);

impl Message for Response {
    const MAX_BYTES: usize = LARGE;
}

pub(super) struct Connection<'a> {
    pub channel: Channel<Request, Response>,
    name: &'a Name,
    /// Unknown if it is in another pid namespace.
    supervisor: Option<Pid>,
    opened_at: Instant,
    has_said_that_it_waits: bool,
}

impl<'a> Connection<'a> {
    /// Fails if the supervisor is suspended, so that nothing is asked that would be done much later.
    pub fn open(state: &State, name: &'a Name) -> Result<Self> {
        let earlier = lock(&SUSPENDED).remove(name);
        if let Some(earlier) = earlier
            && let Some(now) = Process::read(earlier.pid)
            && now.is_same_as(&earlier)
        {
            refuse_if_suspended(name, now)?;
        }
        let mut connection = Self::open_even_if_suspended(state, name)?;
        connection.check_supervisor()?;
        Ok(connection)
    }

    fn open_even_if_suspended(state: &State, name: &'a Name) -> Result<Self> {
        let channel = Channel::new(state.connect(name)?);
        let supervisor = match getsockopt(&channel, sockopt::PeerCredentials)?.pid() {
            0 => None,
            pid => Some(Pid::from_raw(pid)),
        };
        Ok(Self {
            channel,
            name,
            supervisor,
            opened_at: Instant::now(),
            has_said_that_it_waits: false,
        })
    }

    /// To be called every so often until the supervisor answers.
    pub fn check_supervisor(&mut self) -> Result<()> {
        if let Some(supervisor) = self.supervisor.and_then(Process::read) {
            refuse_if_suspended(self.name, supervisor)?;
        }
        if self.opened_at.elapsed() > SILENT_FOR && !self.has_said_that_it_waits {
            self.has_said_that_it_waits = true;
            text::say(format_args!("waiting for {} to answer", self.name));
        }
        Ok(())
    }
}

fn refuse_if_suspended(name: &Name, supervisor: Process) -> Result<()> {
    if supervisor.is_stopped() {
        lock(&SUSPENDED).insert(name.clone(), supervisor);
        bail!(
            "{name} is suspended\n  resume it:  fg in its terminal, or kill -CONT {}\n  or end it:  nemogate stop {name}",
            supervisor.pid
        );
    }
    Ok(())
}

/// Sends a request, and waits for its answer for at most `patience`.
pub fn ask<T: DeserializeOwned>(
    state: &State,
    name: &Name,
    request: &Request,
    patience: Duration,
) -> Result<T> {
    let deadline = Instant::now() + patience;
    let mut connection = Connection::open(state, name)?;
    connection.channel.set_timeout(patience)?;
    connection.channel.send(request)?;
    loop {
        let next_check = deadline.min(Instant::now() + CHECK_EVERY);
        if wait::until_readable([connection.channel.as_fd()], Some(next_check))? == [true] {
            break;
        }
        connection.check_supervisor()?;
        ensure!(Instant::now() < deadline, "{name} does not answer");
    }
    let response = connection.channel.expect();
    let Response(result) = response.with_context(|| format!("{name} does not answer"))?;
    let value = result.map_err(|reason| anyhow!(reason))?;
    Ok(serde_json::from_value(value)?)
}

/// Ends a run, and waits until its records are complete.
pub fn stop(state: &State, name: &Name) -> Result<()> {
    let connection = Connection::open_even_if_suspended(state, name)?;
    connection.channel.send(&Request::Stop)?;
    // A run that was suspended with Ctrl-Z could not hear that.
    if let Some(supervisor) = connection.supervisor {
        let _ = kill(supervisor, Signal::SIGCONT);
    }
    connection.channel.receive().map(drop)
}
