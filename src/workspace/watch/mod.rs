//! Keeps a live run's covers up to date, on a thread of its own. It starts only in a run that lasts,
//! since inotify delays the end of a process by milliseconds.

mod activity;
pub mod channels;
mod events;
mod watcher;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::Guard;
use super::memory::Examiner;
use super::summary::Findings;
use crate::plan::reach::Covered;
use crate::sandbox::Mounts;
use crate::sandbox::message::Cover;
use crate::sync::lock;

/// A run that is over by then gets only the check at its end.
const STARTS_AFTER: Duration = Duration::from_millis(15);

/// How often a watch notes that its run is alive.
pub const HEARTBEAT: Duration = Duration::from_millis(200);

pub struct Watch {
    shared: Arc<Shared>,
    thread: Option<(JoinHandle<Result<()>>, Arc<EventFd>)>,
}

/// Ends the run, whatever init then says of its end.
#[derive(Debug)]
pub struct WatchFailed;

impl std::fmt::Display for WatchFailed {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("cannot keep watching the workspace")
    }
}

/// What the thread shares with the supervisor.
struct Shared {
    guard: Mutex<Guard>,
    mounts: Mutex<Mounted>,
    covered: Arc<Mutex<BTreeMap<PathBuf, Covered>>>,
    /// Wakes the supervisor: first to start the thread, and then whenever the thread has news or has ended.
    alarm: TimerFd,
    /// What has been taken from the host, by absolute path, and why.
    taken: Mutex<Vec<(PathBuf, String)>>,
    has_ended: AtomicBool,
    must_stop: AtomicBool,
}

struct Mounted {
    mounts: Mounts,
    covers: Vec<Cover>,
    is_frozen: bool,
}

impl Shared {
    fn ring(&self, after: Duration) -> Result<()> {
        Ok(self.alarm.set(
            Expiration::OneShot(after.into()),
            TimerSetTimeFlags::empty(),
        )?)
    }

    fn freeze(&self) -> Result<()> {
        let mut mounted = lock(&self.mounts);
        if !mounted.is_frozen {
            mounted.mounts.freeze()?;
            mounted.is_frozen = true;
        }
        Ok(())
    }

    /// Gives the sandbox the guard's covers, and then lets it go on if it was frozen.
    fn cover(&self, guard: &Guard) -> Result<()> {
        let mut mounted = lock(&self.mounts);
        let covers = guard.covers();
        // Taking a file also takes away what was mounted on it.
        if covers != mounted.covers || mounted.is_frozen {
            mounted.mounts.cover(&covers)?;
            mounted.covers = covers;
            *lock(&self.covered) = guard.covered();
        }
        if mounted.is_frozen {
            mounted.mounts.thaw()?;
            mounted.is_frozen = false;
        }
        Ok(())
    }
}

impl Watch {
    /// Mounts the guard's covers, and keeps `covered` up to date with them.
    pub fn start(
        guard: Guard,
        mounts: Mounts,
        covered: Arc<Mutex<BTreeMap<PathBuf, Covered>>>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            guard: Mutex::new(guard),
            mounts: Mutex::new(Mounted {
                mounts,
                covers: Vec::new(),
                is_frozen: false,
            }),
            covered,
            alarm: TimerFd::new(
                ClockId::CLOCK_MONOTONIC,
                TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC,
            )?,
            taken: Mutex::default(),
            has_ended: false.into(),
            must_stop: false.into(),
        });
        shared.cover(&lock(&shared.guard))?;
        shared.ring(STARTS_AFTER)?;
        Ok(Self {
            shared,
            thread: None,
        })
    }

    /// [`Watch::wake`] is due when this can be read.
    pub fn alarm(&self) -> BorrowedFd<'_> {
        self.shared.alarm.as_fd()
    }

    /// Gives what has been taken from the host since the last call. After an error nothing is watched
    /// any more, so the run must end.
    pub fn wake(&mut self) -> Result<Vec<(PathBuf, String)>> {
        self.shared.alarm.unset()?;
        if self.shared.has_ended.load(Ordering::Acquire) {
            self.stop().context(WatchFailed)?;
        } else if self.thread.is_none() {
            let stop = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
            let shared = self.shared.clone();
            let signal = stop.clone();
            let watch = move || {
                let result = watcher::run(&shared, &signal);
                shared.has_ended.store(true, Ordering::Release);
                shared.ring(Duration::from_nanos(1)).and(result)
            };
            self.thread = Some((std::thread::Builder::new().spawn(watch)?, stop));
        }
        Ok(std::mem::take(&mut lock(&self.shared.taken)))
    }

    fn stop(&mut self) -> Result<()> {
        self.shared.must_stop.store(true, Ordering::Relaxed);
        let Some((thread, stop)) = self.thread.take() else {
            return Ok(());
        };
        stop.write(1)?;
        thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// See [`Guard::finish`].
    pub fn finish(&mut self, examiner: Option<&Examiner>, has_failed: bool) -> Findings {
        // Whatever the thread was cut off in, the last check does again.
        let _ = self.stop();
        lock(&self.shared.guard).finish(examiner, has_failed, false)
    }
}
