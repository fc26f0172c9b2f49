//! Where each of a review's refs lands. A branch moves only forward, and no other ref moves.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use super::commits::{Diverged, Landing, tree_of};
use crate::git::{Head, Index, Refs};
use crate::state::Name;
use crate::workspace::repositories::RefsView;
use crate::workspace::snapshot::Stat;
use crate::workspace::version::Version;

pub(super) struct Lander<'a> {
    pub diverged: &'a Diverged,
    pub host: &'a RefsView,
    pub ours: &'a Refs,
    pub name: &'a Name,
    pub landing: &'a mut Landing,
}

impl Lander<'_> {
    fn is_forward(&self, reference: &str, id: &str) -> bool {
        match self.ours.get(reference) {
            Some(ours) => {
                // What the operator has dropped from the branch must not come back.
                let base = self.diverged.base.0.get(reference);
                self.host.git.is_ancestor(ours, id)
                    && base.is_none_or(|base| base == ours || self.host.git.is_ancestor(base, ours))
            }
            // The operator has deleted it, or has a ref in whose place it would need a folder.
            None => !self.diverged.base.0.contains_key(reference) && self.is_free(reference),
        }
    }

    fn is_free(&self, reference: &str) -> bool {
        let taken = self
            .ours
            .keys()
            .chain(self.landing.refs.updates.iter().map(|(name, ..)| name));
        !taken.into_iter().any(|name| {
            Path::new(name).starts_with(reference) || Path::new(reference).starts_with(name)
        })
    }

    fn update(&mut self, reference: &str, id: &str) {
        let old = self.ours.get(reference).cloned().unwrap_or_default();
        self.landing
            .refs
            .updates
            .push((reference.into(), old, id.into()));
    }

    /// Checks out on the host what the review has checked out, if the operator has not moved on. Tells whether.
    pub fn follow(&mut self, ours: &Head, checked_out: &BTreeSet<String>) -> Result<bool> {
        let (base, theirs) = (&self.diverged.base.1, &self.diverged.theirs.1);
        let Some(tip) = &theirs.commit else {
            return Ok(false);
        };
        let can_follow = match &theirs.branch {
            _ if ours == theirs => return Ok(true),
            Some(branch) if ours.branch.as_ref() == Some(branch) => {
                base.branch == ours.branch && self.is_forward(branch, tip)
            }
            Some(branch) => {
                ours == base && !checked_out.contains(branch) && self.is_forward(branch, tip)
            }
            None => ours == base && ours.branch.is_none(),
        };
        if !can_follow {
            return Ok(false);
        }
        let Ok(index) = self.moved_index(ours, tip) else {
            return Ok(false);
        };
        self.landing.index = Some(index);
        match &theirs.branch {
            Some(branch) => self.update(branch, tip),
            None => self.landing.refs.updates.push((
                "HEAD".into(),
                ours.commit.clone().unwrap_or_default(),
                tip.clone(),
            )),
        }
        if theirs.branch != ours.branch {
            self.landing.refs.head = theirs.branch.clone();
        }
        let branch = theirs.branch.as_deref().map_or("HEAD", short_name);
        self.landing
            .messages
            .push(format!("{branch} is now at {}", &tip[..10]));
        Ok(true)
    }

    /// What the operator has staged stays so, and is a failure where the commits change it too.
    fn moved_index(&self, ours: &Head, tip: &str) -> Result<Version<'static>> {
        let repository = &self.diverged.repository;
        let draft = self.host.scratch("index-draft");
        let found = repository.git_dir.join("index").metadata().ok();
        if found.is_some() {
            std::fs::write(&draft, Index::of(repository).to_bytes())?;
        }
        let git = self
            .host
            .git
            .clone()
            .with("GIT_INDEX_FILE", &draft)
            .patient();
        git.run(&["read-tree", "-m", "-i", &tree_of(&git, ours)?, tip], b"")?;
        // git trusts an entry's times only if they are older than the index's.
        let stat = found.as_ref().map(Stat::from);
        Ok(Version::of_bytes(
            std::fs::read(draft)?,
            stat.map_or(0o644, |stat| stat.permissions()),
        )
        .dated(stat.map(|stat| stat.modified)))
    }

    pub fn land_ref(
        &mut self,
        reference: &str,
        id: &str,
        is_their_head: bool,
        is_checked_out: bool,
    ) {
        let name = self.name;
        let is_new = !self.ours.contains_key(reference);
        if self
            .ours
            .get(reference)
            .is_some_and(|ours| ours == id || self.host.git.is_ancestor(id, ours))
        {
            return;
        }
        let is_branch = reference.starts_with("refs/heads/");
        let can_move = is_branch
            || reference.starts_with("refs/remotes/")
            || (is_new && reference.starts_with("refs/tags/"));
        if can_move && !is_checked_out && self.is_forward(reference, id) {
            self.update(reference, id);
            if is_branch {
                self.landing.messages.push(format!(
                    "{} is now at {}",
                    short_name(reference),
                    &id[..10]
                ));
            }
        } else if is_their_head {
            self.land_aside(short_name(reference), &format!("nemogate/{name}"), id);
        } else if is_branch {
            let branch = short_name(reference);
            self.land_aside(
                branch,
                &format!("nemogate/{name}-{}", branch.replace('/', "-")),
                id,
            );
        } else if !reference.starts_with("refs/remotes/") {
            let what = short_name(reference);
            let branch =
                self.new_branch(&format!("nemogate/{name}-{}", what.replace('/', "-")), id);
            self.landing
                .messages
                .push(format!("the review's {what} is kept as {branch}"));
        }
    }

    pub fn land_aside(&mut self, what: &str, branch: &str, id: &str) {
        let branch = self.new_branch(branch, id);
        self.landing.messages.push(format!("the review's commits on {what} are on {branch}, because yours cannot simply move forward; to take them: git merge {branch}"));
    }

    /// Gives the name that it has got.
    fn new_branch(&mut self, branch: &str, id: &str) -> String {
        // A name may have what no branch's may.
        let branch = branch.replace('.', "-");
        let numbered = (2..100).map(|number| format!("{branch}-{number}"));
        let candidates = std::iter::once(branch.clone())
            .chain(numbered)
            .chain([branch.replace('/', "-")]);
        let is_usable = |reference: &String| {
            self.ours
                .get(reference)
                .map_or_else(|| self.is_free(reference), |ours| ours == id)
        };
        let reference = candidates
            .map(|branch| format!("refs/heads/{branch}"))
            .find(is_usable)
            .unwrap_or(format!("refs/nemogate/{id}"));
        self.update(&reference, id);
        short_name(&reference).into()
    }
}

fn short_name(reference: &str) -> &str {
    reference
        .strip_prefix("refs/heads/")
        .or(reference.strip_prefix("refs/"))
        .unwrap_or(reference)
}
