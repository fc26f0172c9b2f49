//! What a decision rests on: a frozen copy of the inputs, and the output of the `evidence` command.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::proposal::Exact;
use super::runner::Ran;
use super::{Desk, work_folder};
use crate::digest::Digest;
use crate::gate::queue::new_id;
use crate::gate::shortened;
use crate::gate::ticket::Moment;
use crate::policy::Profile;
use crate::resolve::resolve;
use crate::staging::{Limits, Manifest, Node, Tree};
use crate::state::files;
use crate::text::{self, OsText};

const LIMITS: Limits = Limits {
    entries: 10_000,
    bytes: 1 << 30,
    depth: 32,
};
const FILES_SHOWN: usize = 20;

/// A copy that no sandbox can change. It is deleted when dropped.
pub(super) struct Frozen {
    pub folder: PathBuf,
    pub digest: Digest,
    listing: String,
}

impl Drop for Frozen {
    fn drop(&mut self) {
        // The run's end removes whatever is left.
        let _ = files::remove_tree(&self.folder);
    }
}

#[derive(Clone)]
pub(super) struct Evidence {
    pub inputs: Digest,
    /// Of the inputs and the command's output together.
    pub digest: Digest,
    pub taken: Moment,
    /// For the operator.
    pub listing: String,
    pub output: String,
}

impl Desk {
    /// Reads through the sandbox's own view, so a hidden file stays hidden and `--review` is honoured.
    pub(super) fn freeze(&self, inputs: &[PathBuf]) -> Result<Frozen> {
        let folder = work_folder(&self.state, self.gate.log().run()).join(new_id()?);
        files::make_private_folder(&folder)?;
        let mut frozen = Frozen {
            folder,
            digest: Digest::of(""),
            listing: String::new(),
        };
        let mut manifest = Manifest::default();
        if !inputs.is_empty() {
            let workspace = &self
                .plan
                .workspace
                .as_ref()
                .context("it has inputs, and this run has no workspace")?
                .path;
            let view = Tree::of_descriptor(self.inside.open_folder(workspace)?, workspace);
            let copy = Tree::open(&frozen.folder)?.insistent();
            for input in inputs {
                let found = view.freeze(input, LIMITS, &copy)?;
                ensure!(
                    !found.0.is_empty(),
                    "its input {} is missing, or behind a link",
                    text::path(input)
                );
                manifest.0.extend(found.0);
            }
        }
        (frozen.digest, frozen.listing) = (manifest.digest()?, listing(&manifest)?);
        Ok(frozen)
    }

    /// The command runs before anyone has approved anything, so it can write nowhere.
    pub(super) fn gather(&self, id: &str, exact: &Exact, frozen: &Frozen) -> Result<Evidence> {
        let (taken, mut ran) = (Moment::now(), Ran::default());
        if !exact.bound.evidence.is_empty() {
            let mut policy = exact.policy.clone();
            policy.filesystem.read.append(&mut policy.filesystem.write);
            ran = self.run(id, &exact.bound.evidence, &policy, &frozen.folder);
            if let Some(failure) = ran.failure() {
                self.admit(exact, &ran)?;
                bail!("its evidence is missing: the command {failure}");
            }
        }
        let digest = Digest::of(serde_json::to_vec(&(frozen.digest, ran.digest))?);
        Ok(Evidence {
            inputs: frozen.digest,
            digest,
            taken,
            listing: frozen.listing.clone(),
            output: shortened(ran.output),
        })
    }

    /// An action that writes where the agent reads can deliver untrusted data before it has ended.
    pub(super) fn taint_ahead(&self, exact: &Exact) -> Result<()> {
        let Profile {
            filesystem,
            network,
            ..
        } = &exact.policy;
        let is_shared = |path: &OsText| {
            let real = resolve(path).map_or_else(|_| path.to_path_buf(), |found| found.real);
            self.plan
                .steps
                .iter()
                .filter_map(|step| step.action.source())
                .any(|seen| seen.starts_with(&real) || real.starts_with(seen))
        };
        if (exact.taints || network.allow.iter().any(|rule| !rule.trusted))
            && filesystem.write.iter().any(is_shared)
        {
            self.gate.raise_taint(|| {
                format!(
                    "the action {} could write untrusted data where it reads",
                    exact.bound.name
                )
            })?;
        }
        Ok(())
    }

    /// Call before anything that a command printed goes to the agent.
    pub(super) fn admit(&self, exact: &Exact, ran: &Ran) -> Result<()> {
        let why = ran
            .tainted
            .as_deref()
            .or(exact.taints.then_some("the catalog says that it taints"));
        let name = &exact.bound.name;
        why.map_or(Ok(()), |why| {
            self.gate
                .raise_taint(|| format!("it read the output of the action {name} ({why})"))
        })
    }
}

fn listing(manifest: &Manifest) -> Result<String> {
    let mut lines = Vec::new();
    for (path, node) in &manifest.0 {
        match node {
            Node::File { digest, size, .. } => {
                lines.push(format!("{path} ({size} bytes, {digest})"))
            }
            Node::Folder { .. } => {}
            _ => bail!("its input {path} is a link; an action takes only files and folders"),
        }
    }
    let more = lines.drain(lines.len().min(FILES_SHOWN)..).count();
    lines.extend((more > 0).then(|| format!("and {more} more, {} bytes in all", manifest.bytes())));
    Ok(lines.join("\n"))
}

/// Whether anything at or below `path` may have changed since then. A socket may lead anywhere.
pub(super) fn may_have_changed(path: &Path, since: i64) -> bool {
    const SECOND: i64 = 1_000_000_000;
    let is_untouched = |metadata: &std::fs::Metadata| {
        let at = crate::staging::changed_at(metadata);
        // Some file systems keep whole seconds, or pairs of them.
        let at = if at % SECOND == 0 {
            at + 2 * SECOND
        } else {
            at
        };
        at < since && (metadata.is_file() || metadata.is_dir() || metadata.is_symlink())
    };
    let look = || {
        let top = path.metadata()?;
        ensure!(is_untouched(&top));
        let limits = Limits {
            entries: 1_000_000,
            ..Limits::NONE
        };
        let below =
            |_: &Path, metadata: &_| is_untouched(metadata).then_some(true).context("changed");
        if top.is_dir() {
            Tree::open(path)?.visit(Path::new(""), limits, below)
        } else {
            Ok(())
        }
    };
    look().is_err()
}
