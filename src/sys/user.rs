//! Who this process is.

use nix::unistd::{Uid, geteuid};

/// Whether this process is the machine's own root, whatever a user namespace calls it.
pub fn is_machine_root() -> bool {
    owns_proc(geteuid())
}

/// Whether this process owns the system's files: the machine's, or a container's.
pub fn acts_as_root() -> bool {
    let uid = geteuid();
    uid.is_root() || owns_proc(uid)
}

fn owns_proc(uid: Uid) -> bool {
    nix::sys::stat::stat("/proc").is_ok_and(|proc| proc.st_uid == uid.as_raw())
}
