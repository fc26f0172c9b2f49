//! Where an unfinished log ends. The anchor is kept in the run's marker and written before each
//! record, so after a crash the log ends at one of its two heads, and a cut log at neither.

use ring::hmac;

use super::Key;
use crate::digest::Digest;
use crate::state::RunId;

pub(super) struct Anchor {
    pub run: RunId,
    pub heads: [Digest; 2],
}

impl Anchor {
    pub fn seal(&self, key: &Key) -> String {
        let [before, after] = self.heads.map(|head| head.hex());
        let fields = format!("v1 {} {before} {after}", self.run);
        let mut tag = Digest([0; 32]);
        tag.0
            .copy_from_slice(hmac::sign(&key.mac, fields.as_bytes()).as_ref());
        fields + " " + &tag.hex()
    }

    pub fn open(marker: &str, key: &Key) -> Option<Self> {
        let (fields, tag) = marker.rsplit_once(' ')?;
        hmac::verify(&key.mac, fields.as_bytes(), &hex::decode(tag).ok()?).ok()?;
        let ["v1", run, before, after] = fields.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            run: run.parse().ok()?,
            heads: [
                Digest::from_hex(before).ok()?,
                Digest::from_hex(after).ok()?,
            ],
        })
    }
}
