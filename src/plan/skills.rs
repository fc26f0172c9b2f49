//! Where the skill store appears. The store itself is not read, so a plan is the same whatever it holds.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Draft;
use crate::resolve::resolve;
use crate::sandbox::step::{Access, Action, Store};
use crate::text;

/// The lower folders that a plan names, in its store's folder. Neither exists: the supervisor puts
/// the store's present view, or an empty folder, in their place.
pub const ACTIVE: &str = "(active)";
const NOTHING: &str = "(nothing)";

pub fn add(draft: &mut Draft) -> Result<()> {
    let skills = &draft.policy.skills;
    let collected = skills.collect.iter().map(|path| (path, "collect", NOTHING));
    for (path, key, lower) in
        collected.chain(skills.mount.iter().map(|path| (path, "mount", ACTIVE)))
    {
        if let Some(at) =
            place(draft, path).with_context(|| format!("cannot put the skill store at {path}"))?
        {
            let lower = draft.state.skill_store(skills.store()).join(lower).into();
            let action = Action::Overlay {
                lower,
                store: Store::Memory,
            };
            draft.view.put(at, action, format!("skills.{key} = {path}"));
        }
    }
    Ok(())
}

/// `None` if the operator has granted the host's own folder there.
fn place(draft: &mut Draft, path: &Path) -> Result<Option<PathBuf>> {
    let mut at = draft
        .host
        .expand(path, draft.base())
        .context("its variable is not set to an absolute path")?;
    ensure!(
        !at.iter().any(|name| name == ".."),
        "name the folder without `..`"
    );
    // Dotfiles are often links, and a grant of one puts the link inside too.
    if draft.view.shows_host(&at)
        || matches!(draft.view.nearest(&at), Some((_, Action::Link { .. })))
    {
        let found = draft.view.resolve(&at)?;
        draft.view.add_links(&found, "leads to the skills");
        at = found.real;
    }
    let holds_a_grant = draft
        .view
        .sources()
        .any(|(inner, source)| inner == source && inner.starts_with(&at));
    let is_writable = match draft.view.nearest(&at) {
        Some((same, Action::Home { .. } | Action::Private)) if same == at => {
            anyhow::bail!("name a folder inside it")
        }
        Some((_, action)) => action.access() == Access::Write,
        None => false,
    };
    if !holds_a_grant && !draft.view.shows_host(&at) {
        return Ok(Some(at));
    }
    if is_writable && draft.view.shows_host(&at) {
        let is_folder = resolve(&at)?.real.is_dir();
        ensure!(
            is_folder,
            "that is in a folder of the host, where nemogate creates nothing; make it first"
        );
        if !holds_a_grant {
            return Ok(Some(at));
        }
        draft.notices.push(format!(
            "{} is granted, so skills written there pass no gate",
            text::path(&at)
        ));
    }
    Ok(None)
}
