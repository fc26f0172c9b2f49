//! Init's filter. Init keeps its capabilities to repair covers, and works on paths that commands
//! control. If one of them took it over, it could still run no program, make no process or
//! filesystem, enter no namespace and trace nothing.

use std::collections::BTreeMap;

use libc::c_long;

use super::UNLISTED;
use super::bpf::To::Allow;
use super::bpf::{self, DENY, Op, Rule, argument, if_any_bit};
use super::commands::{ioctl_rule, socket_rule};

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // The loop, and its channels.
    libc::SYS_ppoll, libc::SYS_signalfd4, libc::SYS_read, libc::SYS_write, libc::SYS_recvmsg, libc::SYS_sendmsg,
    libc::SYS_shutdown, libc::SYS_close, libc::SYS_fcntl,
    // Commands.
    libc::SYS_wait4, libc::SYS_kill, libc::SYS_sched_yield,
    // Terminals, `/proc` and the paths of covers.
    libc::SYS_openat, libc::SYS_openat2, libc::SYS_fstat, libc::SYS_newfstatat, libc::SYS_statx, libc::SYS_lseek,
    libc::SYS_getdents64, libc::SYS_prlimit64,
    #[cfg(target_arch = "x86_64")] libc::SYS_open,
    #[cfg(target_arch = "x86_64")] libc::SYS_stat,
    // Covers.
    libc::SYS_open_tree, libc::SYS_mount_setattr, libc::SYS_move_mount, libc::SYS_umount2,
    // The gateway's sockets.
    libc::SYS_setsockopt, libc::SYS_bind, libc::SYS_listen,
    // The C library and Rust's own.
    libc::SYS_brk, libc::SYS_mremap, libc::SYS_munmap, libc::SYS_madvise, libc::SYS_futex, libc::SYS_getrandom,
    libc::SYS_clock_gettime, libc::SYS_rt_sigprocmask, libc::SYS_rt_sigreturn, libc::SYS_restart_syscall,
    libc::SYS_exit_group,
];

pub fn program() -> Vec<Op> {
    let mut rules = BTreeMap::new();
    for &call in ALLOWED {
        rules.insert(call, Rule::Answer(Allow));
    }
    let no_new_code = vec![argument(2), if_any_bit(libc::PROT_EXEC, DENY, Allow)];
    rules.insert(libc::SYS_mmap, Rule::Check(no_new_code));
    // Init holds the operator's terminal for a moment, to copy its modes.
    rules.insert(libc::SYS_ioctl, ioctl_rule());
    rules.insert(libc::SYS_socket, socket_rule());
    bpf::program(rules, UNLISTED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn init_can_start_no_program_and_enter_no_namespace() {
        let ops = program();
        for call in [
            libc::SYS_execve,
            libc::SYS_execveat,
            libc::SYS_clone,
            libc::SYS_clone3,
            libc::SYS_setns,
            libc::SYS_unshare,
            libc::SYS_mount,
            libc::SYS_fsopen,
            libc::SYS_ptrace,
            libc::SYS_mprotect,
            libc::SYS_connect,
        ] {
            assert_eq!(bpf::answer(&ops, call, &[]), UNLISTED, "call {call}");
        }
        let executable = [0, 4096, libc::PROT_EXEC];
        assert_eq!(bpf::answer(&ops, libc::SYS_mmap, &executable), DENY);
        assert!(
            ALLOWED
                .iter()
                .all(|call| bpf::answer(&ops, *call, &[]) == Allow)
        );
    }
}
