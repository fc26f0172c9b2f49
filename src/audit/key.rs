//! The user's signing key. It lives in the state folder, which no sandbox can see.

use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;

use anyhow::{Context, Error, Result};
use ring::hmac;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use super::Trailer;
use crate::state::{State, files};
use crate::text;

const HEADER: &[u8] = b"nemogate ed25519 seed v1\n";

pub struct Key {
    seed: [u8; 32],
    /// Made on first use, since a launch signs nothing until its command has started.
    pair: OnceLock<Ed25519KeyPair>,
    /// For the anchor, which is rewritten with every record and so needs something cheaper.
    pub(super) mac: hmac::Key,
}

impl Key {
    /// Loads the key, and makes it on first use.
    pub fn load(state: &State) -> Result<Self> {
        let path = state.root.join("signing.key");
        let stored = match files::if_present(std::fs::read(&path)).transpose() {
            Some(stored) => stored,
            None => {
                files::create_once(&path, &[HEADER, &files::random::<32>()?].concat())?;
                std::fs::read(&path)
            }
        };
        let stored = stored.with_context(|| format!("cannot read {}", text::path(&path)))?;
        let seed = stored
            .strip_prefix(HEADER)
            .and_then(|seed| seed.try_into().ok());
        let seed = seed.with_context(|| format!("{} is not a signing key", text::path(&path)))?;
        Ok(Self {
            seed,
            pair: OnceLock::new(),
            mac: hmac::Key::new(hmac::HMAC_SHA256, &stored),
        })
    }

    fn pair(&self) -> &Ed25519KeyPair {
        self.pair.get_or_init(|| {
            Ed25519KeyPair::from_seed_unchecked(&self.seed).expect("any 32 bytes are a seed")
        })
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.pair().public_key().as_ref().to_vec())
    }

    pub(super) fn sign(&self, bytes: &[u8]) -> String {
        hex::encode(self.pair().sign(bytes))
    }
}

/// Written as `ed25519:HEX`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey(Vec<u8>);

impl PublicKey {
    /// Whether this key signed this line of a log.
    pub fn signed(&self, line: &[u8]) -> bool {
        let Some((signed, signature)) = Trailer::of(line).and_then(|trailer| trailer.signature)
        else {
            return false;
        };
        // Upper-case digits would give the same signature a second spelling.
        !signature.iter().any(u8::is_ascii_uppercase)
            && hex::decode(signature).is_ok_and(|signature| {
                UnparsedPublicKey::new(&ED25519, &self.0)
                    .verify(signed, &signature)
                    .is_ok()
            })
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "ed25519:{}", hex::encode(&self.0))
    }
}

impl FromStr for PublicKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = text
            .trim()
            .strip_prefix("ed25519:")
            .and_then(|digits| hex::decode(digits).ok());
        bytes
            .filter(|bytes| bytes.len() == 32)
            .map(Self)
            .context("a public key is \"ed25519:\" and 64 hex digits")
    }
}
