//! What the GitHub profiles need to know of a workspace.

use std::path::Path;

use anyhow::{Context, Result};

use super::Draft;
use crate::git::{self, Repository};
use crate::policy::host::{Host, Target};
use crate::policy::network::Network;

/// In a request rule, this stands for the `OWNER/NAME` of the workspace's `origin`.
const REPOSITORY: &str = "{github_repository}";
const SSH_REMOTES: [&str; 2] = ["git@github.com:", "ssh://git@github.com/"];

pub fn name_repository(network: &mut Network, project: &Path) -> Result<()> {
    let patterns = network.allow.iter_mut().flat_map(|rule| {
        rule.requests
            .iter_mut()
            .flatten()
            .chain(&mut rule.deny_requests)
    });
    let mut patterns = patterns
        .filter(|pattern| pattern.path().contains(REPOSITORY))
        .peekable();
    if patterns.peek().is_none() {
        return Ok(());
    }
    let repository = origin(project).as_deref().and_then(repository_in).context(
        "this profile is for one GitHub repository, but the workspace has no remote named `origin` on github.com; \
         `git remote add origin URL` adds one",
    )?;
    patterns.try_for_each(|pattern| {
        pattern
            .to_string()
            .replace(REPOSITORY, &repository)
            .parse()
            .map(|named| *pattern = named)
    })
}

/// From the repository's own file, in which a sandbox cannot change it, and from no file that it includes.
fn origin(project: &Path) -> Option<String> {
    let config = git::read(&Repository::at(project, project)?.common.join("config"))?;
    let mut remotes = git::config::parse(&config)
        .entries
        .into_iter()
        .filter(|entry| entry.key.to_string() == "remote.origin.url");
    String::from_utf8(remotes.next()?.value).ok()
}

fn repository_in(url: &str) -> Option<String> {
    let (authority, path) = url
        .split_once("://")
        .map_or_else(|| url.split_once(':'), |(_, rest)| rest.split_once('/'))?;
    let (host, _) = Host::with_port(authority.rsplit('@').next()?).ok()?;
    let path = path.trim_matches('/');
    let (owner, name) = path.strip_suffix(".git").unwrap_or(path).split_once('/')?;
    // Nothing that a rule would read as a wildcard, or a server as a way up.
    let is_plain = |word: &str| {
        word.contains(|c| c != '.')
            && word
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    (host == github() && is_plain(owner) && is_plain(name)).then(|| format!("{owner}/{name}"))
}

fn github() -> Host {
    Host::Name("github.com".into())
}

/// Where GitHub is open over HTTPS but not over ssh, has git use the one for the other.
pub fn add(draft: &mut Draft) {
    let is_open = |port| {
        !draft
            .policy
            .network
            .access(&Target {
                host: github(),
                port,
            })
            .rules()
            .is_empty()
    };
    if is_open(443) && !is_open(22) {
        draft.env.insert(
            "GIT_CONFIG_COUNT".into(),
            SSH_REMOTES.len().to_string().into(),
        );
        for (number, remote) in SSH_REMOTES.into_iter().enumerate() {
            draft.env.insert(
                format!("GIT_CONFIG_KEY_{number}"),
                "url.https://github.com/.insteadOf".into(),
            );
            draft
                .env
                .insert(format!("GIT_CONFIG_VALUE_{number}"), remote.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_names_one_repository_or_none() {
        for url in [
            "git@github.com:us/app.git",
            "ssh://git@github.com/us/app",
            "https://u:p@GitHub.com/us/app.git/",
        ] {
            assert_eq!(repository_in(url).as_deref(), Some("us/app"), "{url}");
        }
        for url in [
            "https://github.com/us/*",
            "git@github.com:us/..",
            "https://github.com.test/us/app",
            "https://github.com/us",
            "/srv/app",
        ] {
            assert_eq!(repository_in(url), None, "{url}");
        }
    }
}
