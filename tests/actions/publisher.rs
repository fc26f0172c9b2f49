//! A catalog that publishes files to a folder which the agent cannot reach, and counts its effects.

use std::path::PathBuf;

use serde_json::Value;

use crate::common::{Fixture, Ran, Running, read, text, write};
use crate::operator::word;

pub const NAME: &str = "agent";

/// `RELEASES` stands for the folder. Each run of `publish` adds a line to `effects` there.
pub const PUBLISH: &str = r#"
[[actions]]
name = "publish"
params = { file = '[\w./ ;$-]+' }
inputs = ["dist/{file}"]
run = ["sh", "-c", 'echo "$1" >>RELEASES/effects; cp "dist/$1" RELEASES/', "sh", "{file}"]
evidence = ["cat", "RELEASES/state"]
verify = ["cmp", "dist/{file}", "RELEASES/{file}"]
compensate = ["rm", "-f", "RELEASES/{file}"]
write = ["RELEASES"]
"#;

pub struct Publisher {
    pub host: Fixture,
    pub releases: PathBuf,
    pub profile: String,
}

impl Publisher {
    /// `more` follows the keys of `publish`.
    pub fn new(more: &str) -> Self {
        Self::with_catalog(&format!("{PUBLISH}{more}"))
    }

    pub fn with_catalog(catalog: &str) -> Self {
        let host = Fixture::new();
        let releases = host.outside.join("releases");
        write(releases.join("state"), "open");
        write(releases.join("effects"), "");
        for file in ["a", "b"] {
            write(
                host.workspace.join("dist").join(file),
                format!("content of {file}"),
            );
        }
        let publisher = Self {
            profile: host.profile("catalog", ""),
            host,
            releases,
        };
        publisher.set_catalog(catalog);
        publisher
    }

    pub fn set_catalog(&self, catalog: &str) {
        write(
            &self.profile,
            catalog.replace("RELEASES", &text(&self.releases)),
        );
    }

    pub fn start(&self) -> Running {
        self.start_as(NAME, &[])
    }

    pub fn start_as(&self, name: &str, flags: &[&str]) -> Running {
        self.host
            .start(name, &[&["--profile", &self.profile], flags].concat(), "")
    }

    pub fn agent_in(&self, name: &str, arguments: &[&str]) -> Ran {
        self.host
            .nemogate(&[&["exec", name, "--", "nemogate", "agent"], arguments].concat())
    }

    #[track_caller]
    pub fn agent(&self, arguments: &[&str]) -> Value {
        parsed(&self.agent_in(NAME, arguments))
    }

    /// Proposes, expects this decision, and gives the id.
    #[track_caller]
    pub fn propose(&self, decision: &str, arguments: &[&str]) -> String {
        let answer = self.agent(&[&["propose"], arguments].concat());
        assert_eq!(answer["decision"], decision, "{answer}");
        word(&answer, "id")
    }

    #[track_caller]
    pub fn approved(&self, arguments: &[&str]) -> String {
        let id = self.propose("ask", arguments);
        self.host.nemogate(&["approve", &id]).ok();
        id
    }

    /// Executes, expects this outcome with these words in its reason, and gives the receipt.
    #[track_caller]
    pub fn execute(&self, id: &str, outcome: &str, cause: &str) -> Value {
        let ran = self.agent_in(NAME, &["execute", id]);
        let receipt = parsed(&ran);
        assert!(
            receipt["outcome"] == outcome && word(&receipt, "reason").contains(cause),
            "{receipt}"
        );
        assert_eq!(ran.code, i32::from(outcome != "succeeded"));
        let log = self
            .host
            .state()
            .join(format!("runs/{}.jsonl", word(&receipt, "run")));
        assert!(
            read(log).contains(&ran.stdout),
            "a receipt is a line of the log"
        );
        receipt
    }

    /// Sends a message straight to the endpoint.
    pub fn post(&self, message: &Value) -> Value {
        let curl = [
            "curl",
            "-s",
            "-d",
            &message.to_string(),
            "http://actions.nemogate.internal/",
        ];
        self.host
            .nemogate(&[&["exec", NAME, "--"], &curl[..]].concat())
            .json()
    }

    pub fn effects(&self) -> Vec<String> {
        read(self.releases.join("effects"))
            .lines()
            .map(String::from)
            .collect()
    }
}

#[track_caller]
pub fn parsed(ran: &Ran) -> Value {
    serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("not JSON: {ran:#?}"))
}
