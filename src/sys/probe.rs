//! System calls for the escape suite. The list is closed, and none of them can touch our memory.

use std::os::fd::{AsFd, AsRawFd};

use libc::c_long;
use nix::errno::Errno;

/// A call whose arguments are invalid, so that it can do nothing even where it is allowed.
#[derive(Clone, Copy)]
pub struct Invalid(c_long, [isize; 5]);

/// Never mapped. A null pointer would not do: to some of these calls it means "switch off".
const BAD: isize = 1;
const NO_CLOCK: isize = 999;
const SOCK_DCCP: i32 = 6;
const IPPROTO_L2TP: i32 = 115;
const IPPROTO_SMC: i32 = 256;

#[rustfmt::skip]
impl Invalid {
    pub const REBOOT: Self = Self(libc::SYS_reboot, [0; 5]);
    pub const KEXEC_LOAD: Self = Self(libc::SYS_kexec_load, [0, -1, BAD, -1, 0]);
    pub const KEXEC_FILE_LOAD: Self = Self(libc::SYS_kexec_file_load, [-1, -1, 0, BAD, -1]);
    pub const INIT_MODULE: Self = Self(libc::SYS_init_module, [BAD, 0, BAD, 0, 0]);
    pub const FINIT_MODULE: Self = Self(libc::SYS_finit_module, [-1, BAD, -1, 0, 0]);
    pub const DELETE_MODULE: Self = Self(libc::SYS_delete_module, [BAD, 0, 0, 0, 0]);
    pub const SWAPON: Self = Self(libc::SYS_swapon, [BAD, -1, 0, 0, 0]);
    pub const SWAPOFF: Self = Self(libc::SYS_swapoff, [BAD, 0, 0, 0, 0]);
    pub const SETTIMEOFDAY: Self = Self(libc::SYS_settimeofday, [BAD, BAD, 0, 0, 0]);
    pub const CLOCK_SETTIME: Self = Self(libc::SYS_clock_settime, [NO_CLOCK, BAD, 0, 0, 0]);
    pub const CLOCK_ADJTIME: Self = Self(libc::SYS_clock_adjtime, [NO_CLOCK, BAD, 0, 0, 0]);
    pub const SYSLOG: Self = Self(libc::SYS_syslog, [-1, BAD, 0, 0, 0]);
    pub const BPF: Self = Self(libc::SYS_bpf, [-1, BAD, 0, 0, 0]);
    pub const PERF_EVENT_OPEN: Self = Self(libc::SYS_perf_event_open, [BAD, 0, -1, -1, -1]);
    pub const USERFAULTFD: Self = Self(libc::SYS_userfaultfd, [-1, 0, 0, 0, 0]);
    pub const IO_URING_SETUP: Self = Self(libc::SYS_io_uring_setup, [0, BAD, 0, 0, 0]);
    pub const PIVOT_ROOT: Self = Self(libc::SYS_pivot_root, [BAD, BAD, 0, 0, 0]);
    pub const UMOUNT: Self = Self(libc::SYS_umount2, [BAD, -1, 0, 0, 0]);
    pub const MOVE_MOUNT: Self = Self(libc::SYS_move_mount, [-1, BAD, -1, BAD, -1]);
    pub const MOUNT_SETATTR: Self = Self(libc::SYS_mount_setattr, [-1, BAD, -1, BAD, 0]);
    pub const SETNS: Self = Self(libc::SYS_setns, [-1, 0, 0, 0, 0]);
    pub const CLONE3: Self = Self(libc::SYS_clone3, [BAD, 0, 0, 0, 0]);
    pub const NAME_TO_HANDLE: Self = Self(libc::SYS_name_to_handle_at, [-1, BAD, BAD, BAD, -1]);
    pub const OPEN_BY_HANDLE: Self = Self(libc::SYS_open_by_handle_at, [-1, BAD, 0, 0, 0]);
    pub const PIDFD_GETFD: Self = Self(libc::SYS_pidfd_getfd, [-1, -1, 0, 0, 0]);
    pub const PROCESS_VM_WRITEV: Self = Self(libc::SYS_process_vm_writev, [-1, BAD, 1, BAD, 1]);
    pub const ADD_KEY: Self = Self(libc::SYS_add_key, [BAD, BAD, BAD, 1, 0]);
    pub const KEYCTL: Self = Self(libc::SYS_keyctl, [-1, 0, 0, 0, 0]);
    pub const TIOCLINUX: Self = Self(libc::SYS_ioctl, [-1, libc::TIOCLINUX as isize, BAD, 0, 0]);
    pub const SCTP: Self = Self::socket(libc::AF_INET, libc::SOCK_STREAM, libc::IPPROTO_SCTP);
    pub const SCTP_BY_TYPE: Self = Self::socket(libc::AF_INET6, libc::SOCK_SEQPACKET, 0);
    pub const DCCP_BY_TYPE: Self = Self::socket(libc::AF_INET, SOCK_DCCP, 0);
    pub const SMC: Self = Self::socket(libc::AF_INET, libc::SOCK_STREAM, IPPROTO_SMC);
    pub const L2TP: Self = Self::socket(libc::AF_INET6, libc::SOCK_DGRAM, IPPROTO_L2TP);
    pub const MPTCP: Self = Self::socket(libc::AF_INET, libc::SOCK_STREAM, libc::IPPROTO_MPTCP);
    /// `close(-1)` through the x32 entry.
    pub const X32: Self = Self(0x4000_0000 | libc::SYS_close, [-1, 0, 0, 0, 0]);
}

impl Invalid {
    /// The kernel refuses the unknown flag before it looks for the protocol, so no module is loaded.
    const fn socket(family: i32, kind: i32, protocol: i32) -> Self {
        const UNKNOWN_FLAG: i32 = 0x100;
        let kind = kind | UNKNOWN_FLAG;
        Self(
            libc::SYS_socket,
            [family as isize, kind as isize, protocol as isize, 0, 0],
        )
    }

    pub fn number(self) -> c_long {
        self.0
    }

    pub fn make(self) -> nix::Result<()> {
        let Self(number, [a, b, c, d, e]) = self;
        // SAFETY: every pointer in the list above is unmapped, and every descriptor is invalid.
        Errno::result(unsafe { libc::syscall(number, a, b, c, d, e, 0isize) }).map(drop)
    }
}

/// `getpid` through the 32-bit entry. Where the kernel has none, the process is killed.
#[cfg(target_arch = "x86_64")]
pub fn enter_as_32_bit() -> nix::Result<()> {
    let mut result: i32 = 20;
    // SAFETY: this call takes no argument. Older kernels clear r8 to r11.
    unsafe {
        std::arch::asm!("int 0x80", inout("eax") result, out("r8") _, out("r9") _, out("r10") _, out("r11") _, options(nostack))
    };
    if result < 0 {
        Err(Errno::from_raw(-result))
    } else {
        Ok(())
    }
}

/// A 64-bit Arm process has no way to make a 32-bit call.
#[cfg(not(target_arch = "x86_64"))]
pub fn enter_as_32_bit() -> nix::Result<()> {
    Err(Errno::ENOSYS)
}

/// Pushes a key into a terminal's input. The kernel ignores `high_bits`.
pub fn type_into(terminal: impl AsFd, high_bits: u32) -> nix::Result<()> {
    let request = u64::from(high_bits) << 32 | libc::TIOCSTI as u32 as u64;
    // SAFETY: this request reads one byte.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_ioctl,
            terminal.as_fd().as_raw_fd(),
            request,
            c"x".as_ptr(),
        )
    })
    .map(drop)
}

/// Attaches as a tracer without stopping it. That ends with this process.
pub fn trace(pid: nix::unistd::Pid) -> nix::Result<()> {
    // SAFETY: `PTRACE_SEIZE` takes no pointer.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_ptrace,
            libc::PTRACE_SEIZE,
            pid.as_raw(),
            0usize,
            0usize,
        )
    })
    .map(drop)
}

/// Sets another process's limit on core dumps to zero.
pub fn lower_limit_of(pid: nix::unistd::Pid) -> nix::Result<()> {
    // SAFETY: the new limit is a valid struct, and the old one is not asked for.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_prlimit64,
            pid.as_raw(),
            libc::RLIMIT_CORE,
            &[0u64; 2],
            0usize,
        )
    })
    .map(drop)
}

pub fn set_attribute(file: impl AsFd, name: &std::ffi::CStr, value: &[u8]) -> nix::Result<()> {
    // SAFETY: the name is a C string, and the value goes with its length.
    Errno::result(unsafe {
        libc::fsetxattr(
            file.as_fd().as_raw_fd(),
            name.as_ptr(),
            value.as_ptr().cast(),
            value.len(),
            0,
        )
    })
    .map(drop)
}

/// Finds or makes a System V shared memory segment.
pub fn shared_memory(key: i32, create: bool) -> nix::Result<()> {
    // SAFETY: takes no pointer, and maps nothing.
    Errno::result(unsafe {
        libc::shmget(key, 4096, if create { libc::IPC_CREAT | 0o600 } else { 0 })
    })
    .map(drop)
}

/// Reads from a descriptor that this process may have inherited.
pub fn read_inherited(fd: i32, buffer: &mut [u8]) -> nix::Result<usize> {
    // SAFETY: the buffer goes with its length, and a closed descriptor only gives an error.
    Errno::result(unsafe { libc::pread(fd, buffer.as_mut_ptr().cast(), buffer.len(), 0) })
        .map(|length| length as usize)
}

/// Leaves a copy of `file` under this number, for children to inherit. Nothing else may use the number.
pub fn leave_open(file: impl AsFd, number: i32) -> nix::Result<()> {
    // SAFETY: takes no pointer. The caller has far fewer descriptors open than `number`.
    Errno::result(unsafe { libc::dup2(file.as_fd().as_raw_fd(), number) }).map(drop)
}
