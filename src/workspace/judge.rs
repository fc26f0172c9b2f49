//! The one judgement: may this version of a protected file be on the host without the operator's yes?

use std::path::{Path, PathBuf};

use super::Rulebook;
use super::area::parent;
use super::survey::{Role, is_one_of};
use super::version::Version;
use crate::git::config::Key;
use crate::git::edit::{self, Changes};
use crate::git::{LARGEST_FILE, gitfile_target, pointer, risk};
use crate::resolve::resolve;
use crate::staging::Tree;

/// A sandbox chooses the keys, and must not be able to make a record too long for the log.
const LONGEST_KEY: usize = 100;

pub struct Judge<'a> {
    pub book: &'a Rulebook,
    /// The area on the host.
    pub host: &'a Tree,
    /// The roots of all areas, the workspace's first.
    pub roots: &'a [PathBuf],
}

/// A change to the file at `path`, which is the protected `site` or lies in it.
pub struct Proposal<'a> {
    pub role: Role,
    pub site: &'a Path,
    pub path: &'a Path,
    pub old: Option<&'a Version<'a>>,
    pub new: Option<&'a Version<'a>>,
}

impl Judge<'_> {
    /// Why it may not, if it may not. A configuration is judged by [`Judge::allows_setting`] instead.
    pub fn objection(&self, proposal: &Proposal) -> Option<String> {
        let Proposal {
            role,
            site,
            path,
            old,
            new,
        } = *proposal;
        let text = || new.and_then(|new| new.read(LARGEST_FILE));
        let old_text = || {
            old.and_then(|old| old.read(LARGEST_FILE))
                .unwrap_or_default()
        };
        let folder = self.host.path().join(parent(path));
        let is_harmless = match role {
            Role::Settings if self.is_prose(proposal) => true,
            // Removing the workspace's own settings changes what runs. Removing a subfolder is ordinary work.
            Role::Settings => {
                new.is_none() && self.book.rules().protected.start_of(site) != Some(Path::new(""))
            }
            Role::Hooks => {
                let is_a_sample = path.extension().is_some_and(|ending| ending == "sample");
                let is_from_lfs =
                    || old.is_none() && text().is_some_and(|text| is_lfs_hook(path, &text));
                path != site && (is_a_sample || is_from_lfs())
            }
            Role::Named | Role::Secret | Role::GitConfig => false,
            _ if new.is_none() => true,
            Role::OutwardLink => new.is_some_and(|new| !matches!(new, Version::Link(_))),
            Role::Gitmodules => text().is_some_and(|text| {
                let mut changes = edit::changes(&old_text(), &text).into_iter();
                changes
                    .all(|(key, values)| values.iter().all(|value| risk::is_harmless(&key, value)))
            }),
            Role::Gitfile => {
                let target = |text: &[u8]| Some(folder.join(gitfile_target(text)?));
                let real = |target: &Path| self.without_links(target);
                text().and_then(|text| target(&text)).is_some_and(|new| {
                    // `git submodule` spells the same place anew.
                    let is_the_same =
                        || target(&old_text()).is_some_and(|old| real(&old) == real(&new));
                    self.is_in_an_area(&new) && (old.is_none() || is_the_same())
                })
            }
            Role::CommonDir => text().is_some_and(|text| {
                pointer(&text) == Path::new("../..")
                    && parent(&folder).ends_with("worktrees")
                    && self.is_in_an_area(&folder.join("../.."))
            }),
            Role::RebasePlan => {
                text().is_some_and(|text| runs_nothing_new(path, &text, &old_text()))
            }
        };
        (!is_harmless).then(|| role.reason().into())
    }

    /// Whether a gitfile leads to no repository. One could be put there later, by a link.
    pub fn dangles(&self, path: &Path, gitfile: &Version) -> bool {
        let text = gitfile.read(LARGEST_FILE).unwrap_or_default();
        gitfile_target(&text).is_some_and(|target| {
            !self
                .host
                .path()
                .join(parent(path))
                .join(target)
                .join("HEAD")
                .exists()
        })
    }

    /// Whether a key in the configuration at `path` may go from the `old` values to the `new`.
    pub fn allows_setting(
        &self,
        path: &Path,
        key: &Key,
        old: &[Vec<u8>],
        new: &[Vec<u8>],
        is_operators: bool,
    ) -> bool {
        let is_harmless = |value: &Vec<u8>| {
            if key.is("core", "worktree") {
                self.is_plain_folder(&self.host.path().join(parent(path)).join(pointer(value)))
            } else {
                risk::is_harmless(key, value)
            }
        };
        // The operator's next push would go elsewhere.
        let redirects =
            is_operators && risk::is_address(key) && (!old.is_empty() || key.name == "pushurl");
        // Taking a filter away would let the operator commit what it encrypts.
        let drops_a_filter = key.section == "filter" && new.is_empty();
        !redirects && !drops_a_filter && old.iter().chain(new).all(is_harmless)
    }

    fn is_prose(&self, proposal: &Proposal) -> bool {
        let rules = self.book.rules();
        let mut within_site = proposal
            .path
            .ancestors()
            .take_while(|above| *above != proposal.site);
        let Some(start) = within_site.find(|above| rules.prose.matches(above)) else {
            return false;
        };
        let mut below_start = proposal
            .path
            .ancestors()
            .take_while(|above| *above != start);
        let is_armed = |path: &Path| rules.armed.matches(path) || rules.protected.matches(path);
        // What a skill's hooks run is as protected as they are.
        let is_in_armed_skill = || {
            let Some(skill) = proposal
                .path
                .ancestors()
                .find(|above| above.parent() == Some(start))
            else {
                return false;
            };
            let header = self
                .host
                .read(&skill.join("SKILL.md"), LARGEST_FILE)
                .ok()
                .flatten();
            let has = |name: &str| {
                self.host
                    .stat(&skill.join(name))
                    .is_ok_and(|found| found.is_some())
            };
            header.is_some_and(|text| declares_hooks(&text))
                || has(".claude-plugin")
                || has("hooks")
        };
        let is_plain = proposal.new.is_none_or(|new| {
            // A power cut empties files, and that must not pass for the sandbox's work.
            let is_emptied =
                new.file().is_some_and(|file| file.size == 0) && proposal.old.is_some();
            !is_emptied
                && new
                    .read(16 * LARGEST_FILE)
                    .is_some_and(|text| !declares_hooks(&text))
        });
        is_plain && !below_start.any(is_armed) && !is_in_armed_skill()
    }

    /// A link on the way could be pointed elsewhere later, with no change to any protected file.
    fn without_links(&self, path: &Path) -> Option<PathBuf> {
        let found = resolve(path).ok()?;
        let is_ours = |path: &Path| self.roots.iter().any(|root| path.starts_with(root));
        (is_ours(&found.real) && !found.links.iter().any(|link| is_ours(&link.at)))
            .then_some(found.real)
    }

    /// Any repository there has its own files judged, unless it lies among prose.
    fn is_in_an_area(&self, git_dir: &Path) -> bool {
        let prose = &self.book.rules().prose;
        self.without_links(git_dir)
            .is_some_and(|real| !real.ancestors().any(|above| prose.matches(above)))
    }

    /// Whether git on the host may check files out there.
    fn is_plain_folder(&self, folder: &Path) -> bool {
        let Some(real) = self.without_links(folder) else {
            return false;
        };
        let inside = self
            .roots
            .iter()
            .find_map(|root| real.strip_prefix(root).ok());
        let is_special =
            |above: &Path| above.ends_with(".git") || self.book.rules().protected.matches(above);
        inside.is_some_and(|inside| !inside.ancestors().any(is_special))
    }
}

impl Role {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Settings => "an editor, shell or agent loads it",
            Self::Named => "protected",
            Self::Hooks => "a git hook",
            Self::GitConfig | Self::Gitmodules => "git's configuration",
            Self::Gitfile | Self::CommonDir => "points git at another repository",
            Self::RebasePlan => "a rebase would run it",
            Self::OutwardLink => "a link that leads out of the workspace",
            Self::Secret => "the sandbox's copy of a hidden file",
        }
    }
}

pub fn describe_settings(changes: &Changes) -> String {
    let shortened = |key: &Key| {
        key.to_string()
            .chars()
            .take(LONGEST_KEY)
            .collect::<String>()
    };
    let keys: Vec<String> = changes.keys().take(3).map(shortened).collect();
    let more = if changes.len() > keys.len() {
        " and more"
    } else {
        ""
    };
    format!("sets {}{more}", keys.join(", "))
}

/// Whether a hook is word for word what git-lfs installs, but for its message. Without it, the operator's
/// next push would send pointers and no content.
fn is_lfs_hook(path: &Path, text: &[u8]) -> bool {
    const STOCK: &str = r#"^#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 \|\| \{ (?:echo|printf) >&2(?: "(?:[A-Za-z0-9 .,;'()/%-]|\\n)*")+; exit 2; \}\ngit lfs (pre-push|post-checkout|post-commit|post-merge) "\$@"\n?$"#;
    let found = regex::bytes::Regex::new(STOCK)
        .ok()
        .and_then(|stock| stock.captures(text));
    found
        .zip(path.file_name())
        .is_some_and(|(found, name)| name.as_encoded_bytes() == &found[1])
}

/// Whether a Markdown file's header may have the key `hooks`.
fn declares_hooks(text: &[u8]) -> bool {
    let text = String::from_utf8_lossy(text);
    let Some(rest) = text
        .trim_start_matches('\u{feff}')
        .trim_start()
        .strip_prefix("---")
    else {
        return false;
    };
    let header = rest.split("\n---").next().unwrap_or(rest);
    match serde_saphyr::from_str::<serde_json::Map<String, serde_json::Value>>(header) {
        Ok(keys) => {
            keys.contains_key("hooks") || keys.contains_key("mcpServers") || keys.contains_key("<<")
        }
        Err(_) => header.contains("hooks") || header.contains('\\'),
    }
}

fn runs_nothing_new(path: &Path, text: &[u8], old: &[u8]) -> bool {
    // git runs `git-merge-STRATEGY`, which with a slash in it is a file of the work tree.
    if path
        .file_name()
        .is_some_and(|name| is_one_of(name, &["opts", "strategy"]))
    {
        return !text.contains(&b'/');
    }
    let lines = |text| <[u8]>::split(text, |byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    let accepted: std::collections::HashSet<&[u8]> = lines(old).collect();
    let mut commands =
        lines(text).filter(|line| line.starts_with(b"x") || line.starts_with(b"exec"));
    commands.all(|line| accepted.contains(line))
}
