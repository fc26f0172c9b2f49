//! An OpenShell policy or NemoClaw preset, as written.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use serde::Deserialize;
use serde::de::IgnoredAny;

/// Fields that are known only by name. One that we do not know may be a restriction.
pub type Others = BTreeMap<String, IgnoredAny>;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Document {
    pub version: Option<u64>,
    pub preset: Option<Preset>,
    pub filesystem_policy: Option<FilesystemPolicy>,
    /// It says what to do without Landlock, and nemogate never runs without it.
    #[serde(rename = "landlock")]
    _landlock: IgnoredAny,
    pub process: Others,
    pub network_policies: BTreeMap<String, Rule>,
    pub network_middlewares: BTreeMap<String, Middleware>,
    #[serde(flatten)]
    pub others: Others,
}

#[derive(Deserialize)]
pub struct Preset {
    pub description: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FilesystemPolicy {
    pub include_workdir: bool,
    pub read_only: Vec<String>,
    pub read_write: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Rule {
    #[serde(rename = "name")]
    _name: IgnoredAny,
    pub endpoints: Vec<Endpoint>,
    pub binaries: Vec<Binary>,
    #[serde(flatten)]
    pub others: Others,
}

#[derive(Deserialize)]
pub struct Binary {
    pub path: String,
    #[serde(flatten)]
    pub others: Others,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    pub host: String,
    pub port: Option<NonZeroU16>,
    pub ports: Vec<NonZeroU16>,
    pub path: String,
    pub allowed_ips: Vec<String>,
    pub protocol: String,
    pub tls: String,
    pub enforcement: String,
    pub access: String,
    pub rules: Vec<Allowed>,
    pub deny_rules: Vec<Matcher>,
    #[serde(flatten)]
    pub others: Others,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Allowed {
    pub allow: Matcher,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Matcher {
    pub method: String,
    pub path: String,
    #[serde(flatten)]
    pub others: Others,
}

#[derive(Deserialize)]
pub struct Middleware {
    #[serde(default)]
    pub endpoints: Selection,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

impl Endpoint {
    pub fn all_ports(&self) -> Vec<NonZeroU16> {
        if self.ports.is_empty() {
            self.port.into_iter().collect()
        } else {
            self.ports.clone()
        }
    }

    /// Whether OpenShell reads its requests.
    pub fn is_inspected(&self) -> bool {
        !matches!(&*self.protocol, "" | "tcp")
    }

    pub fn is_rest(&self) -> bool {
        !self.is_inspected() || self.protocol == "rest"
    }
}
