//! What the rails are compiled from, apart from the policy. It is read where files can be.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::blueprint::Verified;
use crate::plan::Plan;
use crate::rails::secret_values;
use crate::sandbox::step::Action;
use crate::state::files;

const LARGEST_HIDDEN_FILE: u64 = 256 << 10;

#[derive(Serialize, Deserialize)]
pub struct Material {
    /// The blueprint's, by name.
    pub(super) rule_files: Vec<(String, Vec<u8>)>,
    /// The values in hidden and revealed files, which must not reach a model.
    pub(super) secrets: Vec<String>,
}

impl Material {
    pub fn read(blueprint: &Verified, plan: &Plan) -> Self {
        let hidden = plan
            .steps
            .iter()
            .filter(|step| step.action == Action::Empty && !step.path.starts_with("/proc"))
            .map(|step| step.path.to_path_buf());
        let revealed = plan.policy.filesystem.reveal.iter();
        let revealed = revealed.map(|path| plan.reach(path).real);
        let secrets = hidden
            .chain(plan.covered_secrets())
            .chain(revealed)
            .filter_map(|path| read_small_file(&path))
            .flat_map(|text| secret_values(&text));
        let rule_files = blueprint.files_under("rails/");
        Self {
            rule_files: rule_files
                .map(|(name, bytes)| (name.into(), bytes.into()))
                .collect(),
            secrets: secrets.collect(),
        }
    }
}

fn read_small_file(path: &Path) -> Option<String> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)
        .ok()?;
    let bytes = file
        .metadata()
        .ok()?
        .is_file()
        .then(|| files::read_limited(file, LARGEST_HIDDEN_FILE))?
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}
