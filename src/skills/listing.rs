//! A store as a person or a script reads it.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use super::activations::Activation;
use super::ledger::{Change, Provenance, Ruling, Scope, Skill, Status, Version};
use super::rulings::{Choice, unknown};
use super::store::Store;
use crate::digest::Digest;
use crate::policy::RuleName;
use crate::staging::{Tree, diff};
use crate::state::RunId;
use crate::text;

const MOST_FOUND: usize = 20;

/// One version of a skill.
#[derive(Clone, Serialize)]
pub struct Row {
    pub store: String,
    pub name: String,
    pub version: usize,
    pub status: Status,
    pub provenance: Provenance,
    /// The one that it belongs to. With `None`, it is shared by all.
    pub repository: Option<text::OsText>,
    pub description: String,
    pub deletion: bool,
    pub digest: Option<Digest>,
    pub time: String,
    /// The run that wrote it, why that was tainted, and the version that it started from.
    pub run: Option<RunId>,
    pub taint: Option<String>,
    pub base: Option<usize>,
    /// The gate's decision, and the operator's.
    pub rule: RuleName,
    pub reason: String,
    pub ruling: Option<Ruling>,
    pub activations: usize,
}

#[derive(Serialize)]
pub struct Details {
    #[serde(flatten)]
    pub row: Row,
    pub activated_in: Vec<Activation>,
    /// The stored skills whose bodies went to the model in the run that wrote this one.
    pub written_under: Vec<String>,
    pub files: Vec<text::OsText>,
    /// Its files, against the active version if that is another.
    pub diff: String,
}

impl Row {
    pub fn label(&self) -> String {
        format!("{}@{}", self.name, self.version)
    }

    pub fn belongs_to(&self) -> String {
        let repository = self.repository.as_ref();
        repository.map_or("shared".into(), ToString::to_string)
    }

    /// What matters about it in one line.
    pub fn gist(&self) -> String {
        match (self.status, self.ruling) {
            (Status::Rejected, Some(_)) => "you rejected it".into(),
            (Status::Held | Status::Rejected, _) if self.deletion => {
                format!("a deletion; {}", self.reason)
            }
            (Status::Held | Status::Rejected, _) => self.reason.clone(),
            (Status::Deleted, _) if self.repository.is_some() => "deleted there alone".into(),
            _ => self.description.clone(),
        }
    }
}

/// The rows of several stores.
pub fn rows(stores: &[Store], all: bool) -> Result<Vec<Row>> {
    Ok(stores
        .iter()
        .map(|store| store.rows(all))
        .collect::<Result<Vec<_>>>()?
        .concat())
}

/// The active skills that best suit a task, best first.
pub fn search(stores: &[Store], task: &str) -> Result<Vec<Row>> {
    let mut found = stores
        .iter()
        .map(|store| store.search(task))
        .collect::<Result<Vec<_>>>()?
        .concat();
    found.sort_by(|(one, _), (other, _)| other.total_cmp(one));
    Ok(found
        .into_iter()
        .take(MOST_FOUND)
        .map(|(_, row)| row)
        .collect())
}

impl Store {
    /// These change whenever its rows do.
    pub fn lengths(&self) -> Result<[u64; 2]> {
        Ok([
            self.journal().length()?,
            self.activation_journal().length()?,
        ])
    }

    /// Each skill's active, held and latest versions, or with `all` every version.
    pub fn rows(&self, all: bool) -> Result<Vec<Row>> {
        let (activations, mut counts) = (self.activations()?, HashMap::new());
        activations
            .iter()
            .for_each(|seen| *counts.entry((&seen.name, seen.version)).or_default() += 1);
        let (ledger, mut rows) = (self.ledger()?, Vec::new());
        for (name, skill) in &ledger.skills {
            let is_news = |version: &Version| {
                version.number == skill.last_number()
                    && (version.ruling.is_none() || skill.active(&version.scope).is_none())
            };
            for version in &skill.versions {
                let is_current = skill.is_in_force(version) || version.status == Status::Held;
                if all || is_current || (is_news(version) && version.status != Status::Replaced) {
                    rows.push(self.row(
                        name,
                        version,
                        counts.get(&(name, version.number)).copied().unwrap_or(0),
                    ));
                }
            }
        }
        Ok(rows)
    }

    fn row(&self, name: &str, version: &Version, activations: usize) -> Row {
        let proposal = version.proposal.clone();
        Row {
            store: self.name.clone(),
            name: name.into(),
            version: version.number,
            status: version.status,
            provenance: proposal.provenance,
            repository: version.scope.repository().map(|own| own.path.clone()),
            description: proposal.description,
            deletion: proposal.change == Change::Deletion,
            digest: proposal.change.digest(),
            time: version.time.clone(),
            run: proposal.run,
            taint: proposal.taint,
            base: proposal.base,
            rule: proposal.decision.rule,
            reason: proposal.decision.reason,
            ruling: version.ruling,
            activations,
        }
    }

    /// Without a number: the latest version that waits for a person, or else the active or the last one.
    pub fn details(&self, choice: &Choice) -> Result<Details> {
        let name = &choice.name;
        let ledger = self.ledger()?;
        let skill = ledger.skills.get(name).with_context(|| unknown(name))?;
        let here = ledger.scope_of(choice.repository.as_ref());
        let held = || skill.versions.iter().filter(|v| v.status == Status::Held);
        let version = match choice.version {
            Some(number) => skill.version(number),
            None => held()
                .rfind(|version| version.scope == here)
                .or(held().next_back())
                .or(skill.own(&here))
                .or(skill.own(&Scope::Shared))
                .or(skill.versions.iter().rfind(|v| v.status == Status::Active))
                .or(skill.versions.last()),
        };
        let version =
            version.with_context(|| format!("{name} has versions 1 to {}", skill.last_number()))?;
        let mut activations = self.activations()?;
        let by_its_author = activations
            .iter()
            .filter(|seen| Some(&seen.run) == version.proposal.run.as_ref());
        let written_under = by_its_author
            .map(|seen| format!("{}@{}", seen.name, seen.version))
            .collect();
        activations.retain(|seen| seen.name == *name && seen.version == version.number);
        let content = version
            .proposal
            .change
            .digest()
            .map(|digest| self.content(digest))
            .transpose()?;
        Ok(Details {
            row: self.row(name, version, activations.len()),
            activated_in: activations,
            written_under,
            files: content
                .iter()
                .flat_map(|content| content.files.keys().map(Into::into))
                .collect(),
            diff: self.diff(skill, version)?,
        })
    }

    fn diff(&self, skill: &Skill, version: &Version) -> Result<String> {
        let change = version.proposal.change;
        let is_compared =
            |active: &&Version| active.number != version.number && change != Change::Unreadable;
        let sides = [
            skill
                .active(&version.scope)
                .filter(is_compared)
                .and_then(|active| active.proposal.change.digest()),
            change.digest(),
        ];
        let mut paths = BTreeSet::new();
        for digest in sides.into_iter().flatten() {
            paths.extend(self.content(digest)?.files.into_keys());
        }
        let side = |side: Option<Digest>, path: &Path| {
            side.map(|digest| diff::Version::read(&Tree::open(&self.version_folder(digest))?, path))
                .transpose()
        };
        let render = |path: &Path| {
            let (old, new) = (
                side(sides[0], path)?.unwrap_or_default(),
                side(sides[1], path)?.unwrap_or_default(),
            );
            Ok(diff::render(path, &old, &new))
        };
        paths.iter().map(|path| render(path)).collect()
    }
}

impl Details {
    /// Each topic with one safe line.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let row = &self.row;
        let runs: Vec<String> = self
            .activated_in
            .iter()
            .rev()
            .take(10)
            .map(|seen| seen.run.name.to_string())
            .collect();
        let mut activations = row.activations.to_string();
        if !runs.is_empty() {
            activations += &format!(", last in {}", runs.join(", "));
        }
        let facts = [
            (
                "skill",
                Some(format!("{} in the store {}", row.label(), row.store)),
            ),
            (
                "status",
                Some(row.ruling.map_or(row.status.to_string(), |by| {
                    format!("{} ({by} by you)", row.status)
                })),
            ),
            (
                "belongs to",
                Some(
                    row.repository
                        .as_ref()
                        .map_or("every repository (shared)".into(), ToString::to_string),
                ),
            ),
            ("change", row.deletion.then(|| "deletes the skill".into())),
            ("description", Some(row.description.clone())),
            ("provenance", Some(row.provenance.to_string())),
            (
                "written",
                Some(row.run.as_ref().map_or(row.time.clone(), |run| {
                    format!("{} by the run {run}", row.time)
                })),
            ),
            ("tainted", row.taint.clone()),
            (
                "edited from",
                row.base.map(|base| format!("{}@{base}", row.name)),
            ),
            ("written under", Some(self.written_under.join(", "))),
            ("gate", Some(format!("{} ({})", row.reason, row.rule))),
            ("digest", row.digest.map(String::from)),
            ("activations", Some(activations)),
        ];
        let known = facts
            .into_iter()
            .filter_map(|(topic, fact)| Some((topic, fact.filter(|fact| !fact.is_empty())?)));
        known
            .map(|(topic, fact)| (topic, text::line(&fact).into()))
            .collect()
    }
}

impl std::fmt::Display for Details {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.facts()
            .iter()
            .try_for_each(|(topic, fact)| writeln!(f, "{topic:<14}{fact}"))?;
        write!(f, "\n{}", self.diff)
    }
}
