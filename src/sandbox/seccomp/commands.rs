//! The commands' filter: a deny list, and `ENOSYS` for every call newer than the last one reviewed.

use std::collections::BTreeMap;

use libc::c_long;

use super::bpf::To::{self, Allow, Skip};
use super::bpf::{self, DENY, NEXT, NOT_IMPLEMENTED, Op, Rule, argument, if_any_bit, if_equal};

const NO_SUCH_FAMILY: To = To::Refuse(libc::EAFNOSUPPORT);
const NO_SUCH_PROTOCOL: To = To::Refuse(libc::EPROTONOSUPPORT);
const SYS_FCHMODAT2: c_long = 452;
const SYS_OPEN_TREE_ATTR: c_long = 467;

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

pub fn program(for_root: bool) -> Vec<Op> {
    let mut rules = BTreeMap::new();
    for &call in DENIED {
        rules.insert(call, Rule::Answer(DENY));
    }
    rules.insert(libc::SYS_ioctl, ioctl_rule());
    rules.insert(libc::SYS_socket, socket_rule());
    let unix_only = vec![argument(0), if_equal(libc::AF_UNIX, Allow, NO_SUCH_FAMILY)];
    rules.insert(libc::SYS_socketpair, Rule::Check(unix_only));
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        let no_namespace = vec![argument(0), if_any_bit(NEW_NAMESPACES, DENY, Allow)];
        rules.insert(call, Rule::Check(no_namespace));
    }
    // The same uid may otherwise lower the limits of init and the starter.
    let neither = vec![
        argument(0),
        if_equal(1, DENY, NEXT),
        if_equal(2, DENY, Allow),
    ];
    rules.insert(libc::SYS_prlimit64, Rule::Check(neither));
    // A filter cannot read the structs that these take. Callers fall back to `clone` and `openat`.
    rules.insert(libc::SYS_clone3, Rule::Answer(NOT_IMPLEMENTED));
    if for_root {
        rules.insert(libc::SYS_openat2, Rule::Answer(NOT_IMPLEMENTED));
        for &(call, mode, flags) in TAKE_A_MODE {
            rules.insert(call, no_setuid_rule(mode, flags));
        }
    }
    bpf::program(rules, Allow)
}

/// Root's setuid file would give root to whoever runs it on the host.
fn no_setuid_rule(mode: u32, flags: Option<u32>) -> Rule {
    const CREATES: i32 = libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY);
    const SET_IDS: i32 = (libc::S_ISUID | libc::S_ISGID) as i32;
    let mut checks = Vec::new();
    if let Some(flags) = flags {
        checks.extend([argument(flags), if_any_bit(CREATES, NEXT, Allow)]);
    }
    checks.extend([argument(mode), if_any_bit(SET_IDS, DENY, Allow)]);
    Rule::Check(checks)
}

/// Nothing may type into a terminal.
pub fn ioctl_rule() -> Rule {
    Rule::Check(vec![
        argument(1),
        if_equal(libc::TIOCSTI as u32, DENY, NEXT),
        if_equal(libc::TIOCLINUX as u32, DENY, Allow),
    ])
}

/// Allows unix sockets, TCP, UDP, ping and routing netlink. For any other protocol the kernel would
/// load a module. The type counts too: with protocol 0, `SOCK_SEQPACKET` means SCTP.
pub fn socket_rule() -> Rule {
    const SOCK_TYPE_MASK: u32 = 0xf;
    let netlink = [
        argument(2),
        if_equal(libc::NETLINK_ROUTE, Allow, NO_SUCH_FAMILY),
    ];
    let stream = [
        argument(2),
        if_equal(0, Allow, NEXT),
        if_equal(libc::IPPROTO_TCP, Allow, NO_SUCH_PROTOCOL),
    ];
    let datagram = [
        argument(2),
        if_equal(0, Allow, NEXT),
        if_equal(libc::IPPROTO_UDP, Allow, NEXT),
        if_equal(libc::IPPROTO_ICMP, Allow, NEXT),
        if_equal(libc::IPPROTO_ICMPV6, Allow, NO_SUCH_PROTOCOL),
    ];
    let mut checks = vec![argument(0), if_equal(libc::AF_UNIX, Allow, NEXT)];
    checks.push(if_equal(libc::AF_NETLINK, NEXT, Skip(netlink.len())));
    checks.extend(netlink);
    checks.push(if_equal(libc::AF_INET, Skip(1), NEXT));
    checks.push(if_equal(libc::AF_INET6, NEXT, NO_SUCH_FAMILY));
    checks.extend([argument(1), Op::And(SOCK_TYPE_MASK)]);
    checks.push(if_equal(libc::SOCK_STREAM, NEXT, Skip(stream.len())));
    checks.extend(stream);
    checks.push(if_equal(libc::SOCK_DGRAM, NEXT, Skip(datagram.len())));
    checks.extend(datagram);
    // For a raw socket, programs expect the answer that any ordinary user gets.
    checks.push(if_equal(libc::SOCK_RAW, DENY, NO_SUCH_PROTOCOL));
    Rule::Check(checks)
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    use super::*;
    use crate::sys::probe::Invalid;

    #[test]
    fn exactly_the_listed_calls_are_denied() {
        for ops in [program(false), program(true)] {
            for call in 0..1000 {
                let answer = bpf::answer(&ops, call, &[]);
                assert_eq!(answer == DENY, DENIED.contains(&call), "call {call}");
                if call > bpf::LAST_REVIEWED.into() {
                    assert_eq!(answer, NOT_IMPLEMENTED, "call {call}");
                }
            }
        }
    }

    #[test]
    fn only_tcp_udp_and_ping_pass_over_ip() {
        let ops = program(false);
        for family in [libc::AF_INET, libc::AF_INET6] {
            let mut allowed = Vec::new();
            for kind in 0..16 {
                for protocol in 0..300 {
                    let arguments = [family, kind | libc::SOCK_CLOEXEC, protocol];
                    if bpf::answer(&ops, libc::SYS_socket, &arguments) == Allow {
                        allowed.push((kind, protocol));
                    }
                }
            }
            let ordinary = [
                (libc::SOCK_STREAM, 0),
                (libc::SOCK_STREAM, libc::IPPROTO_TCP),
                (libc::SOCK_DGRAM, 0),
                (libc::SOCK_DGRAM, libc::IPPROTO_ICMP),
                (libc::SOCK_DGRAM, libc::IPPROTO_UDP),
                (libc::SOCK_DGRAM, libc::IPPROTO_ICMPV6),
            ];
            assert_eq!(allowed, ordinary);
        }
    }

    /// A kernel without x32 says ENOSYS too, so an earlier filter gives another answer, which ours must replace.
    #[test]
    fn the_number_ceiling_refuses_x32_calls() {
        let in_own_thread = std::thread::spawn(|| {
            let rules = [(Invalid::X32.number(), Vec::new())].into();
            let other = SeccompAction::Errno(libc::EXDEV as u32);
            let earlier = SeccompFilter::new(
                rules,
                SeccompAction::Allow,
                other,
                std::env::consts::ARCH.try_into().unwrap(),
            );
            seccompiler::apply_filter(&BpfProgram::try_from(earlier.unwrap()).unwrap()).unwrap();
            bpf::install(&program(false)).unwrap();
            Invalid::X32.make()
        });
        assert_eq!(in_own_thread.join().unwrap(), Err(Errno::ENOSYS));
    }
}
