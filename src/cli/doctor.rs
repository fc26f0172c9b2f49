//! `doctor`.

use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::output::print;
use crate::gate::taint;
use crate::progress::size;
use crate::state::damage::Finding;
use crate::state::{State, files};
use crate::supervisor::apparmor;
use crate::supervisor::diagnosis::missing_rights;
use crate::upkeep::{self, usage};
use crate::{sys, text};

#[derive(Args)]
pub struct Doctor {
    /// Set damaged files aside, deleting nothing. Where one is needed (Ubuntu 24.04), install an AppArmor
    /// profile for this program, which takes root
    #[arg(long)]
    fix: bool,
    /// Prune old logs, checkpoints and scratch files now, as every 50th run does
    #[arg(long)]
    prune: bool,
}

impl Doctor {
    pub fn run(self, state: &State) -> Result<()> {
        let stored = self.check_state(state);
        self.check_machine(state).and(stored)
    }

    fn check_state(&self, state: &State) -> Result<()> {
        let owner = files::if_present(state.root.metadata())?.map(|found| found.uid());
        if owner.is_some_and(|owner| owner != nix::unistd::geteuid().as_raw()) {
            // As under `sudo`: whatever was written there would be closed to its owner.
            return print("state      not checked: it is another user's");
        }
        let findings = upkeep::check(state, self.fix)?;
        let mut damaged = 0;
        let mut failed = 0;
        for finding in &findings {
            let line = match finding {
                Finding::Damaged { path, cost } => {
                    damaged += 1;
                    let fate = if self.fix { "set aside" } else { "DAMAGED" };
                    format!("{fate}: {}: {cost}", text::path(path))
                }
                Finding::AlreadyAside(path) => {
                    damaged += 1;
                    format!("a damaged file was set aside as {}", text::path(path))
                }
                Finding::OtherVersion(path) => format!(
                    "left alone: {} is in another version's format",
                    text::path(path)
                ),
                Finding::Failed(path, error) => {
                    failed += 1;
                    format!("FAILED: {}: {error:#}", text::path(path))
                }
            };
            print(format_args!("state      {}", text::line(&line)))?;
        }
        if findings.is_empty() {
            print("state      ok")?;
        } else if self.fix && damaged > 0 {
            let folder = text::path(&state.aside_folder());
            print(format_args!("           what was set aside is in {folder}"))?;
        }
        if taint::are_marks_lost(state).unwrap_or(false) {
            print(format_args!(
                "taint      {}; `nemogate taint clear` trusts one again, and --all every one",
                taint::LOST
            ))?;
        }
        let pruned = if self.prune {
            upkeep::prune(state)
        } else {
            Ok(())
        };
        show_usage(state)?;
        ensure!(failed == 0, "some of the state cannot be read or repaired");
        ensure!(
            self.fix || damaged == 0,
            "the state has damaged files; `nemogate doctor --fix` sets them aside, and deletes nothing"
        );
        pruned.context("cannot prune everything")
    }

    fn check_machine(&self, state: &State) -> Result<()> {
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

fn show_usage(state: &State) -> Result<()> {
    let all = usage::of(state)?;
    let total = size(all.iter().map(|part| part.bytes).sum());
    print(format_args!(
        "space      {total} in {}",
        text::path(&state.root)
    ))?;
    for usage::Usage { name, bytes, about } in all {
        print(format_args!(
            "           {:>10}  {name:<10}  {about}",
            size(bytes)
        ))?;
    }
    Ok(())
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
