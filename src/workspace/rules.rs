//! The blueprint's `workspace.toml`: which names are protected, secret or not worth keeping.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use serde::Deserialize;

use super::patterns::Patterns;
use crate::blueprint::{self, Verified};
use crate::policy::from_toml;
use crate::rails::{self, Secrets};

const FILE: &str = "workspace.toml";
const BUILT_IN: &str = include_str!("../../blueprints/default/workspace.toml");

/// The file itself says what each list is for.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    pub protected: Patterns,
    pub prose: Patterns,
    pub armed: Patterns,
    pub shared: Patterns,
    pub instructions: Patterns,
    pub packages: Patterns,
    pub secrets: SecretNames,
    pub checkpoint: LeftOut,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretNames {
    pub env: Patterns,
    pub scripts: Patterns,
    pub files: Patterns,
    samples: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LeftOut {
    pub dependencies: Patterns,
    pub dependency_markers: Vec<String>,
    pub builds: Patterns,
}

impl SecretNames {
    pub fn is_sample(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().as_bytes();
        let mut words = name.split(|byte| b".-_".contains(byte));
        words.any(|word| {
            self.samples
                .iter()
                .any(|sample| word.eq_ignore_ascii_case(sample.as_bytes()))
        })
    }
}

/// A blueprint's rules and its shapes of tokens, each read on first need: an empty workspace needs neither.
pub struct Rulebook {
    blueprint: Arc<Verified>,
    /// The blueprint's file, unless it is the same as the built-in one.
    pub own_text: Option<String>,
    rules: OnceLock<Rules>,
    shapes: OnceLock<Result<Secrets>>,
}

impl Rulebook {
    /// A blueprint with no such file has the built-in rules.
    pub fn of(blueprint: Arc<Verified>) -> Result<Self> {
        let own = blueprint
            .file(FILE)
            .filter(|bytes| *bytes != BUILT_IN.as_bytes());
        let rules = own
            .map(|bytes| from_toml::<Rules>(FILE, bytes))
            .transpose()?;
        Ok(Self {
            own_text: own.map(|bytes| String::from_utf8_lossy(bytes).into_owned()),
            rules: rules.map_or_else(OnceLock::new, OnceLock::from),
            shapes: OnceLock::new(),
            blueprint,
        })
    }

    pub fn built_in() -> Result<Self> {
        Self::of(Arc::new(blueprint::built_in()?))
    }

    /// The rules of a run that has left its [`Rulebook::own_text`].
    pub fn recalled(own_text: Option<&str>) -> Result<Self> {
        let mut book = Self::built_in()?;
        if let Some(text) = own_text {
            book.rules = OnceLock::from(from_toml::<Rules>(FILE, text.as_bytes())?);
        }
        Ok(book)
    }

    pub fn rules(&self) -> &Rules {
        self.rules
            .get_or_init(|| toml::from_str(BUILT_IN).expect("the built-in rules are valid"))
    }

    pub fn shapes(&self) -> Result<&Secrets> {
        let compile = || {
            let files = self.blueprint.files_under("rails/");
            let with_shapes =
                files.filter(|(_, bytes)| memchr::memmem::find(bytes, b"secrets").is_some());
            Secrets::new(&rails::Rules::parse(with_shapes, &[])?, &[])
        };
        self.shapes
            .get_or_init(compile)
            .as_ref()
            .map_err(|error| anyhow!("{error:#}"))
    }

    /// Whether a file is a secret by its name alone.
    pub fn names_a_secret(&self, path: &Path) -> bool {
        let names = &self.rules().secrets;
        (names.env.matches(path) || names.files.matches(path)) && !names.is_sample(path)
    }
}
