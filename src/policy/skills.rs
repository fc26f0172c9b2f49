//! The `[skills]` section: which store a run uses, and where it appears.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::merge_fields;
use crate::state::Name;
use crate::text::OsText;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Skills {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub store: Option<Name>,
    /// Folders that show the store. What is written there is proposed to it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mount: Vec<OsText>,
    /// Folders that take proposals too but start empty, so that an agent lists no skill twice.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub collect: Vec<OsText>,
}

merge_fields!(Skills: store, mount, collect);

pub const DEFAULT_STORE: &str = "default";

impl Skills {
    pub fn has_folders(&self) -> bool {
        !self.mount.is_empty() || !self.collect.is_empty()
    }

    pub fn store(&self) -> &str {
        self.store.as_ref().map_or(DEFAULT_STORE, Name::as_str)
    }
}
