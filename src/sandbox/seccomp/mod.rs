//! The system call filters: a deny list for commands, and allow lists for init and the gateway.

mod bpf;
mod commands;
mod gateway;
mod init;

use anyhow::Result;

use bpf::{NOT_IMPLEMENTED, To};

/// In the tests a call that an allow list lacks must not go unnoticed. For users, a C library that
/// tries a newer call must be able to fall back.
const UNLISTED: To = if cfg!(debug_assertions) {
    To::Kill
} else {
    NOT_IMPLEMENTED
};

/// Holds for the calling process and all that it starts.
pub fn install_for_commands(for_root: bool) -> Result<()> {
    bpf::install(&commands::program(for_root))
}

pub fn install_for_init() -> Result<()> {
    bpf::install(&init::program())
}

pub fn install_for_gateway() -> Result<()> {
    bpf::install(&gateway::program(nix::unistd::getpid().as_raw()))
}
