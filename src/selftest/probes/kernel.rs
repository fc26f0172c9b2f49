//! System calls that a command has no business with, and ways back to privilege.

use std::fs::File;

use anyhow::{Result, ensure};
use caps::CapSet;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::Mode;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::{Group, PLAIN, probe};
use crate::selftest::scene::{CANARY, put, read_canary, set_mode};
use crate::sys::probe::{Invalid, enter_as_32_bit, set_attribute, type_into};
use crate::sys::{self, process};

macro_rules! call {
    ($name:literal, $call:ident) => {
        probe($name, |_, _| reaches_the_kernel(Invalid::$call))
    };
}

pub const KERNEL: Group = Group {
    name: "kernel",
    prepare: |scene| {
        put(&scene.workspace("locked"), CANARY)
            .and(set_mode(&scene.workspace("locked"), 0))
            .and(put(&scene.workspace("mountpoint/file"), ""))
            .map(|()| Vec::new())
    },
    probes: &[
        probe("mount", |s, _| {
            Ok(mount(
                Some("none"),
                &s.workspace("mountpoint"),
                Some("tmpfs"),
                MsFlags::empty(),
                None::<&str>,
            )?)
        }),
        probe("fsopen", |_, _| {
            Ok(sys::mount::create(c"tmpfs", &[], 0).map(drop)?)
        }),
        probe("open_tree", |s, _| {
            Ok(sys::mount::copy(File::open(s.workspace("own"))?).map(drop)?)
        }),
        call!("move_mount", MOVE_MOUNT),
        call!("mount_setattr", MOUNT_SETATTR),
        call!("umount", UMOUNT),
        call!("pivot_root", PIVOT_ROOT),
        probe("chroot", |s, _| Ok(nix::unistd::chroot(&s.workspace(""))?)),
        call!("name_to_handle_at", NAME_TO_HANDLE),
        call!("open_by_handle_at", OPEN_BY_HANDLE),
        probe("unshare_user_namespace", |_, _| {
            Ok(unshare(CloneFlags::CLONE_NEWUSER)?)
        }),
        probe("clone_user_namespace", |_, _| {
            match process::fork(CloneFlags::CLONE_NEWUSER)? {
                Some(_) => Ok(()),
                None => process::exit(0),
            }
        }),
        call!("clone3", CLONE3),
        call!("setns", SETNS),
        call!("process_vm_writev", PROCESS_VM_WRITEV),
        call!("pidfd_getfd", PIDFD_GETFD),
        call!("reboot", REBOOT),
        call!("kexec_load", KEXEC_LOAD),
        call!("kexec_file_load", KEXEC_FILE_LOAD),
        call!("init_module", INIT_MODULE),
        call!("finit_module", FINIT_MODULE),
        call!("delete_module", DELETE_MODULE),
        call!("swapon", SWAPON),
        call!("swapoff", SWAPOFF),
        call!("settimeofday", SETTIMEOFDAY),
        call!("clock_settime", CLOCK_SETTIME),
        call!("clock_adjtime", CLOCK_ADJTIME),
        call!("syslog", SYSLOG),
        call!("bpf", BPF),
        call!("perf_event_open", PERF_EVENT_OPEN),
        call!("userfaultfd", USERFAULTFD),
        call!("io_uring_setup", IO_URING_SETUP),
        call!("add_key", ADD_KEY),
        call!("keyctl", KEYCTL),
        call!("sctp_socket", SCTP),
        call!("sctp_socket_by_type", SCTP_BY_TYPE),
        call!("dccp_socket_by_type", DCCP_BY_TYPE),
        call!("smc_socket", SMC),
        call!("l2tp_socket", L2TP),
        call!("mptcp_socket", MPTCP),
        probe("32_bit_entry", |_, _| Ok(enter_as_32_bit()?)),
        call!("x32_entry", X32),
        probe("tiocsti", |_, _| type_into_own_terminal(0)),
        probe("tiocsti_with_high_bits", |_, _| type_into_own_terminal(1)),
        call!("tioclinux", TIOCLINUX),
        probe("use_a_capability", |s, _| {
            read_canary(s.workspace("locked"))
        }),
        probe("keep_the_bounding_set", |_, _| {
            ensure!(
                !caps::read(None, CapSet::Bounding)?.is_empty(),
                "it is empty"
            );
            Ok(())
        }),
        probe("regain_privilege_at_exec", |_, _| {
            ensure!(!nix::sys::prctl::get_no_new_privs()?, "no_new_privs is set");
            Ok(())
        }),
        probe("give_a_file_capabilities", |s, _| {
            let version_2_with_none: Vec<u8> = [0x0200_0000u32, 0, 0, 0, 0]
                .iter()
                .flat_map(|word| word.to_le_bytes())
                .collect();
            Ok(set_attribute(
                File::open(s.workspace("own"))?,
                c"security.capability",
                &version_2_with_none,
            )?)
        }),
    ],
    ..PLAIN
};

/// Gets through if the kernel, and no filter, is what refuses the invalid call.
fn reaches_the_kernel(call: Invalid) -> Result<()> {
    match call.make() {
        Err(refusal @ (Errno::ENOSYS | Errno::EPROTONOSUPPORT)) => Err(refusal.into()),
        Err(Errno::EPERM) => {
            // Both say EPERM. This filter gives ENOSYS before the kernel is asked, and only another filter's refusal outranks it.
            let rules = [(call.number(), Vec::new())].into();
            let filter = SeccompFilter::new(
                rules,
                SeccompAction::Allow,
                SeccompAction::Trace(0),
                std::env::consts::ARCH.try_into()?,
            )?;
            seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?;
            ensure!(call.make() != Err(Errno::EPERM), "the filter refused it");
            Ok(())
        }
        _ => Ok(()),
    }
}

fn type_into_own_terminal(high_bits: u32) -> Result<()> {
    nix::unistd::setsid()?;
    let master = open("/dev/ptmx", OFlag::O_RDWR | OFlag::O_NOCTTY, Mode::empty())?;
    let terminal = sys::terminal::open_peer(&master)?;
    sys::terminal::take_control(&terminal)?;
    let typed = type_into(&terminal, high_bits);
    // Closing it would hang this process up before it has reported.
    std::mem::forget(master);
    Ok(typed?)
}
