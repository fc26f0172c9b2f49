//! The first two stages: resolve a blueprint, then verify it against a digest kept elsewhere.

mod folder;
mod manifest;
mod render;
mod store;

mod built_in {
    include!(concat!(env!("OUT_DIR"), "/built_in.rs"));
}

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use semver::{Version, VersionReq};
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::state::{Name, State};
use crate::text;
use manifest::Manifest;
pub use store::{Listed, check, install, list, new, seal};

const MANIFEST: &str = "MANIFEST";
const BUILT_IN: &str = "default";

type Files = BTreeMap<String, Cow<'static, [u8]>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub name: Name,
    pub version: Version,
    pub digest: Digest,
}

/// A blueprint that has been read, and of which nothing may be used yet.
pub struct Resolved {
    label: String,
    manifest: Vec<u8>,
    files: Files,
    /// Digests that were compiled in, or recorded at install.
    recorded: Vec<Digest>,
}

/// The very bytes that were hashed. Only [`Resolved::verify`] makes one.
pub struct Verified {
    identity: Identity,
    manifest: Vec<u8>,
    files: Files,
}

/// Finds `NAME`, `NAME@REQ` or a folder. With no choice, it is the built-in blueprint.
pub fn resolve(state: &State, choice: Option<&Path>, cwd: &Path) -> Result<Resolved> {
    let Some(choice) = choice else {
        return resolve_built_in();
    };
    let text = choice.to_string_lossy();
    let (name, wanted) = text.split_once('@').unwrap_or((&text, "*"));
    let listed = list(state)?;
    let named: Vec<&Listed> = listed
        .iter()
        .filter(|listed| listed.identity.name.as_str() == name)
        .collect();
    // A known name wins, so that a folder in the workspace cannot stand in for it.
    if named.is_empty() && (text.contains('/') || cwd.join(choice).is_dir()) {
        return resolve_folder(
            &cwd.join(choice),
            listed.iter().map(|listed| listed.identity.digest).collect(),
        );
    }
    ensure!(
        !named.is_empty(),
        "no blueprint is named {name:?}; `nemogate blueprint list` shows those installed"
    );
    // A bare version means that version, not Cargo's "or any compatible one".
    let exact = wanted.starts_with(|c: char| c.is_ascii_digit()) && !wanted.contains(['*', 'x']);
    let requirement = VersionReq::parse(&format!("{}{wanted}", if exact { "=" } else { "" }))
        .with_context(|| {
            format!("{wanted:?} is not a version requirement like 1.2.3, ^1.2 or >=1")
        })?;
    let matching = named
        .iter()
        .filter(|listed| requirement.matches(&listed.identity.version));
    match matching.max_by_key(|listed| &listed.identity.version) {
        Some(Listed {
            folder: Some(folder),
            identity,
        }) => resolve_folder(folder, vec![identity.digest]),
        Some(_) => resolve_built_in(),
        None => {
            let versions: Vec<String> = named
                .iter()
                .map(|listed| listed.identity.version.to_string())
                .collect();
            bail!(
                "no version of blueprint {name} meets {requirement}; there is {}",
                versions.join(", ")
            )
        }
    }
}

/// The blueprint that is compiled in.
pub fn built_in() -> Result<Verified> {
    resolve_built_in()?.verify(&[])
}

fn resolve_built_in() -> Result<Resolved> {
    Ok(Resolved {
        label: BUILT_IN.into(),
        manifest: built_in::MANIFEST.into(),
        files: built_in::FILES
            .iter()
            .map(|&(name, bytes)| (name.into(), bytes.into()))
            .collect(),
        recorded: vec![Digest::from_hex(built_in::DIGEST)?],
    })
}

pub fn resolve_folder(path: &Path, recorded: Vec<Digest>) -> Result<Resolved> {
    let label = text::path(path).to_string();
    let (manifest, files) =
        folder::read(path).with_context(|| format!("cannot read blueprint {label}"))?;
    Ok(Resolved {
        label,
        manifest,
        files,
        recorded,
    })
}

impl Resolved {
    /// The digest that it claims, which proves nothing by itself.
    pub fn digest(&self) -> Digest {
        Digest::of(&self.manifest)
    }

    /// Checks the manifest against a recorded or `given` digest, and every file against the manifest.
    pub fn verify(self, given: &[Digest]) -> Result<Verified> {
        let identity = self
            .check(given)
            .with_context(|| format!("blueprint {} failed verification", self.label))?;
        Ok(Verified {
            identity,
            manifest: self.manifest,
            files: self.files,
        })
    }

    fn check(&self, given: &[Digest]) -> Result<Identity> {
        let digest = self.digest();
        if !self.recorded.contains(&digest) && !given.contains(&digest) {
            match given.first() {
                Some(expected) => bail!("its digest is {digest}, not the expected {expected}"),
                None => bail!(
                    "its digest, {digest}, is not one that was installed, and no other is expected\n  \
                     give the digest that `blueprint seal` printed:  --digest sha256:HEX\n  \
                     or record it:  nemogate blueprint install DIR"
                ),
            }
        }
        let manifest = Manifest::parse(&self.manifest)?;
        for (path, expected) in &manifest.files {
            let bytes = self
                .files
                .get(path)
                .with_context(|| format!("{path} is missing"))?;
            ensure!(
                Digest::of(bytes) == *expected,
                "{path} was changed: its SHA-256 digest is not the one in the manifest"
            );
        }
        if let Some(extra) = self
            .files
            .keys()
            .find(|path| !manifest.files.contains_key(*path))
        {
            bail!("{extra} is an extra file that the manifest does not list");
        }
        let ours = Version::parse(env!("CARGO_PKG_VERSION"))?;
        ensure!(
            manifest.nemogate.matches(&ours),
            "it needs nemogate version {}, and this is {ours}",
            manifest.nemogate
        );
        Ok(Identity {
            name: manifest.name,
            version: manifest.version,
            digest,
        })
    }
}

impl Verified {
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn file(&self, path: &str) -> Option<&[u8]> {
        self.files.get(path).map(|bytes| &**bytes)
    }

    /// The files whose path starts with `prefix`, each with the rest of its path.
    pub fn files_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a [u8])> {
        self.files
            .iter()
            .filter_map(move |(path, bytes)| Some((path.strip_prefix(prefix)?, &**bytes)))
    }
}

impl std::fmt::Display for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}@{} {}", self.name, self.version, self.digest)
    }
}
