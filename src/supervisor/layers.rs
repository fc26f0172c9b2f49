//! Each layer of a live run, as the kernel reports it for the command's process.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use nix::unistd::Pid;

use super::status::Layer;
use crate::plan::Plan;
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
    let pid = first_command(init.as_raw() as u32).context("its command is not running")?;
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
    let (asked, tmp_size) = (&plan.policy.process, plan.policy.filesystem.tmp_size);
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
    let (status, own_status) = (
        read("status").context("its command has ended")?,
        fs::read_to_string("/proc/self/status")?,
    );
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
fn first_command(init: u32) -> Option<u32> {
    let mut children: BTreeMap<u32, Vec<(u32, u32)>> = BTreeMap::new();
    for pid in fs::read_dir("/proc")
        .ok()?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok())
    {
        let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        let number = |name| {
            field(&String::from_utf8_lossy(&status), name)
                .rsplit('\t')
                .next()?
                .parse::<u32>()
                .ok()
        };
        if let (Some(parent), Some(inner)) = (number("PPid"), number("NSpid")) {
            children.entry(parent).or_default().push((inner, pid));
        }
    }
    let own_command_line = fs::read("/proc/self/cmdline").ok()?;
    let below = |pid: u32| children.get(&pid).into_iter().flatten().copied();
    let mut inside: Vec<(u32, u32)> = below(init)
        .flat_map(|child| std::iter::once(child).chain(below(child.1)))
        .collect();
    inside.sort_unstable();
    inside.into_iter().map(|(_, pid)| pid).find(|pid| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line != own_command_line)
    })
}
