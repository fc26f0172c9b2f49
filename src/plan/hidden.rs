//! What stays hidden whatever is granted: nemogate's own folders, and the policy's `hide`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Draft;
use crate::resolve::resolve;
use crate::sandbox::step::Action;
use crate::state::State;
use crate::text;

pub const OWN_STATE: &str = "nemogate's own state";

pub fn add(draft: &mut Draft) -> Result<()> {
    let revealed = revealed(draft);
    for pattern in &draft.policy.filesystem.hide {
        let Some(path) = draft.host.expand(pattern, draft.base()) else {
            continue;
        };
        for path in matching(&path).with_context(|| format!("cannot hide {pattern}"))? {
            let real = resolve(&path)?.real;
            if !revealed.contains(&real) {
                hide(draft, &real, &format!("hide = {pattern}"));
            }
        }
    }
    // A run with other XDG variables must not see the usual folders either.
    let usual = State::under(&draft.state.home);
    let others = [&usual.root, &usual.config].into_iter().filter(|folder| {
        ![&draft.state.root, &draft.state.config].contains(folder) && folder.exists()
    });
    for folder in [&draft.state.root, &draft.state.config]
        .into_iter()
        .chain(others)
    {
        hide_own_folder(draft, folder)?;
    }
    Ok(())
}

/// The paths that `--reveal` names. A link that a sandbox could have made reveals nothing.
pub fn revealed(draft: &Draft) -> Vec<PathBuf> {
    let found = draft
        .policy
        .filesystem
        .reveal
        .iter()
        .filter_map(|path| resolve(&draft.host.expand(path, draft.base())?).ok());
    found
        .filter(|found| {
            !found
                .links
                .iter()
                .any(|link| draft.view.is_writable(&link.at))
        })
        .map(|found| found.real)
        .collect()
}

fn hide(draft: &mut Draft, real: &Path, why: &str) {
    draft.view.hide(real, why);
    draft.view.pin_folders_above(real, why);
}

fn hide_own_folder(draft: &mut Draft, folder: &Path) -> Result<()> {
    let found = resolve(folder)?;
    let shown = text::path(folder);
    let writable = |path: &Path| draft.view.is_writable(path) && draft.view.shows_host(path);
    if let Some(link) = found.links.iter().find(|link| writable(&link.at)) {
        anyhow::bail!(
            "nemogate's folder {shown} is behind the symlink {}, which the sandbox could replace; grant less",
            text::path(&link.at)
        );
    }
    let is_granted = draft
        .view
        .sources()
        .any(|(at, source)| at == source && source.starts_with(&found.real));
    ensure!(
        !is_granted,
        "{shown} holds nemogate's keys and records, and is never visible in a sandbox"
    );
    if !matches!(draft.view.nearest(&found.real), Some((_, Action::Empty))) {
        hide(draft, &found.real, OWN_STATE);
    }
    Ok(())
}

/// The existing paths that a pattern matches. `*` stays within a name, and `**` is any depth.
pub fn matching(pattern: &Path) -> Result<Vec<PathBuf>> {
    let mut found = vec![PathBuf::new()];
    for part in pattern {
        let Some(glob) = part.to_str().filter(|part| part.contains(['*', '?'])) else {
            found.iter_mut().for_each(|path| path.push(part));
            continue;
        };
        found = match glob {
            "*" => found.iter().flat_map(|folder| entries(folder)).collect(),
            "**" => with_subfolders(found),
            _ => {
                let matcher = globset::Glob::new(glob)?.compile_matcher();
                found
                    .iter()
                    .flat_map(|folder| entries(folder))
                    .filter(|path| path.file_name().is_some_and(|name| matcher.is_match(name)))
                    .collect()
            }
        };
    }
    found.retain(|path| path.exists());
    found.sort();
    Ok(found)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

fn with_subfolders(mut folders: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut next = 0;
    while let Some(folder) = folders.get(next) {
        let listed = std::fs::read_dir(folder).into_iter().flatten().flatten();
        folders.extend(
            listed
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
        next += 1;
    }
    folders
}
