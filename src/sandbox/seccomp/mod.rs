//! The two system call filters: a deny list for commands, and an allow list for init.

mod bpf;
mod commands;
mod init;

use anyhow::Result;

/// Holds for the calling process and all that it starts.
pub fn install_for_commands(for_root: bool) -> Result<()> {
    bpf::install(&commands::program(for_root))
}

pub fn install_for_init() -> Result<()> {
    bpf::install(&init::program())
}
