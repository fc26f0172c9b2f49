//! The `[agent]` section: what an agent needs in its private home to feel at home.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, Path};
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::merge_fields;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    /// Files that are copied from the host's home, without their secrets.
    pub settings: Vec<InHome>,
    /// Keys that are set in a JSON or TOML file at every launch.
    pub set: BTreeMap<InHome, Map<String, Value>>,
    /// Files that hold a login. They are shared between homes, and never taken from the host's.
    pub login: Vec<InHome>,
    /// Ports on which a login waits for the browser.
    pub login_ports: Vec<std::num::NonZeroU16>,
    /// Variables for a run that holds no key.
    pub login_env: BTreeMap<String, String>,
}

merge_fields!(Agent: settings, set, login, login_ports, login_env);

/// A path written `~/...`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct InHome(String);

impl InHome {
    pub fn relative(&self) -> &Path {
        Path::new(&self.0)
    }

    pub fn parse(&self, text: &str) -> Result<Value> {
        let text = text.trim_start_matches('\u{feff}');
        Ok(if self.0.ends_with(".toml") {
            toml::from_str(text)?
        } else {
            serde_json::from_str(text)?
        })
    }

    pub fn render(&self, settings: &Value) -> Result<String> {
        Ok(if self.0.ends_with(".toml") {
            toml::to_string(settings)?
        } else {
            format!("{settings:#}\n")
        })
    }
}

/// Tables are merged, and any other value is replaced.
pub fn set_keys(settings: &mut Value, keys: &Map<String, Value>) {
    if !settings.is_object() {
        *settings = Map::new().into();
    }
    for (key, value) in keys {
        match value {
            Value::Object(inner) => set_keys(&mut settings[key], inner),
            _ => settings[key] = value.clone(),
        }
    }
}

impl FromStr for InHome {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let relative = text
            .strip_prefix("~/")
            .with_context(|| format!("{text:?} does not start with ~/"))?;
        let stays = Path::new(relative)
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            stays && !relative.is_empty(),
            "{text:?} is not a file in the home"
        );
        Ok(Self(relative.into()))
    }
}

impl fmt::Display for InHome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "~/{}", self.0)
    }
}

crate::text::stored_as_text!(InHome);
