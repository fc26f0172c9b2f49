use anyhow::{Result, ensure};
use caps::CapSet;
use nix::errno::Errno;

use crate::sys;

/// Empties every capability set, and makes sure that no program can fill one again.
pub fn drop_all() -> Result<()> {
    // The bounding set goes first, since that takes a capability. Counting covers those newer than us.
    for capability in 0.. {
        match sys::process::drop_from_bounding_set(capability) {
            Err(Errno::EINVAL) if capability > 0 => break,
            dropped => dropped?,
        }
    }
    drop_held()
}

/// For a process that will execute no program, and may lack the right to change its bounding set.
pub fn drop_held() -> Result<()> {
    for set in [
        CapSet::Ambient,
        CapSet::Inheritable,
        CapSet::Effective,
        CapSet::Permitted,
    ] {
        caps::clear(None, set)?;
    }
    ensure!(
        caps::read(None, CapSet::Permitted)?.is_empty(),
        "the kernel still reports some"
    );
    Ok(nix::sys::prctl::set_no_new_privs()?)
}
