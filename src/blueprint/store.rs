//! Making, sealing and installing blueprints. An installed one is `blueprints/DIGEST/` in the state
//! folder, and what is expected of it is `blueprints/NAME@VERSION.json` in the configuration folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::{BUILT_IN, Identity, MANIFEST, Manifest, Verified, built_in, folder, resolve_built_in};
use crate::digest::Digest;
use crate::state::damage::{Checkup, Damaged};
use crate::state::{State, files};
use crate::text;

const RECORD_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Listed {
    #[serde(flatten)]
    pub identity: Identity,
    /// `None` for the built-in blueprint.
    #[serde(skip)]
    pub folder: Option<PathBuf>,
}

pub fn list(state: &State) -> Result<Vec<Listed>> {
    let Manifest { name, version, .. } = Manifest::parse(built_in::MANIFEST.as_bytes())?;
    let mut listed = vec![Listed {
        identity: Identity {
            name,
            version,
            digest: Digest::from_hex(built_in::DIGEST)?,
        },
        folder: None,
    }];
    let records = state.config.join("blueprints");
    for record in files::names_in(&records)?
        .iter()
        .filter(|name| name.ends_with(".json"))
    {
        if let Some(identity) = files::load::<Identity>(&records.join(record), RECORD_VERSION)? {
            listed.push(Listed {
                folder: Some(state.root.join("blueprints").join(identity.digest.hex())),
                identity,
            });
        }
    }
    listed[1..].sort_by_key(|listed| {
        (
            listed.identity.name.clone(),
            listed.identity.version.clone(),
        )
    });
    Ok(listed)
}

/// Starts a blueprint as a sealed copy of the built-in one, named after its folder.
pub fn new(path: &Path) -> Result<Digest> {
    let shown = text::path(path);
    ensure!(
        files::if_present(fs::read_dir(path))?.is_none_or(|mut entries| entries.next().is_none()),
        "{shown} is not empty"
    );
    let built_in = resolve_built_in()?.verify(&[])?;
    let name = path
        .file_name()
        .and_then(|name| name.to_str())
        .filter(|name| *name != BUILT_IN);
    let name = name
        .and_then(|name| name.parse().ok())
        .map_or_else(|| "custom".parse(), Ok)?;
    let manifest = Manifest {
        name,
        version: semver::Version::new(0, 1, 0),
        ..Manifest::parse(&built_in.manifest)?
    };
    let text = manifest.sealing(&built_in.files);
    folder::write(path, text.as_bytes(), &built_in.files)?;
    Ok(Digest::of(text))
}

/// Rewrites the manifest to list the files as they are now.
pub fn seal(path: &Path) -> Result<Digest> {
    let seal = || -> Result<Digest> {
        let (manifest, files) = folder::read(path)?;
        let text = Manifest::parse(&manifest)?.sealing(&files);
        fs::write(path.join(MANIFEST), &text)?;
        Ok(Digest::of(text))
    };
    seal().with_context(|| format!("cannot seal blueprint {}", text::path(path)))
}

pub fn install(state: &State, blueprint: &Verified) -> Result<()> {
    let Identity {
        name,
        version,
        digest,
    } = &blueprint.identity;
    ensure!(
        name.as_str() != BUILT_IN,
        "the name {BUILT_IN:?} belongs to the built-in blueprint; change it in the MANIFEST"
    );
    let record = state
        .config
        .join(format!("blueprints/{name}@{version}.json"));
    ensure!(
        files::load::<Identity>(&record, RECORD_VERSION)?
            .is_none_or(|installed| installed.digest == *digest),
        "{name}@{version} is already installed with other content; raise the version in its MANIFEST and seal it again"
    );
    let installed = state.folder("blueprints")?.join(digest.hex());
    let scratch = files::scratch_beside(&installed)?;
    folder::write(&scratch, &blueprint.manifest, &blueprint.files)?;
    files::remove_tree(&installed)?;
    fs::rename(scratch, installed)?;
    files::store(&record, RECORD_VERSION, &blueprint.identity)
}

pub fn check(checkup: &mut Checkup) {
    let state = checkup.state;
    for path in checkup.paths_in(&state.root.join("blueprints")) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Ok(digest) = Digest::from_hex(&name) else {
            continue;
        };
        let read = if is_whole(&path, digest) {
            Ok(())
        } else {
            Err(Damaged(path.clone()).into())
        };
        let cost = "that blueprint must be installed again";
        checkup.examine(&path, read, cost, || state.set_aside(&path));
    }
}

fn is_whole(installed: &Path, digest: Digest) -> bool {
    let Ok((manifest, files)) = folder::read(installed) else {
        return false;
    };
    let lists_these_files = |manifest: Manifest| {
        let found = files
            .iter()
            .map(|(path, bytes)| (path.clone(), Digest::of(bytes)));
        found.eq(manifest.files)
    };
    // A manifest that has its digest and cannot be parsed is another version's.
    Digest::of(&manifest) == digest
        && Manifest::parse(&manifest)
            .ok()
            .is_none_or(lists_these_files)
}
