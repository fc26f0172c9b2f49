//! What is protected because something names it: the profile, git's configuration, or a protected link.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::area::{Area, Checkout, below, parent};
use super::repositories::repository_at;
use super::snapshot::{Snapshot, under};
use crate::git::config::Entry;
use crate::git::{self, Settings, risk};
use crate::resolve::resolve;
use crate::text::OsText;

/// For a hooks path that is the work tree itself.
const HOOK_NAMES: [&str; 6] = [
    "pre-*",
    "post-*",
    "*-msg",
    "push-to-checkout",
    "reference-transaction",
    "sendemail-validate",
];
const PROGRAM_KEYS: &str = "askpass clean cmd command driver editor external fsmonitor gitproxy helper pager process \
    program smudge sshcommand textconv";

/// Paths are relative to the root of one area.
#[derive(Clone, Default)]
pub struct Named {
    paths: BTreeMap<OsText, ()>,
    /// The files that git reads as configuration. They are among `paths` too.
    pub included: BTreeSet<OsText>,
    globs: Option<GlobSet>,
}

impl Named {
    pub fn find(checkout: &Checkout, snapshot: &Snapshot) -> Result<Self> {
        let area = &checkout.area;
        let mut named = Self::default();
        named
            .paths
            .extend(area.protect.iter().map(|path| (path.clone(), ())));
        let mut globs = area.protect_globs.clone();
        for top in snapshot.tops() {
            let Some(repository) = repository_at(&area.root, top) else {
                continue;
            };
            let home = &checkout.state.home;
            let settings = Settings::load(home, Some(&repository));
            for entry in settings.all() {
                for path in paths_run_by(entry, home, &repository.top) {
                    if resolve(&path).is_ok_and(|found| found.real == repository.top) {
                        let top = top.to_string_lossy();
                        let hooks = HOOK_NAMES
                            .iter()
                            .map(|name| Path::new(&globset::escape(&top)).join(name));
                        globs.extend(hooks.map(|glob| glob.to_string_lossy().into_owned()));
                    } else {
                        named.add(area, &path);
                    }
                }
            }
            for file in &settings.included {
                let added = named.add(area, file);
                named.included.extend(added);
            }
        }
        if !globs.is_empty() {
            named.globs = Some(compile(&globs)?);
        }
        Ok(named)
    }

    /// Adds where an absolute path leads, and the links on the way. Gives the former, if it is in the area.
    pub fn add(&mut self, area: &Area, path: &Path) -> Option<OsText> {
        let found = resolve(path).ok()?;
        for path in found.links.iter().map(|link| &link.at).chain([&found.real]) {
            if let Some(path) = below(&area.root, path) {
                self.paths.insert(path.into(), ());
            }
        }
        below(&area.root, &found.real).map(Into::into)
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && self.globs.is_none()
    }

    /// Whether any name in this folder could be named, or lead to what is.
    pub fn reaches_into(&self, folder: &Path) -> bool {
        self.globs.is_some() || self.is_on_the_way(folder)
    }

    pub fn protects(&self, path: &Path) -> bool {
        self.paths.contains_key(path.as_os_str())
            || self
                .globs
                .as_ref()
                .is_some_and(|globs| globs.is_match(path))
    }

    /// A link at such a path would lead git elsewhere.
    pub fn is_on_the_way(&self, path: &Path) -> bool {
        under(&self.paths, path).next().is_some()
    }
}

pub fn compile(globs: &[String]) -> Result<GlobSet> {
    let mut set = GlobSetBuilder::new();
    for glob in globs {
        set.add(GlobBuilder::new(glob).literal_separator(true).build()?);
    }
    Ok(set.build()?)
}

/// The hooks path that an entry sets, or the scripts in the command that it sets. Paths are absolute.
fn paths_run_by(entry: &Entry, home: &Path, top: &Path) -> Vec<PathBuf> {
    if entry.key.is("core", "hookspath") {
        return vec![git::expand_path(home, entry.path(), top)];
    }
    let is_command = PROGRAM_KEYS.split(' ').any(|name| name == entry.key.name);
    if !is_command || risk::is_harmless(&entry.key, &entry.value) {
        return Vec::new();
    }
    let words = entry.value.split(|byte| b" \t\n\"'!;&|()".contains(byte));
    let mut scripts = Vec::new();
    for word in words.filter(|word| !word.is_empty() && !word.starts_with(b"-")) {
        let path = git::expand_path(home, Path::new(OsStr::from_bytes(word)), top);
        // One that is not there yet could be planted.
        let could_be_planted = word.contains(&b'/') && !path.exists() && parent(&path).is_dir();
        if path.is_file() || could_be_planted {
            scripts.push(path);
        }
    }
    scripts
}
