//! The configuration that git on the host would use, with its includes followed.

use std::env;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;

use super::config::{Entry, parse};
use super::{Repository, read};
use crate::plan::host::Host;

/// git's own limit.
const DEEPEST_INCLUDE: usize = 10;
const MOST_FILES: usize = 100;

#[derive(Default)]
pub struct Settings {
    /// From the system's files and the user's, in order.
    pub user: Vec<Entry>,
    pub repository: Vec<Entry>,
    /// Every file that git reads or might come to read, whether or not it exists.
    pub files: Vec<PathBuf>,
}

impl Settings {
    pub fn of_repository(host: &Host, repository: &Repository) -> Self {
        let mut loader = Loader {
            host,
            repository: Some(repository),
            settings: Self::default(),
        };
        let files = [
            repository.common.join("config"),
            repository.git_dir.join("config.worktree"),
        ];
        loader.settings.repository = files
            .iter()
            .flat_map(|file| loader.entries(file, 0))
            .collect();
        loader.settings
    }

    pub fn load(host: &Host, repository: Option<&Repository>) -> Self {
        // The repository's come first, because a condition in the user's files can ask about its remotes.
        let settings = repository
            .map(|repository| Self::of_repository(host, repository))
            .unwrap_or_default();
        let mut loader = Loader {
            host,
            repository,
            settings,
        };
        let chosen = |variable| env::var_os(variable).map(|file| vec![PathBuf::from(file)]);
        let system = chosen("GIT_CONFIG_SYSTEM").unwrap_or_else(|| vec!["/etc/gitconfig".into()]);
        let global = chosen("GIT_CONFIG_GLOBAL")
            .unwrap_or_else(|| vec![user_file(host, "config"), host.home.real.join(".gitconfig")]);
        loader.settings.user = system
            .iter()
            .chain(&global)
            .flat_map(|file| loader.entries(file, 0))
            .collect();
        loader.settings
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.user.iter().chain(&self.repository)
    }

    /// The entry that counts for a key.
    pub fn get(&self, section: &str, name: &str) -> Option<&Entry> {
        self.all().rfind(|entry| entry.is(section, name))
    }
}

/// A file in the user's folder for git's settings.
pub fn user_file(host: &Host, name: &str) -> PathBuf {
    let base = env::var_os("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .filter(|base| base.is_absolute());
    base.unwrap_or_else(|| host.home.real.join(".config"))
        .join("git")
        .join(name)
}

impl Host {
    /// A path as git's configuration spells it: `~` is the home, and variables mean nothing.
    pub fn git_path(&self, path: &Path, base: &Path) -> PathBuf {
        path.strip_prefix("~")
            .map_or_else(|_| base.join(path), |rest| self.home.real.join(rest))
    }
}

struct Loader<'a> {
    host: &'a Host,
    repository: Option<&'a Repository>,
    settings: Settings,
}

impl Loader<'_> {
    fn entries(&mut self, file: &Path, depth: usize) -> Vec<Entry> {
        if depth > DEEPEST_INCLUDE || self.settings.files.len() >= MOST_FILES || !file.is_absolute()
        {
            return Vec::new();
        }
        self.settings.files.push(file.into());
        let (folder, mut entries) = (file.parent().unwrap_or(file), Vec::new());
        for entry in parse(&read(file).unwrap_or_default()).entries {
            if entry.name != "path" || !matches!(entry.section.as_str(), "include" | "includeif") {
                entries.push(entry);
                continue;
            }
            // Read even if its condition is false, which a sandbox can change by switching branch.
            let included = self.entries(&self.host.git_path(entry.path(), folder), depth + 1);
            if entry
                .subsection
                .is_none_or(|condition| self.holds(&String::from_utf8_lossy(&condition), folder))
            {
                entries.extend(included);
            }
        }
        entries
    }

    fn holds(&self, condition: &str, folder: &Path) -> bool {
        let Some((repository, (kind, pattern))) = self.repository.zip(condition.split_once(':'))
        else {
            return false;
        };
        let anything_below = if pattern.ends_with('/') { "**" } else { "" };
        match kind {
            "gitdir" | "gitdir/i" => {
                let whole = match pattern.split_once('/') {
                    Some(("~", rest)) => format!("{}/{rest}", self.host.home.real.display()),
                    Some((".", rest)) => format!("{}/{rest}", folder.display()),
                    Some(("", _)) => pattern.into(),
                    _ => format!("**/{pattern}"),
                };
                matches(
                    &(whole + anything_below),
                    &repository.git_dir.to_string_lossy(),
                    kind == "gitdir/i",
                )
            }
            "onbranch" => {
                let head =
                    String::from_utf8(read(&repository.git_dir.join("HEAD")).unwrap_or_default());
                let branch = head
                    .as_deref()
                    .ok()
                    .and_then(|head| head.trim_end().strip_prefix("ref: refs/heads/"));
                branch.is_some_and(|branch| {
                    matches(&format!("{pattern}{anything_below}"), branch, false)
                })
            }
            "hasconfig" => pattern
                .strip_prefix("remote.*.url:")
                .is_some_and(|pattern| {
                    let mut remotes = self
                        .settings
                        .repository
                        .iter()
                        .filter(|e| e.section == "remote" && e.name == "url");
                    remotes.any(|remote| {
                        matches(pattern, &String::from_utf8_lossy(&remote.value), false)
                    })
                }),
            _ => false,
        }
    }
}

fn matches(pattern: &str, text: &str, any_case: bool) -> bool {
    // The usual condition is a plain folder, which is not worth compiling.
    match pattern
        .strip_suffix("**")
        .filter(|start| start.ends_with('/') && !start.contains(['*', '?', '[', '\\']))
    {
        Some(start) if !any_case => text.starts_with(start),
        _ => {
            let glob = GlobBuilder::new(pattern)
                .literal_separator(true)
                .case_insensitive(any_case)
                .build();
            glob.is_ok_and(|glob| glob.compile_matcher().is_match(text))
        }
    }
}
