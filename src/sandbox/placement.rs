//! Which processor each part of the set-up runs on.
//!
//! The set-up is three short tasks that wake one another, and the scheduler tends to put a woken
//! task beside its waker, where they take turns. They are kept apart until the sandbox is locked.

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

const SELF: Pid = Pid::from_raw(0);

/// The processors that the supervisor may use, and the one that it is on. Empty if unknown.
#[derive(Clone, Copy)]
pub struct Placement(Option<(CpuSet, usize)>);

impl Placement {
    pub fn observe() -> Self {
        Self(sched_getaffinity(SELF).ok().zip(sched_getcpu().ok()))
    }

    /// With one processor there is nowhere to go, which only costs time.
    pub fn leave_the_supervisor(self, who: Pid) {
        if let Some((mut others, supervisors)) = self.0 {
            let _ = others.unset(supervisors).and_then(|()| sched_setaffinity(who, &others));
        }
    }

    /// The supervisor is done soon after init has the plan, and its processor is then free.
    pub fn join_the_supervisor(self) {
        if let Some((_, supervisors)) = self.0 {
            let mut one = CpuSet::new();
            let _ = one.set(supervisors).and_then(|()| sched_setaffinity(SELF, &one));
        }
    }

    /// Commands get every processor that the supervisor has.
    pub fn restore(self) -> nix::Result<()> {
        self.0.map_or(Ok(()), |(all, _)| sched_setaffinity(SELF, &all))
    }
}
