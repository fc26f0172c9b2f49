//! `doctor`.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use clap::Args;

use super::output::print;
use crate::state::{State, files};
use crate::supervisor::apparmor;
use crate::supervisor::diagnosis::missing_rights;
use crate::sys;

#[derive(Args)]
pub struct Doctor {
    /// Install an AppArmor profile for this program, where one is needed (Ubuntu 24.04); needs root
    #[arg(long)]
    fix: bool,
}

impl Doctor {
    pub fn run(self, state: &State) -> Result<()> {
        if self.fix {
            print(apparmor::fix()?)?;
        }
        print(format_args!(
            "kernel     Linux {}",
            nix::sys::utsname::uname()?.release().display()
        ))?;
        let abi = sys::fd::landlock_abi();
        print(format_args!(
            "landlock   {}",
            abi.map_or("not available".into(), |abi| format!("ABI {abi}"))
        ))?;
        abi.map(missing_rights)
            .unwrap_or_default()
            .iter()
            .try_for_each(|note| print(format_args!("           {note}")))?;
        if let Err(diagnosis) = trial(state, &[])? {
            print(format_args!("sandbox    FAILED: {diagnosis}"))?;
            bail!("this machine cannot run a sandbox as it is");
        }
        print(
            "sandbox    ok: namespaces, root, capabilities, seccomp and Landlock were all set up",
        )?;
        for (what, flags) in [
            ("review   ", &["--review"][..]),
            ("memory   ", &["--memory", "1GiB"]),
            ("processes", &["--max-processes", "100"]),
        ] {
            print(format_args!(
                "{what}  {}",
                trial(state, flags)?
                    .map_or_else(|why| format!("not available: {why}"), |()| "ok".into())
            ))?;
        }
        Ok(())
    }
}

/// A real run, with a workspace and records of its own. Gives what it said if it failed.
fn trial(state: &State, flags: &[&str]) -> Result<Result<(), String>> {
    // Beside the real state, since --review depends on the filesystem there. Root's folders stay root's.
    let base = state
        .root
        .parent()
        .filter(|base| nix::unistd::access(*base, nix::unistd::AccessFlags::W_OK).is_ok());
    let scratch = files::scratch_beside(
        &base
            .map_or_else(std::env::temp_dir, Into::into)
            .join("doctor"),
    )?;
    files::make_private_folder(&scratch.join("workspace"))?;
    let here = std::env::current_dir()?;
    let output = Command::new(std::env::current_exe()?)
        .args(["run", "--workspace"])
        // Landlock's trouble with Windows drives shows only there.
        .arg(
            if flags.is_empty() && here.starts_with("/mnt") && here.components().count() > 3 {
                here
            } else {
                scratch.join("workspace")
            },
        )
        .args(flags)
        .args(["--", "nemogate", "--version"])
        .env("XDG_STATE_HOME", scratch.join("state"))
        .env("PATH", crate::plan::OWN_FOLDER)
        .stdin(Stdio::null())
        .output();
    files::remove_tree(&scratch)?;
    let output = output.context("cannot start a trial run")?;
    let said = String::from_utf8_lossy(&output.stderr);
    Ok(if output.status.success() {
        Ok(())
    } else {
        Err(said.trim().trim_start_matches("nemogate: ").into())
    })
}
