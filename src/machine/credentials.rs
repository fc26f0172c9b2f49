//! Takes a credential from its variable, file or command.

use std::collections::HashMap;
use std::fs::File;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::sync::watch;

use crate::policy::credential::Credential;
use crate::state::files;
use crate::sync::lock;

const LONGEST: u64 = 16 << 10;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// Fails if a variable or a file does not hold a credential now. A command is not run until needed.
pub fn check(source: &Credential) -> Result<()> {
    if !source.command.is_empty() {
        return Ok(());
    }
    stored(source).map(drop)
}

/// What a credential's variable or file holds now.
pub fn stored(source: &Credential) -> Result<String> {
    value_of(source, read_stored(source))
}

fn read_stored(source: &Credential) -> Result<Vec<u8>> {
    match &source.file {
        Some(file) => files::read_limited(File::open(file)?, LONGEST),
        None => {
            let value = source.env.as_ref().and_then(std::env::var_os);
            Ok(value
                .context("it is not set; export it where you start nemogate")?
                .into_encoded_bytes())
        }
    }
}

fn value_of(source: &Credential, read: Result<Vec<u8>>) -> Result<String> {
    let value = || {
        let text = String::from_utf8(read?).ok();
        let text = text.context("it is not UTF-8 text")?;
        let value = text.trim_start_matches('\u{feff}').trim();
        ensure!(!value.is_empty(), "it is empty");
        ensure!(
            !value.contains(char::is_control),
            "it has more than one line, or a control character"
        );
        Ok(value.to_owned())
    };
    value().with_context(|| format!("cannot take a credential from {source}"))
}

type Outcome = Option<Result<String, String>>;

/// The commands that are running. All who want one credential share one run, and wait for no other.
#[derive(Clone, Default)]
pub struct Commands(Arc<Mutex<HashMap<Credential, watch::Receiver<Outcome>>>>);

impl Commands {
    pub async fn run(&self, source: Credential) -> Result<String> {
        let mut outcome = lock(&self.0)
            .entry(source)
            .or_insert_with_key(|source| self.start(source.clone()))
            .clone();
        let outcome = outcome.wait_for(Option::is_some).await?.clone();
        outcome
            .context("it did not finish")?
            .map_err(|error| anyhow!(error))
    }

    /// As a task of its own, or a client could start one command after another by hanging up.
    fn start(&self, source: Credential) -> watch::Receiver<Outcome> {
        let (done, outcome) = watch::channel(None);
        let running = self.0.clone();
        tokio::spawn(async move {
            let value = value_of(&source, output_of(&source.command).await);
            lock(&running).remove(&source);
            done.send_replace(Some(value.map_err(|error| format!("{error:#}"))));
        });
        outcome
    }
}

async fn output_of(command: &[String]) -> Result<Vec<u8>> {
    // Not in the workspace, where a tool could pick up settings or code that the sandbox wrote.
    let mut child = crate::sys::process::with_signals_unblocked(&mut Command::new(&command[0]))
        .args(&command[1..])
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let output = child.stdout.take().context("it has no output")?;
    let to_its_end = async {
        let read = tokio::task::spawn_blocking(|| files::read_limited(output, LONGEST));
        let bytes = read.await??;
        // It may close its output and live on.
        loop {
            if let Some(status) = child.try_wait()? {
                return anyhow::Ok((bytes, status));
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let ended = tokio::time::timeout(COMMAND_TIMEOUT, to_its_end).await;
    let ended = ended.unwrap_or_else(|_| Err(anyhow!("it took more than a minute")));
    if ended.is_err() {
        child.kill()?;
        tokio::task::spawn_blocking(move || child.wait());
    }
    let (bytes, status) = ended?;
    ensure!(
        status.success(),
        "it failed ({status}); run it outside the sandbox to see why"
    );
    Ok(bytes)
}
