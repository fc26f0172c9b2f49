//! `profile import`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use super::output::print;
use crate::plan::profiles::OperatorFile;
use crate::policy::Profile;
use crate::policy::import::{self, Finding, Outcome, PATH_FIELDS};
use crate::text;

#[derive(Args)]
#[command(after_help = "Examples:
  nemogate profile import policy.yaml > ~/.config/nemogate/profiles/moved.toml
  nemogate profile import policy.yaml --accept binaries             for every rule
  nemogate profile import policy.yaml --accept binaries:github_api  for one rule

Fields that nemogate cannot enforce are listed on standard error, and their rules are left out until you accept them.")]
pub struct Import {
    /// An OpenShell policy or a NemoClaw preset, in YAML
    file: PathBuf,
    /// Keep the rules that this field limits, although they then allow more; may repeat
    #[arg(long, value_name = "FIELD[:RULE]", value_delimiter = ',')]
    accept: Vec<String>,
}

impl Import {
    pub fn run(self) -> Result<()> {
        let file = OperatorFile::read(&std::path::absolute(&self.file)?)?;
        let imported = import::from_yaml(&file.bytes, &self.accept)
            .with_context(|| format!("cannot import {}", text::path(&self.file)))?;
        let accepted = imported
            .findings
            .iter()
            .filter(|finding| finding.outcome == Outcome::Accepted);
        let comments: String = accepted
            .map(|finding| format!("# {}\n", describe(finding)))
            .collect();
        let toml = without_defaults(&imported.profile)?;
        print(format_args!(
            "# Imported from {}\n{comments}\n{toml}",
            text::line(&self.file.to_string_lossy())
        ))?;
        if !imported.findings.is_empty() {
            let lines: String = imported
                .findings
                .iter()
                .map(|finding| format!("\n  {}", describe(finding)))
                .collect();
            let kept = imported.profile.network.allow.len();
            text::say(format_args!(
                "network rules imported: {kept}{lines}{}",
                self.remedies(&imported.findings)
            ));
        }
        Ok(())
    }

    /// The paths get a command of their own, so that accepting the network rules grants none of this machine.
    fn remedies(&self, findings: &[Finding]) -> String {
        let held: BTreeSet<&str> = findings
            .iter()
            .filter_map(|finding| {
                if let Outcome::Held(field) = &finding.outcome {
                    Some(&**field)
                } else {
                    None
                }
            })
            .collect();
        let (paths, rules): (Vec<&str>, Vec<&str>) = held
            .into_iter()
            .partition(|field| PATH_FIELDS.contains(field));
        let mut fields: Vec<&str> = self.accept.iter().map(String::as_str).collect();
        let mut remedies = String::new();
        for (what, more) in [("network rules", rules), ("paths too", paths)]
            .into_iter()
            .filter(|(_, more)| !more.is_empty())
        {
            fields.extend(more);
            let [file, fields] =
                [self.file.as_os_str(), fields.join(",").as_ref()].map(text::shell_word);
            remedies += &format!(
                "\nto accept that, and keep the {what}:\n  nemogate profile import {file} --accept {fields}"
            );
        }
        remedies
    }
}

fn describe(
    Finding {
        outcome,
        place,
        detail,
    }: &Finding,
) -> String {
    let label = match outcome {
        Outcome::Held(_) | Outcome::Dropped => "left out",
        Outcome::Accepted => "accepted",
        Outcome::Noted => "note    ",
    };
    text::line(&format!("{label}  {place}: {detail}")).into_owned()
}

fn without_defaults(profile: &Profile) -> Result<String> {
    fn prune(table: &mut toml::Table) {
        table.retain(|_, value| {
            value.as_table_mut().map(prune);
            !value.as_table().is_some_and(toml::Table::is_empty)
                && !value.as_array().is_some_and(Vec::is_empty)
        });
    }
    let mut table = toml::Table::try_from(profile)?;
    prune(&mut table);
    Ok(toml::to_string(&table)?)
}
