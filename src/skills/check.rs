//! What a skill's own bytes say about it: its format, its content, and the privileges it asks for.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::content::{Content, File, MAIN_FILE};
use super::header::Document;
use crate::blueprint::Verified;
use crate::policy::rails::Rule;
use crate::policy::{Decision, RuleName, Verdict};
use crate::rails::{MemoryRail, Rules};
use crate::text;

/// Header keys, in letters alone, by which an agent would run something unasked.
const PRIVILEGED_KEYS: [&str; 6] = [
    "allowedtools",
    "hooks",
    "mcpservers",
    "permission",
    "permissionmode",
    "permissions",
];
const PROSE: [&str; 7] = ["adoc", "csv", "markdown", "md", "rst", "tsv", "txt"];
/// Elsewhere such a file may be an agent's settings, and declare hooks or servers.
const DATA: [&str; 5] = ["json", "toml", "xml", "yaml", "yml"];
const DATA_FOLDERS: [&str; 5] = ["assets", "examples", "reference", "references", "templates"];
const BARE_PROSE: [&str; 3] = ["LICENSE", "NOTICE", "README"];

pub struct Checked {
    pub description: String,
    /// The rail's word on the format and on every file.
    pub decision: Decision,
    /// The first thing in it that asks for more than prose does.
    pub privilege: Option<String>,
}

/// The memory rail under a blueprint's rules and a profile's own.
pub fn rail_of(blueprint: &Verified, own: &[Rule]) -> Result<MemoryRail> {
    MemoryRail::new(&Rules::parse(blueprint.files_under("rails/"), own)?)
}

pub fn check(rail: &MemoryRail, name: &str, content: &Content) -> Checked {
    let document = match Document::of(name, content) {
        Ok(document) => document,
        Err(error) => {
            let decision = Decision::deny(RuleName::SkillsSchema, format!("{error:#}"));
            return Checked {
                description: String::new(),
                decision,
                privilege: None,
            };
        }
    };
    // YAML escapes can spell what the file's own characters do not show.
    let mut spelled = String::new();
    document
        .fields
        .iter()
        .for_each(|(key, value)| spell(key, value, &mut spelled));
    let files = content
        .files
        .iter()
        .map(|(path, file)| check_file(rail, path, file));
    let decision = files
        .chain([about("its header", rail.check(&spelled))])
        .chain([about("its name", rail.check(name))])
        .reduce(Decision::tighten);
    let in_files = || {
        content
            .files
            .iter()
            .find_map(|(path, file)| privilege_of(path, file))
    };
    Checked {
        decision: decision.unwrap_or_else(|| Decision::deny(RuleName::SkillsSchema, "it is empty")),
        privilege: privilege_in(&document).or_else(in_files),
        description: document.description,
    }
}

fn spell(key: &str, value: &Value, spelled: &mut String) {
    spelled.extend([key, ": "]);
    match value {
        Value::String(text) => spelled.extend([text, "\n"]),
        Value::Array(items) => items.iter().for_each(|item| spell("", item, spelled)),
        Value::Object(members) => members
            .iter()
            .for_each(|(key, value)| spell(key, value, spelled)),
        _ => spelled.push('\n'),
    }
}

fn about(what: impl std::fmt::Display, decision: Decision) -> Decision {
    if decision.is_allowed() {
        decision
    } else {
        Decision {
            reason: format!("{what}: {}", decision.reason),
            ..decision
        }
    }
}

fn check_file(rail: &MemoryRail, path: &Path, file: &File) -> Decision {
    let shown = text::path(path);
    let Some(name) = path
        .to_str()
        .filter(|name| !name.contains(char::is_control))
    else {
        return Decision::deny(
            RuleName::SkillsSchema,
            format!("the name of {shown} is not plain text"),
        );
    };
    let content = match str::from_utf8(&file.bytes) {
        Ok(text) => rail.check(text),
        Err(_) if has_extension(path, &PROSE) => {
            Decision::deny(RuleName::SkillsSchema, "it is not UTF-8 text")
        }
        Err(_) => Decision::new(
            Verdict::Ask,
            RuleName::SkillsPrivilege,
            "it is not text, so no rule can read it",
        ),
    };
    about(shown, content.tighten(rail.check(name)))
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| {
        extensions
            .iter()
            .any(|listed| own.eq_ignore_ascii_case(listed))
    })
}

fn privilege_in(document: &Document) -> Option<String> {
    // Agents parse headers loosely, so a line that only looks like a key counts too.
    let apparent = document
        .header
        .split(['\n', '\r'])
        .filter_map(|line| Some(line.split_once(':')?.0.trim()));
    let is_privileged = |key: &&str| {
        let letters: String = key.chars().filter(char::is_ascii_alphabetic).collect();
        PRIVILEGED_KEYS.contains(&letters.to_ascii_lowercase().as_str())
    };
    let key = document
        .fields
        .keys()
        .map(String::as_str)
        .chain(apparent)
        .find(is_privileged);
    let starts_a_word =
        |(at, _): (usize, &str)| !document.body[..at].ends_with(|c: char| !c.is_whitespace());
    let runs_commands =
        document.body.match_indices("!`").any(starts_a_word) || document.body.contains("```!");
    key.map(|key| format!("its header has `{key}`"))
        .or_else(|| {
            runs_commands
                .then(|| "its body has a command that runs when the skill is loaded".into())
        })
}

fn privilege_of(path: &Path, file: &File) -> Option<String> {
    let is_in = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
    let name = path.file_name().unwrap_or_default();
    let is_plain = has_extension(path, &PROSE)
        || BARE_PROSE.iter().any(|bare| name == *bare)
        || (has_extension(path, &DATA) && is_in(&DATA_FOLDERS));
    let what = if file.is_executable || file.bytes.starts_with(b"#!") || is_in(&["bin", "scripts"])
    {
        "is a script"
    } else if name.eq_ignore_ascii_case(MAIN_FILE) && path != Path::new(MAIN_FILE) {
        "is a second skill inside this one"
    } else if !is_plain
        || path
            .iter()
            .any(|name| name.as_encoded_bytes().starts_with(b"."))
    {
        "is not prose, and may be a script or settings"
    } else {
        return None;
    };
    Some(format!("{} {what}", text::path(path)))
}
