//! Held credentials: read on first use, and kept only in this process's memory.

use std::collections::HashMap;
use std::fs::File;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hyper::{Response, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Body;
use super::scrub::{self, Spellings};
use crate::policy::credential::Credential;
use crate::state::files;
use crate::sync::lock;

const LONGEST: u64 = 16 << 10;
/// After this, or after a 401, a file is read and a command is run again: tokens are renewed.
const KEPT_FOR: Duration = Duration::from_secs(300);
const KEPT_AT_LEAST: Duration = Duration::from_secs(1);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// Has no `Debug`, so that it cannot end up in a message.
pub struct Secret {
    pub source: Credential,
    pub value: String,
    pub placeholder: String,
    pub(super) spellings: Spellings,
    read_at: Instant,
}

impl Secret {
    pub fn new(source: &Credential, bytes: &[u8]) -> Result<Self> {
        let value = str::from_utf8(bytes)
            .ok()
            .context("it is not UTF-8 text")?
            .trim_start_matches('\u{feff}')
            .trim();
        ensure!(!value.is_empty(), "it is empty");
        ensure!(
            !value.contains(char::is_control),
            "it has more than one line, or a control character"
        );
        let (source, placeholder) = (source.clone(), source.placeholder());
        Ok(Self {
            source,
            placeholder,
            value: value.into(),
            spellings: Spellings::of(value),
            read_at: Instant::now(),
        })
    }

    pub(super) fn in_url(&self) -> String {
        in_url(&self.value)
    }
}

pub(super) fn in_url(text: &str) -> String {
    const RESERVED: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'_')
        .remove(b'.')
        .remove(b'~');
    utf8_percent_encode(text, RESERVED).to_string()
}

#[derive(Default)]
pub struct Secrets {
    held: Arc<Mutex<HashMap<Credential, Arc<Secret>>>>,
    /// Many requests at once must not run a command many times.
    running: Arc<tokio::sync::Mutex<()>>,
}

impl Secrets {
    pub async fn get(&self, source: &Credential) -> Result<Arc<Secret>> {
        let held = || {
            lock(&self.held)
                .get(source)
                .filter(|secret| secret.read_at.elapsed() < KEPT_FOR)
                .cloned()
        };
        if let Some(secret) = held() {
            return Ok(secret);
        }
        let (all, key) = (self.held.clone(), source.clone());
        let keep = move |bytes: Result<Vec<u8>>| {
            let secret = bytes.and_then(|bytes| Secret::new(&key, &bytes));
            let secret = Arc::new(secret.with_context(|| cannot_read(&key))?);
            lock(&all).insert(key, secret.clone());
            Ok(secret)
        };
        if source.command.is_empty() {
            return keep(read_stored(source));
        }
        let (alone, command) = (
            self.running.clone().lock_owned().await,
            source.command.clone(),
        );
        if let Some(secret) = held() {
            return Ok(secret);
        }
        // A task of its own, or a client could start one command after another by hanging up.
        let running = tokio::spawn(async move {
            let _alone = alone;
            keep(run(&command).await)
        });
        running.await?
    }

    /// Makes the answer to a request that carried a secret fit for the sandbox.
    pub fn clean_answer(
        &self,
        secret: Arc<Secret>,
        response: Response<Body>,
    ) -> Result<Response<Body>> {
        if response.status() == StatusCode::UNAUTHORIZED && secret.read_at.elapsed() > KEPT_AT_LEAST
        {
            lock(&self.held).remove(&secret.source);
        }
        scrub::response(secret, response)
    }

    pub(super) fn forget(&self) {
        lock(&self.held).clear();
    }
}

/// Fails if a variable or a file does not hold a credential now. A command is not run until needed.
pub fn check(source: &Credential) -> Result<()> {
    if !source.command.is_empty() {
        return Ok(());
    }
    stored(source).map(drop)
}

/// What a credential's variable or file holds now.
pub fn stored(source: &Credential) -> Result<Secret> {
    read_stored(source)
        .and_then(|bytes| Secret::new(source, &bytes))
        .with_context(|| cannot_read(source))
}

fn cannot_read(source: &Credential) -> String {
    format!("cannot take a credential from {source}")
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

async fn run(command: &[String]) -> Result<Vec<u8>> {
    // Not in the workspace, where a tool could pick up settings or code that the sandbox wrote.
    let mut child = crate::sys::process::with_signals_unblocked(&mut Command::new(&command[0]))
        .args(&command[1..])
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let output = child.stdout.take().context("it has no output")?;
    let read = tokio::task::spawn_blocking(|| files::read_limited(output, LONGEST));
    let read = async {
        tokio::time::timeout(COMMAND_TIMEOUT, read)
            .await
            .ok()
            .context("it took more than a minute")??
    }
    .await;
    if read.is_err() {
        child.kill()?;
    }
    let status = tokio::task::spawn_blocking(move || child.wait()).await??;
    let bytes = read?;
    ensure!(
        status.success(),
        "it failed ({status}); run it outside the sandbox to see why"
    );
    Ok(bytes)
}
