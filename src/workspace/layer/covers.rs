//! The mounts that put the layer in front of the host's files.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::sync::can_be_covered;
use super::{Layer, private};
use crate::digest::Digest;
use crate::sandbox::message::{Cover, CoverSource};
use crate::staging::{Kind, changed_at};
use crate::text::OsText;
use crate::workspace::Mode;
use crate::workspace::area::parent;
use crate::workspace::snapshot::under;
use crate::workspace::survey::Role;

/// A longer path, with the layer's own in front of it, is past the kernel's limit.
const LONGEST_COVERED: usize = 3500;

impl Layer<'_> {
    pub(super) fn needs_cover(&self, site: &Path) -> bool {
        let Some(about) = self.state.sites.get(site.as_os_str()) else {
            return false;
        };
        let area = &self.checkout.area;
        let is_in_a_cover = || {
            let mut outer = parent(site)
                .ancestors()
                .filter(|above| !self.is_shared_between(above, site));
            outer.any(|above| above != site && self.needs_cover(above))
        };
        let hides = || {
            under(&self.state.files, site)
                .any(|(_, record)| record.redaction.is_some() && record.base != record.shown)
        };
        let is_needed = match about.role {
            _ if area.leaves_out(site) => false,
            Role::Secret => !area.reveals(site),
            _ if area.mode == Mode::ReadOnly => hides(),
            _ if self.state.holds_anything_in(site) => can_be_covered(about.role),
            Role::Settings | Role::Named | Role::Hooks | Role::GitConfig => {
                !about.is_disposable || hides()
            }
            _ => false,
        };
        is_needed && self.can_mount_at(site) && !is_in_a_cover()
    }

    fn can_mount_at(&self, path: &Path) -> bool {
        self.checkout.root().as_os_str().len() + path.as_os_str().len() <= LONGEST_COVERED
    }

    /// The folders in a site that stay the host's own.
    fn shared_in(&self, site: &Path) -> Vec<PathBuf> {
        if self.state.sites[site.as_os_str()].role != Role::Settings {
            return Vec::new();
        }
        self.book.rules().shared.named_in(site).collect()
    }

    /// Makes what is missing on the host to mount on, and removes it when nothing is mounted there any more.
    pub(super) fn update_placeholders(&mut self) -> Result<()> {
        let host = &self.checkout.tree;
        let is_in_use = |path: &Path| self.has_guests() && self.state.site_of(path).is_some();
        let unused: Vec<OsText> = self
            .state
            .placeholders
            .iter()
            .rev()
            .filter(|path| !is_in_use(path))
            .cloned()
            .collect();
        for path in unused {
            match host.stat(&path)? {
                // It may have been filled since, and then it stays.
                Some(found) if found.is_dir() => drop(host.remove_empty_folder(&path)),
                Some(found) if found.len() == 0 => host.remove(&path)?,
                _ => {}
            }
            self.state.placeholders.remove(&path);
        }
        let files = &self.state.files;
        self.state
            .placeholders
            .retain(|path| under(files, path).all(|(_, record)| record.base.is_none()));
        if !self.guests.contains_key(self.visit.run) || self.checkout.area.mode != Mode::Live {
            return Ok(());
        }
        let mut missing = Vec::new();
        for site in self
            .state
            .sites
            .keys()
            .filter(|site| self.needs_cover(site))
        {
            let on_host = host.kind(site)?;
            let Some(kind) = on_host.or(self.stored.kind(&private(site))?) else {
                continue;
            };
            if on_host.is_none() && host.kind(parent(site))? != Some(Kind::Folder) {
                continue;
            } else if on_host.is_none() {
                missing.push((site.to_path_buf(), kind));
            }
            if kind == Kind::Folder {
                for shared in self.shared_in(site) {
                    if host.kind(&shared)?.is_none() {
                        missing.push((shared, Kind::Folder));
                    }
                }
            }
        }
        // They are noted first, so that a crash leaves none for good.
        self.state
            .placeholders
            .extend(missing.iter().map(|(path, _)| path.into()));
        if !missing.is_empty() {
            self.save()?;
        }
        for (path, kind) in missing {
            // In a folder that cannot be written, the site is not shown.
            let _ = if kind == Kind::Folder {
                host.make_folders(&path)
            } else {
                host.create_file(&path, 0o644).map(drop)
            };
        }
        Ok(())
    }

    /// Gives the layer the empty folders of a site that is about to be covered, since only files are synced.
    /// The sandbox may have just made one, to write in it next.
    pub fn copy_folders(&self, site: &Path) -> Result<()> {
        let host = &self.checkout.tree;
        let folder = host.stat(site)?.filter(|found| found.is_dir());
        let Some(folder) = folder.filter(|_| self.needs_cover(site)) else {
            return Ok(());
        };
        if !(self.visit.was_idle_at)(changed_at(&folder)) {
            (self.visit.freeze)()?;
        }
        let mut pending = vec![site.to_owned()];
        while let Some(folder) = pending.pop() {
            // Where a file is in the way, the sandbox has put it there.
            if !self.is_part_of(site, &folder)
                || self.stored.make_folders(&private(&folder)).is_err()
            {
                continue;
            }
            let inner = host.list(&folder).unwrap_or_default().into_iter();
            let inner = inner.filter(|(_, kind)| *kind == Kind::Folder);
            pending.extend(inner.map(|(name, _)| folder.join(name)));
        }
        Ok(())
    }

    /// Parents first. The sandbox has the layer at [`Store::view_inside`](crate::workspace::Store::view_inside).
    pub fn covers(&self) -> Result<Vec<Cover>> {
        let mut covers = Vec::new();
        for (site, about) in &self.state.sites {
            let is_broken = self.news.problems.iter().any(|(path, _)| **site == *path);
            let hides_a_secret = about.role == Role::Secret || about.role == Role::GitConfig;
            if about.role == Role::Secret && !self.can_mount_at(site) {
                let folder = site
                    .ancestors()
                    .find(|above| self.can_mount_at(above))
                    .unwrap_or(site);
                covers.push(Cover::new(
                    self.checkout.root().join(folder),
                    CoverSource::Empty,
                ));
            } else if is_broken && (self.needs_cover(site) || hides_a_secret) {
                covers.push(Cover::new(
                    self.checkout.root().join(site),
                    CoverSource::Empty,
                ));
            } else if self.needs_cover(site) {
                covers.extend(self.cover_of(site, about.role)?);
            }
        }
        covers.extend(self.sparse_covers()?);
        Ok(covers)
    }

    fn cover_of(&self, site: &Path, role: Role) -> Result<Option<Cover>> {
        let root = self.checkout.root();
        let Some(on_host) = self.checkout.tree.kind(site)? else {
            return Ok(None);
        };
        let mut keep = Vec::new();
        if on_host == Kind::Folder
            && self
                .stored
                .kind(&private(site))?
                .is_none_or(|kind| kind == Kind::Folder)
        {
            self.clear_way_to(&private(site))?;
            self.stored.make_folders(&private(site))?;
            for shared in self.shared_in(site) {
                if self.checkout.tree.kind(&shared)? == Some(Kind::Folder)
                    && self.stored.make_folders(&private(&shared)).is_ok()
                {
                    keep.push(root.join(shared).into());
                }
            }
        }
        let found = self.stored.stat(&private(site))?;
        let source = match found.filter(|found| found.is_dir() == (on_host == Kind::Folder)) {
            None => CoverSource::Empty,
            Some(found) if role == Role::GitConfig && found.is_file() => {
                self.through_link(&private(site))?
            }
            Some(found) => self.source(&private(site), found.ino()),
        };
        Ok(Some(Cover {
            keep,
            ..Cover::new(root.join(site), source)
        }))
    }

    /// git replaces its files by renaming a lock file over them, which a mount refuses. It follows a
    /// link first, though, so it does that in the layer when the mount is a link to there.
    pub(super) fn through_link(&self, stored: &Path) -> Result<CoverSource> {
        let link = Path::new("view/links")
            .join(&Digest::of(stored.as_os_str().as_encoded_bytes()).hex()[..24]);
        let target = self.inside(stored);
        if self.stored.link_target(&link)?.as_deref() != Some(&*target) {
            self.clear_way(&link, true)?;
            self.stored.put_link(&link, &target)?;
        }
        Ok(self.source(
            &link,
            self.stored.stat(&link)?.map_or(0, |found| found.ino()),
        ))
    }

    fn source(&self, stored: &Path, inode: u64) -> CoverSource {
        let is_writable = self.checkout.area.mode == Mode::Live;
        CoverSource::Layer {
            path: self.inside(stored).into(),
            inode,
            is_writable,
        }
    }

    /// Where a path of the store is inside.
    pub(super) fn inside(&self, stored: &Path) -> PathBuf {
        self.checkout
            .store
            .view_inside()
            .join(stored.strip_prefix("view").unwrap_or(stored))
    }
}
