//! All that a run has changed, from its checkpoints and not from what git has been told.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Rulebook;
use super::area::{Area, Checkout, parent};
use super::checkpoint::Pack;
use super::past::{Past, PastArea, Selection};
use super::repositories::{IgnoreLists, Indexes, RefsView};
use super::scan::{Depth, Scan};
use super::snapshot::{Content, Difference};
use super::survey::Places;
use super::version::{Side, Version};
use crate::git::{Index, Refs};
use crate::staging::{Kind, diff};
use crate::state::State;
use crate::text;

/// Takes each piece of a diff as it is ready.
pub type Output<'a> = &'a mut dyn FnMut(String) -> Result<()>;

pub fn show(state: &State, past: &Past, selection: &Selection, output: Output) -> Result<()> {
    let book = Rulebook::built_in()?;
    for (index, past_area) in past.areas.iter().enumerate() {
        let mut is_announced = index == 0;
        let mut announce = |piece: String| {
            if !std::mem::replace(&mut is_announced, true) {
                output(format!("# in {}", past_area.area.root))?;
            }
            output(piece)
        };
        show_area(state, &book, past_area, selection, &mut announce)?;
    }
    Ok(())
}

fn show_area(
    state: &State,
    book: &Rulebook,
    past: &PastArea,
    selection: &Selection,
    output: Output,
) -> Result<()> {
    let checkout = Checkout::open(state, past.area.clone())?;
    let area = &checkout.area;
    let pack = Pack::open(&checkout.store)?;
    let (before, after) = past.load(&pack)?;
    let is_recorded = after.is_some();
    let after = after.map_or_else(
        || Scan::new(&checkout.tree, area, Depth::Everything).all(&before),
        Ok,
    )?;
    let before = Side::past(&before, &pack);
    let after = Side {
        snapshot: &after,
        pack: &pack,
        tree: (!is_recorded).then_some(&checkout.tree),
    };
    let mut changes = before.changes_to(&after);
    changes.retain(|change| selection.includes(&area.root, &change.path));
    let mut folding = Folding::new(state, area, book, before, selection);
    let mut git_dirs = Vec::new();
    for change in &changes {
        let git_dir = area
            .git_dir_of(parent(&change.path))
            .filter(|git_dir| !selection.reaches_into(&area.root, git_dir));
        if let Some(git_dir) = git_dir.filter(|_| !is_read_by_people(&change.path)) {
            git_dirs.push(git_dir);
        } else if !folding.folds(change) && !is_implied(change, after) {
            output(render(
                &change.path,
                before.version(&change.path).as_ref(),
                after.version(&change.path).as_ref(),
            ))?;
        }
    }
    folding.lines().try_for_each(&mut *output)?;
    git_dirs.dedup();
    for git_dir in git_dirs {
        let objects = checkout.root().join(git_dir).join("objects");
        repository_lines(state, before, after, git_dir, &objects)
            .into_iter()
            .try_for_each(&mut *output)?;
    }
    Ok(())
}

pub fn render(path: &Path, old: Option<&Version>, new: Option<&Version>) -> String {
    diff::render(path, &Version::shown(old), &Version::shown(new))
}

/// The rest of a repository's folder is told by what it means.
fn is_read_by_people(path: &Path) -> bool {
    let is_hook =
        parent(path).ends_with("hooks") && path.extension().is_none_or(|ending| ending != "sample");
    is_hook
        || [
            "config",
            "config.worktree",
            "info/exclude",
            "info/attributes",
            "info/sparse-checkout",
            "info/alternates",
        ]
        .iter()
        .any(|name| path.ends_with(name))
}

/// A folder that has come or gone with the files in it needs no line.
pub(super) fn is_implied(change: &Difference, after: Side) -> bool {
    match (change.old, change.new) {
        (None, Some(new)) => {
            new.kind() == Kind::Folder
                && after
                    .snapshot
                    .folder(&change.path)
                    .is_some_and(|folder| !folder.entries.is_empty())
        }
        (Some(old), None) => old.kind() == Kind::Folder,
        _ => false,
    }
}

/// Counts the changes in ignored folders, by the rules from before the run.
pub(super) struct Folding<'a> {
    area: &'a Area,
    book: &'a Rulebook,
    before: Side<'a>,
    selection: &'a Selection,
    places: Places<'a>,
    ignores: IgnoreLists<'a>,
    indexes: Indexes<'a>,
    pub counts: BTreeMap<PathBuf, usize>,
}

impl<'a> Folding<'a> {
    pub fn new(
        state: &'a State,
        area: &'a Area,
        book: &'a Rulebook,
        before: Side<'a>,
        selection: &'a Selection,
    ) -> Self {
        Self {
            area,
            book,
            before,
            selection,
            places: Places::new(area, before.snapshot, book),
            ignores: IgnoreLists::new(state, before),
            indexes: Indexes::new(&area.root),
            counts: BTreeMap::new(),
        }
    }

    /// Counts the change, if it is in such a folder.
    pub fn folds(&mut self, change: &'a Difference) -> bool {
        let is_folder = change
            .new
            .or(change.old)
            .is_some_and(|entry| entry.kind() == Kind::Folder);
        let is_stored = [change.old, change.new]
            .into_iter()
            .flatten()
            .all(|entry| entry.content != Content::LeftOut);
        self.folds_path(&change.path, is_folder, is_stored)
    }

    pub fn folds_path(&mut self, path: &'a Path, is_folder: bool, is_stored: bool) -> bool {
        let folder = if is_folder { path } else { parent(path) };
        let mut outermost_first: Vec<&Path> = folder.ancestors().collect();
        outermost_first.reverse();
        let dependency = outermost_first
            .iter()
            .copied()
            .find(|above| self.places.of(above).is_dependency);
        let build = || {
            outermost_first
                .iter()
                .copied()
                .find(|above| self.book.rules().checkpoint.builds.matches(above))
        };
        // With no content there is nothing to show, whatever the run has told git.
        let unshowable = || {
            (!is_stored)
                .then(|| build().unwrap_or(folder))
                .filter(|folder| folder.parent().is_some())
        };
        let named = self
            .ignores
            .ignored_folder(folder)
            .or(dependency.or_else(unshowable).map(Path::to_owned));
        let Some(named) =
            named.filter(|named| !self.selection.reaches_into(&self.area.root, named))
        else {
            return false;
        };
        if is_stored && self.indexes.tracks(self.before.snapshot, path) {
            return false;
        }
        *self.counts.entry(named).or_default() += usize::from(!is_folder);
        true
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.counts.iter().map(|(folder, count)| {
            format!(
                "{}/: {} changed in this ignored folder",
                text::path(folder),
                text::counted(*count, "file")
            )
        })
    }
}

/// What has become of a repository's refs and index.
pub(super) fn repository_lines(
    state: &State,
    before: Side,
    after: Side,
    git_dir: &Path,
    objects: &Path,
) -> Vec<String> {
    let label = if git_dir.as_os_str().is_empty() {
        "git".into()
    } else {
        text::path(git_dir).to_string()
    };
    let has_head = |side: Side| side.snapshot.get(&git_dir.join("HEAD")).is_some();
    match (has_head(before), has_head(after)) {
        (false, false) => return Vec::new(),
        (false, true) => return vec![format!("{label}: a new repository")],
        (true, false) => return vec![format!("{label}: the repository was removed")],
        (true, true) => {}
    }
    let read = |side: Side| -> Result<Refs> {
        let view = RefsView::new(state, side, git_dir, git_dir, objects)?;
        let mut refs = view.git.refs()?;
        let head = view.git.head();
        refs.extend(
            head.branch
                .or(head.commit)
                .map(|target| ("HEAD".into(), target)),
        );
        Ok(refs)
    };
    let mut lines = match read(before).and_then(|old| Ok(ref_lines(&old, &read(after)?))) {
        Ok(lines) => lines,
        Err(error) => vec![format!("its refs cannot be read: {error:#}")],
    };
    if stages_otherwise(before, after, &git_dir.join("index")) {
        lines.push("the index was changed".into());
    }
    lines
        .into_iter()
        .map(|line| format!("{label}: {}", text::line(&line)))
        .collect()
}

pub(super) fn ref_lines(old: &Refs, new: &Refs) -> Vec<String> {
    let short = |target: Option<&String>| match target {
        Some(target) if target.contains('/') => target.clone(),
        Some(id) => id.chars().take(10).collect(),
        None => "nothing".into(),
    };
    let names: std::collections::BTreeSet<&String> = old.keys().chain(new.keys()).collect();
    let moved = names
        .into_iter()
        .filter(|name| old.get(*name) != new.get(*name));
    moved
        .map(|name| {
            format!(
                "{name} {} -> {}",
                short(old.get(name)),
                short(new.get(name))
            )
        })
        .collect()
}

/// `git status` rewrites an index without changing what it stages.
pub(super) fn stages_otherwise(before: Side, after: Side, index: &Path) -> bool {
    if super::version::are_same(
        before.version(index).as_ref(),
        after.version(index).as_ref(),
    ) {
        return false;
    }
    let digest = |side: Side| Index::staged_digest(&side.read(index, 1 << 30)?);
    digest(before).is_none_or(|old| Some(old) != digest(after))
}
