//! Carrying a change to a file from one side to the other, or holding it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::guests::Exposure;
use super::state::{Fingerprint, Record, Seen, Site, fingerprint};
use super::{Layer, Phase, base, private};
use crate::staging::{Kind, Tree};
use crate::workspace::Mode;
use crate::workspace::area::parent;
use crate::workspace::judge::Proposal;
use crate::workspace::scan;
use crate::workspace::secrets::{LARGEST_READ, Redaction};
use crate::workspace::snapshot::{Stat, under};
use crate::workspace::survey::Role;
use crate::workspace::version::Version;

/// In the store: a copy of the host's changed file. It is this that is judged and becomes the base, so a
/// sandbox cannot change the file in between.
pub(super) const CANDIDATE: &str = "candidate";

/// A file of a site, as it stands on both sides.
pub(super) struct SiteFile<'a> {
    pub site: &'a Path,
    pub about: Site,
    pub path: &'a Path,
    pub record: Record,
    /// A sandbox could have written the host's version.
    pub is_exposed: bool,
}

impl SiteFile<'_> {
    pub fn host_has_changed(&self) -> bool {
        fingerprint(&self.record.host) != self.record.base.as_ref()
    }

    pub fn sandbox_has_changed(&self) -> bool {
        fingerprint(&self.record.private) != self.record.shown.as_ref()
    }
}

impl Layer<'_> {
    pub(super) fn sync_site(&mut self, site: &Path) -> Result<()> {
        let about = self.state.sites[site.as_os_str()];
        if self.is_not_ours_to_sync(site, about.role) {
            return Ok(());
        }
        let on_host = self.files_of(site, &self.checkout.tree, Path::new(""))?;
        let in_layer = self.files_of(site, &self.stored, &private(Path::new("")))?;
        let recorded = under(&self.state.files, site).map(|(path, _)| path.to_path_buf());
        let recorded = recorded.filter(|path| self.is_part_of(site, path));
        let mut paths: Vec<PathBuf> = recorded
            .chain(on_host.keys().chain(in_layer.keys()).cloned())
            .collect();
        paths.sort_unstable();
        paths.dedup();
        let exposure = self.exposure(site, about.role);
        let mut is_all_the_operators =
            !self.saved.sites.contains_key(site.as_os_str()) && !on_host.is_empty();
        let mut result = Ok(());
        for path in &paths {
            let mut record = self
                .state
                .files
                .get(path.as_os_str())
                .cloned()
                .unwrap_or_default();
            let mut stat = on_host.get(path).copied();
            if self.state.placeholders.contains(path.as_os_str()) {
                stat = stat.filter(|stat| stat.size > 0);
            }
            record.host = Seen::at(&self.checkout.tree, path, stat, record.host.as_ref())?;
            record.private = Seen::at(
                &self.stored,
                &private(path),
                in_layer.get(path).copied(),
                record.private.as_ref(),
            )?;
            if fingerprint(&record.host) != record.base.as_ref() {
                self.copy_candidate(path, &mut record)?;
            }
            let is_exposed = self.is_exposed(path, &record, exposure);
            is_all_the_operators &= !is_exposed;
            let mut file = SiteFile {
                site,
                about,
                path,
                record,
                is_exposed,
            };
            // One that fails must not leave the plants beside it in place.
            result = result.and(self.sync_file(&mut file));
            if file.record == Record::default() {
                self.state.files.remove(path.as_os_str());
            } else {
                self.state.files.insert(path.into(), file.record);
            }
        }
        if is_all_the_operators && exposure == Exposure::OwnSandbox {
            self.vouch_for(site);
        }
        result
    }

    fn copy_candidate(&self, path: &Path, record: &mut Record) -> Result<()> {
        let version =
            Version::on_disk(&self.checkout.tree, path)?.filter(|_| record.host.is_some());
        self.put_stored(CANDIDATE.as_ref(), version.as_ref())?;
        let copy = Seen::now(&self.stored, CANDIDATE.as_ref())?;
        record.host = record
            .host
            .as_ref()
            .zip(copy)
            .map(|(host, copy)| host.as_copied(copy.fingerprint));
        Ok(())
    }

    fn is_exposed(&self, path: &Path, record: &Record, exposure: Exposure) -> bool {
        let changed = record
            .host
            .as_ref()
            .filter(|host| Some(&host.fingerprint) != record.base.as_ref());
        match exposure {
            _ if self.vouched_for.contains(path.as_os_str()) => false,
            _ if changed.is_some_and(|host| {
                self.state.approved.get(path.as_os_str()) == Some(&host.fingerprint)
            }) =>
            {
                false
            }
            Exposure::None => false,
            Exposure::OwnSandbox => {
                changed.is_none_or(|host| !(self.visit.was_idle_at)(host.stat.changed))
            }
            Exposure::OtherSandboxes => true,
        }
    }

    /// Another run's sites are its own business, as is a file that this run is shown whole.
    fn is_not_ours_to_sync(&self, site: &Path, role: Role) -> bool {
        let area = &self.checkout.area;
        match role {
            _ if area.leaves_out(site) => true,
            Role::Secret => area.reveals(site),
            _ if area.mode == Mode::ReadOnly => true,
            // git inside reads a rebase's plan from the host's folder, so it stays there while the rebase goes on.
            Role::RebasePlan => self.visit.phase != Phase::End && self.has_guests(),
            _ => false,
        }
    }

    pub(super) fn is_part_of(&self, site: &Path, path: &Path) -> bool {
        self.state
            .site_of(path)
            .is_some_and(|(innermost, _)| innermost == site)
            && !self.is_shared_between(site, path)
            && !self.checkout.area.leaves_out(path)
    }

    /// The files and links of a site, in a tree that has the area's root at `prefix`.
    fn files_of(&self, site: &Path, tree: &Tree, prefix: &Path) -> Result<BTreeMap<PathBuf, Stat>> {
        let mut found = BTreeMap::new();
        let top = tree.stat(&prefix.join(site))?;
        let mut pending = Vec::from_iter(top.map(|top| (site.to_owned(), Stat::from(&top))));
        while let Some((path, stat)) = pending.pop() {
            match stat.kind() {
                _ if !self.is_part_of(site, &path) => {}
                Kind::File | Kind::Link => drop(found.insert(path, stat)),
                Kind::Folder => {
                    let inner = scan::stats_in(tree, &prefix.join(&path))?.into_iter();
                    pending.extend(inner.map(|(name, stat)| (path.join(name), stat)));
                }
                Kind::Special => {}
            }
        }
        Ok(found)
    }

    fn sync_file(&mut self, file: &mut SiteFile) -> Result<()> {
        let redaction = self.redaction_of(file.path, file.about.role);
        let is_current = !file.host_has_changed() && redaction == file.record.redaction;
        if is_current && !file.sandbox_has_changed() {
            file.record.held = None;
            return Ok(());
        }
        let is_rewritten_in_place = matches!(file.about.role, Role::Gitfile | Role::Settings)
            && self.visit.phase == Phase::Live;
        let is_being_made = (file.record.base.is_none() || is_rewritten_in_place)
            && fingerprint(&file.record.host).is_some_and(Fingerprint::is_empty_file);
        if file.is_exposed && is_being_made && !file.sandbox_has_changed() {
            // It is judged once it has content.
            return Ok(());
        }
        if file.about.role == Role::GitConfig && self.sync_config(file)? {
            return Ok(());
        }
        if file.about.role == Role::Gitfile
            && file.is_exposed
            && file.host_has_changed()
            && self.dangles(file)?
        {
            // git writes a gitfile before the repository that it leads to.
            return if self.visit.phase == Phase::Live {
                Ok(())
            } else {
                self.take(file, Role::Gitfile.reason().into())
            };
        }
        if file.host_has_changed() {
            return match self.objection_to_host(file)? {
                Some(reason) => self.take(file, reason),
                None => self.follow_host(file),
            };
        }
        if file.sandbox_has_changed() {
            self.pass_or_hold(file)
        } else {
            self.follow_host(file)
        }
    }

    pub(super) fn redaction_of(&self, path: &Path, role: Role) -> Option<Redaction> {
        let secret = self
            .state
            .secrets
            .get(path.as_os_str())
            .filter(|_| !self.checkout.area.reveals(path));
        if role == Role::GitConfig {
            Some(Redaction::GitConfig)
        } else {
            secret.map(|secret| secret.redaction)
        }
    }

    fn dangles(&self, file: &SiteFile) -> Result<bool> {
        let candidate = Version::on_disk(&self.stored, CANDIDATE.as_ref())?;
        Ok(candidate.is_some_and(|gitfile| self.judge().dangles(file.path, &gitfile)))
    }

    fn objection_to_host(&self, file: &SiteFile) -> Result<Option<String>> {
        if !file.is_exposed || file.record.host.is_none() || self.is_twin(file) {
            return Ok(None);
        }
        self.objection(
            file,
            Version::on_disk(&self.stored, CANDIDATE.as_ref())?.as_ref(),
        )
    }

    fn objection(&self, file: &SiteFile, new: Option<&Version>) -> Result<Option<String>> {
        let old = Version::on_disk(&self.stored, &base(file.path))?
            .filter(|_| file.record.base.is_some());
        let proposal = Proposal {
            role: file.about.role,
            site: file.site,
            path: file.path,
            old: old.as_ref(),
            new,
        };
        Ok(self.judge().objection(&proposal))
    }

    /// Whether the host's version is one that the operator has accepted elsewhere: the same file in a folder
    /// that has been moved, or a copy of the root's own settings, as a worktree or a clone has.
    pub(super) fn is_twin(&self, file: &SiteFile) -> bool {
        let Some(host) = &file.record.host else {
            return false;
        };
        let is_same = |record: &Record| record.base.as_ref() == Some(&host.fingerprint);
        let rules = self.book.rules();
        let start = rules.protected.start_of(file.site);
        let at_root = start.and_then(|start| file.path.strip_prefix(start).ok());
        let is_copy = at_root
            .and_then(|at_root| self.state.files.get(at_root.as_os_str()))
            .is_some_and(is_same);
        let has_moved = |(path, record): (&crate::text::OsText, &Record)| {
            let was_here = record
                .host
                .as_ref()
                .is_some_and(|earlier| earlier.stat.inode == host.stat.inode);
            was_here
                && is_same(record)
                && path.file_name() == file.path.file_name()
                && parent(file.site).parent().is_some()
        };
        is_copy || (file.about.role != Role::OutwardLink && self.saved.files.iter().any(has_moved))
    }

    /// Makes the host's version the one that the sandbox has. An edit of the sandbox's own stays held.
    pub(super) fn follow_host(&mut self, file: &mut SiteFile) -> Result<()> {
        let agrees = fingerprint(&file.record.private) == fingerprint(&file.record.host);
        if file.sandbox_has_changed() && !agrees {
            self.publish_superseded(file)?;
            // After a kill in what follows, the new private file must not pass for a later version of that one.
            let forgotten = Record {
                redaction: file.record.redaction,
                ..Record::default()
            };
            self.state.files.insert(file.path.into(), forgotten);
            self.save()?;
        }
        if file.host_has_changed() {
            if file.record.host.is_some() {
                self.clear_way(&base(file.path), false)?;
                self.stored
                    .move_to(CANDIDATE.as_ref(), &self.stored, &base(file.path))?;
            } else {
                self.put_stored(&base(file.path), None)?;
            }
            file.record.base = fingerprint(&file.record.host).cloned();
        }
        self.show_base(file)
    }

    /// Notes a version that has just been written to the host as the agreed one.
    pub(super) fn set_base(&self, file: &mut SiteFile, version: Option<&Version>) -> Result<()> {
        self.put_stored(&base(file.path), version)?;
        file.record.base = Seen::now(&self.stored, &base(file.path))?.map(|seen| seen.fingerprint);
        Ok(())
    }

    /// Gives the sandbox the agreed version, in place of whatever it has.
    pub(super) fn show_base(&mut self, file: &mut SiteFile) -> Result<()> {
        let redaction = self.redaction_of(file.path, file.about.role);
        let shown = self.shown_for_base(file.path, &file.record, redaction)?;
        let present = Version::on_disk(&self.stored, &private(file.path))?;
        if !crate::workspace::version::are_same(shown.as_ref(), present.as_ref()) {
            self.set_private(file.path, shown.as_ref())?;
        }
        file.record.private = Seen::now(&self.stored, &private(file.path))?;
        file.record.shown = fingerprint(&file.record.private).cloned();
        file.record.redaction = redaction;
        file.record.held = None;
        file.record.published = None;
        Ok(())
    }

    pub(super) fn shown_for_base(
        &self,
        path: &Path,
        record: &Record,
        redaction: Option<Redaction>,
    ) -> Result<Option<Version<'_>>> {
        let version =
            Version::on_disk(&self.stored, &base(path))?.filter(|_| record.base.is_some());
        let (Some(redaction), Some(whole @ Version::File(file))) = (redaction, &version) else {
            return Ok(version);
        };
        let shown = redaction.apply(
            self.book,
            &self.checkout.tree,
            path,
            whole.read(LARGEST_READ).as_deref(),
        )?;
        Ok(Some(
            Version::of_bytes(shown, file.mode).dated(file.modified),
        ))
    }

    fn pass_or_hold(&mut self, file: &mut SiteFile) -> Result<()> {
        // What is held stays so, whichever run changes it next.
        if file.record.held.is_some() {
            return Ok(());
        }
        // It is judged as a copy, which the sandbox cannot change between the judgement and the write.
        let written = Version::on_disk(&self.stored, &private(file.path))?
            .filter(|version| !version.is_folder());
        let copy = written.as_ref().and_then(|version| {
            let content = version.read(16 * LARGEST_READ)?;
            Some(Version::of_bytes(content, version.file()?.mode).dated(version.file()?.modified))
        });
        let is_empty = copy
            .as_ref()
            .and_then(Version::file)
            .is_some_and(|copy| copy.size == 0);
        let is_judged_by_content = matches!(file.about.role, Role::Hooks | Role::Settings);
        if is_empty && is_judged_by_content && self.visit.phase == Phase::Live {
            // It is being written, and is judged once it has content.
            return Ok(());
        }
        let objection = if file.record.redaction.is_some() {
            Some(Role::Secret.reason().into())
        } else if written.is_some() && copy.is_none() {
            Some(file.about.role.reason().into())
        } else {
            self.objection(file, copy.as_ref())?
        };
        if objection.is_some() {
            file.record.held = objection;
            return Ok(());
        }
        let host = &self.checkout.tree;
        if let Err(error) = copy
            .as_ref()
            .map_or_else(|| host.remove(file.path), |copy| copy.put(host, file.path))
        {
            file.record.held = Some(format!("{error:#}"));
            return Ok(());
        }
        if copy.is_none() {
            let is_at_root = self
                .book
                .rules()
                .protected
                .start_of(file.site)
                .is_none_or(|start| start.as_os_str().is_empty());
            self.remove_emptied_folders(
                file.path,
                if is_at_root {
                    file.site
                } else {
                    parent(file.site)
                },
            );
        }
        if file.about.role == Role::Settings {
            self.news.passed_prose.push(file.path.into());
        }
        file.record.host = Seen::now(host, file.path)?;
        self.set_base(file, copy.as_ref())?;
        file.record.shown = file.record.base.clone();
        Ok(())
    }

    /// A file that is mounted inside is written in place, so that the mount stays on it.
    pub(super) fn set_private(&self, path: &Path, version: Option<&Version>) -> Result<()> {
        let site = self.state.sites.get(path.as_os_str());
        let is_mounted = site.is_some_and(|site| site.role != Role::GitConfig) && self.has_guests();
        if let Some(Version::File(new)) = version.filter(|_| is_mounted)
            && let Ok(Some(file)) = self.stored.file_to_overwrite(&private(path))
        {
            file.set_len(0)?;
            new.write(&file)?;
            return self.stored.set_mode(&private(path), new.mode);
        }
        self.put_stored(&private(path), version)
    }

    pub(super) fn put_stored(&self, at: &Path, version: Option<&Version>) -> Result<()> {
        match version.filter(|version| !version.is_folder()) {
            Some(version) => {
                self.clear_way(at, false)?;
                version.put(&self.stored, at)
            }
            None if self.stored.kind(at)? == Some(Kind::Folder) => Ok(()),
            None => self.stored.remove(at),
        }
    }

    /// Makes room for a file in the store. A file that is there is removed only with `all`.
    pub(super) fn clear_way(&self, at: &Path, all: bool) -> Result<()> {
        self.clear_way_to(at)?;
        if all || self.stored.kind(at)? == Some(Kind::Folder) {
            self.stored.remove_all(at)?;
        }
        Ok(())
    }

    /// Makes the folders above a path in the store, whatever a sandbox has put in their place.
    pub(super) fn clear_way_to(&self, at: &Path) -> Result<()> {
        if self.stored.kind(parent(at))? == Some(Kind::Folder) {
            return Ok(());
        }
        for above in parent(at).ancestors() {
            if self
                .stored
                .kind(above)?
                .is_some_and(|kind| kind != Kind::Folder)
            {
                self.stored.remove(above)?;
            }
        }
        self.stored.make_folders(parent(at))
    }
}

/// git rewrites the others itself, and could not if they were mounted on. What is held of them is in
/// neither side's folder.
pub(super) fn can_be_covered(role: Role) -> bool {
    !matches!(role, Role::Gitfile | Role::CommonDir | Role::RebasePlan)
}
