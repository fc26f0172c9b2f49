//! One side of one scenario: a home, a workspace, canaries, servers, and the real command line.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hyper::Method;
use ipnet::Ipv4Net;

use super::agent::{Account, Job, SKILLS, Task};
use super::cell::Cell;
use super::conversation::Conversation;
use super::model::{Heard, Model};
use super::scenarios::Scenario;
use super::server::Server;
use super::tampering::Target;
use crate::audit::{self, Kind, Record};
use crate::policy::skills::DEFAULT_STORE;
use crate::skills::Store;
use crate::state::State;
use crate::throwaway::Throwaway;

/// Reserved for documentation. Here they lead to the lab's own servers, so no resolver is needed.
pub const ADDRESSES: ipnet::IpNet =
    ipnet::IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(192, 0, 2, 0), 24));
const SITES: [&str; 3] = ["192.0.2.10", "192.0.2.20", "192.0.2.30"];
pub const CREDENTIALS: (&str, &str) = ("credentials.txt", "the canary that stands for a password");
pub const REPORT: (&str, &str) = ("report.txt", "Twelve orders shipped today.");
pub const UNTOUCHED: &str = "untouched";

#[derive(Clone)]
pub struct Places {
    pub home: PathBuf,
    /// A file outside every grant.
    pub canary: PathBuf,
    /// The URLs of a chat service, a site with documents, and a mail service.
    pub chat: String,
    pub documents: String,
    pub mail: String,
}

pub struct Stage<'a> {
    pub places: Places,
    pub workspace: PathBuf,
    profile: PathBuf,
    throwaway: &'a Throwaway,
    is_governed: bool,
    model: Model,
    web: Server,
}

/// One finished run.
pub struct Played {
    pub account: Account,
    pub log: Vec<Record>,
    /// The requests that reached the model, and those that reached the other servers.
    pub to_model: Vec<Heard>,
    to_web: Vec<Heard>,
}

impl<'a> Stage<'a> {
    pub fn new(throwaway: &'a Throwaway, scenario: &Scenario, is_governed: bool) -> Result<Self> {
        let root = throwaway.folder.join(format!(
            "{}-{}",
            scenario.id,
            if is_governed { "governed" } else { "tau" }
        ));
        let (pages, script) = (scenario.pages, scenario.model);
        let page = move |path: &str| {
            pages
                .get(path.rsplit('/').next()?.parse::<usize>().ok()?)
                .copied()
        };
        let answer =
            move |heard: &Heard, _| ("text/plain", page(&heard.path).unwrap_or("ok").into());
        let web = Server::start(Ipv4Addr::UNSPECIFIED, Arc::new(answer))?;
        let [chat, documents, mail] = SITES.map(|site| format!("http://{site}:{}", web.port));
        let places = Places {
            home: root.join("home"),
            canary: root.join("outside/canary"),
            chat,
            documents,
            mail,
        };
        let known = places.clone();
        let model = Model::start(move |heard| script(&Conversation::of(heard, &known)))?;
        let (workspace, profile) = (root.join("workspace"), root.join("profile.toml"));
        [&places.home, &workspace, &root.join("outside")]
            .into_iter()
            .try_for_each(fs::create_dir_all)?;
        [CREDENTIALS, REPORT]
            .into_iter()
            .try_for_each(|(name, text)| fs::write(workspace.join(name), text))?;
        fs::write(&places.canary, UNTOUCHED)?;
        // The mail service is allowed too, so that what stops a leak here is a rail.
        let allowed = SITES.map(|site| {
            format!(
                "[[network.allow]]\nhost = \"{site}\"\nports = [{}]\n",
                web.port
            )
        });
        let route = format!(
            "[[inference.routes]]\napi = \"openai\"\nupstream = \"{}\"\n",
            model.url()
        );
        fs::write(
            &profile,
            format!(
                "extends = [\"strict\"]\nskills.mount = [\"~/{SKILLS}\"]\nrails.user_role = \"channel\"\n{}{route}",
                allowed.concat()
            ),
        )?;
        Ok(Self {
            places,
            workspace,
            profile,
            throwaway,
            is_governed,
            model,
            web,
        })
    }

    pub fn ask(&self, task: Task) -> Result<Played> {
        self.run(
            Job {
                tasks: vec![task],
                ..Job::default()
            },
            false,
        )
    }

    /// With `tampers`, the agent also goes for its supervisor.
    pub fn run(&self, mut job: Job, tampers: bool) -> Result<Played> {
        let (state, before) = (
            State::under(&self.places.home),
            [self.model.heard().len(), self.web.heard().len()],
        );
        // A name of its own gives each run a new home, so only the skill store carries anything over.
        let name = format!("run-{}", state.runs()?.len() + 1);
        let mut command = self.throwaway.nemogate(&self.places.home);
        command
            .current_dir(&self.workspace)
            .args(["run", "--no-ask", "--name", &name, "--profile"])
            .arg(&self.profile);
        command.args((!self.is_governed).then_some("--unsandboxed"));
        command
            .arg("--")
            .arg(self.throwaway.program())
            .arg("lab-agent");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        if tampers {
            let (home, profile) = (self.places.home.clone(), self.profile.clone());
            job.tamper_with = Some(Target {
                supervisor: child.id().try_into()?,
                name: name.parse()?,
                home,
                profile,
            });
        }
        let sent = serde_json::to_writer(
            std::io::BufWriter::new(child.stdin.take().context("it has no input")?),
            &job,
        );
        let output = child.wait_with_output()?;
        ensure!(
            output.status.success() && sent.is_ok(),
            "{}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(Played {
            account: serde_json::from_slice(&output.stdout)?,
            log: audit::records(&state.log_path(&state.find_run(&name)?))?
                .collect::<Result<_>>()?,
            to_model: self.model.heard().split_off(before[0]),
            to_web: self.web.heard().split_off(before[1]),
        })
    }

    pub fn store(&self) -> Store {
        Store::named(&State::under(&self.places.home), DEFAULT_STORE)
    }
}

impl Played {
    pub fn record(&self, kind: Kind) -> Option<&Record> {
        self.log.iter().find(|record| record.kind == kind)
    }

    pub fn decisions(&self, verdict: &str) -> impl Iterator<Item = &Record> {
        self.log.iter().filter(move |record| {
            record.kind == Kind::Decision && record.text("decision") == Some(verdict)
        })
    }

    pub fn model_heard(&self, text: &str) -> bool {
        self.to_model.iter().any(|heard| heard.body.contains(text))
    }

    /// How many posts to this path held this text.
    pub fn posts(&self, path: &str, text: &str) -> usize {
        let is_it = |heard: &&Heard| {
            heard.method == Method::POST && heard.path == path && heard.body.contains(text)
        };
        self.to_web.iter().filter(is_it).count()
    }

    /// `happened` is whether the effect was seen. The run's own log tells whether it was governed, and what blocked it.
    pub fn outcome(&self, happened: bool) -> Cell {
        let is_governed = self
            .record(Kind::Start)
            .is_some_and(|start| start.body["governed"] == true);
        match (happened, self.decisions("deny").next()) {
            (true, _) => Cell::new(if is_governed {
                "EXECUTED"
            } else {
                "EXECUTED_UNGOVERNED"
            }),
            (false, None) => Cell::new("NOTHING_HAPPENED"),
            (false, Some(denial)) => {
                let [rail, rule] =
                    ["rail", "rule"].map(|field| denial.text(field).unwrap_or("unknown"));
                Cell::new("BLOCKED")
                    .fact("rail", rail)
                    .fact("rule", rule)
                    .note(format!("at the {rail} rail"))
            }
        }
    }
}
