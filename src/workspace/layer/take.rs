//! Taking a file that a sandbox may have planted off the host.

use std::path::Path;

use anyhow::Result;

use super::state::Seen;
use super::sync::{SiteFile, can_be_covered};
use super::{Layer, base, private};
use crate::workspace::snapshot::under;
use crate::workspace::version::Version;

impl Layer<'_> {
    /// Moves a file that a sandbox may have written from the host into the layer, and gives the host the
    /// agreed version.
    pub(super) fn take(&mut self, file: &mut SiteFile, reason: String) -> Result<()> {
        (self.visit.freeze)()?;
        let host = &self.checkout.tree;
        let moved = self.move_into_layer(file, &reason);
        if let Err(error) = moved {
            // A new name needs no free space, and no tool loads it.
            let aside = format!(
                "held-by-nemogate-{}",
                hex::encode(crate::state::files::random::<4>()?)
            );
            host.rename(file.path, aside.as_ref())?;
            let problem = format!("could not be held ({error:#}), and is now named {aside}");
            self.news.problems.push((file.path.into(), problem));
        }
        match Version::on_disk(&self.stored, &base(file.path))?
            .filter(|_| file.record.base.is_some())
        {
            Some(agreed) => agreed.put(host, file.path)?,
            None => self.remove_emptied_folders(file.path, file.site),
        }
        file.record.host = Seen::now(host, file.path)?;
        if file.record.base.is_none() && file.path != file.site && self.holds_no_base(file.site) {
            self.state.placeholders.insert(file.site.into());
        }
        self.news.taken.push((file.path.into(), reason));
        Ok(())
    }

    fn move_into_layer(&mut self, file: &mut SiteFile, reason: &str) -> Result<()> {
        // After a crash, the site must be known for its private file to be found.
        if !self.saved.sites.contains_key(file.site.as_os_str()) {
            self.save()?;
        }
        let host = &self.checkout.tree;
        let taken = Version::on_disk(host, file.path)?;
        // The sandbox must not get to see what may be the operator's secret.
        if !can_be_covered(file.about.role)
            || self.state.secrets.contains_key(file.path.as_os_str())
        {
            self.publish_apart(file, taken.as_ref(), reason)?;
            return host.remove(file.path);
        }
        if file.sandbox_has_changed() && file.record.held.is_some() {
            self.publish_superseded(file)?;
        }
        self.clear_way(&private(file.path), true)?;
        // Renamed, it goes on getting the writes of a program that has it open.
        if host
            .move_to(file.path, &self.stored, &private(file.path))
            .is_err()
        {
            self.put_stored(&private(file.path), taken.as_ref())?;
            host.remove(file.path)?;
        }
        file.record.private = Seen::now(&self.stored, &private(file.path))?;
        file.record.held = Some(reason.into());
        Ok(())
    }

    fn holds_no_base(&self, site: &Path) -> bool {
        under(&self.state.files, site).all(|(_, record)| record.base.is_none())
    }

    /// Removes the empty folders on the host between a path and `limit`.
    pub(super) fn remove_emptied_folders(&self, path: &Path, limit: &Path) {
        for folder in path
            .ancestors()
            .skip(1)
            .take_while(|folder| *folder != limit && folder.starts_with(limit))
        {
            if self.checkout.tree.remove_empty_folder(folder).is_err() {
                return;
            }
        }
    }
}
