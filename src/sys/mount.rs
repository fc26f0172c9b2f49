//! The mount API that works on descriptors, so that no path is looked up twice.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::NixPath;
use nix::errno::Errno;

use super::new_descriptor;

pub const READ_ONLY: u64 = 0x1;
pub const NO_SETUID: u64 = 0x2;
pub const NO_DEVICES: u64 = 0x4;
pub const NO_EXEC: u64 = 0x8;
const ID_MAPPED: u64 = 0x10_0000;
const RECURSIVE: libc::c_int = 0x8000;

const CLOSE_ON_EXEC: u32 = 1;

/// A new filesystem, attached nowhere yet. An option with an empty value is a flag.
pub fn create(kind: &CStr, options: &[(&CStr, &str)], attributes: u64) -> nix::Result<OwnedFd> {
    const CREATE: u32 = 6;
    // SAFETY: `kind` is a C string, and the call returns a new descriptor.
    let context = unsafe {
        new_descriptor(libc::syscall(
            libc::SYS_fsopen,
            kind.as_ptr(),
            CLOSE_ON_EXEC,
        ))?
    };
    configure(&context, options, CREATE)?;
    // SAFETY: takes no pointer, and returns a new descriptor.
    unsafe {
        new_descriptor(libc::syscall(
            libc::SYS_fsmount,
            context.as_raw_fd(),
            CLOSE_ON_EXEC,
            attributes,
        ))
    }
}

pub fn reconfigure(mount: impl AsFd, options: &[(&CStr, &str)]) -> nix::Result<()> {
    const BY_DESCRIPTOR: u32 = 0x8;
    const RECONFIGURE: u32 = 7;
    let mount = mount.as_fd().as_raw_fd();
    // SAFETY: the path is a C string, and the call returns a new descriptor.
    let context = unsafe {
        new_descriptor(libc::syscall(
            libc::SYS_fspick,
            mount,
            c"".as_ptr(),
            CLOSE_ON_EXEC | BY_DESCRIPTOR,
        ))?
    };
    configure(&context, options, RECONFIGURE)
}

fn configure(context: &OwnedFd, options: &[(&CStr, &str)], last_command: u32) -> nix::Result<()> {
    const SET_FLAG: u32 = 0;
    const SET_STRING: u32 = 1;
    let call = |command: u32, key: Option<&CStr>, value: Option<&CStr>| {
        let pointer = |text: Option<&CStr>| text.map_or(std::ptr::null(), CStr::as_ptr);
        // SAFETY: each pointer is null or a C string that outlives the call.
        Errno::result(unsafe {
            libc::syscall(
                libc::SYS_fsconfig,
                context.as_raw_fd(),
                command,
                pointer(key),
                pointer(value),
                0,
            )
        })
    };
    for &(key, value) in options {
        match value {
            "" => call(SET_FLAG, Some(key), None)?,
            _ => call(
                SET_STRING,
                Some(key),
                Some(&CString::new(value).map_err(|_| Errno::EINVAL)?),
            )?,
        };
    }
    call(last_command, None, None).map(drop)
}

/// A detached copy of a file or folder, with the mounts under it.
pub fn copy(source: impl AsFd) -> nix::Result<OwnedFd> {
    const CLONE: libc::c_int = 1;
    let flags = CLONE | libc::O_CLOEXEC | libc::AT_EMPTY_PATH | RECURSIVE;
    // SAFETY: the path is a C string, and the call returns a new descriptor.
    unsafe {
        new_descriptor(libc::syscall(
            libc::SYS_open_tree,
            source.as_fd().as_raw_fd(),
            c"".as_ptr(),
            flags,
        ))
    }
}

/// Adds attributes to a mount, and with `recursive` to those under it. It also stops mount events
/// from spreading to or from them. With `id_map`, owners are seen through that user namespace.
pub fn restrict(
    mount: impl AsFd,
    attributes: u64,
    recursive: bool,
    id_map: Option<BorrowedFd>,
) -> nix::Result<()> {
    #[repr(C)]
    struct MountAttr {
        attr_set: u64,
        attr_clr: u64,
        propagation: u64,
        userns_fd: u64,
    }
    let mut mount_attr = MountAttr {
        attr_set: attributes,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE as _,
        userns_fd: 0,
    };
    if let Some(namespace) = id_map {
        mount_attr.attr_set |= ID_MAPPED;
        mount_attr.userns_fd = namespace.as_raw_fd() as u64;
    }
    let flags = libc::AT_EMPTY_PATH | if recursive { RECURSIVE } else { 0 };
    // SAFETY: `mount_attr` has the layout of the kernel's struct, and its size goes with it.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_fd().as_raw_fd(),
            c"".as_ptr(),
            flags,
            &mount_attr,
            size_of_val(&mount_attr),
        )
    })
    .map(drop)
}

pub fn attach(mount: impl AsFd, target: impl AsFd) -> nix::Result<()> {
    const BOTH_BY_DESCRIPTOR: u32 = 0x4 | 0x40;
    let from = mount.as_fd().as_raw_fd();
    let to = target.as_fd().as_raw_fd();
    // SAFETY: both paths are C strings.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_move_mount,
            from,
            c"".as_ptr(),
            to,
            c"".as_ptr(),
            BOTH_BY_DESCRIPTOR,
        )
    })
    .map(drop)
}

/// Whether something is mounted right at this path. A link there is not followed.
pub fn is_mounted_on(path: &Path) -> nix::Result<bool> {
    const ATTRIBUTES: usize = 1;
    const MOUNT_ROOT: u64 = 0x2000;
    Ok(statx(path, libc::AT_SYMLINK_NOFOLLOW, 0)?[ATTRIBUTES] & MOUNT_ROOT != 0)
}

/// Whether a file can be renamed from the one folder into the other.
pub fn are_on_one_mount(one: &Path, other: &Path) -> nix::Result<bool> {
    const WITH_MOUNT_ID: u32 = 0x1000;
    const MOUNT_ID: usize = 18;
    const DEVICE: usize = 17;
    let identify =
        |path| statx(path, 0, WITH_MOUNT_ID).map(|found| (found[MOUNT_ID], found[DEVICE]));
    Ok(identify(one)? == identify(other)?)
}

/// The kernel's `struct statx`, in words of eight bytes.
fn statx(path: &Path, flags: libc::c_int, mask: u32) -> nix::Result<[u64; 32]> {
    let mut statx = [0u64; 32];
    // SAFETY: the path is a C string, and `statx` has the 256 bytes of the kernel's struct.
    Errno::result(path.with_nix_path(|path| unsafe {
        libc::syscall(
            libc::SYS_statx,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            mask,
            &mut statx,
        )
    })?)?;
    Ok(statx)
}
