//! Where the parent gets a secret from, and where in a request it goes. Never the secret itself.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::text::{self, OsText};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Credential {
    /// The variable that holds the placeholder inside and, with no other source, the secret outside.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<OsText>,
    /// Arguments, never a shell line.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    /// The header that takes the bare secret, instead of `Authorization: Bearer`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header: Option<String>,
    /// Sends the secret as this user's password, by Basic authentication.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// For APIs that take the secret in the path, straight after this text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_prefix: Option<String>,
}

impl Credential {
    pub fn check(&self) -> anyhow::Result<()> {
        let others = usize::from(self.file.is_some()) + usize::from(!self.command.is_empty());
        anyhow::ensure!(
            others <= 1,
            "a credential has a `file` or a `command`, not both"
        );
        anyhow::ensure!(
            others == 1 || self.env.is_some(),
            "a credential needs an `env`, a `file` or a `command`"
        );
        let is_word = |word: &String| {
            !word.is_empty()
                && word
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        anyhow::ensure!(
            self.env.iter().all(is_word),
            "a credential's `env` is the name of a variable, with no `$`"
        );
        anyhow::ensure!(
            self.header.iter().all(is_word),
            "a credential's `header` is the name of a header"
        );
        Ok(())
    }

    /// What the sandbox holds instead. It depends only on the source's name, so it tells nothing
    /// of the secret, and still works when a program has saved it in an earlier run.
    pub fn placeholder(&self) -> String {
        let name = self.env.clone().unwrap_or_else(|| self.to_string());
        format!("{PLACEHOLDER_PREFIX}{}", &Digest::of(name).hex()[..20])
    }
}

pub const PLACEHOLDER_PREFIX: &str = "nemogate-placeholder-";

/// Names the source.
impl fmt::Display for Credential {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.file, self.command.first(), &self.env) {
            (Some(file), ..) => write!(f, "the file {file}"),
            (_, Some(program), _) => write!(f, "the command {}", text::shell_word(program)),
            (.., variable) => write!(
                f,
                "the variable {}",
                variable.as_deref().unwrap_or_default()
            ),
        }
    }
}
