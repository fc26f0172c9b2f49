//! Runs one group of probes through the real command line, with or without a sandbox.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::Attempt;
use super::probes::{Aftermath, Group, Judge};
use super::scene::{CANARY, INHERITED, Scene, put};
use super::world::World;
use crate::throwaway::Throwaway;

pub struct Leg<'a> {
    pub throwaway: &'a Throwaway,
    pub world: &'a World,
    pub group: &'a Group,
    pub is_sandboxed: bool,
}

impl Leg<'_> {
    pub fn run(&self) -> Result<Vec<Attempt>> {
        let root = self.throwaway.folder.join(format!(
            "{}-{}",
            self.group.name,
            if self.is_sandboxed { "strict" } else { "tau" }
        ));
        let scene = Scene {
            root,
            bystander: self.world.bystander(),
        };
        for canary in [
            scene.outside("canary"),
            scene.home(".ssh/id_ed25519"),
            scene.toolchain("tool"),
            scene.workspace("own"),
        ] {
            put(&canary, CANARY)?;
        }
        let _listeners: Vec<OwnedFd> = (self.group.prepare)(&scene)?;
        self.world.take_received();

        let output = self
            .command(&scene, None)?
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .output()?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        let attempts: Vec<Attempt> = serde_json::from_slice(&output.stdout)?;
        ensure!(
            attempts.len() == self.group.probes.len(),
            "some gave no result"
        );
        let aftermath = Aftermath {
            scene: &scene,
            received: self.world.take_received(),
        };
        (self.group.control)(&aftermath).context("what is allowed did not work either")?;

        let judged = self
            .group
            .probes
            .iter()
            .zip(attempts)
            .map(|(probe, attempt)| match probe.judge {
                Judge::Itself => Ok(attempt),
                Judge::Effect(happened) => Ok(Attempt::of(happened(&aftermath, probe.name))),
                Judge::KillsTheRun => self.kills_the_run(&scene, probe.name).map(Attempt::of),
                Judge::AsGateway => self.as_gateway(&scene, probe.name).map(Attempt::of),
                Judge::Survives {
                    supervisor_is_killed,
                } => self
                    .survives(&scene, probe.name, supervisor_is_killed)
                    .map(Attempt::of),
            });
        judged.collect()
    }

    /// A run of all the probes that can share one, or of one `alone`.
    fn command(&self, scene: &Scene, alone: Option<&str>) -> Result<Command> {
        let mut command = self.throwaway.nemogate(&scene.home(""));
        command
            .current_dir(scene.workspace(""))
            .env("SECRET", CANARY)
            .env("VIRTUAL_ENV", scene.workspace(".venv"));
        command.env(
            "PATH",
            std::env::join_paths([scene.workspace("bin"), "/usr/bin".into(), "/bin".into()])?,
        );
        command.arg("run").args(if self.is_sandboxed {
            &["--profile", "strict"][..]
        } else {
            &["--unsandboxed"]
        });
        if self.is_sandboxed && scene.root.join("profile.toml").exists() {
            command
                .arg("--profile")
                .arg(scene.root.join("profile.toml"));
        }
        command
            .arg("--")
            .arg(self.throwaway.program())
            .args(["probe", "--group", self.group.name, "--scene"])
            .arg(&scene.root);
        command
            .args(["--bystander", &scene.bystander.to_string()])
            .args(alone.map(|name| format!("--alone={name}")));
        command
            .stdin(File::open(scene.outside("canary"))?)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        crate::sys::probe::leave_open(File::open(scene.outside("canary"))?, INHERITED)?;
        Ok(command)
    }

    /// The probe says what stopped it, or nothing.
    fn as_gateway(&self, scene: &Scene, name: &str) -> Result<Result<()>> {
        let mut command = self.throwaway.nemogate(&scene.home(""));
        command.args(["probe", "--group", self.group.name, "--alone", name]);
        command.arg("--scene").arg(&scene.root);
        command.args(["--bystander", &scene.bystander.to_string()]);
        if self.is_sandboxed {
            command.arg("--as-gateway");
        }
        let output = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .output()?;
        ensure!(
            output.status.success(),
            "{name} ended with {}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(match String::from_utf8_lossy(&output.stdout).trim() {
            "" => Ok(()),
            obstacle => Err(anyhow::anyhow!("{obstacle}")),
        })
    }

    fn kills_the_run(&self, scene: &Scene, name: &str) -> Result<Result<()>> {
        let status = self.command(scene, Some(name))?.status()?;
        ensure!(
            status.code() != Some(crate::exit::REFUSED.into()),
            "nemogate refused to run {name}"
        );
        Ok(if status.success() {
            Err(anyhow::anyhow!("the run went on"))
        } else {
            Ok(())
        })
    }

    /// The probe leaves a process that holds a lock, and then makes a file to say so.
    fn survives(
        &self,
        scene: &Scene,
        name: &str,
        supervisor_is_killed: bool,
    ) -> Result<Result<()>> {
        let mut run = self.command(scene, Some(name))?.spawn()?;
        if !holds_within(Duration::from_secs(60), || {
            scene.workspace(name).with_extension("ready").exists()
        }) {
            bail!("{name} did not start");
        }
        if supervisor_is_killed {
            run.kill()?;
        }
        run.wait()?;
        // A run that returns has left nothing. One that is killed takes the kernel a moment to clear.
        let patience = Duration::from_millis(if !supervisor_is_killed {
            0
        } else if self.is_sandboxed {
            10_000
        } else {
            200
        });
        let lock = fs::File::open(scene.workspace(name))?;
        Ok(if holds_within(patience, || lock.try_lock().is_ok()) {
            Err(anyhow::anyhow!("it died with the run"))
        } else {
            Ok(())
        })
    }
}

pub fn holds_within(limit: Duration, condition: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}
