//! The user's signing key. It lives in the state folder, which no sandbox can see.

use std::fmt;
use std::fs::File;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::OnceLock;

use anyhow::{Context, Error, Result};
use ring::hmac;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use super::Trailer;
use crate::state::damage::{Checkup, Damaged, OtherVersion, is_damaged, unless_damaged};
use crate::state::{RunId, State, files};
use crate::text;

const HEADER: &[u8] = b"nemogate ed25519 seed v1\n";
/// Has an empty file for each time that a key was found lost, named after the last run that may have used it.
const LOSSES: &str = "lost-keys";
pub const KEY_LOST: &str = "the signing key of that time was lost";

pub struct Key {
    seed: [u8; 32],
    /// Made on first use, since a launch signs nothing until its command has started.
    pair: OnceLock<Ed25519KeyPair>,
    /// For the anchor, which is rewritten with every record and so needs something cheaper.
    pub(super) mac: hmac::Key,
}

impl Key {
    /// Loads the key. It is made on first use, and again if it has been lost.
    pub fn load(state: &State) -> Result<Self> {
        match unless_damaged(Self::read(state))? {
            Some(key) => Ok(key),
            None => Self::make(state),
        }
    }

    fn read(state: &State) -> Result<Option<Self>> {
        let path = path_of(state);
        let context = || format!("cannot read {}", text::path(&path));
        let Some(stored) = files::if_present(std::fs::read(&path)).with_context(context)? else {
            return Ok(None);
        };
        if let Some(version) = version_of(&stored).filter(|version| *version != 1) {
            return Err(OtherVersion(version)).with_context(context);
        }
        let seed = stored
            .strip_prefix(HEADER)
            .and_then(|seed| seed.try_into().ok());
        Ok(Some(Self {
            seed: seed.ok_or(Damaged(path))?,
            pair: OnceLock::new(),
            mac: hmac::Key::new(hmac::HMAC_SHA256, &stored),
        }))
    }

    fn make(state: &State) -> Result<Self> {
        let turn = File::open(state.folder("")?)?;
        turn.lock()?;
        let read = Self::read(state);
        let was_damaged = is_damaged(&read);
        if let Some(made_meanwhile) = unless_damaged(read)? {
            return Ok(made_meanwhile);
        }
        let path = path_of(state);
        if was_damaged {
            state.copy_aside(&path)?;
        }
        if let Some(last) = state.runs()?.last() {
            files::create_once(&state.root.join(format!("{LOSSES}/{last}")), b"")?;
            text::say(
                "the signing key was lost, so there is a new one; earlier logs and receipts can no longer be verified",
            );
        }
        files::replace(&path, &[HEADER, &files::random::<32>()?].concat())?;
        Self::read(state)?.context("the new signing key has vanished")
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

fn path_of(state: &State) -> PathBuf {
    state.root.join("signing.key")
}

fn version_of(stored: &[u8]) -> Option<u32> {
    let header = stored.split(|byte| *byte == b'\n').next()?;
    let header = str::from_utf8(header).ok()?.strip_prefix("nemogate ")?;
    header.rsplit_once(" v")?.1.parse().ok()
}

/// Whether a key has been lost since this run began. If so, a signature that does not match proves nothing.
pub fn may_have_lost_key(state: &State, run: &RunId) -> bool {
    let losses = files::names_in(&state.root.join(LOSSES)).unwrap_or_default();
    let mut losses = losses.iter().filter_map(|name| name.parse::<RunId>().ok());
    losses.any(|loss| *run <= loss)
}

pub(super) fn check(checkup: &mut Checkup) {
    let state = checkup.state;
    let cost = "earlier logs and receipts cannot be verified, and `nemogate log key` changes";
    let repair = || Key::make(state).map(drop);
    checkup.examine(&path_of(state), Key::read(state), cost, repair);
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
