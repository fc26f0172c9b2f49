//! What the person at the other terminal does.

use serde_json::Value;

use crate::common::{Fixture, Ran, Running, wait_until};

impl Fixture {
    pub fn queue(&self) -> Vec<Value> {
        self.nemogate(&["approvals", "--json"])
            .json()
            .as_array()
            .unwrap()
            .clone()
    }

    /// Waits until a request with this in its subject is in the queue, and gives its id.
    pub fn asked(&self, subject: &str) -> String {
        let mut found = None;
        wait_until(&format!("{subject} waits"), || {
            found = self
                .queue()
                .into_iter()
                .find(|waiting| word(waiting, "subject").contains(subject));
            found.is_some()
        });
        word(&found.unwrap(), "id")
    }

    pub fn inside(&self, name: &str, script: &str) -> Ran {
        self.nemogate(&["exec", name, "--", "sh", "-c", script])
    }

    pub fn begin_inside(&self, name: &str, script: &str) -> Running {
        Running::spawn(&mut self.command(&["exec", name, "--", "sh", "-c", script]))
    }

    /// The records of one kind in a sandbox's latest log.
    pub fn records(&self, name: &str, kind: &str) -> Vec<Value> {
        let log = self.nemogate(&["log", name, "--json"]).ok();
        log.lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|r| r["kind"] == kind)
            .collect()
    }
}

#[track_caller]
pub fn word(value: &Value, field: &str) -> String {
    value[field]
        .as_str()
        .unwrap_or_else(|| panic!("no {field} in {value}"))
        .into()
}
