//! The gateway's filter. If a request took the gateway over, it could still open no file, run no
//! program, make no process, signal no other, listen nowhere and reach no unix socket.

use std::collections::BTreeMap;

use libc::c_long;

use super::UNLISTED;
use super::bpf::To::Allow;
use super::bpf::{self, DENY, NEXT, NOT_IMPLEMENTED, Op, Rule, argument, if_any_bit, if_equal};

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // The event loop.
    libc::SYS_epoll_ctl, libc::SYS_epoll_pwait, libc::SYS_ppoll,
    #[cfg(target_arch = "x86_64")] libc::SYS_epoll_wait,
    // Sockets, and the pipes that bulk goes through.
    libc::SYS_accept4, libc::SYS_connect, libc::SYS_shutdown, libc::SYS_close, libc::SYS_getsockopt, libc::SYS_setsockopt,
    libc::SYS_getsockname, libc::SYS_getpeername, libc::SYS_read, libc::SYS_readv, libc::SYS_write, libc::SYS_writev,
    libc::SYS_recvfrom, libc::SYS_sendto, libc::SYS_recvmsg, libc::SYS_sendmsg, libc::SYS_pipe2, libc::SYS_splice,
    // Threads.
    libc::SYS_set_robust_list, libc::SYS_rseq, libc::SYS_sigaltstack, libc::SYS_sched_getaffinity, libc::SYS_sched_yield,
    libc::SYS_gettid, libc::SYS_getpid, libc::SYS_futex, libc::SYS_exit,
    // The C library and Rust's own.
    libc::SYS_brk, libc::SYS_mremap, libc::SYS_munmap, libc::SYS_madvise, libc::SYS_getrandom, libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep, libc::SYS_rt_sigaction, libc::SYS_rt_sigprocmask, libc::SYS_rt_sigreturn,
    libc::SYS_restart_syscall, libc::SYS_exit_group,
];

/// The C library looks for some files and does without them, and `selftest` tries the rest.
const REFUSED: &[c_long] = &[
    libc::SYS_openat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_open,
    libc::SYS_execve,
    libc::SYS_kill,
];

fn argument_is_one_of(index: u32, values: &[i32]) -> Rule {
    let mut checks = vec![argument(index)];
    for (position, &value) in values.iter().enumerate() {
        let is_last = position + 1 == values.len();
        checks.push(if_equal(value, Allow, if is_last { DENY } else { NEXT }));
    }
    Rule::Check(checks)
}

fn only_tcp() -> Rule {
    const SOCK_TYPE_MASK: u32 = 0xf;
    Rule::Check(vec![
        argument(0),
        if_equal(libc::AF_INET, bpf::To::Skip(1), NEXT),
        if_equal(libc::AF_INET6, NEXT, DENY),
        argument(1),
        Op::And(SOCK_TYPE_MASK),
        if_equal(libc::SOCK_STREAM, NEXT, DENY),
        argument(2),
        if_equal(0, Allow, DENY),
    ])
}

pub fn program(own_pid: i32) -> Vec<Op> {
    let mut rules = BTreeMap::new();
    for &call in ALLOWED {
        rules.insert(call, Rule::Answer(Allow));
    }
    for &call in REFUSED {
        rules.insert(call, Rule::Answer(DENY));
    }
    for call in [libc::SYS_mmap, libc::SYS_mprotect] {
        let no_new_code = vec![argument(2), if_any_bit(libc::PROT_EXEC, DENY, Allow)];
        rules.insert(call, Rule::Check(no_new_code));
    }
    // A filter cannot read the flags of `clone3`, and the C library falls back.
    rules.insert(libc::SYS_clone3, Rule::Answer(NOT_IMPLEMENTED));
    let only_threads = vec![argument(0), if_any_bit(libc::CLONE_THREAD, Allow, DENY)];
    rules.insert(libc::SYS_clone, Rule::Check(only_threads));
    rules.insert(libc::SYS_socket, only_tcp());
    // Other commands could have the kernel signal another process.
    let plain = [
        libc::F_GETFD,
        libc::F_GETFL,
        libc::F_SETFL,
        libc::F_SETPIPE_SZ,
    ];
    rules.insert(libc::SYS_fcntl, argument_is_one_of(1, &plain));
    let non_blocking = [libc::FIONBIO as i32];
    rules.insert(libc::SYS_ioctl, argument_is_one_of(1, &non_blocking));
    rules.insert(libc::SYS_prctl, argument_is_one_of(0, &[libc::PR_SET_NAME]));
    // For `abort`.
    rules.insert(libc::SYS_tgkill, argument_is_one_of(0, &[own_pid]));
    bpf::program(rules, UNLISTED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gateway_can_dial_tcp_and_start_threads_and_little_else() {
        let ops = program(77);
        let is_allowed = |call, arguments: &[i32]| bpf::answer(&ops, call, arguments) == Allow;
        let tcp = libc::SOCK_STREAM | libc::SOCK_NONBLOCK;
        assert!(is_allowed(libc::SYS_socket, &[libc::AF_INET6, tcp]));
        assert!(is_allowed(libc::SYS_clone, &[libc::CLONE_THREAD]));
        assert!(is_allowed(libc::SYS_tgkill, &[77]));
        for (call, arguments) in [
            (libc::SYS_socket, &[libc::AF_UNIX, tcp][..]),
            (libc::SYS_socket, &[libc::AF_INET, libc::SOCK_DGRAM]),
            (libc::SYS_socket, &[libc::AF_INET, tcp, libc::IPPROTO_SCTP]),
            (libc::SYS_clone, &[libc::SIGCHLD]),
            (libc::SYS_tgkill, &[1]),
            (libc::SYS_fcntl, &[3, libc::F_SETOWN]),
            (libc::SYS_mprotect, &[0, 4096, libc::PROT_EXEC]),
            (libc::SYS_openat2, &[]),
            (libc::SYS_execveat, &[]),
            (libc::SYS_bind, &[]),
            (libc::SYS_listen, &[]),
            (libc::SYS_ptrace, &[]),
            (libc::SYS_process_vm_readv, &[]),
            (libc::SYS_io_uring_setup, &[]),
        ] {
            assert!(!is_allowed(call, arguments), "call {call} {arguments:?}");
        }
    }
}
