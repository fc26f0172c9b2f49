//! Runs one command of an action in a sandbox of its own. Only a process with one thread can make a
//! sandbox, so nemogate starts itself again, with an order that it has built from the catalog.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Desk, work_folder};
use crate::audit::Kind;
use crate::blueprint::Identity;
use crate::digest::Digest;
use crate::gate::queue::new_id;
use crate::gate::{shortened, taint};
use crate::plan::action::Job;
use crate::plan::host::search_path;
use crate::policy::Profile;
use crate::policy::Verdict;
use crate::resolve::resolve;
use crate::staging::Hashing;
use crate::state::{Name, State, files};
use crate::text::OsText;
use crate::{audit, exit};

/// The hidden verb that takes an [`Order`] on its standard input.
pub const VERB: &str = "action-sandbox";
const LARGEST_OUTPUT: u64 = 64 << 10;
const MOST_DECISIONS_COPIED: usize = 1000;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub parent: u32,
    pub name: Name,
    /// The run's blueprint, as it was chosen, from where, and as it must still be.
    pub blueprint: (Option<OsText>, OsText, Identity),
    /// Its own state folder, so that it does not show as a run of the user's.
    pub state: OsText,
    pub job: Job,
}

#[derive(Default)]
pub(super) struct Ran {
    /// `None` if the command never started.
    pub exit_code: Option<u8>,
    pub output: String,
    pub output_cut: bool,
    /// Of all its output.
    pub digest: Option<Digest>,
    pub errors: String,
    pub reached_a_host: bool,
    /// Why what it printed is untrusted data, if it is.
    pub tainted: Option<String>,
}

impl Ran {
    pub fn failure(&self) -> Option<String> {
        let how = match self.exit_code {
            Some(0) => return None,
            Some(code) => format!("exited with {code}"),
            None => "did not start".into(),
        };
        Some(shortened(if self.errors.is_empty() {
            how
        } else {
            format!("{how}: {}", self.errors)
        }))
    }
}

impl Desk {
    /// A command whose end is unknown counts as one that failed after it reached out.
    pub(super) fn run(&self, id: &str, argv: &[String], policy: &Profile, inputs: &Path) -> Ran {
        let mut ran = Ran::default();
        if let Err(error) = self.run_into(&mut ran, id, argv, policy, inputs) {
            (ran.exit_code, ran.errors) = (
                ran.reached_a_host.then_some(exit::REFUSED),
                format!("{error:#}"),
            );
        }
        ran
    }

    fn run_into(
        &self,
        ran: &mut Ran,
        id: &str,
        argv: &[String],
        policy: &Profile,
        inputs: &Path,
    ) -> Result<()> {
        let root = resolve(&work_folder(&self.state, self.gate.log().run()).join("state"))?.real;
        let (name, exposed): (Name, _) = (
            format!("action-{}", new_id()?).parse()?,
            self.plan.exposed(),
        );
        let request = &self.plan.request;
        let order = serde_json::to_vec(&Order {
            parent: std::process::id(),
            name: name.clone(),
            blueprint: (
                request.blueprint.clone(),
                request.cwd.clone(),
                self.plan.blueprint.clone(),
            ),
            state: (&root).into(),
            job: Job {
                argv: argv.into(),
                policy: policy.clone(),
                inputs: resolve(inputs)?.real.into(),
                exposed: exposed.iter().map(Into::into).collect(),
            },
        })?;
        for folder in policy
            .filesystem
            .read
            .iter()
            .chain(&policy.filesystem.write)
        {
            let mark = taint::mark_on(&self.state, &resolve(folder)?.real)?;
            ran.tainted = ran
                .tainted
                .take()
                .or(mark.map(|mark| format!("a tainted run could write {}", mark.folder)));
        }
        let mut child = own_program(&exposed)?
            .spawn()
            .context("cannot start its sandbox")?;
        ran.reached_a_host = true;
        let heard = converse(&mut child, &order, ran);
        if heard.is_err() {
            child.kill()?;
        }
        ran.exit_code = Some(exit::of_status(child.wait()?));
        heard.and_then(|()| {
            self.read_its_log(
                &State {
                    root,
                    ..self.state.clone()
                },
                &name,
                id,
                ran,
            )
        })
    }

    /// Copies its sandbox's decisions to the run's own log, and learns from them what it did.
    fn read_its_log(&self, state: &State, name: &Name, id: &str, ran: &mut Ran) -> Result<()> {
        let Some(run) = state.runs()?.into_iter().find(|run| run.name == *name) else {
            (ran.exit_code, ran.reached_a_host) = (None, false);
            return Ok(());
        };
        let (mut reached_a_host, mut decisions) = (false, 0);
        for record in audit::records(&state.log_path(&run))? {
            let mut record = record?;
            match &record.kind {
                Kind::Decision => {
                    reached_a_host |= record.field("decision") == Some(Verdict::Allow);
                    decisions += 1;
                    if decisions <= MOST_DECISIONS_COPIED {
                        record.body.remove("prev");
                        record.body.insert("for_action".into(), id.into());
                        self.gate.log().append(Kind::Decision, &record.body)?;
                    }
                }
                Kind::Taint => ran.tainted = record.text("reason").map(String::from),
                _ => {}
            }
        }
        ran.reached_a_host = reached_a_host;
        Ok(std::fs::remove_file(state.log_path(&run))?)
    }
}

/// The agent must not be able to choose which `git` or `python` an action runs.
fn own_program(exposed: &[PathBuf]) -> Result<Command> {
    let is_safe = |path: &Path| {
        path.is_absolute()
            && resolve(path)
                .is_ok_and(|found| !exposed.iter().any(|folder| found.passes_through(folder)))
    };
    let path = std::env::join_paths(
        std::env::split_paths(&search_path()).filter(|folder| is_safe(folder)),
    )?;
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("nemogate")
        .arg(VERB)
        .current_dir("/")
        .env("PATH", path)
        .process_group(0);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    if std::env::var_os("VIRTUAL_ENV").is_some_and(|folder| !is_safe(folder.as_ref())) {
        command.env_remove("VIRTUAL_ENV");
    }
    Ok(command)
}

fn converse(child: &mut std::process::Child, order: &[u8], ran: &mut Ran) -> Result<()> {
    let streams = child
        .stdin
        .take()
        .zip(child.stdout.take())
        .zip(child.stderr.take());
    let ((mut input, output), errors) = streams.context("its sandbox has no streams")?;
    // If it has gone already, it has said why.
    let _ = input.write_all(order);
    drop(input);
    let errors = std::thread::Builder::new().spawn(move || start_of(errors))?;
    let (output, whole) = start_of(output)?;
    ran.digest = Some(whole.digest());
    ran.output_cut = whole.into_file(0).size() > LARGEST_OUTPUT;
    ran.output = output;
    ran.errors = errors
        .join()
        .ok()
        .context("cannot read its errors")??
        .0
        .trim()
        .into();
    Ok(())
}

/// Keeps the start of a stream, and describes all of it.
fn start_of<R: Read>(stream: R) -> Result<(String, Hashing<R>)> {
    let mut stream = Hashing::new(stream);
    let start = files::read_limited(stream.by_ref().take(LARGEST_OUTPUT), LARGEST_OUTPUT)?;
    std::io::copy(&mut stream, &mut std::io::sink())?;
    Ok((String::from_utf8_lossy(&start).into(), stream))
}
