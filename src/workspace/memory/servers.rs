//! Claude Code rewrites `~/.claude.json` in every run, so only the keys in it that run something count.

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value};

use crate::staging::{Kind, Tree};
use crate::workspace::version::Version;

pub const FILE: &str = ".claude.json";
const KEYS: [&str; 5] = [
    "allowedTools",
    "enableAllProjectMcpServers",
    "enabledMcpjsonServers",
    "hooks",
    "mcpServers",
];
const MODE: u32 = 0o600;
const LARGEST: u64 = 64 << 20;

/// Those keys that are set, by project. The empty name stands for the top level.
pub type Servers = std::collections::BTreeMap<String, Map<String, Value>>;

fn parse(home: &Tree) -> Result<Map<String, Value>> {
    let kind = home.kind(Path::new(FILE))?;
    anyhow::ensure!(kind != Some(Kind::Link), "it is a link");
    let bytes = home
        .read(Path::new(FILE), LARGEST)?
        .filter(|bytes| !bytes.is_empty());
    Ok(bytes
        .map(|bytes| serde_json::from_slice(&bytes))
        .transpose()?
        .unwrap_or_default())
}

/// Takes the keys out of `file`, and gives them.
fn take(file: &mut Map<String, Value>) -> Servers {
    let take_from = |table: &mut Map<String, Value>| -> Map<String, Value> {
        let is_set = |value: &Value| match value {
            Value::Array(items) => !items.is_empty(),
            Value::Object(members) => !members.is_empty(),
            other => other.as_bool().unwrap_or(!other.is_null()),
        };
        let set: Vec<&str> = KEYS
            .into_iter()
            .filter(|key| table.get(*key).is_some_and(is_set))
            .collect();
        set.into_iter()
            .filter_map(|key| table.remove_entry(key))
            .collect()
    };
    let projects = file
        .get_mut("projects")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten();
    let mut servers: Servers = projects
        .filter_map(|(name, own)| Some((name.clone(), take_from(own.as_object_mut()?))))
        .collect();
    servers.insert(String::new(), take_from(file));
    servers.retain(|_, keys| !keys.is_empty());
    servers
}

pub fn read(home: &Tree) -> Result<Servers> {
    parse(home).map(|mut file| take(&mut file))
}

/// The keys as a text of their own, for a diff. `None` if none is set.
pub fn as_version(servers: &Servers) -> Option<Version<'static>> {
    let text = serde_json::to_string_pretty(servers).ok()? + "\n";
    (!servers.is_empty()).then(|| Version::of_bytes(text.into(), MODE))
}

/// The home's file, with the keys of an [`as_version`] in place of its own.
pub fn file_with(home: &Tree, keys: Option<&Version>) -> Version<'static> {
    let text = keys.and_then(|keys| keys.read(LARGEST)).unwrap_or_default();
    let servers: Servers = serde_json::from_slice(&text).unwrap_or_default();
    let mut file = parse(home).unwrap_or_default();
    take(&mut file);
    for (project, keys) in servers {
        let table = if project.is_empty() {
            Some(&mut file)
        } else {
            table_in(&mut file, "projects").and_then(|projects| table_in(projects, &project))
        };
        if let Some(table) = table {
            table.extend(keys);
        }
    }
    Version::of_bytes(Value::Object(file).to_string().into(), MODE)
}

fn table_in<'a>(
    outer: &'a mut Map<String, Value>,
    key: &str,
) -> Option<&'a mut Map<String, Value>> {
    let inner = outer.entry(key).or_insert(Value::Null);
    if !inner.is_object() {
        *inner = Map::new().into();
    }
    inner.as_object_mut()
}
