//! The workspace guard's part of a plan: which folders it answers for, and the mounts that do not
//! depend on what is in them. The rest is found when the run starts, by [`crate::workspace`].

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::grants::workspace_action;
use super::{Draft, git_config, hidden};
use crate::git::{self, Repository, Settings, pointer};
use crate::policy::locked::WorkspaceMode;
use crate::resolve::{Resolved, resolve};
use crate::sandbox::step::{Access, Action};
use crate::text;
use crate::workspace::{Area, Mode, Store, below};

/// With more than this, the folder of worktrees is frozen as a whole, and none can be added inside.
const MOST_SIBLINGS: usize = 32;
const SIBLINGS: &str = "another worktree's, which `git worktree prune` would remove";
/// How far below a folder under `--write` repositories are looked for.
const DEEPEST_REPOSITORY: usize = 2;

/// Finds the workspace's repository, and grants it as the workspace is granted if it lies outside.
pub fn grant_repository(draft: &mut Draft) -> Result<Option<Repository>> {
    let Some(workspace) = draft.workspace else {
        return Ok(None);
    };
    let Some(found) = Repository::at(&workspace.path, &workspace.path) else {
        if workspace.path.join(".git").symlink_metadata().is_ok()
            && draft.policy.filesystem.write.is_empty()
        {
            draft.notices.push(
                "git will not work inside: .git leads to no repository that knows this folder as its work tree; \
                 if you moved it, run `git worktree repair`, or grant the repository with --write"
                    .into(),
            );
        }
        return Ok(None);
    };
    // Its configuration says where the hooks are, so a sandbox must not be able to keep it from us.
    let is_closed =
        access(&found.common, AccessFlags::R_OK | AccessFlags::X_OK) == Err(Errno::EACCES);
    ensure!(
        !is_closed,
        "git's folder cannot be entered, so it cannot be guarded; run: chmod u+rwx {}",
        text::shell_word(&found.common)
    );
    if let Some(through) = found
        .through
        .as_ref()
        .filter(|_| !found.common.starts_with(&found.top))
    {
        const WHY: &str = "the workspace's git repository";
        draft.view.add_links(through, WHY);
        draft.view.put(
            &found.common,
            workspace_action(draft, &found.common, workspace.mode)?,
            WHY,
        );
    }
    Ok(Some(found))
}

/// Comes after every grant and everything that is hidden. The workspace's area is the first.
pub fn add(draft: &mut Draft, repository: Option<&Repository>) -> Result<Vec<Area>> {
    let mut areas = areas(draft, repository)?;
    let settings = Settings::load(&draft.host.home.real, repository);
    protect_named(draft, &mut areas)?;
    protect_configured(draft, &settings, &mut areas);
    let revealed = hidden::revealed(draft);
    for area in &mut areas {
        if let Some(repository) = repository
            .filter(|found| area.mode == Mode::Live && found.common.starts_with(&area.root))
        {
            pin_repository(draft, repository, area);
        }
        area.hidden
            .extend(draft.view.hidden_below(&area.root).map(Into::into));
        // A socket that is granted by name is meant to be used.
        let is_channel = |path: &&Path| {
            path.metadata()
                .is_ok_and(|found| found.file_type().is_socket() || found.file_type().is_fifo())
        };
        let channels = draft
            .view
            .sources()
            .map(|(at, _)| at)
            .filter(|at| below(&area.root, at).is_some())
            .filter(is_channel);
        let shown = revealed.iter().map(|path| &**path).chain(channels);
        area.revealed.extend(
            shown
                .filter_map(|path| path.strip_prefix(&area.root).ok())
                .map(Into::into),
        );
        if area.mode != Mode::Review {
            let store = Store::new(draft.state, &area.key);
            let source = resolve(&store.view())?.real.into();
            draft.view.put(
                store.view_inside(),
                Action::Layer { source },
                "the private layer",
            );
        }
    }
    if let Some(repository) =
        repository.filter(|found| found.through.is_some() && areas[0].mode == Mode::Live)
    {
        let why = "git on the host follows it; change it on the host";
        for pointer in [
            repository.top.join(".git"),
            repository.git_dir.join("commondir"),
        ]
        .into_iter()
        .filter(|path| path.is_file())
        {
            draft.view.put(
                pointer,
                Action::Pin {
                    access: Access::Read,
                },
                why,
            );
        }
    }
    git_config::add(draft, &settings, &areas);
    Ok(areas)
}

fn areas(draft: &Draft, repository: Option<&Repository>) -> Result<Vec<Area>> {
    let mut areas = Vec::new();
    if let Some(workspace) = draft.workspace {
        let mode = match workspace.mode {
            WorkspaceMode::Read => Mode::ReadOnly,
            WorkspaceMode::Review => Mode::Review,
            _ => Mode::Live,
        };
        areas.push(Area::new(&workspace.path, mode)?);
        if let Some(outside) = repository.filter(|found| !found.common.starts_with(&found.top)) {
            areas.push(Area {
                is_git_dir: true,
                ..Area::new(&outside.common, mode)?
            });
        }
    }
    let is_apart_from =
        |areas: &[Area], folder: &Path| !areas.iter().any(|area| folder.starts_with(&area.root));
    for folder in draft.view.writable_binds() {
        if !is_apart_from(&areas, folder) {
            continue;
        }
        for (root, is_git_dir) in repositories_in(folder, DEEPEST_REPOSITORY) {
            let is_apart =
                |area: &Area| !root.starts_with(&area.root) && !area.root.starts_with(&root);
            if areas.iter().all(is_apart) && draft.view.shows_host(&root) {
                areas.push(Area {
                    is_git_dir,
                    ..Area::new(&root, Mode::Live)?
                });
            }
        }
    }
    Ok(areas)
}

/// Each with whether it is a repository's own folder, and not a work tree.
fn repositories_in(folder: &Path, depth: usize) -> Vec<(PathBuf, bool)> {
    let has = |name| folder.join(name).symlink_metadata().is_ok();
    if has(".git") || (has("HEAD") && has("objects") && has("refs")) {
        return vec![(folder.into(), !has(".git"))];
    } else if depth == 0 {
        return Vec::new();
    }
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut inner: Vec<PathBuf> = entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
        .collect();
    inner.sort();
    inner
        .iter()
        .flat_map(|inner| repositories_in(inner, depth - 1))
        .collect()
}

/// The profile's `protect`.
fn protect_named(draft: &mut Draft, areas: &mut [Area]) -> Result<()> {
    for pattern in &draft.policy.filesystem.protect {
        let Some(path) = draft.host.expand(pattern, draft.base()) else {
            continue;
        };
        let mut add = || -> Result<()> {
            if let Some(area) = areas
                .first_mut()
                .filter(|_| path.to_string_lossy().contains(['*', '?']))
                && let Some(glob) = below(&area.root, &path)
            {
                let glob = glob.to_string_lossy().into_owned();
                globset::Glob::new(&glob)?;
                area.protect_globs.push(glob);
                return Ok(());
            }
            let existing = hidden::matching(&path)?;
            for path in if existing.is_empty() {
                std::slice::from_ref(&path)
            } else {
                &existing
            } {
                protect(draft, areas, &resolve(path)?);
            }
            Ok(())
        };
        add().with_context(|| format!("cannot protect {pattern}"))?;
    }
    Ok(())
}

/// The hooks path and the included files. Those in the workspace are found when the run starts.
fn protect_configured(draft: &mut Draft, settings: &Settings, areas: &mut [Area]) {
    let hooks = settings
        .all()
        .filter(|entry| entry.key.is("core", "hookspath"));
    let hooks: Vec<PathBuf> = hooks
        .map(|entry| git::expand_path(&draft.host.home.real, entry.path(), draft.base()))
        .collect();
    for found in hooks
        .iter()
        .chain(&settings.included)
        .filter_map(|path| resolve(path).ok())
    {
        if draft
            .workspace
            .is_none_or(|workspace| !found.real.starts_with(&workspace.path))
        {
            protect(draft, areas, &found);
        }
    }
}

/// Adds a path to its area, with the links that lead to it. Outside every area nothing watches, so
/// there it is made read-only.
fn protect(draft: &mut Draft, areas: &mut [Area], found: &Resolved) {
    for area in areas.iter_mut() {
        let on_the_way = found.links.iter().map(|link| &link.at).chain([&found.real]);
        area.protect.extend(
            on_the_way
                .filter_map(|path| below(&area.root, path))
                .map(Into::into),
        );
    }
    let is_in_an_area = areas
        .iter()
        .any(|area| below(&area.root, &found.real).is_some());
    if !is_in_an_area
        && found.exists
        && draft.view.is_writable(&found.real)
        && draft.view.shows_host(&found.real)
    {
        let why = "protected, and outside the workspace";
        draft.view.put(
            &found.real,
            Action::Pin {
                access: Access::Read,
            },
            why,
        );
        draft.view.pin_folders_above(&found.real, why);
    }
}

/// Keeps the repository's folder from being renamed, and other worktrees' records from being removed.
fn pin_repository(draft: &mut Draft, repository: &Repository, area: &mut Area) {
    if !draft.view.shows_host(&repository.common)
        || draft
            .view
            .nearest(&repository.common)
            .is_none_or(|(_, action)| action.access() == Access::Read)
    {
        return;
    }
    if *area.root != *repository.common {
        draft.view.put(
            &repository.common,
            Action::Pin {
                access: Access::Write,
            },
            "so that git's folder cannot be swapped",
        );
    }
    let worktrees = repository.common.join("worktrees");
    if !worktrees
        .symlink_metadata()
        .is_ok_and(|found| found.is_dir())
    {
        return;
    }
    let entries = fs::read_dir(&worktrees).into_iter().flatten().flatten();
    let mut entries: Vec<PathBuf> = entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
        .collect();
    entries.sort();
    let (ours, siblings): (Vec<_>, Vec<_>) = entries
        .into_iter()
        .partition(|entry| *entry == repository.git_dir || lies_in(entry, &repository.top));
    // A linked worktree has no reason to add another, and may get new siblings while it runs.
    if repository.git_dir != repository.common || siblings.len() > MOST_SIBLINGS {
        draft.view.put(
            &worktrees,
            Action::Pin {
                access: Access::Read,
            },
            SIBLINGS,
        );
        let owner = draft.view.owner_at(&area.root);
        for entry in ours {
            draft.view.put(
                &entry,
                Action::Bind {
                    source: entry.clone().into(),
                    access: Access::Write,
                    owner,
                },
                "this worktree's",
            );
        }
    } else if !siblings.is_empty() {
        draft.view.put(
            &worktrees,
            Action::Pin {
                access: Access::Write,
            },
            SIBLINGS,
        );
        for entry in &siblings {
            draft.view.put(
                entry,
                Action::Pin {
                    access: Access::Read,
                },
                SIBLINGS,
            );
        }
    }
    area.foreign.extend(
        siblings
            .iter()
            .filter_map(|entry| Some(entry.strip_prefix(&area.root).ok()?.into())),
    );
    let modules = repository.common.join("modules");
    if repository.git_dir != repository.common
        && modules.symlink_metadata().is_ok_and(|found| found.is_dir())
    {
        draft.view.put(
            &modules,
            Action::Pin {
                access: Access::Read,
            },
            "the main worktree's submodules",
        );
        area.foreign
            .extend(modules.strip_prefix(&area.root).map(Into::into));
    }
}

/// Whether the worktree that this entry records is inside `top`.
fn lies_in(entry: &Path, top: &Path) -> bool {
    let back = git::read(&entry.join("gitdir"));
    back.and_then(|back| resolve(&entry.join(pointer(&back))).ok())
        .is_some_and(|found| found.real.starts_with(top))
}
