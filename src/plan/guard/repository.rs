//! The mounts and rules that a workspace needs because it is a git work tree.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Area, Role};
use crate::plan::Draft;
use crate::plan::git::{Repository, Settings, pointer};
use crate::plan::grants::workspace_action;
use crate::plan::resolve::resolve;
use crate::plan::step::{Access, Action};
use crate::policy::locked::WorkspaceMode;
use crate::text::OsText;

/// With more than this, the folder of worktrees is frozen as a whole, and none can be added inside.
const MOST_SIBLINGS: usize = 32;
const HOOK_NAMES: [&str; 6] = [
    "pre-*",
    "post-*",
    "*-msg",
    "push-to-checkout",
    "reference-transaction",
    "sendemail-validate",
];
const SIBLINGS: &str = "another worktree's, which `git worktree prune` would remove";

/// Grants the repository of a linked worktree or submodule as the workspace is granted. Gives its area.
pub fn grant_outside(
    draft: &mut Draft,
    repository: &Repository,
    mode: WorkspaceMode,
) -> Result<Option<Area>> {
    let Some(through) = repository
        .through
        .as_ref()
        .filter(|_| !repository.common.starts_with(&repository.top))
    else {
        return Ok(None);
    };
    const WHY: &str = "the workspace's git repository";
    let store = "review-git";
    draft.view.add_links(through, WHY);
    draft.view.put(
        &repository.common,
        workspace_action(draft, &repository.common, mode, store)?,
        WHY,
    );
    Ok(Some(Area {
        is_git_dir: true,
        ..Area::new(
            &repository.common,
            (mode == WorkspaceMode::Review).then_some(store),
        )
    }))
}

/// Keeps the repository's folder from being renamed, and other worktrees' records from being removed.
pub fn pin(draft: &mut Draft, repository: &Repository, area: &mut Area) {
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
    area.skipped.extend(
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
        area.skipped
            .extend(modules.strip_prefix(&area.root).map(Into::into));
    }
}

/// Whether the worktree that this entry records is inside `top`.
fn lies_in(entry: &Path, top: &Path) -> bool {
    let back = crate::plan::git::read(&entry.join("gitdir"));
    back.and_then(|back| resolve(&entry.join(pointer(&back))).ok())
        .is_some_and(|found| found.real.starts_with(top))
}

/// Protects the hooks path and the included files. Gives the hooks path that is in use.
pub fn protect_configured(
    draft: &mut Draft,
    settings: &Settings,
    top: &Path,
    areas: &mut [Area],
) -> Result<Option<PathBuf>> {
    let mut hooks = None;
    for entry in settings.all().filter(|entry| entry.is("core", "hookspath")) {
        let Ok(found) = resolve(&draft.host.git_path(entry.path(), top)) else {
            continue;
        };
        if found.real == top {
            HOOK_NAMES
                .iter()
                .try_for_each(|name| areas[0].rules.protect(name.as_ref()))?;
        } else {
            super::protect(draft, areas, &found, |rules| &mut rules.paths);
            hooks = Some(found.real);
        }
    }
    let is_included =
        |file: &&PathBuf| !file.ends_with("config.worktree") && !file.ends_with(".git/config");
    for file in settings
        .files
        .iter()
        .filter(is_included)
        .filter(|file| file.symlink_metadata().is_ok() || file.starts_with(top))
    {
        if let Ok(found) = resolve(file) {
            super::protect(draft, areas, &found, |rules| &mut rules.configs);
        }
    }
    Ok(hooks)
}

/// The hooks paths and included files of the repositories that lie inside an area.
pub fn nested_hooks(draft: &Draft, area: &Area) -> Vec<OsText> {
    let gitfiles = area
        .survey
        .protected
        .iter()
        .filter(|found| found.role == Role::Gitfile)
        .map(|found| &found.path);
    let tops = area
        .survey
        .git_dirs
        .iter()
        .chain(gitfiles)
        .filter(|path| path.ends_with(".git"))
        .filter_map(|path| path.parent());
    let mut named = BTreeSet::new();
    for top in tops
        .filter(|top| !top.as_os_str().is_empty())
        .map(|top| area.root.join(top))
    {
        let Some(repository) = Repository::at(&top, &area.root) else {
            continue;
        };
        let settings = Settings::of_repository(draft.host, &repository);
        let hooks = settings
            .all()
            .filter(|entry| entry.is("core", "hookspath"))
            .map(|entry| draft.host.git_path(entry.path(), &top));
        for real in hooks
            .chain(settings.files.iter().cloned())
            .filter_map(|path| Some(resolve(&path).ok()?.real))
        {
            let is_own =
                real != top && real.starts_with(&top) && !real.starts_with(&repository.common);
            named.extend(
                real.strip_prefix(&area.root)
                    .ok()
                    .filter(|_| is_own)
                    .map(OsText::from),
            );
        }
    }
    named.into_iter().collect()
}
