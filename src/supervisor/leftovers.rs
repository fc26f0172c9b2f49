//! What a command has written to a home that goes when its run ends.

use std::path::Path;

use anyhow::Result;

use super::Run;
use crate::sandbox::step::Action;
use crate::staging::{Limits, Tree};
use crate::state::files;
use crate::text::{self, OsText};
use crate::workspace::summary::{listed, shortened};

const KEPT: Limits = Limits {
    entries: 2000,
    bytes: 64 << 20,
    depth: 64,
};
/// Tools make these by themselves. So they do with every name that starts with a dot.
const TOOLS_OWN: [&str; 3] = ["go", "nltk_data", "snap"];

/// Copies it out if it is small, and gives the line for the summary. Nothing inside may be alive.
pub fn rescue(run: &Run) -> Result<Option<String>> {
    let home = run
        .plan
        .command
        .env
        .get("HOME")
        .map(|home| crate::resolve::resolve(home))
        .transpose()?;
    let is_home = |path: &Path| home.as_ref().is_some_and(|home| home.real == path);
    let step = run
        .plan
        .steps
        .iter()
        .enumerate()
        .find(|(_, step)| step.action == Action::Private && is_home(&step.path));
    let Some(((index, step), sandbox)) = step.zip(run.sandbox.as_ref()) else {
        return Ok(None);
    };
    let Some(folder) = sandbox.private_folder(index) else {
        return Ok(None);
    };
    let home = Tree::of_descriptor(folder, &step.path).insistent();
    let is_planned = |name: &OsText| {
        run.plan
            .steps
            .iter()
            .any(|planned| planned.path.starts_with(step.path.join(name)))
    };
    let is_tools_own = |name: &OsText| {
        name.0.as_encoded_bytes().starts_with(b".") || TOOLS_OWN.iter().any(|own| name.0 == *own)
    };
    let names = home
        .list(Path::new(""))?
        .into_iter()
        .map(|(name, _)| OsText(name));
    let names: Vec<OsText> = names
        .filter(|name| !is_tools_own(name) && !is_planned(name))
        .collect();
    if names.is_empty() {
        return Ok(None);
    }
    let kept = run.state.leftovers_of(run.log.run());
    let copy = || {
        files::make_private_folder(&kept)?;
        let copy = Tree::open(&kept)?;
        anyhow::ensure!(names.len() <= 16, "there are too many");
        names
            .iter()
            .try_for_each(|name| home.freeze(name, KEPT, &copy).map(drop))
    };
    let fate = match copy() {
        Ok(()) => format!("a copy is in {}", text::path(&kept)),
        Err(_) => files::remove_tree(&kept).map(|()| "that was too much to keep".into())?,
    };
    let names: Vec<OsText> = names
        .iter()
        .map(|name| shortened(&Path::new("~").join(name)))
        .collect();
    Ok(Some(format!(
        "the command wrote {} in its temporary home, not in yours; {fate}\n  --name NAME keeps a home, and --write PATH grants a folder of yours",
        listed(&names)
    )))
}
