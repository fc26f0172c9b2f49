//! Drives the real binary with a home, a workspace and state of the test's own.
#![allow(dead_code, reason = "each test program uses a part of this")]

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

/// CI names the release build, in which a panic aborts.
pub const NEMOGATE: &str = match option_env!("NEMOGATE_UNDER_TEST") {
    Some(program) => program,
    None => env!("CARGO_BIN_EXE_nemogate"),
};
pub const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";

pub struct Fixture {
    pub root: PathBuf,
    pub home: PathBuf,
    /// The current folder of every command.
    pub workspace: PathBuf,
    /// Never granted, unless a test does.
    pub outside: PathBuf,
}

impl Fixture {
    pub fn new() -> Self {
        let root = tempfile::Builder::new()
            .prefix("nemogate-test-")
            .tempdir()
            .unwrap()
            .keep()
            .canonicalize()
            .unwrap();
        let [home, workspace, outside] =
            ["home", "workspace", "outside"].map(|name| root.join(name));
        [&home, &workspace, &outside]
            .into_iter()
            .for_each(|folder| fs::create_dir(folder).unwrap());
        Self {
            root,
            home,
            workspace,
            outside,
        }
    }

    pub fn state(&self) -> PathBuf {
        self.home.join(".local/state/nemogate")
    }

    /// Any program, in the workspace, with nothing of the real environment.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("HOME", &self.home)
            .env("PATH", SYSTEM_PATH)
            .current_dir(&self.workspace)
            .stdin(Stdio::null());
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(NEMOGATE);
        command.args(arguments);
        command
    }

    pub fn nemogate(&self, arguments: &[&str]) -> Ran {
        run(&mut self.command(arguments))
    }

    /// `nemogate run FLAGS -- sh -c SCRIPT`, not yet started.
    pub fn sh_command(&self, flags: &[&str], script: &str) -> Command {
        self.command(&[&["run"], flags, &["--", "sh", "-c", script]].concat())
    }

    pub fn sh(&self, flags: &[&str], script: &str) -> Ran {
        run(&mut self.sh_command(flags, script))
    }

    /// Runs a script outside any sandbox. It must succeed.
    pub fn host_sh(&self, script: &str) -> String {
        run(self.program("sh").args(["-ec", script])).ok()
    }

    /// Starts a named sandbox that runs `script` and then waits until [`Running::finish`].
    pub fn start(&self, name: &str, flags: &[&str], script: &str) -> Running {
        let mut command = self.sh_command(
            &[&["--name", name], flags].concat(),
            &format!("{script}\ncat >/dev/null"),
        );
        let running = Running::spawn(command.stdin(Stdio::piped()));
        wait_until("the sandbox runs", || {
            self.nemogate(&["exec", name, "--", "true"]).code == 0
        });
        running
    }

    /// Writes a profile where no sandbox can, and gives its path.
    pub fn profile(&self, name: &str, toml: &str) -> String {
        text(&write(self.outside.join(format!("{name}.toml")), toml))
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = nemogate::state::files::remove_tree(&self.root);
    }
}

#[derive(Debug)]
pub struct Ran {
    /// 128 + N for signal N.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Ran {
    command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()))
        .into()
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self {
            code: nemogate::exit::of_status(output.status).into(),
            stdout,
            stderr,
        }
    }
}

impl Ran {
    /// It succeeded. Gives its output, trimmed.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.stdout.trim().into()
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// nemogate refused, and named this cause.
    #[track_caller]
    pub fn refused(self, cause: &str) {
        assert!(
            self.code == 125 && self.stderr.contains(cause),
            "expected a refusal with {cause:?}: {self:#?}"
        );
    }
}

/// A process that is killed if the test ends first.
pub struct Running(Option<Child>);

impl Running {
    pub fn spawn(command: &mut Command) -> Self {
        Self(Some(
            command
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        ))
    }

    pub fn child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    /// The process of this run's gateway, if it has one at present.
    pub fn gateway(&mut self) -> Option<nix::unistd::Pid> {
        let supervisor = self.child().id() as i32;
        let mut processes = nemogate::procfs::processes().into_iter();
        let gateway = processes.find(|process| {
            process.parent.as_raw() == supervisor
                && fs::read(format!("/proc/{}/cmdline", process.pid))
                    .is_ok_and(|arguments| arguments == b"nemogate\0gateway\0")
        });
        gateway.map(|process| process.pid)
    }

    /// Kills the gateway, and waits for the next one.
    pub fn crash_gateway(&mut self) {
        let first = self.gateway().unwrap();
        nix::sys::signal::kill(first, nix::sys::signal::SIGKILL).unwrap();
        wait_until("there is a new gateway", || {
            self.gateway().is_some_and(|next| next != first)
        });
    }

    pub fn signal(&mut self, signal: nix::sys::signal::Signal) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.child().id() as i32), signal)
            .unwrap();
    }

    /// Closes its input, and waits for it.
    pub fn finish(mut self) -> Ran {
        self.0.take().unwrap().wait_with_output().unwrap().into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            let _ = child.kill().and(child.wait());
        }
    }
}

/// The limit is only there to end a test that would hang.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Writes a file, and the folders above it.
pub fn write(path: impl Into<PathBuf>, content: impl AsRef<[u8]>) -> PathBuf {
    let path = path.into();
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, content).unwrap();
    path
}

pub fn write_script(path: impl Into<PathBuf>, body: &str) -> PathBuf {
    let path = write(path, format!("#!/bin/sh\n{body}\n"));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("cannot read {}: {error}", path.as_ref().display()))
}

pub fn text(path: &Path) -> String {
    path.to_str().unwrap().into()
}
