//! Snapshots of a sandbox's home: `snapshots/NAME/ID.tar`. `docs/snapshots.md` has the format.

mod archive;
mod credentials;
mod migrate;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use crate::digest::Digest;
use crate::gate::taint;
use crate::plan::home_owners;
pub use crate::progress::size;
use crate::resolve::resolve;
use crate::staging::{Tree, commit_folder};
use crate::state::damage::Checkup;
use crate::state::{Live, Name, State, files};
use crate::text;
use crate::workspace::memory::{self, left};
use archive::Header;
pub use migrate::Migration;

/// Starts the id of the snapshot that is taken before a home is replaced.
const AUTOMATIC: &str = "replaced-";

pub struct Snapshot {
    pub id: String,
    pub path: PathBuf,
    pub created: SystemTime,
    pub bytes: u64,
}

/// A sandbox's snapshots, oldest first.
pub fn list(state: &State, name: &Name) -> Result<Vec<Snapshot>> {
    let (folder, mut snapshots) = (state.snapshots_of(name), Vec::new());
    for file in files::names_in(&folder)? {
        if let Some(id) = file.strip_suffix(".tar") {
            let (path, metadata) = (folder.join(&file), folder.join(&file).metadata()?);
            snapshots.push(Snapshot {
                id: id.into(),
                path,
                created: metadata.modified()?,
                bytes: metadata.len(),
            });
        }
    }
    snapshots.sort_by(|one, other| (one.created, &one.id).cmp(&(other.created, &other.id)));
    Ok(snapshots)
}

/// The sandboxes that have snapshots.
pub fn names(state: &State) -> Result<Vec<Name>> {
    let mut names: Vec<Name> = files::names_in(&state.root.join("snapshots"))?
        .iter()
        .flat_map(|name| name.parse())
        .collect();
    names.sort();
    Ok(names)
}

/// The snapshot with this id, or else the newest that the operator made.
pub fn find(state: &State, name: &Name, id: Option<&str>) -> Result<Snapshot> {
    let mut all = list(state, name)?.into_iter();
    match id {
        Some(id) => all.find(|snapshot| snapshot.id == id).with_context(|| {
            format!("{name} has no snapshot {id:?}; `nemogate snapshot list` shows them")
        }),
        None => all
            .rfind(|snapshot| !snapshot.id.starts_with(AUTOMATIC))
            .with_context(|| {
                format!("{name} has no snapshot; make one with `nemogate snapshot create {name}`")
            }),
    }
}

pub fn check(checkup: &mut Checkup) {
    let state = checkup.state;
    for folder in checkup.paths_in(&state.root.join("snapshots")) {
        for path in checkup.paths_in(&folder) {
            let cost = "that snapshot cannot be restored";
            checkup.examine(&path, archive::check(&path), cost, || {
                state.set_aside(&path)
            });
        }
    }
}

/// Copies a snapshot to a new file, which appears whole or not at all, and gives its digest.
pub fn export(snapshot: &Snapshot, to: &Path) -> Result<Digest> {
    ensure!(
        to.symlink_metadata().is_err(),
        "{} exists already; name a new file",
        text::path(to)
    );
    let to = std::path::absolute(to)?;
    let (folder, file_name) = to
        .parent()
        .zip(to.file_name())
        .context("name a file to write")?;
    let (folder, source) = (Tree::open(folder)?, File::open(&snapshot.path)?);
    let progress = crate::progress::Progress::new("exporting", snapshot.bytes);
    let written = folder.put_file(file_name.as_ref(), 0o600, progress.of(source))?;
    folder.sync(&[file_name.as_ref()])?;
    written.digest().context("no file was written")
}

/// A sandbox's home while no run has it.
pub struct Home<'a> {
    state: &'a State,
    name: &'a Name,
    claim: Live,
    /// Holds work in progress. Only the holder of the name uses it, so what is found there is left over.
    draft: PathBuf,
}

impl<'a> Home<'a> {
    pub fn claim(state: &'a State, name: &'a Name) -> Result<Self> {
        let claim = state.claim(name)?.with_context(|| {
            format!("{name} is in use; end it first with `nemogate stop {name}`")
        })?;
        let home = Self {
            state,
            name,
            claim,
            draft: state.root.join("drafts").join(name.as_str()),
        };
        files::remove_tree(&home.draft)?;
        files::make_private_folder(&home.draft)?;
        Ok(home)
    }

    pub fn exists(&self) -> bool {
        self.path().is_dir()
    }

    fn path(&self) -> PathBuf {
        self.state.home_of(self.name)
    }

    /// Without a label, the id is the time.
    pub fn snapshot(&self, label: Option<&Name>) -> Result<Snapshot> {
        let name = self.name;
        ensure!(
            self.exists(),
            "no sandbox named {name} has a home; `nemogate run --name {name}` makes one"
        );
        self.store(&label.map_or_else(timestamp, Name::to_string))
    }

    fn header(&self) -> Result<Header> {
        let home = resolve(&self.path())?.real;
        let mut marks = taint::marks(self.state)?;
        marks.retain(|mark| mark.touches(&home) || mark.touches(&self.path()));
        if taint::may_have_lost_its_mark(self.state, &home)? {
            marks.push(taint::Mark::presumed(&home, &home)?);
        }
        let mut header = Header::new(self.name, marks.first().map(|mark| mark.cause.clone()));
        if !marks.is_empty() && marks.iter().all(|mark| *mark.folder == *home) {
            // Without it, all that the restored home holds counts as left by a tainted run.
            header.left = left::export(self.state, &marks, &home).unwrap_or(None);
        }
        Ok(header)
    }

    fn store(&self, id: &str) -> Result<Snapshot> {
        let folder = self.state.snapshots_of(self.name);
        let (draft, path) = (
            self.draft.join("snapshot.tar"),
            folder.join(format!("{id}.tar")),
        );
        ensure!(!path.exists(), "{} has a snapshot {id} already", self.name);
        let header = self.header()?;
        let write = || -> Result<()> {
            let file = files::private().create_new(true).open(&draft)?;
            archive::write(&Tree::open(&self.path())?.insistent(), &header, &file)?;
            file.sync_all()?;
            files::make_private_folder(&folder)?;
            Ok(fs::rename(&draft, &path)?)
        };
        write().with_context(|| format!("cannot take a snapshot of {}", self.name))?;
        find(self.state, self.name, Some(id))
    }

    /// Makes the home what an archive holds, in one step, once all of it has been checked.
    /// Gives the snapshot of the home that it replaced.
    pub fn replace_from(
        &self,
        archive: &Path,
        expected: Option<Digest>,
    ) -> Result<Option<Snapshot>> {
        let staged = self.draft.join("home");
        files::make_private_folder(&staged)?;
        let header = archive::unpack(archive, expected, &Tree::open(&staged)?.insistent())
            .with_context(|| format!("cannot use {}", text::path(archive)))?;
        let replaced = self
            .exists()
            .then(|| self.store(&format!("{AUTOMATIC}{}", timestamp())))
            .transpose()?;
        flush(&staged)?;
        let home = resolve(&self.path())?.real;
        match &header.tainted {
            Some(cause) => {
                let owners = home_owners::of(self.state, self.name, &home)?;
                let workspace = owners.first().map_or(&*home, |owner| &owner.path);
                taint::mark(self.state, &home, workspace, cause, header.left.is_some())?;
                let exported = header.left.as_deref().unwrap_or_default();
                left::import(
                    self.state,
                    &cause.run,
                    &home,
                    &Tree::open(&staged)?.insistent(),
                    exported,
                )?;
            }
            None => memory::forget(self.state, &home)?,
        }
        commit_folder(&staged, &self.path())?;
        Ok(replaced)
    }
}

impl Drop for Home<'_> {
    fn drop(&mut self) {
        // What stays is cleared by the next command that needs it.
        let _ = files::remove_tree(&self.draft);
        let _ = self.claim.release();
    }
}

/// The sandbox whose home an archive holds.
pub fn name_in(archive: &Path) -> Result<Name> {
    Ok(archive::header(archive)
        .with_context(|| format!("cannot use {}", text::path(archive)))?
        .name)
}

fn flush(folder: &Path) -> io::Result<()> {
    Ok(nix::unistd::syncfs(File::open(folder)?)?)
}

fn timestamp() -> String {
    humantime::format_rfc3339_millis(SystemTime::now())
        .to_string()
        .replace(['-', ':'], "")
}
