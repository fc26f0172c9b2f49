//! What only the operator does: add, approve, reject, share, revoke and roll back.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

use super::commit::{Author, Commit};
use super::content::{Content, MAIN_FILE};
use super::decided::Decided;
use super::header::Document;
use super::ledger::{Change, Event, Ruling, Scope, Skill, Status, Version};
use super::store::Store;
use crate::digest::Digest;
use crate::policy::RuleName;
use crate::rails::MemoryRail;
use crate::staging::{Kind, Tree};
use crate::state::RepositoryId;
use crate::text;

/// `NAME` or `NAME@VERSION`. A version's number always stands for the same bytes.
#[derive(Clone, Debug)]
pub struct Choice {
    pub name: String,
    pub version: Option<usize>,
    /// Where the operator is. Without a number, the versions that count there are meant first.
    pub repository: Option<RepositoryId>,
}

impl FromStr for Choice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((name, version)) = text.rsplit_once('@') else {
            return Ok(Self {
                name: text.into(),
                version: None,
                repository: None,
            });
        };
        Ok(Self {
            name: name.into(),
            version: Some(
                version
                    .parse()
                    .context("a version is a number, as in NAME@2")?,
            ),
            repository: None,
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
    /// Adds each folder that is a skill, or each skill in it, for every repository. Skills that are active
    /// already are left out. The repository that the operator is in gives up its own versions of them.
    pub fn add(
        &self,
        rail: &MemoryRail,
        folders: &[PathBuf],
        repository: Option<&RepositoryId>,
    ) -> Result<Vec<Decided>> {
        let mut sources = Vec::new();
        for folder in folders {
            sources.extend(
                skills_in(folder).with_context(|| format!("cannot add {}", text::path(folder)))?,
            );
        }
        let mut commit = Commit::begin(self)?;
        let here = commit.ledger.scope_of(repository);
        let mut decided = Vec::new();
        for folder in sources {
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            let base = commit.ledger.active(&name, &Scope::Shared);
            let base = base.map(|(number, _)| number);
            let content = read_skill(&folder);
            let proposed = commit.propose(
                rail,
                &Author::Operator,
                &Scope::Shared,
                &name,
                base,
                content,
            )?;
            let is_refused = |one: &Decided| !one.proposal.decision.is_allowed();
            if proposed.as_ref().is_some_and(is_refused) {
                decided.extend(proposed);
                continue;
            }
            let restored = commit.withdraw(&name, &here);
            decided.extend(proposed.or(restored));
        }
        commit.finish()?;
        Ok(decided)
    }

    /// Carries out a ruling, and gives the version that it was about.
    pub fn rule(&self, ruling: Ruling, choice: &Choice, terms: Terms) -> Result<Version> {
        let mut commit = Commit::begin(self)?;
        let name = &choice.name;
        let here = commit.ledger.scope_of(choice.repository.as_ref());
        let skill = commit.ledger.skills.get(name);
        let skill = skill.with_context(|| unknown(name))?;
        let way_back = way_back_to_shared(skill, &here, choice);
        let (version, withdrawn) = match way_back {
            Some((own, shared)) if ruling == Ruling::Restored => (shared, Some(own.number)),
            _ => (choose(skill, &here, ruling, choice, terms)?, None),
        };
        let version = version.clone();
        let label = format!("{name}@{}", version.number);
        let change = version.proposal.change;
        if let Some(wanted) = terms.digest {
            ensure!(
                change.digest() == Some(wanted),
                "{label} does not have the digest {wanted}"
            );
        }
        ensure!(
            !matches!(ruling, Ruling::Shared | Ruling::Withdrawn) || version.scope != Scope::Shared,
            "{label} is shared already"
        );
        let goes_to_runs = matches!(ruling, Ruling::Approved | Ruling::Restored | Ruling::Shared);
        if goes_to_runs && change != Change::Deletion {
            let check = || {
                let digest = change
                    .digest()
                    .with_context(|| version.proposal.decision.reason.clone())?;
                ensure!(
                    version.proposal.decision.rule != RuleName::SkillsSchema,
                    version.proposal.decision.reason.clone()
                );
                Document::of(name, &self.content(digest)?).map(drop)
            };
            check().with_context(|| format!("{label} cannot be used"))?;
        }
        match withdrawn {
            Some(own) => commit.add(name, own, Event::Ruled(Ruling::Withdrawn)),
            None => commit.add(name, version.number, Event::Ruled(ruling)),
        }
        // Revoked by its name alone, a skill must not come back as the shared version beneath.
        if ruling == Ruling::Revoked
            && choice.version.is_none()
            && terms.digest.is_none()
            && let Some((shared, _)) = commit.ledger.active(name, &version.scope)
        {
            commit.add(name, shared, Event::Ruled(Ruling::Revoked));
        }
        commit.finish()?;
        Ok(version)
    }
}

impl Commit<'_> {
    /// Has a repository follow the shared version again. Gives that, if the repository did not.
    fn withdraw(&mut self, name: &str, scope: &Scope) -> Option<Decided> {
        scope.repository()?;
        let skill = self.ledger.skills.get(name)?;
        let own = skill.own(scope)?.number;
        let shared = skill.own(&Scope::Shared)?.clone();
        self.add(name, own, Event::Ruled(Ruling::Withdrawn));
        Some(Decided {
            name: name.into(),
            version: shared.number,
            proposal: shared.proposal,
        })
    }
}

/// A repository's own version and the shared one, if a rollback leads from the first to the second.
fn way_back_to_shared<'a>(
    skill: &'a Skill,
    here: &Scope,
    choice: &Choice,
) -> Option<(&'a Version, &'a Version)> {
    here.repository()?;
    let own = skill.own(here)?;
    let shared = skill.own(&Scope::Shared)?;
    let is_own_and_earlier = |version: &Version| {
        version.scope == *here && version.status == Status::Replaced && version.number < own.number
    };
    let is_meant = match choice.version {
        Some(number) => number == shared.number,
        None => {
            own.proposal.base == Some(shared.number)
                || !skill.versions.iter().any(is_own_and_earlier)
        }
    };
    is_meant.then_some((own, shared))
}

/// The folder may be a link, as it often is among dotfiles. Nothing in it may be.
fn read_skill(folder: &Path) -> Result<Content> {
    let content = Content::read(&Tree::open(&folder.canonicalize()?)?, Path::new(""))?;
    ensure!(!content.files.is_empty(), "it has no {MAIN_FILE}");
    Ok(content)
}

pub fn unknown(name: &str) -> String {
    format!("no skill is named {name:?}; `nemogate skills list` shows them")
}

/// The folder itself if it is a skill, or else the skills in it.
fn skills_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let folder = if folder.ends_with(MAIN_FILE) {
        folder.with_file_name(".")
    } else {
        folder.into()
    }
    .canonicalize()?;
    let tree = Tree::open(&folder)?;
    if tree.kind(Path::new(MAIN_FILE))?.is_some() {
        return Ok(vec![folder]);
    }
    let mut names = Vec::new();
    for (name, kind) in tree.list(Path::new(""))? {
        let is_skill = kind != Kind::File
            && folder
                .join(&name)
                .join(MAIN_FILE)
                .symlink_metadata()
                .is_ok();
        if is_skill {
            names.push(folder.join(name));
        }
    }
    ensure!(
        !names.is_empty(),
        "it has no {MAIN_FILE}, and neither has any folder in it"
    );
    Ok(names)
}

fn choose<'a>(
    skill: &'a Skill,
    here: &Scope,
    ruling: Ruling,
    choice: &Choice,
    terms: Terms,
) -> Result<&'a Version> {
    let name = &choice.name;
    let (fitting, needed): (&[Status], _) = match ruling {
        Ruling::Approved if terms.force => (&[Status::Held, Status::Rejected], "held or rejected"),
        Ruling::Approved | Ruling::Rejected => (&[Status::Held], "held"),
        Ruling::Revoked => (&[Status::Active], "active"),
        Ruling::Shared | Ruling::Withdrawn => (&[Status::Active, Status::Deleted], "active"),
        Ruling::Restored => (&[Status::Replaced, Status::Revoked], "replaced or revoked"),
    };
    let is_meant = |version: &&Version| match (choice.version, terms.digest) {
        (Some(number), _) => version.number == number,
        (None, Some(digest)) => version.proposal.change.digest() == Some(digest),
        // What was revoked comes back only by its number.
        (None, None) => ruling != Ruling::Restored || version.status != Status::Revoked,
    };
    let meant = || skill.versions.iter().filter(is_meant);
    let mut found: Vec<&Version> = meant()
        .filter(|version| fitting.contains(&version.status))
        .filter(|version| version.status != Status::Deleted || skill.is_in_force(version))
        .collect();
    // This repository's come first. After them the shared ones, which need no sharing.
    let is_own = |version: &&Version| version.scope == *here;
    let is_next =
        |version: &&Version| (version.scope == Scope::Shared) != (ruling == Ruling::Shared);
    if found.iter().any(is_own) {
        found.retain(is_own);
    } else if found.iter().any(is_next) {
        found.retain(is_next);
    }
    match (&found[..], meant().next_back()) {
        ([only], _) => Ok(only),
        ([first, .., last], _) if ruling == Ruling::Restored && first.scope == last.scope => {
            let active = skill.own(&last.scope);
            let active = active.map_or(usize::MAX, |active| active.number);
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
