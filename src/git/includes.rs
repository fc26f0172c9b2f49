//! The configuration that git on the host would use, with its includes followed.

use std::env;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;

use super::config::{Entry, parse};
use super::{Repository, read};

/// git's own limit.
const DEEPEST_INCLUDE: usize = 10;
const MOST_FILES: usize = 100;

#[derive(Default)]
pub struct Settings {
    /// From the system's files and the user's, in order.
    pub user: Vec<Setting>,
    pub repository: Vec<Setting>,
    /// Every file that an include names, whether or not it exists and its condition holds.
    pub included: Vec<PathBuf>,
}

pub struct Setting {
    pub entry: Entry,
    pub is_included: bool,
    /// The `onbranch:` conditions of the includes that lead to it. They change as the work goes on.
    pub conditions: Vec<Vec<u8>>,
}

impl Settings {
    pub fn load(home: &Path, repository: Option<&Repository>) -> Self {
        let mut loader = Loader {
            home,
            repository,
            settings: Self::default(),
        };
        // The repository's come first, because a condition in the user's files can ask about its remotes.
        if let Some(repository) = repository {
            let files = [
                repository.common.join("config"),
                repository.git_dir.join("config.worktree"),
            ];
            loader.settings.repository =
                files.iter().flat_map(|file| loader.read(file, 0)).collect();
        }
        let chosen = |variable| env::var_os(variable).map(|file| vec![PathBuf::from(file)]);
        let system = chosen("GIT_CONFIG_SYSTEM").unwrap_or_else(|| vec!["/etc/gitconfig".into()]);
        let global = chosen("GIT_CONFIG_GLOBAL")
            .unwrap_or_else(|| vec![user_file(home, "config"), home.join(".gitconfig")]);
        loader.settings.user = system
            .iter()
            .chain(&global)
            .flat_map(|file| loader.read(file, 0))
            .collect();
        loader.settings
    }

    /// Every entry that may count, the strongest last.
    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.user
            .iter()
            .chain(&self.repository)
            .map(|setting| &setting.entry)
    }

    pub fn is_on(&self, section: &str, name: &str) -> bool {
        let entry = self.all().rfind(|entry| entry.key.is(section, name));
        entry.is_some_and(|entry| {
            matches!(
                &entry.value.to_ascii_lowercase()[..],
                b"true" | b"yes" | b"on" | b"1"
            )
        })
    }

    /// The user's own list of ignored names or of attributes. A repository has no say in which file that is.
    pub fn user_list(&self, home: &Path, key: &str, default: &str) -> PathBuf {
        match self
            .user
            .iter()
            .rfind(|setting| setting.entry.key.is("core", key))
        {
            Some(named) => expand_path(home, named.entry.path(), Path::new("/")),
            None => user_file(home, default),
        }
    }
}

/// A file in the user's folder for git's settings.
pub fn user_file(home: &Path, name: &str) -> PathBuf {
    let base = env::var_os("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .filter(|base| base.is_absolute());
    base.unwrap_or_else(|| home.join(".config"))
        .join("git")
        .join(name)
}

/// A path as git's configuration spells it: `~` is the home, and variables mean nothing.
pub fn expand_path(home: &Path, path: &Path, base: &Path) -> PathBuf {
    path.strip_prefix("~")
        .map_or_else(|_| base.join(path), |rest| home.join(rest))
}

struct Loader<'a> {
    home: &'a Path,
    repository: Option<&'a Repository>,
    settings: Settings,
}

impl Loader<'_> {
    fn read(&mut self, file: &Path, depth: usize) -> Vec<Setting> {
        if depth > DEEPEST_INCLUDE
            || self.settings.included.len() >= MOST_FILES
            || !file.is_absolute()
        {
            return Vec::new();
        }
        let mut settings = Vec::new();
        for entry in parse(&read(file).unwrap_or_default()).entries {
            if entry.key.name != "path"
                || !matches!(entry.key.section.as_str(), "include" | "includeif")
            {
                settings.push(Setting {
                    entry,
                    is_included: depth > 0,
                    conditions: Vec::new(),
                });
                continue;
            }
            let path = expand_path(self.home, entry.path(), file.parent().unwrap_or(file));
            self.settings.included.push(path.clone());
            let mut included = self.read(&path, depth + 1);
            match entry.key.subsection {
                Some(condition) if condition.starts_with(b"onbranch:") => {
                    for setting in &mut included {
                        setting.conditions.push(condition.clone());
                    }
                }
                Some(condition) if !self.holds(&String::from_utf8_lossy(&condition), file) => {
                    continue;
                }
                _ => {}
            }
            settings.extend(included);
        }
        settings
    }

    fn holds(&self, condition: &str, file: &Path) -> bool {
        let Some((repository, (kind, pattern))) = self.repository.zip(condition.split_once(':'))
        else {
            return false;
        };
        match kind {
            "gitdir" | "gitdir/i" => {
                let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
                let mut whole = match pattern.split_once('/') {
                    Some(("~", rest)) => format!("{}/{rest}", real(self.home).display()),
                    Some((".", rest)) => {
                        format!("{}{rest}", real(file).with_file_name("").display())
                    }
                    Some(("", _)) => pattern.into(),
                    _ => format!("**/{pattern}"),
                };
                if whole.ends_with('/') {
                    whole.push_str("**");
                }
                let mut spellings = std::iter::once(repository.git_dir.clone())
                    .chain(as_the_shell_spells(repository));
                spellings
                    .any(|git_dir| matches(&whole, &git_dir.to_string_lossy(), kind == "gitdir/i"))
            }
            "hasconfig" => pattern
                .strip_prefix("remote.*.url:")
                .is_some_and(|pattern| {
                    let entries = self
                        .settings
                        .repository
                        .iter()
                        .map(|setting| &setting.entry);
                    let mut remotes = entries
                        .filter(|entry| entry.key.section == "remote" && entry.key.name == "url");
                    remotes.any(|remote| {
                        matches(pattern, &String::from_utf8_lossy(&remote.value), false)
                    })
                }),
            _ => false,
        }
    }
}

/// git also tries the path by which the user came, with its symlinks.
fn as_the_shell_spells(repository: &Repository) -> Option<PathBuf> {
    let here = PathBuf::from(env::var_os("PWD")?);
    let is_top = |folder: &&Path| {
        folder
            .canonicalize()
            .is_ok_and(|real| real == repository.top)
    };
    let top = here.ancestors().find(is_top)?;
    Some(top.join(repository.git_dir.strip_prefix(&repository.top).ok()?))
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
