//! The part of a transaction that git carries out.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::git::Git;
use crate::text::OsText;

/// What is to become of one repository's refs.
#[derive(Clone, Serialize, Deserialize)]
pub struct RefUpdates {
    pub git_dir: OsText,
    /// Each ref's name, the id that it must still have (empty for none), and its new one.
    pub updates: Vec<(String, String, String)>,
    /// The branch that `HEAD` is to name.
    pub head: Option<String>,
    pub message: String,
}

impl RefUpdates {
    pub(super) fn carry_out(&self) -> Result<()> {
        let git = Git::at(&self.git_dir);
        let mut present = git.refs()?;
        present.extend(git.head().commit.map(|commit| ("HEAD".into(), commit)));
        let mut commands = String::new();
        for (name, old, new) in self
            .updates
            .iter()
            .filter(|(name, _, new)| present.get(name) != Some(new))
        {
            commands += &match (name.as_str(), old.as_str()) {
                ("HEAD", _) => format!("option no-deref\nupdate HEAD {new} {old}\n"),
                (_, "") => format!("create {name} {new}\n"),
                _ => format!("update {name} {new} {old}\n"),
            };
        }
        git.run(
            &["update-ref", "-m", &self.message, "--stdin"],
            commands.as_bytes(),
        )?;
        if let Some(branch) = &self.head {
            git.run(&["symbolic-ref", "-m", &self.message, "HEAD", branch], b"")?;
        }
        Ok(())
    }

    /// For refs that have moved since the steps were written down. Gives the branches that it has made.
    pub(super) fn land_aside(&self) -> Result<Vec<String>> {
        let git = Git::at(&self.git_dir);
        let mut branches = Vec::new();
        for (_, _, id) in &self.updates {
            let branch = format!("nemogate-{}", &id[..10]);
            git.run(
                &[
                    "update-ref",
                    "-m",
                    &self.message,
                    &format!("refs/heads/{branch}"),
                    id,
                ],
                b"",
            )?;
            branches.push(branch);
        }
        Ok(branches)
    }
}
