//! Chooses how each limit is enforced. One that is asked for and cannot be enforced is an error.

use anyhow::{Context, Result, ensure};

use crate::plan::Plan;
use crate::sandbox::cgroup::Cgroups;
use crate::sandbox::{DEFAULT_PROCESSES, ProcessLimit};
use crate::state::RunId;
use crate::sys::user::is_machine_root;

pub struct Limits {
    pub processes: ProcessLimit,
    pub cgroups: Cgroups,
}

impl Limits {
    pub fn arrange(plan: &Plan, run: &RunId) -> Result<Self> {
        let asked = &plan.policy.process;
        let name = format!("nemogate-{run}");
        let mut cgroups = Cgroups::default();
        if plan.request.unsandboxed {
            ensure!(
                asked.memory.is_none() && asked.max_processes.is_none(),
                "memory and max_processes cannot be enforced under --unsandboxed"
            );
            return Ok(Self {
                processes: ProcessLimit::None,
                cgroups,
            });
        }
        if let Some(memory) = asked.memory {
            cgroups
                .limit_memory(&name, memory.0)
                .with_context(|| format!("cannot enforce memory = {memory}"))?;
        }
        let most = asked.max_processes.map_or(DEFAULT_PROCESSES, u32::from);
        // Joining a cgroup takes milliseconds, so it is the last choice.
        let processes = if !is_machine_root() {
            ProcessLimit::Rlimit(most)
        } else if asked.max_processes.is_none() && ProcessLimit::kernel_has_own_pid_max() {
            ProcessLimit::PidMax(most)
        } else {
            match cgroups.limit_processes(&name, most) {
                Ok(()) => ProcessLimit::Cgroup(most),
                Err(_) if asked.max_processes.is_none() => ProcessLimit::None,
                Err(error) => {
                    return Err(
                        error.context(format!("cannot enforce max_processes = {most} for root"))
                    );
                }
            }
        };
        Ok(Self { processes, cgroups })
    }
}
