//! Idempotency keys. A key belongs to a repository, so it still holds when a crashed job is run again.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use serde::{Deserialize, Serialize};

use super::Desk;
use super::receipt::Place;
use crate::digest::Digest;
use crate::policy::{Decision, RuleName};
use crate::state::damage::Checkup;
use crate::state::{RunId, files, key_for};

const FORMAT_VERSION: u32 = 1;
const LONGEST: usize = 200;

/// Stored before the effect, and never removed.
#[derive(Serialize, Deserialize)]
struct Use {
    action: Digest,
    inputs: Digest,
    receipt: Place,
}

/// A key, for one action with one set of inputs.
pub(super) struct Claim {
    path: PathBuf,
    slot: i64,
    action: Digest,
    inputs: Digest,
}

pub(super) fn check(key: &str) -> Result<()> {
    let is_plain =
        (1..=LONGEST).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        is_plain,
        "an idempotency key has 1 to {LONGEST} printable ASCII characters, and no space"
    );
    Ok(())
}

pub(super) fn reused(by: &str) -> Decision {
    Decision::deny(
        RuleName::ActionsIdempotency,
        format!("its idempotency key belongs to {by}, which is another action or has other inputs"),
    )
}

impl Desk {
    pub(super) fn claim(&self, key: &str, action: Digest, inputs: Digest) -> Claim {
        let project = self
            .plan
            .workspace
            .as_ref()
            .map_or(&self.plan.request.cwd, |workspace| &workspace.project);
        let digest = Digest::of(key);
        let path = self.state.root.join(format!(
            "actions/keys/{}/{}.json",
            key_for(project),
            digest.hex()
        ));
        let slot = digest.0[..7]
            .iter()
            .fold(0, |slot, byte| slot << 8 | i64::from(*byte));
        Claim {
            path,
            slot,
            action,
            inputs,
        }
    }
}

impl Claim {
    /// Keeps every other run from this key until the file is closed or this process dies.
    pub fn lock(&self) -> Result<File> {
        let folder = self.path.with_file_name("");
        files::make_private_folder(&folder)?;
        let file = files::private().create(true).open(folder.join("lock"))?;
        let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
        let byte = libc::flock {
            l_type,
            l_whence,
            l_start: self.slot,
            l_len: 1,
            l_pid: 0,
        };
        fcntl(&file, FcntlArg::F_OFD_SETLKW(&byte)).context("cannot lock the idempotency key")?;
        Ok(file)
    }

    /// Where the receipt is if this was done before, or the denial if the key was used for something else.
    pub fn earlier(&self) -> Result<Result<Option<Place>, Decision>> {
        Ok(match files::load::<Use>(&self.path, FORMAT_VERSION)? {
            Some(used) if (used.action, used.inputs) != (self.action, self.inputs) => {
                Err(reused(&used.receipt.id))
            }
            used => Ok(used.map(|used| used.receipt)),
        })
    }

    pub fn record(&self, receipt: Place) -> Result<()> {
        files::store(
            &self.path,
            FORMAT_VERSION,
            &Use {
                action: self.action,
                inputs: self.inputs,
                receipt,
            },
        )
    }
}

/// A damaged record gives way to one that matches no action, since its effect may have happened.
pub fn check_keys(checkup: &mut Checkup) {
    let state = checkup.state;
    for folder in checkup.paths_in(&state.root.join("actions/keys")) {
        for path in checkup.paths_in(&folder) {
            if path.extension().is_none_or(|ending| ending != "json") {
                continue;
            }
            let repair = || {
                let spent = Use {
                    action: Digest([0; 32]),
                    inputs: Digest([0; 32]),
                    receipt: Place {
                        run: RunId::new("unknown".parse()?),
                        offset: 0,
                        id: "a damaged record".into(),
                    },
                };
                state.copy_aside(&path)?;
                files::store(&path, FORMAT_VERSION, &spent)
            };
            let read = files::load::<Use>(&path, FORMAT_VERSION);
            checkup.examine(&path, read, "that idempotency key is refused", repair);
        }
    }
}
