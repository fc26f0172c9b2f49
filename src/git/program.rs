//! git's own plumbing, for objects and refs. It is the one reader that knows every way in which the
//! user's git may have stored them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use serde::{Deserialize, Serialize};

use super::ObjectId;
use crate::state::files;

/// Not the user's `PATH`, which may lead into a workspace.
const FOLDERS: &str =
    "/usr/local/bin:/usr/bin:/bin:/run/current-system/sw/bin:/home/linuxbrew/.linuxbrew/bin";
/// The plumbing that is used here starts no other program once these are set.
const SETTINGS: [&str; 6] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.fsync=all",
    "core.splitIndex=false",
    "protocol.allow=never",
    "safe.directory=*",
];
/// A sandbox can leave a pipe where git expects a file.
const USUAL_TIME_LIMIT: Duration = Duration::from_secs(10);
const LARGEST_OUTPUT: u64 = 2 << 30;

/// Each ref's full name, with what it points to. Symbolic refs are left out.
pub type Refs = BTreeMap<String, ObjectId>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    /// `None` if it is detached.
    pub branch: Option<String>,
    /// `None` before the first commit.
    pub commit: Option<ObjectId>,
}

#[derive(Clone)]
pub struct Git {
    variables: Vec<(&'static str, OsString)>,
    /// Under sudo, what git writes must belong to the repository's owner.
    owner: Option<(u32, u32)>,
    time_limit: Duration,
}

impl Git {
    /// The configuration in `git_dir` must be the operator's own, or nemogate's.
    pub fn at(git_dir: &Path) -> Self {
        let found = git_dir
            .metadata()
            .ok()
            .filter(|found| geteuid().is_root() && found.uid() != 0);
        Self {
            variables: vec![("GIT_DIR", git_dir.into())],
            owner: found.map(|found| (found.uid(), found.gid())),
            time_limit: USUAL_TIME_LIMIT,
        }
    }

    /// Makes a repository in the empty `folder`, with no configuration of anybody else's, on these
    /// `objects`. The caller then gives it refs.
    pub fn bare(
        folder: &Path,
        objects: &Path,
        has_sha256_ids: bool,
        has_reftable: bool,
    ) -> Result<Self> {
        let mut config =
            String::from("[core]\nrepositoryformatversion = 1\nbare = true\n[extensions]\n");
        if has_sha256_ids {
            config.push_str("objectformat = sha256\n");
        }
        if has_reftable {
            config.push_str("refstorage = reftable\n");
        }
        files::make_private_folder(&folder.join("refs"))?;
        std::fs::write(folder.join("config"), config)?;
        std::fs::write(folder.join("HEAD"), "ref: refs/heads/none\n")?;
        Ok(Self::at(folder).with("GIT_OBJECT_DIRECTORY", objects))
    }

    pub fn with(mut self, variable: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((variable, value.into()));
        self
    }

    /// For work that grows with the repository, and that the operator is there to interrupt.
    pub fn patient(self) -> Self {
        Self {
            time_limit: Duration::from_secs(3600),
            ..self
        }
    }

    /// Gives what the command printed, if it succeeds.
    pub fn run(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let mut command = Command::new(program()?);
        command
            .env_clear()
            .current_dir("/")
            .envs(self.variables.iter().cloned());
        command.envs([
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_CONFIG_GLOBAL", "/dev/null"),
            ("GIT_NO_LAZY_FETCH", "1"),
            ("GIT_NO_REPLACE_OBJECTS", "1"),
            ("PATH", FOLDERS),
        ]);
        command
            .args(SETTINGS.iter().flat_map(|setting| ["-c", setting]))
            .args(arguments);
        if let Some((uid, gid)) = self.owner {
            command.uid(uid).gid(gid);
        }
        let spawned = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut child = spawned.context("cannot run git")?;
        let pid = Pid::from_raw(child.id().try_into()?);
        let mut stdin = child.stdin.take().context("git has no input")?;
        let stdout = child.stdout.take().context("git has no output")?;
        let stderr = child.stderr.take().context("git has no output")?;
        let time_limit = self.time_limit;
        let (output, complaint) = std::thread::scope(|scope| {
            let (finished, has_finished) = mpsc::channel::<()>();
            scope.spawn(move || stdin.write_all(input));
            scope.spawn(move || {
                if has_finished.recv_timeout(time_limit) == Err(mpsc::RecvTimeoutError::Timeout) {
                    let _ = kill(pid, Signal::SIGKILL);
                }
            });
            let complaint = scope.spawn(|| std::io::read_to_string(stderr.take(64 << 10)));
            let output = files::read_limited(stdout, LARGEST_OUTPUT);
            let complaint = complaint
                .join()
                .ok()
                .and_then(Result::ok)
                .unwrap_or_default();
            drop(finished);
            (output, complaint)
        });
        let status = child.wait()?;
        let reason = complaint
            .lines()
            .next()
            .map_or_else(|| status.to_string(), String::from);
        ensure!(status.success(), "git {} failed: {reason}", arguments[0]);
        output
    }

    /// Like [`Git::run`], for an answer in text. It comes without its last line break.
    pub fn ask(&self, arguments: &[&str], input: &[u8]) -> Result<String> {
        Ok(String::from_utf8_lossy(self.run(arguments, input)?.trim_ascii_end()).into_owned())
    }

    pub fn refs(&self) -> Result<Refs> {
        let listed = self.ask(
            &[
                "for-each-ref",
                "--format=%(objectname) %(refname) %(symref)",
            ],
            b"",
        )?;
        let plain =
            listed.lines().filter_map(
                |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                    [id, name] => Some((name.into(), id.into())),
                    _ => None,
                },
            );
        Ok(plain.collect())
    }

    pub fn head(&self) -> Head {
        Head {
            branch: self.ask(&["symbolic-ref", "-q", "HEAD"], b"").ok(),
            commit: self.ask(&["rev-parse", "-q", "--verify", "HEAD"], b"").ok(),
        }
    }

    pub fn is_ancestor(&self, older: &str, newer: &str) -> bool {
        self.run(&["merge-base", "--is-ancestor", older, newer], b"")
            .is_ok()
    }

    /// The id of each of these objects, such as `COMMIT:PATH`, if it exists. No name may hold a line break.
    pub fn look_up(&self, names: &[Vec<u8>]) -> Result<Vec<Option<ObjectId>>> {
        let input: Vec<u8> = names
            .iter()
            .flat_map(|name| [name, &b"\n"[..]].concat())
            .collect();
        let answers = self.ask(&["cat-file", "--batch-check=%(objectname)"], &input)?;
        let id = |answer: &str| (!answer.contains(' ')).then(|| answer.into());
        Ok(answers.lines().map(id).collect())
    }
}

pub fn is_installed() -> bool {
    program().is_ok()
}

fn program() -> Result<PathBuf> {
    let found = FOLDERS
        .split(':')
        .map(|folder| Path::new(folder).join("git"))
        .find(|path| path.is_file());
    found.with_context(|| format!("git is needed for this, in one of {FOLDERS}"))
}
