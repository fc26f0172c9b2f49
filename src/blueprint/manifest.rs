use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use semver::{Version, VersionReq};

use super::{Files, render};
use crate::digest::Digest;
use crate::state::Name;

pub struct Manifest {
    pub name: Name,
    pub version: Version,
    /// The nemogate versions that it works with.
    pub nemogate: VersionReq,
    pub files: BTreeMap<String, Digest>,
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes)
            .context("its MANIFEST is not UTF-8 text")?
            .trim_start_matches('\u{feff}');
        ensure!(
            text.lines().next().map(str::trim_end) == Some(render::FIRST_LINE),
            "its MANIFEST does not start with {:?}",
            render::FIRST_LINE
        );
        let field = |key: &str| {
            let value = text.lines().find_map(|line| {
                line.strip_prefix("# ")?
                    .strip_prefix(key)?
                    .strip_prefix(':')
            });
            value
                .map(str::trim)
                .with_context(|| format!("its MANIFEST has no \"# {key}:\" line"))
        };
        let listed = text
            .lines()
            .zip(1..)
            .filter(|(line, _)| !line.starts_with('#') && !line.trim().is_empty());
        let files = listed.map(|(line, number)| {
            let entry = line
                .split_once("  ")
                .and_then(|(hash, path)| Some((path.into(), Digest::from_hex(hash).ok()?)));
            entry.with_context(|| {
                format!("line {number} of its MANIFEST is not a SHA-256 and a file name")
            })
        });
        Ok(Self {
            name: field("name")?.parse()?,
            version: field("version")?
                .parse()
                .context("its version is not like 1.2.3")?,
            nemogate: field("nemogate")?
                .parse()
                .context("its nemogate requirement is not like >=0.1")?,
            files: files.collect::<Result<_>>()?,
        })
    }

    /// The text of this manifest, listing `files` instead.
    pub fn sealing(&self, files: &Files) -> String {
        let hashes = files
            .iter()
            .map(|(path, bytes)| (path.as_str(), Digest::of(bytes).hex()));
        render::manifest(
            self.name.as_str(),
            &self.version.to_string(),
            &self.nemogate.to_string(),
            hashes,
        )
    }
}
