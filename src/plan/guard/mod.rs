//! The workspace guard's part of a plan: what is hidden, what is shielded by a mount, and what the
//! supervisor has to watch. `docs/workspace.md` has the promises.

pub mod instructions;
mod look;
mod memory;
mod repository;
pub mod rules;
mod secrets;
mod shields;
mod survey;

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use super::Draft;
use super::git::{self, Repository, Settings};
use super::resolve::{Resolved, resolve};
use super::step::{Access, Action};
use crate::policy::locked::WorkspaceMode;
use crate::sys::folder::Kind;
use crate::text::{self, OsText};
pub use look::{Found, Place, Sight, Zone};
pub use memory::Memory;
pub use rules::{Role, Rules};
pub use secrets::Indexes;
pub use shields::{Cover, Shield, can_hold_overlay, open_part};
pub use survey::Survey;

/// A folder of the host that the guard answers for: the workspace, or its repository if that is elsewhere.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Area {
    pub root: OsText,
    /// Under `--review`: the name of its overlay's store in the run's scratch folder.
    pub review: Option<String>,
    pub is_git_dir: bool,
    /// The sandbox cannot write it at all.
    pub is_read_only: bool,
    /// The workspace's git index, if it is in this area.
    pub index: Option<OsText>,
    pub rules: Rules,
    pub shields: Vec<Shield>,
    /// What the sandbox cannot reach or cannot write, and so is nobody's business here.
    pub skipped: Vec<OsText>,
    // The rest depends on how much was remembered, so it is no part of what `apply` compares.
    #[serde(skip)]
    pub survey: Survey,
    #[serde(skip)]
    pub memory: Memory,
    #[serde(skip)]
    pub secrets: BTreeSet<OsText>,
}

impl Area {
    pub fn new(root: &Path, review: Option<&str>) -> Self {
        Self {
            root: root.into(),
            review: review.map(Into::into),
            ..Self::default()
        }
    }
}

/// Comes after every grant and everything that is hidden. The workspace's area is the first.
pub fn add(
    draft: &mut Draft,
    repository: Option<&Repository>,
    outside: Option<Area>,
) -> Result<Vec<Area>> {
    let settings = Settings::load(draft.host, repository);
    let Some(workspace) = draft.workspace else {
        git::configure(draft, &settings, None, &[]);
        protect_named(draft, &mut [])?;
        return Ok(Vec::new());
    };
    let is_live = workspace.mode == WorkspaceMode::Write;

    if workspace.mode == WorkspaceMode::Review
        && draft.host.is_root()
        && workspace.path.metadata()?.uid() != 0
    {
        draft.notices.push(
            "under --review, root cannot change another user's files; run nemogate as their owner"
                .into(),
        );
    }
    let own = Area::new(
        &workspace.path,
        (workspace.mode == WorkspaceMode::Review).then_some("review"),
    );
    let mut areas: Vec<Area> = [own].into_iter().chain(outside).collect();
    protect_named(draft, &mut areas)?;
    let hooks = repository::protect_configured(draft, &settings, &workspace.path, &mut areas)?;
    for area in &mut areas {
        area.is_read_only = workspace.mode == WorkspaceMode::Read;
        if let Some(repository) =
            repository.filter(|found| is_live && found.common.starts_with(&area.root))
        {
            repository::pin(draft, repository, area);
        }
        area.skipped
            .extend(draft.view.hidden_below(&area.root).map(Into::into));
        area.memory = Memory::load(draft.state, &area.root)?;
        survey(draft, area);
        area.secrets = secrets::hide(draft, area);
        area.index = repository
            .and_then(|found| Some(below(&area.root, &found.git_dir.join("index"))?.into()));
        if is_live {
            let hooks = hooks
                .as_deref()
                .and_then(|hooks| hooks.strip_prefix(&area.root).ok());
            area.shields = shields::choose(draft, area, repository, hooks);
            shields::mount(draft, area);
        }
    }
    let is_hidden = |path: &&OsText| !draft.view.shows_host(&workspace.path.join(path));
    let hidden: Vec<&OsText> = areas[0].secrets.iter().filter(is_hidden).collect();
    git::configure(draft, &settings, repository.filter(|_| is_live), &hidden);
    Ok(areas)
}

/// Finds the workspace's repository, and grants it if it lies outside.
pub fn grant_repository(draft: &mut Draft) -> Result<(Option<Repository>, Option<Area>)> {
    let Some(workspace) = draft.workspace else {
        return Ok((None, None));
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
        return Ok((None, None));
    };
    // Its configuration says where the hooks are, so a sandbox must not be able to keep it from us.
    let is_closed =
        access(&found.common, AccessFlags::R_OK | AccessFlags::X_OK) == Err(Errno::EACCES);
    ensure!(
        !is_closed,
        "git's folder cannot be entered, so it cannot be guarded; run: chmod u+rwx {}",
        text::shell_word(&found.common)
    );
    let outside = repository::grant_outside(draft, &found, workspace.mode)?;
    Ok((Some(found), outside))
}

/// A protected link and a nested repository can name more to protect, which then needs a look too.
fn survey(draft: &Draft, area: &mut Area) {
    area.survey = Survey::of(area, &area.memory);
    let named = area.rules.paths.len();
    let links = area
        .survey
        .protected
        .iter()
        .filter(|found| found.kind == Kind::Link && found.role != Role::Gitfile);
    let targets: Vec<(Role, Resolved)> = links
        .filter_map(|link| Some((link.role, resolve(&area.root.join(&link.path)).ok()?)))
        .collect();
    for (role, found) in targets {
        let on_the_way = found
            .links
            .iter()
            .skip(1)
            .map(|link| &link.at)
            .chain([&found.real]);
        for path in on_the_way.filter_map(|path| below(&area.root, path)) {
            if area.rules.names(path) || rules::tool_settings(path).is_some() {
                continue;
            }
            if role != Role::Instructions {
                area.rules.paths.push(path.into());
            } else if !area.rules.instructs(path) {
                area.rules.linked_instructions.push(path.into());
            }
        }
    }
    area.rules.nested = repository::nested_hooks(draft, area);
    if area.rules.paths.len() > named
        || !area.rules.nested.is_empty()
        || !area.rules.linked_instructions.is_empty()
    {
        area.survey = Survey::of(area, &area.memory);
    }
}

fn below<'a>(root: &Path, path: &'a Path) -> Option<&'a Path> {
    path.strip_prefix(root)
        .ok()
        .filter(|path| !path.as_os_str().is_empty())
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
                return area.rules.protect(glob);
            }
            let existing = super::hidden::matching(&path)?;
            for path in if existing.is_empty() {
                std::slice::from_ref(&path)
            } else {
                &existing
            } {
                protect(draft, areas, &resolve(path)?, |rules| &mut rules.paths);
            }
            Ok(())
        };
        add().with_context(|| format!("cannot protect {pattern}"))?;
    }
    Ok(())
}

/// Adds a path to a list of its area, with the links that lead to it. Outside every area nothing
/// watches, so there it is made read-only.
fn protect(
    draft: &mut Draft,
    areas: &mut [Area],
    found: &Resolved,
    list: impl Fn(&mut Rules) -> &mut Vec<OsText>,
) {
    for area in areas.iter_mut() {
        area.rules.paths.extend(
            found
                .links
                .iter()
                .filter_map(|link| below(&area.root, &link.at))
                .map(Into::into),
        );
        if let Some(path) = below(&area.root, &found.real) {
            list(&mut area.rules).push(path.into());
            return;
        }
    }
    if found.exists && draft.view.is_writable(&found.real) && draft.view.shows_host(&found.real) {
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
