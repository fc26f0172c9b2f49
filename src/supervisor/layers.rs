//! Each layer of a live run, as the kernel reports it for the command's process.

use std::fs;

use anyhow::{Context, Result};
use nix::unistd::Pid;

use super::status::Layer;
use crate::plan::Plan;
use crate::procfs;
use crate::sandbox::ProcessLimit;
use crate::sandbox::landlock::{LATER_RIGHTS, SEARCHED_FOR_PRIVATE_FILES};
use crate::sandbox::message::Enforced;

const NAMESPACES: [&str; 7] = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"];
const CAPABILITY_SETS: [&str; 5] = ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"];

fn layer(name: &str, active: bool, detail: String) -> Layer {
    Layer {
        name: name.into(),
        active,
        detail,
        notes: Vec::new(),
    }
}

/// The command's pid on the host, and its layers.
pub fn of_sandbox(
    init: Pid,
    enforced: &Enforced,
    processes: ProcessLimit,
    plan: &Plan,
) -> Result<(u32, Vec<Layer>)> {
    let pid = first_command(init).context("its command is not running")?;
    let mut layers = of_process(pid)?;
    let abi = enforced.landlock_abi;
    let mut landlock = layer(
        "landlock",
        abi > 0,
        format!("ABI {abi}; the kernel refused a read that no rule allows"),
    );
    landlock.notes = missing_rights(abi);
    if !enforced.unmapped.is_empty() {
        let searched = SEARCHED_FOR_PRIVATE_FILES.join(", ");
        landlock.notes.push(format!(
            "mounts cannot hide root's ownership here, so root-only files are refused in {searched} alone"
        ));
    }
    let asked = &plan.policy.process;
    let tmp_size = plan.policy.filesystem.tmp_size;
    let most = match processes {
        ProcessLimit::Rlimit(most) => format!("{most} processes (RLIMIT_NPROC)"),
        ProcessLimit::PidMax(most) => format!("{most} processes (pid_max)"),
        ProcessLimit::Cgroup(most) => format!("{most} processes (cgroup)"),
        ProcessLimit::None => {
            "no limit on processes: root needs Linux 6.14 or a writable cgroup".into()
        }
    };
    let others = [
        asked.memory.map(|size| format!("memory {size} (cgroup)")),
        tmp_size.map(|size| format!("/tmp {size}")),
        asked.timeout.map(|span| format!("timeout {span}")),
    ];
    let limits = std::iter::once(most)
        .chain(others.into_iter().flatten())
        .collect::<Vec<_>>()
        .join(", ");
    layers.extend([
        landlock,
        layer("limits", processes != ProcessLimit::None, limits),
    ]);
    Ok((pid, layers))
}

pub fn missing_rights(abi: u32) -> Vec<String> {
    let missing = LATER_RIGHTS.iter().filter(|(since, ..)| abi < *since);
    missing
        .map(|(since, right, cover)| format!("lacks {right} (ABI {since}): {cover}"))
        .collect()
}

pub fn of_process(pid: u32) -> Result<Vec<Layer>> {
    let read = |file: &str| {
        fs::read(format!("/proc/{pid}/{file}"))
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    };
    let status = read("status").context("its command has ended")?;
    let own_status = fs::read_to_string("/proc/self/status")?;
    let is_own = |kind: &&str| {
        fs::read_link(format!("/proc/{pid}/ns/{kind}")).is_ok_and(|theirs| {
            fs::read_link(format!("/proc/self/ns/{kind}")).is_ok_and(|ours| ours != theirs)
        })
    };
    let own: Vec<&str> = NAMESPACES.into_iter().filter(is_own).collect();
    let mounts = read("mountinfo")?;
    let writable = mounts
        .lines()
        .filter(|mount| {
            mount
                .split(' ')
                .nth(5)
                .is_some_and(|options| options.starts_with("rw"))
        })
        .count();
    let has_own_root = own.contains(&"mnt")
        && mounts
            .lines()
            .any(|mount| mount.split(' ').nth(4) == Some("/") && mount.contains(" - tmpfs "));
    let interfaces = read("net/dev")?;
    let interfaces: Vec<&str> = interfaces
        .lines()
        .filter_map(|line| Some(line.split_once(':')?.0.trim()))
        .collect();
    let held: Vec<String> = CAPABILITY_SETS
        .iter()
        .map(|set| (set, field(&status, set)))
        .filter(|(_, bits)| bits.contains(|c| c != '0'))
        .map(|(set, bits)| format!("{set} {bits}"))
        .collect();
    // A container's filter is not ours.
    let filters = |status: &str| field(status, "Seccomp_filters").parse::<u32>().unwrap_or(0);
    let added = filters(&status).saturating_sub(filters(&own_status));
    let no_new_privs = field(&status, "NoNewPrivs");
    Ok(vec![
        layer(
            "namespaces",
            own.len() == NAMESPACES.len(),
            if own.is_empty() {
                "the host's".into()
            } else {
                format!("own {}", own.join(", "))
            },
        ),
        layer(
            "filesystem",
            has_own_root,
            format!(
                "{} mounts, {writable} of them writable",
                mounts.lines().count()
            ),
        ),
        layer(
            "network",
            own.contains(&"net"),
            format!("interfaces: {}", interfaces.join(", ")),
        ),
        layer(
            "capabilities",
            held.is_empty(),
            if held.is_empty() {
                "none in any set".into()
            } else {
                held.join(", ")
            },
        ),
        layer(
            "no_new_privs",
            no_new_privs == "1",
            format!("NoNewPrivs {no_new_privs}"),
        ),
        layer(
            "seccomp",
            added > 0,
            format!("mode {}, filters added: {added}", field(&status, "Seccomp")),
        ),
    ])
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
        .unwrap_or_default()
        .trim()
}

/// The oldest descendant of init that runs a program other than nemogate's own forks.
fn first_command(init: Pid) -> Option<u32> {
    let all = procfs::processes();
    let children_of = |parent: Pid| all.iter().filter(move |process| process.parent == parent);
    let mut inside = Vec::new();
    for child in children_of(init) {
        inside.push(child.pid);
        // A command with a terminal is a child of its session's leader.
        inside.extend(children_of(child.pid).map(|process| process.pid));
    }
    inside.sort_by_cached_key(|pid| pid_inside(*pid));
    let own_command_line = fs::read("/proc/self/cmdline").ok()?;
    let runs_a_program = |pid: &Pid| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line != own_command_line)
    };
    let first = inside.into_iter().find(runs_a_program)?;
    Some(first.as_raw() as u32)
}

fn pid_inside(pid: Pid) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    field(&status, "NSpid").rsplit('\t').next()?.parse().ok()
}
