//! The launch, in order. Three processes work side by side, and each one's part is below.
//!
//! ```text
//! supervisor                 init (pid 1)                    starter (pid 2)
//! ----------                 ------------                    ---------------
//! fork into namespaces ----> wipe the environment
//! forbid dumps               close descriptors
//!                            fork -------------------------> forbid dumps
//! make the plan              map the user, forbid dumps      make the network namespace
//!              <- Prepared - make an empty root              close descriptors
//! Build, Mapped -----------> mount each step                 drop capabilities
//! write the trusted roots    pivot into the new root         install the commands' filter
//!                            Lock -------------------------> apply limits
//!                            detach the host's root          apply Landlock
//!                            join the network <- NetworkCreated
//! Seal --------------------> make the root read-only
//! start the services         install init's filter
//! Spawn -------------------> Spawn ------------------------> (read only once it is locked)
//!                <- Locked - <----------------------- Locked
//!               <- Started - <----------------------- Forked, and the command runs
//! ```
//!
//! A step that fails ends its process, which reports `Failed`. Only a locked starter reads `Spawn`.

use std::os::fd::AsFd;
use std::sync::OnceLock;

use anyhow::{Result, bail};
use nix::fcntl::{OFlag, open};
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::setsid;

use super::covers::Covers;
use super::init::{Channels, Init, next_order};
use super::message::{Build, FromInit, FromStarter, ToInit, ToStarter};
use super::namespaces::{self, Outside};
use super::network::{self, Network, ToGateway};
use super::owners::{self, Mapped};
use super::placement::{self, Placement};
use super::root::Root;
use super::stage::{Failure, Stage};
use super::starter::{self, Starter};
use super::step::Step;
use super::{Sandbox, contents, landlock, privileges, seccomp};
use crate::channel::Channel;
use crate::sys::{self, process};

// The supervisor's part.
impl Sandbox {
    /// Makes the namespaces. Init starts as a copy of the caller, so call this before any key or
    /// variable is read into memory. The kernel's slowest steps then overlap with planning, too.
    /// The caller must have one thread.
    pub fn create() -> Result<Self> {
        let (channel, to_supervisor) = Channel::pair()?;
        let (network, to_gateway) = Channel::pair()?;
        let (guard, to_guard) = Channel::pair()?;
        let outside = Outside::observe();
        let placement = Placement::observe();
        let fork = || {
            Ok(process::fork_without_environment(
                namespaces::ALL_BUT_NETWORK,
            )?)
        };
        let Some(init) = Stage::Namespaces.run(fork)? else {
            let channels = Channels {
                supervisor: to_supervisor,
                gateway: to_gateway,
                guard: to_guard,
            };
            run_init(&channels, outside, placement)
        };
        placement.move_off_this_cpu(init);
        let sandbox = Self {
            init,
            channel,
            network: Network::new(network),
            guard,
            placement,
            private_folders: OnceLock::new(),
        };
        // After the fork, because init would inherit it, and could then not write its own `uid_map`.
        process::forbid_dumps()?;
        Ok(sandbox)
    }

    /// Has init build the root.
    pub fn build(&self, build: Build) -> Result<()> {
        let owned_by_others = owners::wanted(&build.steps);
        self.channel.send(&ToInit::Build(Box::new(build)))?;
        // Second, so that init mounts the other steps meanwhile.
        if !owned_by_others.is_empty() {
            let trees = owners::map_trees(owned_by_others)?;
            self.channel.send(&ToInit::Mapped(trees))?;
        }
        Ok(())
    }

    /// Completes the build with the roots that the sandbox trusts: the system's, and `added` (PEM).
    pub fn seal(&self, steps: &[Step], added: &str) -> Result<()> {
        let folders = match self.channel.expect()? {
            FromInit::Prepared(folders) => folders,
            FromInit::Failed(failure) => return Err(failure.into()),
            _ => bail!("init spoke out of turn"),
        };
        if let Some(folders) = folders {
            contents::write_roots(folders.parts.as_fd(), steps, added)?;
            self.private_folders.get_or_init(|| folders.private);
        }
        self.channel.send(&ToInit::Seal)
    }
}

fn run_init(channels: &Channels, outside: Outside, placement: Placement) -> ! {
    if let Err(error) = set_up_init(channels, outside, placement).and_then(Init::serve) {
        let failure = Failure::of(Stage::Supervise, error);
        let _ = channels.supervisor.send(&FromInit::Failed(failure));
    }
    process::exit(0)
}

/// Init's part. The root is `None` only if the tests have left the mounts out.
fn set_up_init(channels: &Channels, outside: Outside, placement: Placement) -> Result<Init<'_>> {
    let supervisor = &channels.supervisor;
    // If the supervisor is dead already, its closed channel ends init instead.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    SigSet::all().thread_set_mask()?;
    // Before the starter exists, so that nothing inside has the operator's terminal or descriptors.
    setsid()?;
    Stage::Descriptors.run(|| close_all_but(channels))?;

    // As early as can be, because the network namespace is the slowest step.
    let starter = fork_starter(&channels.gateway, outside.is_root)?;

    // In this order, because a process that forbids dumps no longer owns its `uid_map`.
    Stage::Identity.run(|| outside.enter())?;
    process::forbid_dumps()?;

    // All that needs no plan is done while the supervisor makes one.
    umask(Mode::empty());
    let mut root = Stage::Mounts.layer(|| Root::prepare().map(Some))?;
    supervisor.send(&FromInit::Prepared(root.as_ref().map(Root::shared_folders)))?;
    let ToInit::Build(build) = next_order(supervisor)? else {
        bail!("the supervisor spoke out of turn")
    };
    let build = *build;

    placement.move_off_this_cpu(starter.pid);
    let mut mapped = Mapped::new(supervisor, &build.steps);
    if let Some(root) = &mut root {
        // Before the steps, one of which makes `/proc` read-only.
        Stage::Limits.run(|| build.processes.limit_namespace(root.proc()))?;
        Stage::Mounts.run(|| root.fill(&build, &mut mapped))?;
        Stage::Pivot.run(|| root.enter())?;
    }
    let unmapped = mapped.finish()?;

    // After the pivot, because Landlock's rules name paths in the new root. If the starter has
    // failed already, its own account is the one to report, and that is read below.
    let _ = starter.channel.send(&ToStarter::Lock {
        rules: landlock::rules_for(&build.steps, &unmapped),
        processes: build.processes,
        streams: build.streams,
        cgroups: build.cgroups,
    });
    placement.restore(starter.pid)?;

    // Unmounting waits for the kernel, so it overlaps with the starter's work.
    let mut covers = Covers::default();
    if let Some(root) = &root {
        Stage::Pivot.run(|| root.detach_old_root())?;
        covers = Stage::Watch.run(|| Covers::watch(build.steps))?;
    }

    // Late, so that init does not wait for the namespace. From here on its sockets are inside.
    let netlink = starter.wait_for_network()?;
    Stage::Network.run(|| network::join(&netlink))?;

    // The kernel makes no mount read-only while the supervisor has a file there open for writing.
    let ToInit::Seal = next_order(supervisor)? else {
        bail!("the supervisor spoke out of turn")
    };
    if let Some(root) = root {
        Stage::Mounts.run(|| root.seal())?;
    }
    placement.restore(placement::SELF)?;

    // Last, so that the filter need allow none of the above, and before any command can exist.
    Stage::Seccomp.layer(seccomp::install_for_init)?;
    Ok(Init::new(channels, starter, netlink, covers, unmapped))
}

fn close_all_but(channels: &Channels) -> Result<()> {
    let null = open("/dev/null", OFlag::O_RDWR, Mode::empty())?;
    sys::fd::set_standard_streams([null.as_fd(); 3])?;
    let kept = [
        channels.supervisor.as_fd(),
        channels.gateway.as_fd(),
        channels.guard.as_fd(),
        null.as_fd(),
    ];
    Ok(sys::fd::close_from(3, &kept)?)
}

fn fork_starter(gateway: &ToGateway, for_root: bool) -> Result<Starter> {
    let (channel, init) = Channel::pair()?;
    if let Some(pid) = process::fork(CloneFlags::empty())? {
        return Starter::new(pid, channel);
    }
    let _ = match lock_starter(&init, gateway, for_root) {
        Ok(()) => starter::serve(&init),
        Err(error) => init.send(&FromStarter::Failed(Failure::of(Stage::Supervise, error))),
    };
    process::exit(0)
}

/// The starter's part. Nothing here can be undone, by it or by its children.
fn lock_starter(init: &starter::ToParent, gateway: &ToGateway, for_root: bool) -> Result<()> {
    // Commands have its uid, and must not reach its channel or its memory through `/proc`.
    process::forbid_dumps()?;

    // First, because it takes capabilities and the gateway's channel, which both go next.
    Stage::Network.run(|| starter::create_network(init, gateway))?;
    Stage::Descriptors.run(|| Ok(sys::fd::close_from(3, &[init.as_fd()])?))?;

    // This sets `no_new_privs`, which a process with no capability needs for the two layers below.
    Stage::Privileges.layer(privileges::drop_all)?;

    // The filter needs no plan, so the kernel compiles it while init builds the root.
    Stage::Seccomp.layer(|| seccomp::install_for_commands(for_root))?;

    let ToStarter::Lock {
        rules,
        processes,
        streams,
        cgroups,
    } = init.expect()?
    else {
        bail!("init spoke out of turn")
    };
    Stage::Limits.run(|| processes.limit_self(&cgroups))?;
    // Last, because it alone needs the finished root.
    let landlock_abi = Stage::Landlock.layer(|| landlock::restrict(&rules, &streams))?;
    init.send(&FromStarter::Locked { landlock_abi })
}
