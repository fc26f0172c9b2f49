//! Which folder the command works in, and when the current folder must not be it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Request;
use super::host::Host;
use super::view::{refuse_planted_links, starts_with_dot};
use crate::policy::Profile;
use crate::policy::locked::WorkspaceMode;
use crate::resolve::{Resolved, resolve};
use crate::text::{self, OsText};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workspace {
    pub path: OsText,
    pub mode: WorkspaceMode,
    /// The repository that it is in, or else the workspace itself.
    pub project: OsText,
}

/// The would-be workspace, known before any profile is read.
pub struct Place {
    pub folder: Resolved,
    pub project: PathBuf,
    /// Why it is not granted unless it is named.
    pub unfit: Option<&'static str>,
    named: bool,
}

const SYSTEM_TREES: [&str; 13] = [
    "/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/nix", "/proc", "/run", "/sbin", "/snap",
    "/sys", "/usr",
];
const SYSTEM_FOLDERS: [&str; 10] = [
    "/",
    "/home",
    "/media",
    "/mnt",
    "/opt",
    "/srv",
    "/var",
    "/var/home",
    "/var/tmp",
    "/var/www",
];
const SYSTEM_DATA: [&str; 7] = [
    "/var/backups",
    "/var/cache",
    "/var/lib",
    "/var/log",
    "/var/mail",
    "/var/opt",
    "/var/spool",
];
/// Where people keep projects inside system trees.
const PROJECT_PARENTS: [&str; 4] = ["/dev/shm", "/run/media", "/usr/local/src", "/usr/src"];

impl Place {
    pub fn of(request: &Request, host: &Host) -> Result<Self> {
        let path = request
            .workspace
            .as_ref()
            .map_or(request.cwd.to_path_buf(), |named| request.cwd.join(named));
        let mut folder =
            resolve(&path).with_context(|| format!("cannot look up {}", text::path(&path)))?;
        ensure!(
            folder.exists && folder.real.is_dir(),
            "the workspace {} does not exist, or is not a folder",
            text::path(&path)
        );
        let named = request.workspace.is_some();
        if named && unfit(&request.cwd, &host.home.real).is_none() {
            let project = [project_of(&request.cwd, host)];
            refuse_planted_links(&folder, &project)?;
            // Even within the project, a link could select a folder that is protected only as a part of it.
            ensure!(
                !folder
                    .links
                    .iter()
                    .any(|link| link.at.starts_with(&project[0])),
                "the workspace is behind a symlink in a folder that a sandbox can write, and leads to {}; name that path itself if you mean it",
                text::path(&folder.real)
            );
        }
        let unfit = unfit(&folder.real, &host.home.real).filter(|_| !named);
        let project = project_of(&folder.real, host);
        // Shown only a subfolder, git would commit the deletion of everything else.
        if !named && unfit.is_none() && crate::git::is_part_of(&folder.real, &project) {
            folder.real.clone_from(&project);
        }
        Ok(Self {
            project,
            folder,
            unfit,
            named,
        })
    }

    pub fn grant(
        &self,
        policy: &Profile,
        host: &Host,
        notices: &mut Vec<String>,
    ) -> Option<Workspace> {
        let mode = policy.filesystem.workspace.unwrap_or_default();
        if mode == WorkspaceMode::None {
            return None;
        }
        let path = OsText::from(&self.folder.real);
        if let Some(what) = self.unfit.or_else(|| self.in_toolchain(policy, host)) {
            let cure = if *path == *Path::new("/") {
                "--workspace DIR grants another".into()
            } else {
                format!("--workspace {} grants it", text::shell_word(&path.0))
            };
            notices.push(format!("no workspace: {path} is {what}; {cure}"));
            return None;
        }
        Some(Workspace {
            path,
            mode,
            project: self.project.clone().into(),
        })
    }

    /// The host runs what is in a toolchain, so one is never writable by default.
    fn in_toolchain(&self, policy: &Profile, host: &Host) -> Option<&'static str> {
        let mut toolchains = policy
            .filesystem
            .read_if_present
            .iter()
            .filter(|_| !self.named)
            .filter_map(|path| host.expand(path, Path::new("/")));
        toolchains
            .any(|toolchain| self.folder.real.starts_with(toolchain))
            .then_some("part of a toolchain")
    }
}

pub fn project_of(folder: &Path, host: &Host) -> PathBuf {
    let mut candidates = folder
        .ancestors()
        .take_while(|folder| unfit(folder, &host.home.real).is_none());
    candidates
        .find(|folder| folder.join(".git").symlink_metadata().is_ok())
        .unwrap_or(folder)
        .into()
}

/// Why a folder holds too much to be granted without being named.
pub fn unfit(folder: &Path, home: &Path) -> Option<&'static str> {
    let is_home = |path: &Path| {
        path == home || path == Path::new("/root") || path.parent() == Some(Path::new("/home"))
    };
    let is_under = |tree: &&str| folder.starts_with(tree);
    let in_own_home = folder.starts_with(home) && home.parent().is_some();
    if folder == Path::new("/tmp") {
        Some("shared with every program on this machine")
    } else if is_home(folder) {
        Some("a home folder")
    } else if home.starts_with(folder) {
        Some("above your home folder")
    } else if folder
        .ancestors()
        .skip(1)
        .find(|above| is_home(above))
        .is_some_and(|home| starts_with_dot(folder, home))
    {
        Some("in a dot-folder of a home, where settings and keys are kept")
    } else if folder.iter().any(|name| name == ".git") {
        // A link that a sandbox planted can lead a shell's `cd` there.
        Some("inside a repository's .git folder")
    } else if in_own_home
        || PROJECT_PARENTS
            .iter()
            .any(|parent| is_under(parent) && folder != Path::new(parent))
    {
        None
    } else if SYSTEM_TREES.iter().chain(&SYSTEM_DATA).any(is_under)
        || SYSTEM_FOLDERS
            .iter()
            .any(|system| folder == Path::new(system))
    {
        Some("a system folder")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_project_folders_are_granted_unasked() {
        let home = Path::new("/var/lib/ci");
        for folder in [
            "/",
            "/tmp",
            "/var/lib",
            "/var/lib/ci",
            "/var/lib/ci/.ssh",
            "/home/ann",
            "/root/.config/app",
            "/usr/src",
            "/etc/nginx",
            "/opt",
            "/var/log",
            "/srv/app/.git/hooks",
        ] {
            assert!(unfit(Path::new(folder), home).is_some(), "{folder}");
        }
        for folder in [
            "/tmp/job",
            "/var/lib/ci/job",
            "/home/ann/app/.claude/worktrees/a",
            "/usr/src/app",
            "/opt/app",
            "/mnt/c/app",
            "/app",
        ] {
            assert_eq!(unfit(Path::new(folder), home), None, "{folder}");
        }
    }
}
