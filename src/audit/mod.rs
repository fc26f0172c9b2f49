//! The audit log: JSON Lines, one file a run. Each record holds the hash of the line before it,
//! so a signature on one record vouches for all that came earlier. See `docs/audit.md`.

mod anchor;
mod checkup;
mod key;
mod kind;
mod read;
mod verify;
mod write;

pub use checkup::check;
pub use key::{KEY_LOST, Key, PublicKey, may_have_lost_key};
pub use kind::Kind;
pub use read::{Lines, Record, first_record, last_record, records};
pub use verify::{Condition, Verified, verify};
pub use write::Log;

const FORMAT_VERSION: u32 = 1;

/// The fields that end every line. They have a fixed length, so they are found without parsing.
struct Trailer<'a> {
    previous: &'a [u8],
    /// The signed bytes and the signature, in hex.
    signature: Option<(&'a [u8], &'a [u8])>,
}

impl<'a> Trailer<'a> {
    fn of(line: &'a [u8]) -> Option<Self> {
        let field = |text: &'a [u8], name: &[u8], digits: usize| {
            let text = text.strip_suffix(b"\"")?;
            let (before, value) = text.split_at_checked(text.len().checked_sub(digits)?)?;
            Some((before.strip_suffix(name)?, value))
        };
        let fields = line.strip_suffix(b"}")?;
        let signature = field(fields, br#","sig":""#, 128);
        let (_, previous) = field(
            signature.map_or(fields, |(signed, _)| signed),
            br#","prev":""#,
            64,
        )?;
        Some(Self {
            previous,
            signature,
        })
    }
}

#[cfg(test)]
mod tests;
