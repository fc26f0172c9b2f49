//! Whether a new or changed protected file could make the host run something.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;

use super::baseline::Known;
use crate::plan::git::{LARGEST_FILE, gitfile_target, pointer, risk};
use crate::plan::guard::rules::{is_one_of, tool_settings};
use crate::plan::guard::{Found, Role, instructions};
use crate::plan::resolve::resolve;
use crate::staging::{Kind, Tree};

/// A sandbox chooses the keys, and must not be able to make a record too long for the log.
const LONGEST_KEY: usize = 100;

pub struct Objection {
    pub reason: String,
    /// What may stay of a configuration.
    pub harmless_part: Option<Vec<u8>>,
}

pub struct Judge<'a> {
    /// The area on the host.
    pub host: &'a Tree,
    /// The roots of all areas.
    pub roots: &'a [&'a Path],
    /// Whether an absolute path is a repository whose own files are judged too.
    pub is_checked_git_dir: &'a dyn Fn(&Path) -> bool,
}

impl Judge<'_> {
    /// The version in question is at `at` in `tree`. `known` is the one that the operator has accepted.
    pub fn objection(
        &self,
        found: &Found,
        tree: &Tree,
        at: &Path,
        known: Option<&Known>,
    ) -> Result<Option<Objection>> {
        let Some(metadata) = tree.stat(at)?.filter(|metadata| !metadata.is_dir()) else {
            return Ok(None);
        };
        let is_same = |known: &Known| {
            (known.node.size() == metadata.len() || !metadata.is_file())
                && tree
                    .node(at)
                    .is_ok_and(|node| node.as_ref() == Some(&known.node))
        };
        if known.is_some_and(is_same) {
            return Ok(None);
        }
        let is_readable = Kind::of(&metadata) == Kind::File && metadata.len() <= LARGEST_FILE;
        let text = if is_readable && found.role != Role::Hook {
            tree.read(at, LARGEST_FILE)?
        } else {
            None
        };
        let folder = self
            .host
            .path()
            .join(found.path.parent().unwrap_or(&found.path));
        let is_harmless = match (found.role, text) {
            (Role::GitConfig, Some(text)) => {
                return Ok(self.config_objection(&folder, &text, known));
            }
            (Role::Settings | Role::Instructions, Some(text)) => {
                known.is_none() && self.is_twin(found, &text)
            }
            (Role::Gitfile, Some(text)) => {
                known.is_none()
                    && gitfile_target(&text)
                        .is_some_and(|target| self.is_checked(&folder.join(target)))
            }
            (Role::CommonDir, Some(text)) => {
                pointer(&text) == Path::new("../..")
                    && folder
                        .parent()
                        .is_some_and(|parent| parent.ends_with("worktrees"))
                    && self.is_checked(&folder.join("../.."))
            }
            // git runs `git-merge-STRATEGY`, which with a slash in it is a file of the work tree.
            (Role::RebasePlan, Some(text))
                if found
                    .path
                    .file_name()
                    .is_some_and(|name| is_one_of(name, &["opts", "strategy"])) =>
            {
                !text.contains(&b'/')
            }
            (Role::RebasePlan, Some(text)) => !text
                .split(|byte| *byte == b'\n')
                .map(<[u8]>::trim_ascii_start)
                .any(|line| line.starts_with(b"x") || line.starts_with(b"exec")),
            _ => false,
        };
        Ok((!is_harmless).then(|| Objection {
            reason: reason(found).into(),
            harmless_part: None,
        }))
    }

    fn config_objection(
        &self,
        git_dir: &Path,
        text: &[u8],
        known: Option<&Known>,
    ) -> Option<Objection> {
        let accepted: HashSet<_> = known.iter().flat_map(|known| &known.risks).collect();
        let mut risks = risk::risks(text, |work_tree| {
            self.is_plain_folder(&git_dir.join(work_tree))
        });
        risks.retain(|risk| !accepted.contains(&risk.digest));
        let keys: Vec<String> = risks
            .iter()
            .take(3)
            .map(|risk| risk.key.chars().take(LONGEST_KEY).collect())
            .collect();
        let reason = format!(
            "sets {}{}",
            keys.join(", "),
            if risks.len() > keys.len() {
                " and more"
            } else {
                ""
            }
        );
        (!risks.is_empty()).then(|| Objection {
            reason,
            harmless_part: Some(risk::without(text, &risks)),
        })
    }

    /// A copy of the workspace's own settings, as a worktree or clone of it has.
    fn is_twin(&self, found: &Found, text: &[u8]) -> bool {
        let site = tool_settings(&found.path)
            .or(instructions::in_workspace(&found.path))
            .filter(|site| !site.as_os_str().is_empty());
        let at_root = site.and_then(|site| {
            self.host
                .read(found.path.strip_prefix(site).ok()?, LARGEST_FILE)
                .ok()?
        });
        at_root.is_some_and(|original| original == text)
    }

    /// A link on the way could be pointed elsewhere later, with no change to any protected file.
    fn without_links(&self, path: &Path) -> Option<std::path::PathBuf> {
        let found = resolve(path).ok()?;
        let is_ours = |path: &Path| self.roots.iter().any(|root| path.starts_with(root));
        (is_ours(&found.real) && !found.links.iter().any(|link| is_ours(&link.at)))
            .then_some(found.real)
    }

    fn is_checked(&self, git_dir: &Path) -> bool {
        self.without_links(git_dir)
            .is_some_and(|real| (self.is_checked_git_dir)(&real))
    }

    /// Whether git on the host may check files out there.
    fn is_plain_folder(&self, folder: &Path) -> bool {
        let inside = self
            .without_links(folder)
            .and_then(|real| Some(real.strip_prefix(self.roots.first()?).ok()?.to_owned()));
        inside.is_some_and(|inside| {
            tool_settings(&inside).is_none() && !inside.iter().any(|name| name == ".git")
        })
    }
}

pub fn reason_for_settings(path: &Path) -> &'static str {
    if tool_settings(path).is_some() {
        "an editor, shell or agent loads it"
    } else {
        "protected"
    }
}

pub fn reason(found: &Found) -> &'static str {
    match found.role {
        Role::Settings => reason_for_settings(&found.path),
        Role::Instructions => instructions::REASON,
        Role::Hook => "a git hook",
        Role::GitConfig => "git's configuration",
        Role::Gitfile | Role::CommonDir => "points git at another repository",
        Role::RebasePlan => "a rebase would run it",
    }
}
