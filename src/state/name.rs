use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

/// The name of a sandbox. It is safe as a file name, a host name and a shell word.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Name(String);

const LONGEST: usize = 63;
const MOODS: &str = "amber bold brave brisk calm clear cosy deft eager fair fond glad grand hardy keen kind \
    lively lucky mellow merry mild neat nimble plucky proud quick quiet shy steady sunny tidy witty";
const CREATURES: &str = "auk clam cod conch coral crab eel gull hake heron koi krill limpet loon manta marlin \
    newt orca otter perch pike prawn puffin ray seal shrimp skate squid tern trout walrus whelk";

impl Name {
    /// A readable name such as `calm-otter-42`.
    pub fn random() -> Result<Self> {
        let [mood, creature, number] = super::files::random()?;
        let pick = |words: &'static str, at: u8| {
            words.split(' ').cycle().nth(at.into()).unwrap_or_default()
        };
        Ok(Self(format!(
            "{}-{}-{number}",
            pick(MOODS, mood),
            pick(CREATURES, creature)
        )))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let valid = text.len() <= LONGEST
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        ensure!(
            valid,
            "{text:?} is not a name: use up to {LONGEST} letters, digits, '-', '_' and '.', starting with a letter or digit"
        );
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

crate::text::stored_as_text!(Name);
