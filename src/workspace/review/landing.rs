//! Merging a review into the host's folders.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::changes::{Change, Copy, Opened, is_implied, settings_of};
use super::commits::Diverged;
use crate::git::{Index, LARGEST_FILE, blob_id, credentials, edit};
use crate::staging::Node;
use crate::workspace::area::{Area, Mode};
use crate::workspace::checkpoint::history::Cause;
use crate::workspace::held::{self, Held};
use crate::workspace::layer::Layer;
use crate::workspace::merge::{Merged, three_way};
use crate::workspace::release::{Applied, Choice};
use crate::workspace::snapshot;
use crate::workspace::survey::Role;
use crate::workspace::transaction::{Edits, Part, Transaction};
use crate::workspace::version::{Side, Version, are_same};

/// A protected change, merged, which goes into the private layer and not onto the host.
struct Offer<'a> {
    area: usize,
    change: &'a Change<'a>,
    version: Option<Version<'a>>,
}

impl Opened<'_> {
    /// Protected changes become held changes of the review's last run. Commits come only with the whole.
    pub fn apply(&self, choice: &Choice) -> Result<Applied> {
        let review = self.review;
        let areas = self
            .copies
            .iter()
            .map(|copy| Area {
                mode: Mode::Live,
                ..copy.host.area.clone()
            })
            .collect();
        let transaction = Transaction::open(&review.state, areas)?;
        let changes = self
            .copies
            .iter()
            .map(|copy| self.changes_in(copy))
            .collect::<Result<Vec<_>>>()?;
        let diverged = if choice.selection.is_all() {
            self.diverged()?
        } else {
            Vec::new()
        };
        let mut applied = Applied::default();
        let mut edits: Vec<Edits> = vec![Edits::new(); self.copies.len()];
        let mut refs = Vec::new();
        let mut elsewhere: Vec<(&Diverged, PathBuf)> = Vec::new();
        for repository in &diverged {
            let (area, git_dir) = &repository.git_dir;
            let landing = repository.land(&transaction.parts[*area], &review.run().name)?;
            edits[*area].extend(
                landing
                    .index
                    .map(|index| (git_dir.join("index"), Some(index))),
            );
            elsewhere.extend(
                landing
                    .committed_elsewhere
                    .iter()
                    .map(|path| (repository, repository.top.1.join(path))),
            );
            edits[0].extend(stashed_since(
                &self.copies[0],
                &transaction.parts[0],
                repository,
                &landing.committed_here,
            ));
            applied.messages.extend(landing.messages);
            refs.push(landing.refs);
        }
        let left_out: BTreeSet<&Path> = elsewhere
            .iter()
            .flat_map(|(_, path)| path.ancestors())
            .collect();
        let mut offers = Vec::new();
        for (area, (copy, part)) in self.copies.iter().zip(&transaction.parts).enumerate() {
            let is_chosen = |change: &&Change| {
                choice.selection.includes(copy.host.root(), &change.path)
                    && (area != 0 || !left_out.contains(&*change.path))
            };
            for change in changes[area].iter().filter(is_chosen) {
                if let Some(new_path) = moved_placeholder(copy, change, &changes[area]) {
                    let (old_path, new_path) =
                        (crate::text::path(&change.path), crate::text::path(new_path));
                    applied.messages.push(format!("{old_path} is hidden, and stays; {new_path} has only its placeholders, so move the real one there yourself"));
                    continue;
                }
                let version = match merge(copy, part, change) {
                    Merged::Keep => continue,
                    Merged::Write(version) => version,
                    Merged::Conflict if choice.force => change.new.clone(),
                    Merged::Conflict => {
                        applied.conflicts.push(copy.host.root().join(&change.path));
                        continue;
                    }
                };
                if change.protection.is_some() {
                    offers.push(Offer {
                        area,
                        change,
                        version,
                    });
                } else {
                    applied.count += usize::from(!is_implied(copy, change));
                    edits[area].insert(change.path.clone(), version);
                }
            }
            applied.conflicts.extend(
                part.obstacles(&edits[area])
                    .iter()
                    .map(|path| copy.host.root().join(path)),
            );
            order_times(&mut edits[area], copy, part);
        }
        if !applied.conflicts.is_empty() {
            return Ok(Applied {
                conflicts: applied.conflicts,
                ..Applied::default()
            });
        }
        if review.record.is_tainted {
            self.pass_taint_on(&transaction, &edits)?;
        }
        let committed = transaction.commit(Cause::Apply, &edits, refs, true)?;
        let offer_all = |area: usize, layer: &mut Layer| {
            for Offer {
                change, version, ..
            } in offers.iter().filter(|offer| offer.area == area)
            {
                if let Some(protection) = &change.protection {
                    let hidden = self.copies[area]
                        .branch
                        .hidden
                        .iter()
                        .find(|(path, _)| **path == *change.path);
                    layer.offer(
                        &protection.site,
                        protection.role,
                        hidden.map(|(_, redaction)| *redaction),
                        &change.path,
                        version.as_ref(),
                    )?;
                }
            }
            Ok(())
        };
        let offered = transaction.update_layers(&edits, review.run(), true, offer_all);
        committed.close().and(offered)?;
        let kept = self.hold_uncommitted(&elsewhere)?;
        if kept > 0 {
            let name = &review.run().name;
            let changes = crate::text::counted(kept, "uncommitted change");
            applied.messages.push(format!("still holding {changes} on top of those commits; after the merge: nemogate changes {name} apply --protected"));
        }
        Ok(applied)
    }

    /// Holds what the review has done to files after it last committed them. Tells how many those are.
    fn hold_uncommitted(&self, paths: &[(&Diverged, PathBuf)]) -> Result<usize> {
        let copy = &self.copies[0];
        let mut count = 0;
        for (repository, path) in paths {
            let Some((tip, inside)) = repository.tip().zip(repository.spell(path)) else {
                continue;
            };
            let name = [tip.as_bytes(), b":", inside.as_os_str().as_encoded_bytes()].concat();
            let git = &repository.view.git;
            let id = if name.contains(&b'\n') {
                None
            } else {
                git.look_up(&[name])?.pop().flatten()
            };
            let now = copy.at_present().version(path);
            let id_now = match &now {
                Some(Version::Folder { .. }) => continue,
                Some(Version::Link(target)) => Some(target.0.as_encoded_bytes().to_vec()),
                Some(file) => file.read(1 << 30),
                None => None,
            }
            .map(|content| blob_id(repository.repository.has_sha256_ids(), &content));
            let is_unchanged = are_same(now.as_ref(), copy.at_start().version(path).as_ref());
            if id == id_now
                || (is_unchanged
                    && copy
                        .branch
                        .hidden
                        .iter()
                        .any(|(hidden, _)| **hidden == **path))
            {
                continue;
            }
            let mode = now
                .as_ref()
                .and_then(Version::file)
                .map_or(0o644, |file| file.mode);
            let committed = id.and_then(|id| git.run(&["cat-file", "blob", &id], b"").ok());
            let before = committed.as_ref().map(|content| Node::File {
                digest: crate::digest::Digest::of(content),
                size: content.len() as u64,
                mode,
            });
            let held = Held::create(&self.review.state, self.review.run())?;
            let _turn = held.lock()?;
            held.record(&[held::Change {
                base: committed
                    .map(|content| held.store(&Version::of_bytes(content, mode)))
                    .transpose()?,
                held_back: true,
                reason: Some("not committed, on top of commits that you have yet to merge".into()),
                ..held::Change::new(
                    copy.host.root(),
                    path,
                    before,
                    now.map(|now| held.store(&now)).transpose()?,
                )
            }])?;
            count += 1;
        }
        Ok(count)
    }
}

/// The operator's own edits that the review has committed as they were, and that the operator has put aside
/// since. They come back with the commit, which the next one would otherwise revert.
fn stashed_since<'a>(
    copy: &'a Copy,
    part: &'a Part,
    repository: &Diverged,
    committed: &BTreeSet<PathBuf>,
) -> Edits<'a> {
    let index = Index::of(&repository.repository);
    let mut edits = Edits::new();
    for inside in committed {
        let path = repository.top.1.join(inside);
        let base = Side::past(&copy.base, &copy.pack).version(&path);
        let ours = part.present().version(&path);
        let is_as_it_was = are_same(base.as_ref(), copy.at_present().version(&path).as_ref());
        let is_clean = || match &ours {
            Some(ours) => ours
                .read(1 << 30)
                .is_some_and(|content| Some(index.id_for(&content)) == index.id_of(inside)),
            None => !index.tracks(inside),
        };
        if is_as_it_was && !are_same(base.as_ref(), ours.as_ref()) && is_clean() {
            edits.insert(path, base.map(|base| base.dated(None)));
        }
    }
    edits
}

/// Where the sandbox has moved its copy of a hidden file, if `change` is the removal of one.
fn moved_placeholder<'a>(copy: &Copy, change: &Change, all: &'a [Change]) -> Option<&'a Path> {
    let is_hidden = copy
        .branch
        .hidden
        .iter()
        .any(|(path, _)| **path == *change.path);
    if change.new.is_some() || !is_hidden {
        return None;
    }
    let shown = copy.at_start().version(&change.path);
    let is_it = |other: &&Change| {
        other.new.is_some()
            && (other.path.file_name() == change.path.file_name()
                || are_same(other.new.as_ref(), shown.as_ref()))
    };
    all.iter().find(is_it).map(|other| &*other.path)
}

fn merge<'a>(copy: &'a Copy, part: &'a Part, change: &Change<'a>) -> Merged<'a> {
    let path = &change.path;
    let base = Side::past(&copy.base, &copy.pack).version(path);
    let ours = part.present().version(path);
    let role = change.protection.as_ref().map(|protection| protection.role);
    if role == Some(Role::GitConfig)
        && change
            .new
            .as_ref()
            .is_some_and(|new| new.read(LARGEST_FILE).is_some())
    {
        let on_host = ours
            .as_ref()
            .and_then(|ours| ours.read(LARGEST_FILE))
            .unwrap_or_default();
        let settings = edit::apply(&credentials::removed_from(&on_host), &settings_of(change));
        return Merged::Write(Some(Version::of_bytes(settings, 0o644)));
    }
    let is_untouched = match (copy.base.get(path), part.snapshot.get(path)) {
        (Some(then), Some(now)) => {
            then.stat.is_same(&now.stat)
                && !then.is_racy
                && ours.as_ref().is_some_and(|ours| !ours.is_folder())
        }
        _ => false,
    };
    if role == Some(Role::Secret) {
        return if are_same(base.as_ref(), ours.as_ref()) {
            Merged::Write(change.new.clone())
        } else {
            Merged::Conflict
        };
    } else if is_untouched && !are_same(ours.as_ref(), change.new.as_ref()) {
        return Merged::Write(change.new.clone());
    }
    match three_way(base.as_ref(), ours.as_ref(), change.new.as_ref()) {
        Merged::Conflict if change.is_bulk || is_ignored_output(part, path) => Merged::Keep,
        merged => merged,
    }
}

/// Both sides have built it.
fn is_ignored_output(part: &Part, path: &Path) -> bool {
    part.snapshot
        .get(path)
        .is_some_and(|entry| entry.content == snapshot::Content::LeftOut)
}

/// Files keep their times, so that `make` sees what it saw inside. But if the host has written anything
/// since, such as a build, they must also be newer than that, and so keep only their order.
fn order_times(edits: &mut Edits, copy: &Copy, part: &Part) {
    let is_work = |path: &Path| part.checkout.area.git_dir_of(path).is_none();
    let on_host = copy.base.differences(&part.snapshot);
    if !on_host
        .iter()
        .any(|change| change.new.is_some() && is_work(&change.path))
    {
        return;
    }
    let files = edits
        .iter_mut()
        .filter(|(path, _)| is_work(path))
        .filter_map(|(_, version)| match version {
            Some(Version::File(file)) => file.modified.as_mut(),
            _ => None,
        });
    let mut times: Vec<&mut i64> = files.collect();
    let distinct: Vec<i64> = times
        .iter()
        .map(|time| **time)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    let now = snapshot::exact_now();
    for time in &mut times {
        **time = now + distinct.partition_point(|earlier| earlier < time) as i64;
    }
}
