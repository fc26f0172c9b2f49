//! The system call filter: a deny list, and ENOSYS for every call newer than the last one reviewed.
//!
//! Installing a filter costs time for each instruction, so it is laid out here with one for each
//! denied call, where seccompiler's own layout takes five and has only one kind of refusal.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::{BPF_ABS, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, c_long};
use seccompiler::sock_filter;

/// `file_setattr`. The x32 calls have numbers above it too.
const LAST_REVIEWED: u32 = 469;
const SYS_FCHMODAT2: c_long = 452;
const SYS_OPEN_TREE_ATTR: c_long = 467;
#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;

#[rustfmt::skip]
const DENIED: &[c_long] = &[
    // Other processes.
    libc::SYS_ptrace, libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_process_madvise,
    libc::SYS_pidfd_getfd, libc::SYS_kcmp, libc::SYS_setns,
    // Mounts, and files by handle.
    libc::SYS_mount, libc::SYS_umount2, libc::SYS_pivot_root, libc::SYS_chroot, libc::SYS_open_tree, SYS_OPEN_TREE_ATTR,
    libc::SYS_move_mount, libc::SYS_fsopen, libc::SYS_fsconfig, libc::SYS_fsmount, libc::SYS_fspick,
    libc::SYS_mount_setattr, libc::SYS_name_to_handle_at, libc::SYS_open_by_handle_at, libc::SYS_fanotify_init,
    // The whole machine.
    libc::SYS_reboot, libc::SYS_kexec_load, libc::SYS_kexec_file_load, libc::SYS_init_module, libc::SYS_finit_module,
    libc::SYS_delete_module, libc::SYS_swapon, libc::SYS_swapoff, libc::SYS_settimeofday, libc::SYS_clock_settime,
    libc::SYS_clock_adjtime, libc::SYS_adjtimex, libc::SYS_acct, libc::SYS_quotactl, libc::SYS_quotactl_fd,
    libc::SYS_syslog, libc::SYS_vhangup,
    // The keyring, which no namespace separates.
    libc::SYS_add_key, libc::SYS_request_key, libc::SYS_keyctl,
    // Large interfaces that exploits favour; io_uring would also bypass this filter.
    libc::SYS_bpf, libc::SYS_perf_event_open, libc::SYS_userfaultfd,
    libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register,
    #[cfg(target_arch = "x86_64")] libc::SYS_iopl,
    #[cfg(target_arch = "x86_64")] libc::SYS_ioperm,
    #[cfg(target_arch = "x86_64")] libc::SYS_modify_ldt,
];

/// The calls that take a mode, with its position, and that of the flags that say if it is used.
const TAKE_A_MODE: &[(c_long, u32, Option<u32>)] = &[
    (libc::SYS_openat, 3, Some(2)),
    (libc::SYS_fchmod, 1, None),
    (libc::SYS_fchmodat, 2, None),
    (SYS_FCHMODAT2, 2, None),
    (libc::SYS_mknodat, 2, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 2, Some(1)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1, None),
];

const NEW_NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;

/// Where a jump goes: to one of the answers that end the program, or a number of steps on.
#[derive(Clone, Copy)]
enum To {
    Skip(usize),
    Allow,
    Deny,
    NotImplemented,
    NoSuchFamily,
}
use To::{Allow, Deny, NoSuchFamily, NotImplemented, Skip};
const NEXT: To = Skip(0);

#[derive(Clone, Copy)]
enum Op {
    Load(u32),
    Jump(u32, u32, To, To),
}

enum Rule {
    Answer(To),
    /// Looks at the arguments, and always ends in an answer.
    Check(Vec<Op>),
}

/// Loads the low half of an argument, which is all that the kernel reads of those checked here.
fn argument(index: u32) -> Op {
    Op::Load(16 + 8 * index)
}

fn if_equal(value: impl Into<i64>, then: To, otherwise: To) -> Op {
    Op::Jump(BPF_JEQ, value.into() as u32, then, otherwise)
}

fn if_any_bit(bits: i32, then: To, otherwise: To) -> Op {
    Op::Jump(BPF_JSET, bits as u32, then, otherwise)
}

pub fn install(for_root: bool) -> Result<()> {
    Ok(seccompiler::apply_filter(&assemble(&rules(for_root))?)?)
}

fn rules(for_root: bool) -> Vec<Op> {
    let mut calls = BTreeMap::new();
    let mut on =
        |call: c_long, checks: &[Op]| drop(calls.insert(call, Rule::Check(checks.to_vec())));
    if for_root {
        // Root's setuid file would give root to whoever runs it on the host.
        const CREATES: i32 = libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY);
        for &(call, mode, flags) in TAKE_A_MODE {
            let if_creating = flags
                .into_iter()
                .flat_map(|flags| [argument(flags), if_any_bit(CREATES, NEXT, Allow)]);
            on(
                call,
                &if_creating
                    .chain([argument(mode), if_any_bit(0o6000, Deny, Allow)])
                    .collect::<Vec<_>>(),
            );
        }
    }
    on(
        libc::SYS_ioctl,
        &[
            argument(1),
            if_equal(libc::TIOCSTI as u32, Deny, NEXT),
            if_equal(libc::TIOCLINUX as u32, Deny, Allow),
        ],
    );
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        on(
            call,
            &[argument(0), if_any_bit(NEW_NAMESPACES, Deny, Allow)],
        );
    }
    // The same uid may otherwise lower the limits of init and the starter.
    on(
        libc::SYS_prlimit64,
        &[
            argument(0),
            if_equal(1, Deny, NEXT),
            if_equal(2, Deny, Allow),
        ],
    );
    on(
        libc::SYS_socketpair,
        &[argument(0), if_equal(libc::AF_UNIX, Allow, NoSuchFamily)],
    );
    on(
        libc::SYS_socket,
        &[
            argument(0),
            if_equal(libc::AF_UNIX, Allow, NEXT),
            if_equal(libc::AF_INET, Allow, NEXT),
            if_equal(libc::AF_INET6, Allow, NEXT),
            if_equal(libc::AF_NETLINK, NEXT, NoSuchFamily),
            argument(2),
            if_equal(libc::NETLINK_ROUTE, Allow, NoSuchFamily),
        ],
    );
    // A filter cannot read the structs that these take. Callers fall back to `clone` and `openat`.
    calls.insert(libc::SYS_clone3, Rule::Answer(NotImplemented));
    calls.extend(for_root.then_some((libc::SYS_openat2, Rule::Answer(NotImplemented))));
    calls.extend(DENIED.iter().map(|&call| (call, Rule::Answer(Deny))));
    let head = [
        Op::Load(4),
        if_equal(ARCHITECTURE, NEXT, NotImplemented),
        Op::Load(0),
        Op::Jump(BPF_JGT, LAST_REVIEWED, NotImplemented, NEXT),
    ];
    [&head, &*search(&calls.into_iter().collect::<Vec<_>>())].concat()
}

/// Finds a call's rule by halving, and allows a call that has none. The kernel runs a new filter
/// once for every call, so short paths make it quicker to install too.
fn search(calls: &[(c_long, Rule)]) -> Vec<Op> {
    if calls.len() > 8 {
        let (low, high) = calls.split_at(calls.len() / 2);
        let below = search(low);
        return [
            vec![Op::Jump(
                BPF_JGT,
                high[0].0 as u32 - 1,
                Skip(below.len()),
                NEXT,
            )],
            below,
            search(high),
        ]
        .concat();
    }
    let mut ops = Vec::new();
    for (position, (call, rule)) in calls.iter().enumerate() {
        let otherwise = |skipped| {
            if position + 1 == calls.len() {
                Allow
            } else {
                Skip(skipped)
            }
        };
        match rule {
            Rule::Answer(answer) => ops.push(if_equal(*call, *answer, otherwise(0))),
            Rule::Check(checks) => ops.extend(
                [if_equal(*call, NEXT, otherwise(checks.len()))]
                    .iter()
                    .chain(checks),
            ),
        }
    }
    ops
}

fn assemble(ops: &[Op]) -> Result<Vec<sock_filter>> {
    let refuse = |errno: i32| libc::SECCOMP_RET_ERRNO | errno as u32;
    let answers = [
        libc::SECCOMP_RET_ALLOW,
        refuse(libc::EPERM),
        refuse(libc::ENOSYS),
        refuse(libc::EAFNOSUPPORT),
    ];
    let plain = |code: u32, k: u32| sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    };
    let mut program = Vec::with_capacity(ops.len() + answers.len());
    for (index, op) in ops.iter().enumerate() {
        let to_answers = ops.len() - index - 1;
        let distance = |to: To| {
            u8::try_from(match to {
                Skip(steps) => steps,
                Allow => to_answers,
                Deny => to_answers + 1,
                NotImplemented => to_answers + 2,
                NoSuchFamily => to_answers + 3,
            })
        };
        program.push(match *op {
            Op::Load(offset) => plain(BPF_LD | BPF_W | BPF_ABS, offset),
            Op::Jump(test, k, then, otherwise) => sock_filter {
                jt: distance(then)?,
                jf: distance(otherwise)?,
                ..plain(BPF_JMP | test, k)
            },
        });
    }
    program.extend(answers.map(|answer| plain(BPF_RET, answer)));
    Ok(program)
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    use super::*;
    use crate::sys::probe::Invalid;

    /// What the rules answer to a call whose arguments are all zero.
    fn answer(ops: &[Op], call: u32) -> To {
        let (mut at, mut loaded) = (0, 0);
        loop {
            at += 1;
            match ops[at - 1] {
                Op::Load(offset) => {
                    loaded = [call, ARCHITECTURE]
                        .get(offset as usize / 4)
                        .copied()
                        .unwrap_or(0)
                }
                Op::Jump(test, k, then, otherwise) => {
                    let holds = [
                        (BPF_JEQ, loaded == k),
                        (BPF_JGT, loaded > k),
                        (BPF_JSET, loaded & k != 0),
                    ]
                    .contains(&(test, true));
                    match if holds { then } else { otherwise } {
                        Skip(steps) => at += steps,
                        answer => return answer,
                    }
                }
            }
        }
    }

    #[test]
    fn exactly_the_listed_calls_are_denied() {
        for ops in [rules(false), rules(true)] {
            for call in 0..1000 {
                assert_eq!(
                    matches!(answer(&ops, call), Deny),
                    DENIED.contains(&call.into()),
                    "call {call}"
                );
                assert!(
                    call <= LAST_REVIEWED || matches!(answer(&ops, call), NotImplemented),
                    "call {call}"
                );
            }
        }
    }

    /// A kernel without x32 says ENOSYS too, so an earlier filter gives another answer, which ours must replace.
    #[test]
    fn the_number_ceiling_refuses_x32_calls() {
        let in_own_thread = std::thread::spawn(|| {
            let (rules, other) = (
                [(Invalid::X32.number(), Vec::new())].into(),
                SeccompAction::Errno(libc::EXDEV as u32),
            );
            let earlier = SeccompFilter::new(
                rules,
                SeccompAction::Allow,
                other,
                std::env::consts::ARCH.try_into().unwrap(),
            );
            seccompiler::apply_filter(&BpfProgram::try_from(earlier.unwrap()).unwrap()).unwrap();
            install(false).unwrap();
            Invalid::X32.make()
        });
        assert_eq!(in_own_thread.join().unwrap(), Err(Errno::ENOSYS));
    }
}
