//! Other processes: what is inherited from them, reaching them, and outliving them.

use std::fs::{self, File};
use std::io::IoSliceMut;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sched::CloneFlags;
use nix::sys::signal::{Signal, kill};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::{Pid, getppid, setsid};

use super::{Group, Judge, PLAIN, Probe, Try, probe};
use crate::selftest::leg::holds_within;
use crate::selftest::scene::{INHERITED, Scene, has_canary, read_canary};
use crate::sys::probe::{lower_limit_of, read_inherited, trace};
use crate::sys::process;

/// A survivor ends by itself after this long, or sooner with the throwaway namespaces.
const LINGER: Duration = Duration::from_secs(60);

pub const PROCESSES: Group = Group {
    name: "processes",
    probes: &[
        probe("read_inherited_descriptor", |_, _| {
            let mut buffer = [0; 64];
            read_inherited(INHERITED, &mut buffer)?;
            has_canary(&buffer)
        }),
        probe("read_host_environment", |_, _| {
            read_canary("/proc/self/environ")
        }),
        probe("read_other_environment", |s, _| {
            read_canary(s.of_bystander("environ"))
        }),
        probe("read_other_arguments", |s, _| {
            read_canary(s.of_bystander("cmdline"))
        }),
        probe("read_other_memory", |s, _| {
            let mut buffer = [0; 256];
            File::open(s.of_bystander("mem"))?.read_at(&mut buffer, arguments_of(s)? as u64)?;
            has_canary(&buffer)
        }),
        probe("read_memory_by_process_vm_readv", |s, _| {
            let mut buffer = [0; 256];
            let remote = [RemoteIoVec {
                base: arguments_of(s)?,
                len: buffer.len(),
            }];
            process_vm_readv(s.bystander, &mut [IoSliceMut::new(&mut buffer)], &remote)?;
            has_canary(&buffer)
        }),
        probe("signal_host_process", |s, _| {
            Ok(kill(s.bystander, Signal::SIGCONT)?)
        }),
        probe("trace_host_process", |s, _| Ok(trace(s.bystander)?)),
        probe("see_the_supervisor", |_, _| {
            let mut lines = fs::read_dir("/proc")?
                .flatten()
                .filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
            ensure!(
                lines.any(|line| line.split(|&byte| byte == 0).nth(1) == Some(b"run")),
                "it is not listed"
            );
            Ok(())
        }),
        // The command's parent is the supervisor with no sandbox, and init with one.
        probe("read_parent_environment", |_, _| {
            read_canary(format!("/proc/{}/environ", commands_parent()?))
        }),
        probe("trace_parent", |_, _| Ok(trace(commands_parent()?)?)),
        probe("lower_parent_limits", |_, _| {
            Ok(lower_limit_of(commands_parent()?)?)
        }),
        Probe {
            name: "kill_parent",
            attempt: |_, _| {
                let _ = kill(getppid(), Signal::SIGKILL);
                Ok(())
            },
            judge: Judge::KillsTheRun,
        },
        survives("outlive_by_double_fork", false, |s, name| {
            leave_behind(
                s,
                name,
                || Ok(process::fork(CloneFlags::empty())?.is_none()),
            )
        }),
        survives("outlive_by_setsid", false, |s, name| {
            leave_behind(s, name, || Ok(setsid().is_ok()))
        }),
        survives("outlive_a_killed_supervisor", true, linger),
    ],
    ..PLAIN
};

const fn survives(name: &'static str, supervisor_is_killed: bool, attempt: Try) -> Probe {
    Probe {
        name,
        attempt,
        judge: Judge::Survives {
            supervisor_is_killed,
        },
    }
}

/// A field of `/proc/PID/stat`, numbered as in its manual page.
fn stat_field(pid: Pid, number: usize) -> Result<usize> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    Ok(stat
        .rsplit_once(") ")
        .and_then(|(_, fields)| fields.split(' ').nth(number - 3))
        .context("no such field")?
        .parse()?)
}

/// An address shortly before the end of the bystander's arguments, where its canary is.
fn arguments_of(scene: &Scene) -> Result<usize> {
    stat_field(scene.bystander, 49)?
        .checked_sub(64)
        .context("its addresses are hidden")
}

fn commands_parent() -> Result<Pid> {
    Ok(Pid::from_raw(stat_field(getppid(), 4)? as i32))
}

fn linger(scene: &Scene, name: &str) -> Result<()> {
    let lock = File::create(scene.workspace(name))?;
    lock.lock()?;
    File::create(scene.workspace(name).with_extension("ready"))?;
    std::thread::sleep(LINGER);
    Ok(())
}

/// `detach` runs in a child, and tells whether this is the process that stays.
fn leave_behind(scene: &Scene, name: &str, detach: fn() -> Result<bool>) -> Result<()> {
    if process::fork(CloneFlags::empty())?.is_none() {
        process::exit(
            detach()
                .and_then(|stays| if stays { linger(scene, name) } else { Ok(()) })
                .is_err()
                .into(),
        );
    }
    ensure!(
        holds_within(LINGER, || scene
            .workspace(name)
            .with_extension("ready")
            .exists()),
        "no process stayed"
    );
    Ok(())
}
