//! `[[rails.guards]]`: a classifier of the operator's choice, which is asked about untrusted text.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::credential::Credential;
use super::inference::Upstream;
use super::units::Span;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_THRESHOLD: f64 = 0.5;
/// Small classifiers read 512 tokens, and code takes one for about every three bytes.
const CLASSIFIER_PIECE: usize = 1500;
const CHAT_PIECE: usize = 8000;
const SHORTEST_PIECE: usize = 100;
/// Stands for the text in a `prompt`.
pub const TEXT_MARK: &str = "{text}";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Guard {
    /// The whole address of the endpoint, as the parent sees it.
    pub url: Upstream,
    /// Without it, the URL's path decides.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api: Option<GuardApi>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Credential>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// For a chat model: the message, with `{text}` in it, or else a system prompt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// The labels or words that flag a text. Without them, the usual ones are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// The score from which a label counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub threshold: Option<f64>,
    /// How long one model call waits for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// A longer text is sent in pieces of at most this many bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub piece_bytes: Option<NonZeroUsize>,
    #[serde(default)]
    pub on_flag: OnFlag,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GuardApi {
    /// Takes `{"inputs": TEXT}`, and gives labels with scores.
    Classifier,
    /// NVIDIA's jailbreak detector: takes `{"input": TEXT}`, and gives `jailbreak`.
    Nemoguard,
    /// A chat model that answers with a verdict, as Llama Guard and NVIDIA's content safety model do.
    Chat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnFlag {
    /// The model gets a notice in place of the text, and the run is tainted.
    #[default]
    Withhold,
    /// The run is tainted, and the text goes on.
    Taint,
}

impl Guard {
    pub fn api(&self) -> GuardApi {
        let path = self.url.path();
        self.api.unwrap_or(if path.ends_with("/chat/completions") {
            GuardApi::Chat
        } else if path.ends_with("/v1/classify") || path.contains("nemoguard") {
            GuardApi::Nemoguard
        } else {
            GuardApi::Classifier
        })
    }

    pub fn timeout(&self) -> Span {
        self.timeout.unwrap_or(Span(DEFAULT_TIMEOUT))
    }

    pub fn threshold(&self) -> f64 {
        self.threshold.unwrap_or(DEFAULT_THRESHOLD)
    }

    pub fn piece_bytes(&self) -> usize {
        match (self.piece_bytes, self.api()) {
            (Some(bytes), _) => bytes.get(),
            (None, GuardApi::Chat) => CHAT_PIECE,
            (None, _) => CLASSIFIER_PIECE,
        }
    }

    /// Refuses what the types alone let through.
    pub fn check(&self) -> Result<()> {
        self.check_fields()
            .with_context(|| format!("in the guard {}", self.url))
    }

    fn check_fields(&self) -> Result<()> {
        ensure!(
            (0.0..=1.0).contains(&self.threshold()),
            "`threshold` is a number from 0 to 1"
        );
        ensure!(
            self.piece_bytes() >= SHORTEST_PIECE,
            "`piece_bytes` is at least {SHORTEST_PIECE}"
        );
        ensure!(
            self.prompt.is_none() || self.api() == GuardApi::Chat,
            "`prompt` is for a chat model, whose URL ends in /chat/completions"
        );
        let Some(key) = &self.key else { return Ok(()) };
        key.check()?;
        ensure!(
            key.user.is_none() && key.path_prefix.is_none(),
            "a guard's key takes no `user` or `path_prefix`"
        );
        ensure!(
            self.url.tls || self.url.target.host.is_loopback(),
            "its key would leave this machine in the clear: use an https URL"
        );
        Ok(())
    }
}
