//! Which processor each part of the set-up runs on.
//!
//! The set-up is three short tasks that wake one another, and the scheduler tends to put a woken
//! task beside its waker, where they take turns. They are kept apart until the root is built.

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

pub const SELF: Pid = Pid::from_raw(0);

/// The processors that the supervisor may use. Empty if unknown.
#[derive(Clone, Copy)]
pub struct Placement(Option<CpuSet>);

impl Placement {
    pub fn observe() -> Self {
        Self(sched_getaffinity(SELF).ok())
    }

    /// Keeps a task off the caller's processor. With only one there is nowhere to go, which only costs time.
    pub fn move_off_this_cpu(self, who: Pid) {
        if let Some((mut others, own)) = self.0.zip(sched_getcpu().ok()) {
            let _ = others
                .unset(own)
                .and_then(|()| sched_setaffinity(who, &others));
        }
    }

    /// Commands get every processor that the supervisor has.
    pub fn restore(self, who: Pid) -> nix::Result<()> {
        self.0.map_or(Ok(()), |all| sched_setaffinity(who, &all))
    }
}
