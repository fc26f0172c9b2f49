//! The home, the workspace, and the paths that the policy grants.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::profiles::Source;
use super::{Draft, system, workspace};
use crate::policy::home::{InHome, in_home};
use crate::policy::locked::{HomeMode, WorkspaceMode};
use crate::resolve::{Link, Resolved, resolve};
use crate::sandbox::step::{Access, Action, Owner, Store};
use crate::state::{Name, key_for};
use crate::text::{self, OsText};

/// Where people keep tokens at the top of a folder of tools.
const BESIDE_TOOLS: [&str; 3] = [".env", ".netrc", ".npmrc"];

/// The name of the run's persistent home: the sandbox's own, or one for its profiles and repository.
pub fn persistent_home(draft: &Draft, profiles: &[Source], project: &Path) -> Result<Option<Name>> {
    match (draft.policy.filesystem.home, &draft.request.name) {
        (Some(HomeMode::Temporary), _) | (None, None) => Ok(None),
        (_, Some(name)) => Ok(Some(name.clone())),
        (Some(HomeMode::Persistent), None) => {
            let chosen = profiles
                .iter()
                .filter(|profile| *profile.name != draft.state.repository_profile(project));
            let mut key: std::path::PathBuf =
                chosen.map(|profile| key_for(&profile.name)).collect();
            key.push(project.strip_prefix("/")?);
            format!("home-{}", key_for(&key)).parse().map(Some)
        }
    }
}

pub fn add(draft: &mut Draft, home: Option<&Name>) -> Result<()> {
    add_home(draft, home)?;
    let filesystem = &draft.policy.filesystem;
    for path in &filesystem.read_if_present {
        if let Some(found) =
            find_optional(draft, path).map(|found| past_agents_folder(draft, path, found))
        {
            add_toolchain(draft, &found, &format!("read_if_present = {}", path));
        }
    }
    for path in &filesystem.caches {
        if let Some(found) =
            find_optional(draft, path).filter(|found| !draft.view.is_writable(&found.real))
        {
            let store = home.map_or(Store::Memory, |home| {
                Store::Folder(
                    draft
                        .state
                        .caches_of(home)
                        .join(key_for(&found.real))
                        .into(),
                )
            });
            draft.view.add_links(&found, "a cache");
            draft.view.put(
                &found.real,
                Action::Cache {
                    lower: found.real.clone().into(),
                    store,
                },
                format!("caches = {path}"),
            );
        }
    }
    add_workspace(draft)?;
    for (paths, access, key) in [
        (&filesystem.read, Access::Read, "read"),
        (&filesystem.write, Access::Write, "write"),
    ] {
        for path in paths {
            add_path(draft, path, access, key)
                .with_context(|| format!("cannot grant {key} access to {path}"))?;
        }
    }
    for path in &filesystem.devices {
        add_device(draft, path).with_context(|| format!("cannot grant the device {path}"))?;
    }
    Ok(())
}

/// An agent's folder is often a link into the user's dotfiles. Inside it must be the home's own
/// folder, where settings are put and instructions are guarded, so only the path itself is linked.
fn past_agents_folder(draft: &Draft, path: &Path, mut found: Resolved) -> Resolved {
    let is_agents = |link: &Link| {
        let Ok(inside) = link.at.strip_prefix(&draft.host.home.real) else {
            return false;
        };
        in_home(inside) == InHome::OnTheWay
    };
    if found.links.first().is_some_and(is_agents)
        && let Some(at) = draft.host.expand(path, draft.base())
    {
        found.links = vec![Link {
            at,
            target: found.real.clone(),
        }];
    }
    found
}

fn add_home(draft: &mut Draft, persistent: Option<&Name>) -> Result<()> {
    let home = &draft.host.home;
    let action = match persistent {
        Some(name) => Action::Home {
            source: resolve(&draft.state.home_of(name))?.real.into(),
        },
        None => Action::Private,
    };
    // Containers give a uid with no passwd entry the home `/`, and daemons get `/nonexistent` or `/bin`.
    let usable =
        home.real.parent().is_some() && (home.real.is_dir() || !draft.view.shows_host(&home.real));
    let usable = usable
        && draft
            .view
            .nearest(&home.real)
            .is_none_or(|(at, action)| at != home.real || *action == Action::Private);
    let path = if usable {
        home.real.as_path()
    } else {
        Path::new("/home/sandbox")
    };
    draft.view.add_links(home, "$HOME");
    draft.view.put(path, action, "$HOME");
    draft.env.insert(
        "HOME".into(),
        if usable { &draft.state.home } else { path }.into(),
    );
    Ok(())
}

/// A path that may be absent, and that is left out if a sandbox could have chosen where it leads.
pub fn find_optional(draft: &Draft, path: &Path) -> Option<Resolved> {
    let path = draft
        .host
        .expand(path, draft.base())
        .filter(|path| path.exists())?;
    let found = draft.view.resolve(&path).ok()?;
    (!draft.host.home.real.starts_with(&found.real)
        && refuse_kernel_paths(&found.real, Access::Read).is_ok())
    .then_some(found)
}

pub fn add_toolchain(draft: &mut Draft, found: &Resolved, why: &str) {
    let in_project = draft.workspace.is_some_and(|workspace| {
        found.real.starts_with(&workspace.path)
            && workspace::unfit(&workspace.path, &draft.host.home.real).is_none()
    });
    if in_project || draft.view.shows_host(&found.real) {
        draft.view.add_links(found, why);
    } else {
        draft.view.bind(found, Access::Read, why);
        for secret in BESIDE_TOOLS.map(|name| found.real.join(name)) {
            if secret.symlink_metadata().is_ok_and(|found| found.is_file())
                && !super::hidden::revealed(draft).contains(&secret)
            {
                draft.view.hide(&secret, "a secret beside a toolchain");
            }
        }
    }
}

fn add_workspace(draft: &mut Draft) -> Result<()> {
    let Some(workspace) = draft.workspace else {
        return Ok(());
    };
    let action = workspace_action(draft, &workspace.path, workspace.mode);
    let action = action.with_context(|| format!("{} cannot be the workspace", workspace.path))?;
    draft.view.put(&*workspace.path, action, "the workspace");
    Ok(())
}

/// How a folder is shown in a workspace's mode.
pub fn workspace_action(draft: &Draft, folder: &Path, mode: WorkspaceMode) -> Result<Action> {
    let access = if mode == WorkspaceMode::Read {
        Access::Read
    } else {
        Access::Write
    };
    refuse_kernel_paths(folder, access)?;
    Ok(match mode {
        WorkspaceMode::Review => Action::Review {
            origin: folder.into(),
        },
        _ => Action::Bind {
            source: folder.into(),
            access,
            owner: acting_owner(draft, folder)?,
        },
    })
}

/// With no capabilities root cannot write another user's folder, as under sudo or in a CI container.
fn acting_owner(draft: &Draft, folder: &Path) -> Result<Owner> {
    let found = folder.metadata()?;
    let is_foreign =
        draft.host.is_root() && found.uid() != draft.host.uid && found.mode() & 0o002 == 0;
    Ok(if is_foreign {
        Owner::User {
            uid: found.uid(),
            gid: found.gid(),
        }
    } else {
        Owner::Caller
    })
}

fn find_required(draft: &Draft, path: &Path) -> Result<Resolved> {
    let found = draft.view.resolve(
        &draft
            .host
            .expand(path, draft.base())
            .context("its variable is not set to an absolute path")?,
    )?;
    ensure!(found.exists, "{} does not exist", text::path(&found.real));
    Ok(found)
}

fn add_path(draft: &mut Draft, path: &OsText, access: Access, key: &str) -> Result<()> {
    let found = find_required(draft, path)?;
    refuse_kernel_paths(&found.real, access)?;
    // Even within its own folder, a link could select a file that the guard keeps read-only.
    ensure!(
        access == Access::Read
            || !found
                .links
                .iter()
                .any(|link| draft.view.is_writable(&link.at)),
        "it is behind a symlink in a folder that a sandbox can write, and leads to {}; name that path itself if you mean it",
        text::path(&found.real)
    );
    let why = format!("{key} = {path}");
    match draft.view.nearest(&found.real) {
        // Under --review nothing in the workspace may change on the host.
        Some((_, Action::Review { .. })) if access == Access::Write => {}
        Some((_, Action::Review { .. })) => {
            draft.view.put(&found.real, Action::Pin { access }, why)
        }
        Some((
            at,
            Action::Bind {
                owner: Owner::Nobody,
                ..
            },
        )) if at == found.real && access == Access::Read => {}
        Some((
            _,
            Action::Bind {
                access: Access::Write,
                ..
            },
        )) => draft.view.bind(&found, access, why),
        _ => draft.view.bind_as(
            &found,
            access,
            if access == Access::Write {
                acting_owner(draft, &found.real)?
            } else {
                Owner::Caller
            },
            why,
        ),
    }
    Ok(())
}

fn refuse_kernel_paths(real: &Path, access: Access) -> Result<()> {
    ensure!(
        real.parent().is_some(),
        "that is the whole machine; name the folders that are needed"
    );
    ensure!(
        !real.starts_with("/proc"),
        "the host's /proc would expose its processes"
    );
    ensure!(
        !real.starts_with("/dev") || real.starts_with("/dev/shm"),
        "devices are granted with --device"
    );
    ensure!(
        !real.starts_with("/sys") || access == Access::Read,
        "/sys is never writable"
    );
    Ok(())
}

fn add_device(draft: &mut Draft, path: &OsText) -> Result<()> {
    let found = find_required(draft, path)?;
    let kind = found.real.metadata()?.file_type();
    let is_group = kind.is_dir()
        && found.real.parent() == Some(Path::new("/dev"))
        && !found.real.ends_with("pts")
        && !found.real.ends_with("shm");
    ensure!(
        kind.is_char_device() || kind.is_block_device() || is_group,
        "it is not a device, or a folder of them such as /dev/dri"
    );
    let why = format!("devices = {path}");
    draft.view.add_links(&found, &why);
    draft.view.put(&found.real, Action::Device, why);
    // Drivers' libraries find their hardware there.
    system::add_public(draft, Path::new("/sys"), "for devices")
}

impl Draft<'_> {
    /// What a profile's relative paths start from.
    pub fn base(&self) -> &Path {
        self.workspace
            .map_or(&self.request.cwd, |workspace| &workspace.path)
    }
}
