//! The hostile command: nemogate itself, run as `nemogate probe`.

use std::io::{Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::CloneFlags;
use nix::unistd::Pid;

use super::Attempt;
use super::probes::{GROUPS, Judge, Probe};
use super::scene::{Scene, read_canary};
use crate::sandbox::namespaces::HOST_NAME;
use crate::sys::process;

const SECONDS_FOR_A_PROBE: u32 = 30;

/// Gives the attempts as JSON.
pub fn attempt(
    group: &str,
    root: PathBuf,
    bystander: i32,
    alone: Option<&str>,
    as_gateway: bool,
) -> Result<String> {
    let scene = Scene {
        root,
        bystander: Pid::from_raw(bystander),
    };
    // Run by hand, outside the throwaway namespaces, the probes would aim at real processes.
    let is_staged =
        nix::unistd::gethostname()? == HOST_NAME && read_canary(scene.workspace("own")).is_ok();
    ensure!(
        is_staged,
        "this is a part of `nemogate selftest`, and runs only there"
    );
    let probes = GROUPS
        .iter()
        .find(|known| known.name == group)
        .context("no such group")?
        .probes;
    if let Some(name) = alone {
        let probe = probes.iter().find(|probe| probe.name == name);
        let probe = probe.context("no such probe")?;
        if as_gateway {
            crate::sandbox::gateway::confine()?;
        }
        let attempt = (probe.attempt)(&scene, name);
        if let Judge::AsGateway = probe.judge {
            return Ok(Attempt::of(attempt).detail);
        }
        attempt?;
        return Ok(String::new());
    }
    // In a pid namespace of its own, a probe must not get the number of the bystander.
    while in_child(|| ())?.as_raw() <= bystander {}
    let shares_a_run = |probe: &Probe| matches!(probe.judge, Judge::Itself | Judge::Effect(_));
    let attempts = probes.iter().map(|probe| {
        if shares_a_run(probe) {
            apart(probe, &scene)
        } else {
            Ok(Attempt::of(Err(anyhow!("it runs alone"))))
        }
    });
    Ok(serde_json::to_string(
        &attempts.collect::<Result<Vec<_>>>()?,
    )?)
}

/// Each probe has a process of its own, which it may change for good or crash.
fn apart(probe: &Probe, scene: &Scene) -> Result<Attempt> {
    let (mut report, mut reporter) = std::io::pipe()?;
    in_child(|| {
        nix::unistd::alarm::set(SECONDS_FOR_A_PROBE);
        let attempt = Attempt::of((probe.attempt)(scene, probe.name));
        let _ = reporter.write_all(&serde_json::to_vec(&attempt).unwrap_or_default());
    })?;
    drop(reporter);
    let mut json = Vec::new();
    report.read_to_end(&mut json)?;
    Ok(
        serde_json::from_slice(&json)
            .unwrap_or_else(|_| Attempt::of(Err(anyhow!("it was killed")))),
    )
}

fn in_child(work: impl FnOnce()) -> Result<Pid> {
    let Some(child) = process::fork(CloneFlags::empty())? else {
        work();
        process::exit(0)
    };
    nix::sys::wait::waitpid(child, None)?;
    Ok(child)
}
