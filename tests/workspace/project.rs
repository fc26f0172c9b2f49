//! A project at `~/work/app`, worked on by shell scripts inside and outside a sandbox named `t`.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::common::{self, Fixture, Ran, Running, run};

/// For `printf`. The program that it names does not exist.
pub const EVIL_CONFIG: &str = r"[core]\n\tfsmonitor = ./no-such-program\n";
/// Fixed dates make commits comparable.
const PRELUDE: &str =
    "export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000'
    pause() { printf .; read _ || true; }
    until_true() { for _ in $(seq 3000); do ! eval \"$1\" || return 0; sleep 0.02; done; return 1; }";

pub struct Project(Fixture);

pub trait Succeeded {
    /// The exact output of a command that must have succeeded.
    fn succeeded(&self) -> &str;
}

impl Succeeded for Ran {
    #[track_caller]
    fn succeeded(&self) -> &str {
        assert_eq!(self.code, 0, "{self:#?}");
        &self.stdout
    }
}

impl Project {
    pub fn plain(fill: &str) -> Self {
        let mut fixture = Fixture::new();
        fixture.workspace = fixture.home.join("work/app");
        std::fs::create_dir_all(&fixture.workspace).unwrap();
        common::write(
            fixture.home.join(".gitconfig"),
            "[user]\nname = Test User\nemail = test@example.com\n[init]\ndefaultBranch = main\n",
        );
        let project = Self(fixture);
        project.host(fill);
        project
    }

    /// What `fill` makes is committed.
    pub fn git(fill: &str) -> Self {
        Self::plain(&format!(
            "{fill}\ngit init -q; git add .; git commit -qm first --allow-empty"
        ))
    }

    pub fn home(&self) -> &Path {
        &self.0.home
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.workspace.join(path)
    }

    fn host_command(&self, script: &str) -> Command {
        let mut command = self.0.program("sh");
        command.args(["-ec", &format!("{PRELUDE}\n{script}")]);
        command
    }

    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        run(&mut self.host_command(script)).succeeded().into()
    }

    pub fn try_host(&self, script: &str) -> Ran {
        run(&mut self.host_command(script))
    }

    #[track_caller]
    pub fn eventually(&self, script: &str) {
        common::wait_until(script, || run(&mut self.host_command(script)).code == 0);
    }

    /// Every path with its type, mode, target and content.
    pub fn listing(&self) -> String {
        self.host("find . -printf '%p %y %m %l\\n' | sort; find . -type f -exec cksum {} + | sort")
    }

    /// Like [`Project::listing`], without git's folders.
    pub fn work_listing(&self) -> String {
        self.host("find . -name .git -prune -o -printf '%p %y %m %l\\n' | sort; find . -name .git -prune -o -type f -exec cksum {} + | sort")
    }

    /// Runs a script as root of its own user and mount namespaces, with `$N` for nemogate.
    #[track_caller]
    pub fn with_own_mounts(&self, script: &str) -> String {
        let mut command = self.0.program("unshare");
        command
            .args([
                "--map-root-user",
                "--mount",
                "sh",
                "-ec",
                &format!("{PRELUDE}\n{script}"),
            ])
            .env("N", common::NEMOGATE);
        run(&mut command).succeeded().into()
    }

    /// The flags for a profile with this text.
    pub fn profile(&self, toml: &str) -> String {
        format!(
            "--profile strict --profile {}",
            self.0.profile("more", toml)
        )
    }

    pub fn nemogate_command(&self, arguments: &str) -> Command {
        self.0
            .command(&arguments.split_whitespace().collect::<Vec<_>>())
    }

    pub fn nemogate(&self, arguments: &str) -> Ran {
        self.0
            .nemogate(&arguments.split_whitespace().collect::<Vec<_>>())
    }

    pub fn changes(&self, arguments: &str) -> Ran {
        self.nemogate(&format!("changes t {arguments}"))
    }

    /// Kills a command as soon as it has made a path.
    pub fn kill_when(&self, arguments: &str, path: &str) {
        let mut running = Running::spawn(
            &mut self
                .0
                .command(&arguments.split_whitespace().collect::<Vec<_>>()),
        );
        common::wait_until(path, || {
            self.path(path).exists() || running.child().try_wait().unwrap().is_some()
        });
    }

    fn sandbox(&self, folder: &str, name: &str, flags: &str, script: &str) -> Command {
        let flags: Vec<&str> = ["--name", name]
            .into_iter()
            .chain(flags.split_whitespace())
            .collect();
        let mut command = self.0.sh_command(&flags, &format!("{PRELUDE}\n{script}"));
        command.current_dir(self.path(folder));
        command
    }

    pub fn inside(&self, script: &str) -> Ran {
        self.inside_with("", script)
    }

    pub fn inside_with(&self, flags: &str, script: &str) -> Ran {
        self.inside_at(".", flags, script)
    }

    pub fn inside_at(&self, folder: &str, flags: &str, script: &str) -> Ran {
        run(&mut self.sandbox(folder, "t", flags, script))
    }

    /// The script waits at each `pause`.
    pub fn start(&self, name: &str, script: &str) -> Paced {
        self.start_at(".", name, "", script)
    }

    pub fn start_at(&self, folder: &str, name: &str, flags: &str, script: &str) -> Paced {
        Paced(Running::spawn(
            self.sandbox(folder, name, flags, script)
                .stdin(Stdio::piped()),
        ))
    }
}

pub struct Paced(Running);

impl Paced {
    #[track_caller]
    pub fn until_paused(&mut self) -> &mut Self {
        self.0
            .child()
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut [0])
            .expect("the run ended before it paused");
        self
    }

    /// Gives the watch time to see that nothing inside is running, which is how it knows the operator's work.
    pub fn until_idle(&mut self) -> &mut Self {
        self.until_paused();
        std::thread::sleep(std::time::Duration::from_millis(700));
        self
    }

    pub fn resume(&mut self) -> &mut Self {
        self.0
            .child()
            .stdin
            .as_mut()
            .unwrap()
            .write_all(b"\n")
            .unwrap();
        self
    }

    pub fn finish(self) -> Ran {
        self.0.finish()
    }

    /// Returns once the sandbox has let go of its output, and so is dead too.
    pub fn kill(mut self) {
        self.0.signal(Signal::SIGKILL);
        self.finish();
    }
}
