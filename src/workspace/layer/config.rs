//! A git configuration is carried over key by key: what is harmless reaches the host, and the rest is held.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::state::{Seen, fingerprint};
use super::sync::{CANDIDATE, SiteFile};
use super::{Layer, Phase, base, private};
use crate::git::edit::{self, Changes};
use crate::git::{LARGEST_FILE, config, credentials};
use crate::staging::Tree;
use crate::workspace::judge::describe_settings;
use crate::workspace::secrets::Redaction;
use crate::workspace::version::Version;

impl Layer<'_> {
    /// Tells whether it could. What is no readable configuration is left to be treated as any other file.
    pub(super) fn sync_config(&mut self, file: &mut SiteFile) -> Result<bool> {
        let host = &self.checkout.tree;
        let read = |tree: &Tree, path: &Path, exists: bool| {
            let text = if exists {
                tree.read(path, LARGEST_FILE).ok()??
            } else {
                Vec::new()
            };
            config::parse(&text).broken_at.is_none().then_some(text)
        };
        let texts = (
            read(
                &self.stored,
                &if file.host_has_changed() {
                    CANDIDATE.into()
                } else {
                    base(file.path)
                },
                file.record.host.is_some(),
            ),
            read(&self.stored, &base(file.path), file.record.base.is_some()),
            read(
                &self.stored,
                &private(file.path),
                file.record.private.is_some(),
            ),
        );
        let (Some(on_host), Some(agreed), Some(inside)) = texts else {
            return Ok(false);
        };
        if file.record.host.is_none() && file.record.base.is_some() {
            return Ok(false);
        }
        // A power cut empties files, and that must not pass for the removal of every setting.
        let shown = credentials::removed_from(&agreed);
        let mut wanted = if inside.is_empty() {
            Changes::new()
        } else {
            edit::changes(&shown, &inside)
        };
        let mut from_host = edit::changes(&agreed, &on_host);
        let mut to_host = Changes::new();
        let mut taken = Changes::new();
        let agreed_values = edit::values(&agreed);
        let old = |key: &config::Key| agreed_values.get(key).cloned().unwrap_or_default();
        let is_operators = !file.about.is_disposable && file.record.base.is_some();
        let judge = self.judge();
        let is_allowed = |key: &config::Key, new: &[Vec<u8>]| {
            judge.allows_setting(file.path, key, &old(key), new, is_operators)
        };
        if file.is_exposed && !self.is_twin(file) {
            taken.extend(from_host.extract_if(.., |key, new| !is_allowed(key, new)));
            to_host.extend(taken.keys().map(|key| (key.clone(), old(key))));
        }
        if wanted
            .iter()
            .any(|(key, new)| from_host.get(key).is_some_and(|theirs| theirs != new))
        {
            self.publish_superseded(file)?;
        }
        wanted.retain(|key, _| !from_host.contains_key(key));
        // A credential that reached the host would vanish inside.
        to_host.extend(wanted.extract_if(.., |key, new| {
            is_allowed(key, new) && !credentials::are_in(key, new)
        }));

        let new_on_host = edit::apply(&on_host, &to_host);
        if !taken.is_empty() {
            (self.visit.freeze)()?;
            // It may be the operator's, so the sandbox gets no credential from it.
            let (secret, plain): (Changes, Changes) = taken
                .clone()
                .into_iter()
                .partition(|(key, new)| credentials::are_in(key, new));
            if !secret.is_empty() {
                self.publish_settings(file.path, &new_on_host, &secret)?;
            }
            wanted.extend(plain);
            self.news
                .taken
                .push((file.path.into(), describe_settings(&taken)));
        }
        let new_inside = edit::apply(&credentials::removed_from(&new_on_host), &wanted);
        // git inside fails on a lock of ours, so its file is left alone unless the host has news for it.
        let has_news =
            file.record.private.is_none() || edit::values(&new_inside) != edit::values(&inside);
        let mut locks = Vec::new();
        if !to_host.is_empty() {
            locks.push(Lock::take(host, file.path, &on_host)?);
        }
        if has_news {
            locks.push(Lock::take(&self.stored, &private(file.path), &inside)?);
        }
        let can_wait = taken.is_empty() && self.visit.phase == Phase::Live;
        if can_wait && !locks.iter().all(|lock| lock.is_held) {
            self.news.is_unfinished = true;
            return Ok(true);
        }
        let mode = host
            .stat(file.path)?
            .map_or(0o644, |found| host.mode(&found));
        if !to_host.is_empty() {
            self.write_config(file.path, &new_on_host, mode, taken.is_empty())?;
            file.record.host = Seen::now(host, file.path)?;
        }
        if file.record.host.is_some() && (new_on_host != agreed || file.host_has_changed()) {
            self.set_base(file, Some(&Version::of_bytes(new_on_host.clone(), mode)))?;
        }
        if has_news {
            self.set_private(file.path, Some(&Version::of_bytes(new_inside, mode)))?;
            file.record.private = Seen::now(&self.stored, &private(file.path))?;
        }
        file.record.redaction = Some(Redaction::GitConfig);
        if wanted.is_empty() {
            file.record.shown = fingerprint(&file.record.private).cloned();
            file.record.held = None;
        } else {
            file.record.shown = None;
            file.record.held = Some(describe_settings(&wanted));
        }
        Ok(true)
    }

    /// A rename would take the cover off in every live sandbox, so while there is one, the file is
    /// written in place, in one call.
    pub(super) fn write_config(
        &self,
        path: &Path,
        text: &[u8],
        mode: u32,
        is_covered: bool,
    ) -> Result<()> {
        let host = &self.checkout.tree;
        let is_in_use = self
            .guests
            .keys()
            .any(|run| run != self.visit.run || self.visit.phase != Phase::End);
        match host.file_to_overwrite(path) {
            Ok(Some(file)) if is_covered && is_in_use => {
                let mut padded = text.to_vec();
                padded.resize(text.len().max(file.metadata()?.len() as usize), b'\n');
                file.write_all_at(&padded, 0)?;
                file.set_len(text.len() as u64)?;
                Ok(file.sync_data()?)
            }
            _ => host.put_with(path, mode, |mut file| {
                std::io::Write::write_all(&mut file, text)?;
                Ok(file.sync_data()?)
            }),
        }
    }
}

/// git's own kind of lock: a file beside the one that it guards.
struct Lock<'a> {
    tree: &'a Tree,
    created: Option<PathBuf>,
    /// Nobody else has it, and the file is still as it was read.
    is_held: bool,
}

impl<'a> Lock<'a> {
    fn take(tree: &'a Tree, path: &Path, as_read: &[u8]) -> Result<Self> {
        let mut name = path.file_name().context("a file has a name")?.to_owned();
        name.push(".lock");
        let lock = path.with_file_name(name);
        let is_first = tree.kind(path)?.is_none();
        let created = tree.create_file(&lock, 0o644).ok().map(|_| lock);
        let is_unchanged = tree
            .read(path, LARGEST_FILE)
            .is_ok_and(|text| text.unwrap_or_default() == as_read);
        Ok(Self {
            tree,
            is_held: (created.is_some() || is_first) && is_unchanged,
            created,
        })
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        if let Some(lock) = &self.created {
            // git says so itself if a lock is left.
            let _ = self.tree.remove(lock);
        }
    }
}
