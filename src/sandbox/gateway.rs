//! The gateway's own confinement. It keeps the host's network and the descriptors that it has.

use anyhow::Result;
use nix::sys::signal::Signal;

use super::{landlock, privileges, seccomp};

/// Holds for the calling thread and those that it starts, so call it while there is only one.
pub fn confine() -> Result<()> {
    privileges::drop_held()?;
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    landlock::deny_everything()?;
    seccomp::install_for_gateway()
}
