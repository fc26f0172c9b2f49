//! Turns an OpenShell policy or a NemoClaw preset into a profile that allows no more than it did.

mod document;
mod findings;
mod hosts;
mod network;
mod paths;
mod requests;

use anyhow::{Context, Result, bail, ensure};

use super::Profile;
use document::Document;
pub use findings::{Finding, Outcome};
use findings::{Findings, Place};
pub use paths::PATH_FIELDS;

pub struct Imported {
    pub profile: Profile,
    /// Those that need a decision come first.
    pub findings: Vec<Finding>,
}

/// `accepted` names the fields whose rules are kept although they cannot be enforced.
pub fn from_yaml(bytes: &[u8], accepted: &[String]) -> Result<Imported> {
    let text = str::from_utf8(bytes)
        .ok()
        .context("it is not UTF-8 text: save it as UTF-8")?;
    let document: Document = serde_saphyr::from_str(text)?;
    match document.version {
        Some(1) => {}
        Some(version) => bail!("it has version {version}, and nemogate knows version 1"),
        None => ensure!(
            document.preset.is_some(),
            "an OpenShell policy has `version: 1`, and a NemoClaw preset has `preset:`; this has neither"
        ),
    }
    let mut findings = Findings::new(accepted);
    let mut profile = Profile::default();
    if let Some(original) = &document.filesystem_policy {
        profile.filesystem = paths::translate(original, &mut findings);
        findings.note(
            &Place::of("filesystem_policy"),
            "every sandbox reads the system's folders and toolchains, and has its own /tmp and home",
        );
    }
    for field in document.process.keys() {
        findings.note(
            &Place::of("process"),
            format_args!(
                "`{field}` cannot be enforced: the command runs as you, with no capabilities"
            ),
        );
    }
    profile.network.allow = network::translate(&document, &mut findings)?;
    if !findings.accepts_unknown(&Place::of("every rule"), document.others.keys()) {
        profile.network.allow.clear();
        profile.filesystem.read_if_present.clear();
        profile.filesystem.write.clear();
    }
    profile.description = document.preset.and_then(|preset| preset.description);
    findings.list.sort_by(|a, b| a.outcome.cmp(&b.outcome));
    Ok(Imported {
        profile,
        findings: findings.list,
    })
}
