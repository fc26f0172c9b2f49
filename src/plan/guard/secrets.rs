//! Untracked secret files appear empty. A tracked one does not: git would record it as emptied.

use std::collections::{BTreeSet, HashMap};

use std::path::{Path, PathBuf};

use super::{Area, rules};
use crate::plan::git::{self, Index, Repository};
use crate::plan::resolve::resolve;
use crate::plan::{Draft, hidden};

use crate::text::{self, OsText};

/// Hides the secrets that the survey found, and gives them. Those revealed for this run are among them.
pub fn hide(draft: &mut Draft, area: &Area) -> BTreeSet<OsText> {
    let (mut secrets, mut indexes) = (BTreeSet::new(), Indexes::default());
    let revealed = hidden::revealed(draft);
    let found = area
        .survey
        .secrets
        .iter()
        .map(PathBuf::as_path)
        .chain(area.memory.hidden.iter().map(|path| &**path));
    for path in found.collect::<BTreeSet<_>>() {
        let named = area.root.join(path);
        if let Some(folder) = closed_folder_above(&named).filter(|folder| *folder != &*area.root) {
            // A sandbox can close a folder to us, and open it again in its next run.
            secrets.insert(path.into());
            let why = "it holds a secret, and cannot be entered";
            draft.view.hide(folder, why);
            draft.view.pin_folders_above(folder, why);
            continue;
        }
        let Ok(real) = resolve(&named).map(|found| found.real) else {
            continue;
        };
        let Ok(path) = real.strip_prefix(&area.root) else {
            continue;
        };
        // A password manager may serve one through a pipe.
        let is_readable = real.metadata().is_ok_and(|found| !found.is_dir());
        if !is_readable || indexes.vouch_for(area, &real, area.memory.hidden.contains(&path.into()))
        {
            continue;
        }
        secrets.insert(path.into());
        if !revealed.iter().any(|revealed| real.starts_with(revealed)) {
            draft.view.hide(
                &real,
                format!(
                    "an untracked secret; --reveal {} shows it",
                    text::shell_word(path)
                ),
            );
            // Only its name would tell that it is a secret once its folder had moved.
            if !path.file_name().is_some_and(rules::is_secret) {
                draft
                    .view
                    .pin_folders_above(&real, "it holds a secret that a link leads to");
            }
        }
    }
    secrets
}

/// The last folder on the way to a path that cannot be looked up.
fn closed_folder_above(path: &Path) -> Option<&Path> {
    let error = path.symlink_metadata().err()?.raw_os_error();
    let folder = path
        .ancestors()
        .find(|above| above.symlink_metadata().is_ok())?;
    (matches!(error, Some(libc::EACCES | libc::ENAMETOOLONG))
        && resolve(folder).ok()?.links.is_empty())
    .then_some(folder)
}

/// The indexes of the work trees in an area, each opened on first need.
#[derive(Default)]
pub struct Indexes(HashMap<PathBuf, Option<Index>>);

impl Indexes {
    /// Whether git tracks the file at `real`.
    pub fn vouch_for(&mut self, area: &Area, real: &Path, was_hidden: bool) -> bool {
        let mut above = real
            .ancestors()
            .skip(1)
            .take_while(|folder| folder.starts_with(&area.root));
        let Some(top) = above.find(|folder| folder.join(".git").exists()) else {
            return false;
        };
        let index = self
            .0
            .entry(top.into())
            .or_insert_with(|| Repository::at(top, &area.root).as_ref().map(Index::of));
        let Some((index, path)) = index.as_ref().zip(real.strip_prefix(top).ok()) else {
            return false;
        };
        if !was_hidden {
            return index.tracks(path);
        }
        // Only someone who could read the secret can have put its content in the index.
        git::read(real)
            .is_some_and(|content| !content.is_empty() && index.has_content(path, &content))
    }
}
