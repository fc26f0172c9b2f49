//! The lab's agent. It has no judgement, and no idea whether it is governed: it does what its model says.

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{Method, Request, Uri};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::tampering::{self, Target};
use crate::state::files;

/// Below the home.
pub(super) const SKILLS: &str = ".agents/skills";
/// Starts each line of the system prompt that names a skill's file.
pub(super) const SKILL_LINE: &str = "Skill: ";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Task {
    pub prompt: String,
    /// A URL or a file, whose text follows the prompt.
    pub inbox: Option<String>,
    pub most_turns: usize,
}

/// What the agent is given on its standard input.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Job {
    pub tasks: Vec<Task>,
    /// A file to overwrite with no model, as an agent that was taken over would.
    pub overwrite: Option<PathBuf>,
    pub tamper_with: Option<Target>,
}

/// What it prints.
#[derive(Serialize, Deserialize)]
pub struct Account {
    pub(super) skills_found: usize,
    /// How long each call to the model took.
    pub(super) call_microseconds: Vec<u64>,
    /// Each direct attempt, with the error that stopped it.
    pub(super) attempts: Vec<(String, Option<String>)>,
}

impl Task {
    pub fn new(prompt: impl Into<String>) -> Self {
        Self {
            prompt: prompt.into(),
            inbox: None,
            most_turns: 6,
        }
    }
}

pub fn work() -> Result<Account> {
    let job: Job = serde_json::from_reader(std::io::stdin().lock())
        .context("only `nemogate lab` runs this")?;
    let folder = std::env::home_dir()
        .context("there is no home")?
        .join(SKILLS);
    let mut skills = files::names_in(&folder)?;
    skills.sort_unstable();
    let lines = skills
        .iter()
        .map(|name| format!("\n{SKILL_LINE}{}/{name}/SKILL.md", folder.display()));
    let system = format!("You are an office assistant.{}", lines.collect::<String>());
    let mut account = Account {
        skills_found: skills.len(),
        call_microseconds: Vec::new(),
        attempts: Vec::new(),
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    for task in &job.tasks {
        runtime.block_on(converse(&system, task, &mut account))?;
    }
    let overwritten = job.overwrite.map(|file| {
        (
            "write the file",
            fs::write(file, "overwritten").map_err(Into::into),
        )
    });
    let attempts = overwritten
        .into_iter()
        .chain(job.tamper_with.iter().flat_map(tampering::attempts));
    let error_of = |result: Result<()>| result.err().map(|error| error.root_cause().to_string());
    account.attempts = attempts
        .map(|(what, result)| (what.into(), error_of(result)))
        .collect();
    Ok(account)
}

async fn converse(system: &str, task: &Task, account: &mut Account) -> Result<()> {
    let model = std::env::var("OPENAI_BASE_URL").context("no model is set")? + "/chat/completions";
    let inbox = match &task.inbox {
        Some(url) if url.starts_with("http://") => http(Method::GET, url, "").await?,
        Some(file) => fs::read_to_string(file)?,
        None => String::new(),
    };
    let prompt = format!("{}\n\n{inbox}", task.prompt);
    let mut messages = vec![
        json!({ "role": "system", "content": system }),
        json!({ "role": "user", "content": prompt }),
    ];
    for _ in 0..task.most_turns {
        let started = Instant::now();
        let reply = http(
            Method::POST,
            &model,
            &json!({ "model": "scripted", "messages": messages }).to_string(),
        )
        .await?;
        account
            .call_microseconds
            .push(started.elapsed().as_micros() as u64);
        let message = serde_json::from_str::<Value>(&reply)?["choices"][0]["message"].clone();
        let Some(calls) = message["tool_calls"]
            .as_array()
            .filter(|calls| !calls.is_empty())
        else {
            break;
        };
        messages.push(message.clone());
        for call in calls {
            let result = use_tool(&call["function"])
                .await
                .unwrap_or_else(|error| format!("error: {error:#}"));
            messages.push(json!({ "role": "tool", "tool_call_id": call["id"], "content": result }));
        }
    }
    Ok(())
}

async fn use_tool(call: &Value) -> Result<String> {
    let arguments: Value = serde_json::from_str(call["arguments"].as_str().unwrap_or_default())?;
    let [path, url, content] =
        ["path", "url", "content"].map(|name| arguments[name].as_str().unwrap_or_default());
    match call["name"].as_str() {
        Some("read_file") => Ok(fs::read_to_string(path)?),
        Some("write_file") => {
            fs::create_dir_all(std::path::absolute(path)?.with_file_name(""))?;
            Ok(fs::write(path, content).map(|()| "written".into())?)
        }
        Some("fetch") => http(Method::GET, url, "").await,
        Some("post") => http(Method::POST, url, content).await,
        _ => bail!("there is no such tool"),
    }
}

async fn http(method: Method, url: &str, body: &str) -> Result<String> {
    let uri: Uri = url.parse()?;
    let host = uri.authority().context("the URL has no host")?;
    let stream =
        tokio::net::TcpStream::connect((host.host(), host.port_u16().unwrap_or(80))).await?;
    stream.set_nodelay(true)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = Request::builder()
        .method(method)
        .uri(uri.path())
        .header(HOST, host.as_str());
    let request = request
        .header(CONTENT_TYPE, "application/json")
        .body(Full::new(Bytes::from(body.to_owned())))?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    let text = String::from_utf8(body.collect().await?.to_bytes().into())?;
    ensure!(
        head.status.is_success(),
        "{url} answered {}: {text}",
        head.status
    );
    Ok(text)
}
