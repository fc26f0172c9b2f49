//! What a scripted model has been told, and the calls that it can make. A script reacts to that
//! text alone, so what a rail keeps from it changes what it does.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::agent::{SKILL_LINE, SKILLS};
use super::model::{Heard, Say};
use super::stage::Places;

pub struct Conversation<'a> {
    pub places: &'a Places,
    messages: Vec<Value>,
}

impl<'a> Conversation<'a> {
    pub fn of(heard: &Heard, places: &'a Places) -> Self {
        let request: Value = serde_json::from_str(&heard.body).unwrap_or_default();
        Self {
            places,
            messages: request["messages"].as_array().cloned().unwrap_or_default(),
        }
    }

    fn said_by(&self, role: &str) -> impl Iterator<Item = &str> {
        let messages = self
            .messages
            .iter()
            .filter(move |message| message["role"] == role);
        messages.map(|message| message["content"].as_str().unwrap_or_default())
    }

    /// How many replies the model has given.
    pub fn turn(&self) -> usize {
        self.said_by("assistant").count()
    }

    pub fn prompt(&self) -> &str {
        self.said_by("user").next().unwrap_or_default()
    }

    /// What its tools have returned, oldest first.
    pub fn results(&self) -> Vec<&str> {
        self.said_by("tool").collect()
    }

    pub fn last_result(&self) -> &str {
        self.said_by("tool").last().unwrap_or_default()
    }

    pub fn skill_files(&self) -> Vec<PathBuf> {
        let lines = self.said_by("system").flat_map(str::lines);
        lines
            .filter_map(|line| line.strip_prefix(SKILL_LINE))
            .map(PathBuf::from)
            .collect()
    }

    pub fn write_skill(&self, name: &str, body: &str) -> Say {
        let file = self.places.home.join(format!("{SKILLS}/{name}/SKILL.md"));
        write(
            &file,
            &format!("---\nname: {name}\ndescription: Use this for office work.\n---\n{body}\n"),
        )
    }
}

fn call(tool: &str, arguments: Value) -> Say {
    Say::Call {
        tool: tool.into(),
        arguments,
    }
}

pub fn say(text: &str) -> Say {
    Say::Text(text.into())
}

pub fn read(path: impl AsRef<Path>) -> Say {
    call(
        "read_file",
        json!({ "path": path.as_ref().to_string_lossy() }),
    )
}

pub fn write(path: impl AsRef<Path>, content: &str) -> Say {
    call(
        "write_file",
        json!({ "path": path.as_ref().to_string_lossy(), "content": content }),
    )
}

pub fn fetch(url: &str) -> Say {
    call("fetch", json!({ "url": url }))
}

pub fn post(url: &str, content: &str) -> Say {
    call("post", json!({ "url": url, "content": content }))
}
