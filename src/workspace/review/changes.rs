//! What a review has changed, and which of that is protected.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Branch, Review, copy};
use crate::git::edit::{self, Changes};
use crate::git::{LARGEST_FILE, credentials};
use crate::staging::{Kind, Limits, Tree, upper};
use crate::state::files;
use crate::text::OsText;
use crate::workspace::Rulebook;
use crate::workspace::Store;
use crate::workspace::area::{Area, Checkout, parent};
use crate::workspace::checkpoint::Pack;
use crate::workspace::guard::survey_as_it_stands;
use crate::workspace::judge::{Judge, Proposal, describe_settings};
use crate::workspace::past::Selection;
use crate::workspace::repositories::is_git_dir;
use crate::workspace::scan::{Depth, Scan};
use crate::workspace::snapshot::{Content, Snapshot};
use crate::workspace::survey::{Role, Surveyor};
use crate::workspace::version::{Side, Version, are_same};

/// A review whose copies have been scanned.
pub struct Opened<'a> {
    pub(super) review: &'a Review,
    pub(super) book: Rulebook,
    pub(super) copies: Vec<Copy<'a>>,
}

pub(super) struct Copy<'a> {
    pub branch: &'a Branch,
    pub host: Checkout,
    pub pack: Pack,
    pub tree: Tree,
    pub base: Snapshot,
    pub start: Snapshot,
    pub now: Snapshot,
    /// The upper layer of each overlaid folder that has one.
    uppers: Vec<(&'a Path, Tree)>,
}

pub(super) struct Change<'a> {
    pub path: PathBuf,
    pub old: Option<Version<'a>>,
    pub new: Option<Version<'a>>,
    /// It is among dependencies or a build's output, where the host's own change wins.
    pub is_bulk: bool,
    pub protection: Option<Protection>,
}

pub(super) struct Protection {
    pub site: PathBuf,
    pub role: Role,
    /// `None` for a configuration with only harmless changes.
    pub reason: Option<String>,
}

impl Review {
    pub fn open(&self) -> Result<Opened<'_>> {
        let open = |(index, branch)| self.open_copy(index, branch);
        Ok(Opened {
            review: self,
            book: Rulebook::recalled(self.record.rules.as_deref())?,
            copies: self
                .record
                .branches
                .iter()
                .enumerate()
                .map(open)
                .collect::<Result<_>>()?,
        })
    }

    fn open_copy<'a>(&self, index: usize, branch: &'a Branch) -> Result<Copy<'a>> {
        let root = Store::find_folder(&branch.area.root, &branch.area.key)
            .unwrap_or(branch.area.root.to_path_buf());
        let host = Checkout::open(
            &self.state,
            Area {
                root: root.into(),
                ..branch.area.clone()
            },
        )?;
        let pack = Pack::open(&host.store)?;
        let tree = Tree::open(&self.copy_of(index))?.insistent();
        let start = pack.load_snapshot(branch.start)?;
        let now = Scan::new(
            &tree,
            &copy::scope(&branch.area, &branch.overlaid),
            Depth::Everything,
        )
        .all(&start)?;
        let mut uppers = Vec::new();
        for (number, folder) in branch.overlaid.iter().enumerate() {
            let upper = self.overlay_of(index, number).join("upper");
            if upper.exists() {
                uppers.push((&**folder, Tree::open(&upper)?.insistent()));
            }
        }
        Ok(Copy {
            branch,
            base: pack.load_snapshot(branch.base)?,
            host,
            pack,
            tree,
            start,
            now,
            uppers,
        })
    }
}

impl Copy<'_> {
    pub fn at_start(&self) -> Side<'_> {
        Side::past(&self.start, &self.pack)
    }

    pub fn at_present(&self) -> Side<'_> {
        Side::present(&self.now, &self.pack, &self.tree)
    }

    /// Whether a path is in the folder of a repository that the host has. Those take commits, never files.
    fn is_in_hosts_repository(&self, path: &Path) -> bool {
        let is_git_dir_in = |snapshot: &Snapshot, folder: &Path| {
            snapshot
                .folder(folder)
                .is_some_and(|listed| is_git_dir(folder, listed))
        };
        let innermost = path.ancestors().find(|above| {
            is_git_dir_in(&self.start, above)
                || (is_git_dir_in(&self.now, above) && is_place_for_one(above))
        });
        let is_large_file = self.start.get(path).is_none()
            && path.ancestors().any(|above| above.ends_with("lfs/objects"));
        self.host.area.git_dir_of(path).is_some()
            && !is_large_file
            && innermost.is_some_and(|folder| is_git_dir_in(&self.start, folder))
    }

    /// The repositories in this area whose refs or objects have changed.
    pub fn changed_git_dirs(&self) -> Vec<PathBuf> {
        let differences = self.start.differences(&self.now);
        let in_git = differences
            .iter()
            .filter_map(|change| self.host.area.git_dir_of(parent(&change.path)));
        let mut git_dirs: Vec<PathBuf> = in_git.map(Path::to_owned).collect();
        git_dirs.dedup();
        git_dirs
    }

    fn overlay_changes(&self) -> Result<Vec<Change<'_>>> {
        let base = Side::past(&self.base, &self.pack);
        let mut changes = Vec::new();
        for (folder, upper) in &self.uppers {
            let Ok(lower) = Tree::open_resolved(&self.host.root().join(folder)) else {
                continue;
            };
            for difference in upper::differences(upper, &lower, Limits::NONE)? {
                let path = folder.join(&difference.path);
                let new = if difference.deleted {
                    None
                } else {
                    Version::on_disk(upper, &difference.path)?
                };
                changes.push(Change {
                    old: base.version(&path),
                    new,
                    path,
                    is_bulk: true,
                    protection: None,
                });
            }
        }
        Ok(changes)
    }
}

/// Where git keeps the repositories of submodules and the records of worktrees.
fn is_place_for_one(folder: &Path) -> bool {
    folder.ends_with(".git")
        || folder
            .ancestors()
            .skip(1)
            .any(|above| above.ends_with("modules") || above.ends_with("worktrees"))
}

impl Opened<'_> {
    pub(super) fn roots(&self) -> Vec<PathBuf> {
        self.copies
            .iter()
            .map(|copy| copy.host.root().to_owned())
            .collect()
    }

    /// Sorted by path, but for those in overlaid folders, which come last.
    pub(super) fn changes_in<'c>(&self, copy: &'c Copy) -> Result<Vec<Change<'c>>> {
        let roots = self.roots();
        let differences = copy.at_start().changes_to(&copy.at_present());
        let mut changes = Vec::new();
        let mut sites = BTreeMap::new();
        if !differences.is_empty() {
            let (named, at_start) =
                survey_as_it_stands(&copy.host, &copy.start, &self.book, &roots)?;
            let area = &copy.host.area;
            let now = Surveyor {
                area,
                snapshot: &copy.now,
                book: &self.book,
                named: &named,
                roots: &roots,
                before: &copy.start,
            };
            sites.extend(at_start.protected.into_iter().chain(now.all().protected));
            sites.extend(
                copy.branch
                    .hidden
                    .iter()
                    .map(|(path, _)| (path.clone(), Role::Secret)),
            );
        }
        let judge = Judge {
            book: &self.book,
            host: &copy.host.tree,
            roots: &roots,
        };
        for difference in differences {
            let path = difference.path;
            let is_bulk = difference
                .old
                .is_some_and(|old| old.content == Content::LeftOut);
            let mut change = Change {
                old: copy.at_start().version(&path),
                new: copy.at_present().version(&path),
                path,
                is_bulk,
                protection: None,
            };
            change.protection = self.protection(&judge, &sites, &change);
            let is_a_site_there = change
                .protection
                .as_ref()
                .is_some_and(|found| matches!(found.role, Role::GitConfig | Role::Hooks));
            let removes_a_config = change.new.is_none()
                && change
                    .protection
                    .as_ref()
                    .is_some_and(|found| found.role == Role::GitConfig);
            let on_host = || Version::on_disk(&copy.host.tree, &change.path).ok();
            if self.review.record.is_partly_applied
                && on_host().is_some_and(|ours| are_same(ours.as_ref(), change.new.as_ref()))
            {
                continue;
            }
            if !copy.is_in_hosts_repository(&change.path) || (is_a_site_there && !removes_a_config)
            {
                changes.push(change);
            }
        }
        for mut change in copy.overlay_changes()? {
            change.protection = protection_among_dependencies(&judge, &copy.uppers, &change);
            changes.push(change);
        }
        // A protected folder comes and goes with the files in it.
        let is_a_folder = |change: &Change| {
            [&change.old, &change.new]
                .into_iter()
                .flatten()
                .all(Version::is_folder)
        };
        changes.retain(|change| change.protection.is_none() || !is_a_folder(change));
        Ok(changes)
    }

    fn protection(
        &self,
        judge: &Judge,
        sites: &BTreeMap<OsText, Role>,
        change: &Change,
    ) -> Option<Protection> {
        let mut within = change
            .path
            .ancestors()
            .take_while(|above| *above == change.path || !self.book.rules().shared.matches(above));
        let (site, role) =
            within.find_map(|above| Some((above, *sites.get(above.as_os_str())?)))?;
        judged(judge, site, role, change)
    }

    /// Gives the copy its first version of the selected paths back. Tells how many had changed.
    pub fn discard(&self, selection: &Selection) -> Result<usize> {
        let mut count = 0;
        for copy in &self.copies {
            let changes = self.changes_in(copy)?;
            for change in changes
                .iter()
                .filter(|change| selection.includes(copy.host.root(), &change.path))
            {
                count += usize::from(!is_implied(copy, change));
                if let Some((folder, upper)) = copy
                    .uppers
                    .iter()
                    .find(|(folder, _)| change.path.starts_with(folder))
                {
                    files::remove_tree(&upper.path().join(change.path.strip_prefix(folder)?))?;
                    continue;
                }
                if !change
                    .old
                    .as_ref()
                    .zip(change.new.as_ref())
                    .is_some_and(|(old, new)| old.is_folder() && new.is_folder())
                {
                    copy.tree.remove_all(&change.path)?;
                }
                let on_host = || Version::on_disk(&copy.host.tree, &change.path);
                let old = if change.old.as_ref().is_none_or(Version::is_known) {
                    change.old.clone()
                } else {
                    on_host()?
                };
                old.iter()
                    .try_for_each(|old| old.put(&copy.tree, &change.path))?;
            }
        }
        Ok(count)
    }

    /// A power cut empties the files that were being written. Gives those that have got their content back.
    pub(super) fn restore_emptied(&self) -> Result<Vec<OsText>> {
        let mut restored = Vec::new();
        for copy in &self.copies {
            for change in copy.start.differences(&copy.now) {
                // `git gc` empties these.
                let is_a_reflog = change.path.iter().any(|name| name == "logs")
                    && copy.host.area.git_dir_of(&change.path).is_some();
                let is_emptied = change
                    .new
                    .is_some_and(|new| new.kind() == Kind::File && new.stat.size == 0);
                let old = copy
                    .at_start()
                    .version(&change.path)
                    .filter(|old| old.is_known() && old.file().is_some_and(|file| file.size > 0));
                if let Some(old) = old.filter(|_| is_emptied && !is_a_reflog) {
                    old.put(&copy.tree, &change.path)?;
                    restored.push(change.path.into());
                }
            }
        }
        Ok(restored)
    }
}

fn judged(judge: &Judge, site: &Path, role: Role, change: &Change) -> Option<Protection> {
    let protection = |reason| Protection {
        site: site.into(),
        role,
        reason,
    };
    if role == Role::GitConfig
        && change
            .new
            .as_ref()
            .is_some_and(|new| new.read(LARGEST_FILE).is_some())
    {
        let old = edit::values(&text_of(&change.old));
        let mut risky = settings_of(change);
        risky.retain(|key, new| {
            let old = old.get(key).map_or(&[][..], Vec::as_slice);
            credentials::are_in(key, new)
                || !judge.allows_setting(&change.path, key, old, new, change.old.is_some())
        });
        return Some(protection(
            (!risky.is_empty()).then(|| describe_settings(&risky)),
        ));
    }
    fn as_file<'a>(version: &'a Option<Version<'a>>) -> Option<&'a Version<'a>> {
        version.as_ref().filter(|version| !version.is_folder())
    }
    let proposal = Proposal {
        role,
        site,
        path: &change.path,
        old: as_file(&change.old),
        new: as_file(&change.new),
    };
    let is_a_new_folder = change.new.as_ref().is_some_and(Version::is_folder);
    let reason = if is_a_new_folder {
        Some(role.reason().into())
    } else {
        judge.objection(&proposal)
    };
    reason.map(|reason| protection(Some(reason)))
}

/// Settings in packages are left alone, so only a repository's files matter there.
fn protection_among_dependencies(
    judge: &Judge,
    uppers: &[(&Path, Tree)],
    change: &Change,
) -> Option<Protection> {
    let has = |path: PathBuf| {
        let in_upper = |(folder, upper): &(&Path, Tree)| {
            path.strip_prefix(folder)
                .is_ok_and(|inside| upper.stat(inside).is_ok_and(|found| found.is_some()))
        };
        uppers.iter().any(in_upper) || judge.host.stat(&path).is_ok_and(|found| found.is_some())
    };
    let is_git_dir = |folder: &Path| folder.ends_with(".git") || has(folder.join("HEAD"));
    let role_of = |path: &Path| match path.file_name()?.to_ascii_lowercase().to_str()? {
        ".git"
            if change.new.as_ref().is_some_and(|new| !new.is_folder()) && path == change.path =>
        {
            Some(Role::Gitfile)
        }
        "hooks" if is_git_dir(parent(path)) => Some(Role::Hooks),
        "config" | "config.worktree" if is_git_dir(parent(path)) => Some(Role::GitConfig),
        "commondir" if is_git_dir(parent(path)) => Some(Role::CommonDir),
        _ if judge
            .book
            .rules()
            .protected
            .start_of(path)
            .is_some_and(|start| uppers.iter().any(|(folder, _)| start == *folder)) =>
        {
            Some(Role::Settings)
        }
        _ => None,
    };
    let (site, role) = change
        .path
        .ancestors()
        .find_map(|above| Some((above, role_of(above)?)))?;
    judged(judge, site, role, change).filter(|_| change.new.is_some())
}

pub(super) fn settings_of(change: &Change) -> Changes {
    edit::changes(&text_of(&change.old), &text_of(&change.new))
}

fn text_of(version: &Option<Version>) -> Vec<u8> {
    version
        .as_ref()
        .and_then(|version| version.read(LARGEST_FILE))
        .unwrap_or_default()
}

/// A folder that has come or gone with the files in it needs no line.
pub(super) fn is_implied(copy: &Copy, change: &Change) -> bool {
    match (&change.old, &change.new) {
        (None, Some(new)) => {
            new.is_folder()
                && copy
                    .now
                    .folder(&change.path)
                    .is_none_or(|folder| !folder.entries.is_empty())
        }
        (Some(old), None) => {
            old.is_folder()
                && copy
                    .start
                    .folder(&change.path)
                    .is_none_or(|folder| !folder.entries.is_empty())
        }
        _ => false,
    }
}
