//! What only the operator does: add, approve, reject, revoke and roll back.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

use super::check::SCHEMA_RULE;
use super::commit::{Author, Commit};
use super::content::{Content, MAIN_FILE};
use super::decided::Decided;
use super::header::Document;
use super::ledger::{Change, Event, Ruling, Skill, Status, Version};
use super::store::Store;
use crate::digest::Digest;
use crate::rails::MemoryRail;
use crate::staging::{Kind, Tree};
use crate::text;

/// `NAME` or `NAME@VERSION`. A version's number always stands for the same bytes.
#[derive(Clone, Debug)]
pub struct Choice {
    pub name: String,
    pub version: Option<usize>,
}

impl FromStr for Choice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((name, version)) = text.rsplit_once('@') else {
            return Ok(Self {
                name: text.into(),
                version: None,
            });
        };
        Ok(Self {
            name: name.into(),
            version: Some(
                version
                    .parse()
                    .context("a version is a number, as in NAME@2")?,
            ),
        })
    }
}

/// Conditions on a ruling.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    /// The version must have this digest.
    pub digest: Option<Digest>,
    /// Approves a version that was rejected.
    pub force: bool,
}

impl Store {
    /// Adds each folder that is a skill, or each skill in it. Skills that are active already are left out.
    pub fn add(&self, rail: &MemoryRail, folders: &[PathBuf]) -> Result<Vec<Decided>> {
        let mut sources = Vec::new();
        for folder in folders {
            sources.push(
                skills_in(folder).with_context(|| format!("cannot add {}", text::path(folder)))?,
            );
        }
        let (mut commit, mut decided) = (Commit::begin(self)?, Vec::new());
        for (parent, names) in sources {
            let parent = Tree::open(&parent)?;
            for folder in names {
                let name = folder.to_string_lossy();
                let base = commit.ledger.active(&name).map(|(number, _)| number);
                let content = Content::read(&parent, &folder).and_then(|content| {
                    ensure!(!content.files.is_empty(), "it has no {MAIN_FILE}");
                    Ok(content)
                });
                decided.extend(commit.propose(rail, &Author::Operator, &name, base, content)?);
            }
        }
        commit.finish()?;
        Ok(decided)
    }

    /// Carries out a ruling, and gives the version that it was about.
    pub fn rule(&self, ruling: Ruling, choice: &Choice, terms: Terms) -> Result<Version> {
        let mut commit = Commit::begin(self)?;
        let name = &choice.name;
        let version = choose(
            commit
                .ledger
                .skills
                .get(name)
                .with_context(|| unknown(name))?,
            ruling,
            choice,
            terms,
        )?;
        let (version, label) = (version.clone(), format!("{name}@{}", version.number));
        let change = version.proposal.change;
        if let Some(wanted) = terms.digest {
            ensure!(
                change.digest() == Some(wanted),
                "{label} does not have the digest {wanted}"
            );
        }
        if matches!(ruling, Ruling::Approved | Ruling::Restored) && change != Change::Deletion {
            let check = || {
                let digest = change
                    .digest()
                    .with_context(|| version.proposal.decision.reason.clone())?;
                ensure!(
                    version.proposal.decision.rule != SCHEMA_RULE,
                    version.proposal.decision.reason.clone()
                );
                Document::of(name, &self.content(digest)?).map(drop)
            };
            check().with_context(|| format!("{label} cannot be used"))?;
        }
        commit.add(name, version.number, Event::Ruled(ruling));
        commit.finish()?;
        Ok(version)
    }
}

pub fn unknown(name: &str) -> String {
    format!("no skill is named {name:?}; `nemogate skills list` shows them")
}

/// The folder that holds the skills, and their names.
fn skills_in(folder: &Path) -> Result<(PathBuf, Vec<PathBuf>)> {
    let folder = if folder.ends_with(MAIN_FILE) {
        folder.with_file_name(".")
    } else {
        folder.into()
    }
    .canonicalize()?;
    let tree = Tree::open(&folder)?;
    if let (Some(_), Some(parent), Some(name)) = (
        tree.kind(Path::new(MAIN_FILE))?,
        folder.parent(),
        folder.file_name(),
    ) {
        return Ok((parent.into(), vec![name.into()]));
    }
    let mut names = Vec::new();
    for (name, kind) in tree.list(Path::new(""))? {
        let is_skill = kind != Kind::File
            && folder
                .join(&name)
                .join(MAIN_FILE)
                .symlink_metadata()
                .is_ok();
        names.extend(is_skill.then(|| name.into()));
    }
    ensure!(
        !names.is_empty(),
        "it has no {MAIN_FILE}, and neither has any folder in it"
    );
    Ok((folder, names))
}

fn choose<'a>(
    skill: &'a Skill,
    ruling: Ruling,
    choice: &Choice,
    terms: Terms,
) -> Result<&'a Version> {
    let name = &choice.name;
    let (fitting, needed): (&[Status], _) = match ruling {
        Ruling::Approved if terms.force => (&[Status::Held, Status::Rejected], "held or rejected"),
        Ruling::Approved | Ruling::Rejected => (&[Status::Held], "held"),
        Ruling::Revoked => (&[Status::Active], "active"),
        Ruling::Restored => (&[Status::Replaced, Status::Revoked], "replaced or revoked"),
    };
    let is_meant = |version: &&Version| match (choice.version, terms.digest) {
        (Some(number), _) => version.number == number,
        (None, Some(digest)) => version.proposal.change.digest() == Some(digest),
        // What was revoked comes back only by its number.
        (None, None) => ruling != Ruling::Restored || version.status != Status::Revoked,
    };
    let meant = || skill.versions.iter().filter(is_meant);
    let found: Vec<&Version> = meant()
        .filter(|version| fitting.contains(&version.status))
        .collect();
    match (&found[..], meant().next_back()) {
        ([only], _) => Ok(only),
        ([.., last], _) if ruling == Ruling::Restored => {
            let active = skill.active().map_or(usize::MAX, |active| active.number);
            Ok(found
                .iter()
                .rfind(|version| version.number < active)
                .unwrap_or(last))
        }
        ([_, ..], _) => {
            let labels: Vec<String> = found
                .iter()
                .map(|version| format!("{name}@{}", version.number))
                .collect();
            bail!(
                "{name} has {} versions that are {needed}; name one of {}",
                labels.len(),
                labels.join(", ")
            )
        }
        ([], Some(last)) if ruling == Ruling::Approved && last.status == Status::Rejected => {
            let (number, reason) = (last.number, &last.proposal.decision.reason);
            bail!(
                "{name}@{number} was rejected ({reason}); if you have read it and want it, add --force"
            )
        }
        ([], Some(last)) => bail!(
            "{name}@{} is {}, and not {needed}",
            last.number,
            last.status
        ),
        ([], None) => {
            bail!(
                "{name} has no such version; `nemogate skills history {}` lists them",
                text::shell_word(name)
            )
        }
    }
}
