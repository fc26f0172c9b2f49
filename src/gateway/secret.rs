//! Held credentials: fetched on first use, and kept only in memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use hyper::{Response, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Body;
use super::scrub::{self, Spellings};
use crate::machine::Machine;
use crate::policy::credential::Credential;
use crate::sync::lock;

/// After this, or after a 401, a file is read and a command is run again: tokens are renewed.
const KEPT_FOR: Duration = Duration::from_secs(300);
const KEPT_AT_LEAST: Duration = Duration::from_secs(1);

/// Has no `Debug`, so that it cannot end up in a message.
pub struct Secret {
    pub source: Credential,
    pub value: String,
    pub placeholder: String,
    pub(super) spellings: Spellings,
    read_at: Instant,
}

impl Secret {
    pub fn new(source: &Credential, value: &str) -> Self {
        Self {
            source: source.clone(),
            placeholder: source.placeholder(),
            value: value.into(),
            spellings: Spellings::of(value),
            read_at: Instant::now(),
        }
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

pub struct Secrets {
    machine: Arc<dyn Machine>,
    held: Arc<Mutex<HashMap<Credential, Arc<Secret>>>>,
}

impl Secrets {
    pub fn new(machine: Arc<dyn Machine>) -> Self {
        Self {
            machine,
            held: Arc::default(),
        }
    }

    pub async fn get(&self, source: &Credential) -> Result<Arc<Secret>> {
        if let Some(secret) = lock(&self.held).get(source)
            && secret.read_at.elapsed() < KEPT_FOR
        {
            return Ok(secret.clone());
        }
        let value = self.machine.credential(source);
        let held = self.held.clone();
        let source = source.clone();
        // A task of its own, or a client could have a command run again and again by hanging up.
        let fetching = tokio::spawn(async move {
            let secret = Arc::new(Secret::new(&source, &value.await?));
            lock(&held).insert(source, secret.clone());
            Ok(secret)
        });
        fetching.await?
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
