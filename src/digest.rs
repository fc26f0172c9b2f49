//! SHA-256 digests, written as `sha256:HEX`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub fn hex(&self) -> String {
        // Several times faster than `hex::encode`, and each record of the log needs four.
        let mut digits = vec![0; 64];
        hex::encode_to_slice(self.0, &mut digits)
            .ok()
            .and_then(|()| String::from_utf8(digits).ok())
            .unwrap_or_default()
    }

    pub fn from_hex(text: &str) -> Result<Self> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).context("a SHA-256 digest is 64 hex digits")?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_hex(
            text.strip_prefix("sha256:")
                .context("a digest is written sha256:HEX")?,
        )
    }
}

crate::text::stored_as_text!(Digest);
