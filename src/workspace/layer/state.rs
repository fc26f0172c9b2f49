//! What the private layer remembers, and which runs are using it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::git::ObjectId;
use crate::staging::{Kind, Tree};
use crate::state::damage::{Checkup, Damaged};
use crate::state::{RunId, files};
use crate::text::OsText;
use crate::workspace::blocks::{self, Hash};
use crate::workspace::secrets::Redaction;
use crate::workspace::snapshot::{self, Stat};
use crate::workspace::survey::Role;
use crate::workspace::{Area, Store};

/// The format's version is in its name.
const NAME: &str = "layer-1";

/// Paths are relative to the area's root.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LayerState {
    pub sites: BTreeMap<OsText, Site>,
    /// Every file and link that is a site, or lies in one.
    pub files: BTreeMap<OsText, Record>,
    pub secrets: BTreeMap<OsText, Secret>,
    /// Secrets that a sandbox made, and so may see for as long as they stay as they are.
    pub own_secrets: BTreeMap<OsText, Fingerprint>,
    /// Empty files and folders that are on the host only to be mounted on.
    pub placeholders: BTreeSet<OsText>,
    /// What the operator has put in place while a run was live, at paths that were no site.
    pub approved: BTreeMap<OsText, Fingerprint>,
    pub tracked: BTreeMap<OsText, Tracked>,
    /// The files whose skip-worktree bit has been ours at some time.
    pub once_skipped: BTreeSet<OsText>,
    /// By the top of each work tree that has had lines added to git's files.
    pub git_lists: BTreeMap<OsText, GitLists>,
}

/// A protected or secret file, link or folder.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub role: Role,
    /// It belongs to what a sandbox made, or to a build. While it is harmless it is watched and not
    /// covered, since a cover would keep `rm -r` from removing the folder around it.
    pub is_disposable: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub host: Option<Seen>,
    pub private: Option<Seen>,
    /// The host's version when the two sides last agreed. `base/` has a copy.
    pub base: Option<Fingerprint>,
    /// What the sandbox was given for it.
    pub shown: Option<Fingerprint>,
    pub redaction: Option<Redaction>,
    /// Why the private version stays private, if it differs from `shown`.
    pub held: Option<String>,
    pub published: Option<Published>,
}

/// A version of a file that is among a run's held changes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Published {
    pub run: RunId,
    pub version: Option<Fingerprint>,
    /// The change's `after`.
    pub place: Option<OsText>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Secret {
    pub redaction: Redaction,
    /// It is still known by this when the folder around it has been moved.
    pub inode: u64,
}

/// A protected or hidden file that git tracks, or did during a run.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Tracked {
    /// Of the site that it is or was in. A hidden file is in none.
    pub role: Option<Role>,
    /// What the index had at the last look.
    pub indexed: Option<ObjectId>,
    /// git inside has moved the index on, and the host's file has stayed.
    pub host_is_behind: bool,
    /// It was held when a live run began.
    pub was_held_at_start: bool,
    /// git inside has been told to leave the file alone.
    pub is_excluded: bool,
    pub skip_bit: SkipBit,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum SkipBit {
    #[default]
    Unset,
    Ours,
    Operators,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct GitLists {
    /// Our lines in the host's `info/exclude`.
    pub excluded: Vec<u8>,
    /// The sparse-checkout patterns that the sandbox was given: the host's, and ours.
    pub sparse: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fingerprint {
    File { hash: Hash, size: u64, mode: u32 },
    Link(OsText),
}

/// A fingerprint, with the stat for which it holds.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    pub stat: Stat,
    is_racy: bool,
    pub fingerprint: Fingerprint,
}

impl Fingerprint {
    pub fn is_empty_file(&self) -> bool {
        matches!(self, Self::File { size: 0, .. })
    }
}

impl Seen {
    /// What is at a path, if that is a file or link. It is read only if it may differ from `earlier`.
    pub fn at(
        tree: &Tree,
        path: &Path,
        stat: Option<Stat>,
        earlier: Option<&Self>,
    ) -> Result<Option<Self>> {
        let Some(stat) = stat else { return Ok(None) };
        if let Some(earlier) =
            earlier.filter(|earlier| !earlier.is_racy && earlier.stat.is_same(&stat))
        {
            return Ok(Some(earlier.clone()));
        }
        let is_racy = stat.is_racy(snapshot::now());
        let fingerprint = match stat.kind() {
            Kind::Link => tree.link_target(path)?.map(Fingerprint::Link),
            Kind::File => tree
                .file(path)?
                .map(|file| blocks::hash(&file))
                .transpose()?
                .map(|hash| Fingerprint::File {
                    hash,
                    size: stat.size,
                    mode: stat.permissions(),
                }),
            Kind::Folder | Kind::Special => None,
        };
        Ok(fingerprint.map(|fingerprint| Self {
            stat,
            is_racy,
            fingerprint,
        }))
    }

    /// For a file of which a copy has been made, and may have changed in between.
    pub fn as_copied(&self, fingerprint: Fingerprint) -> Self {
        Self {
            is_racy: self.is_racy || fingerprint != self.fingerprint,
            fingerprint,
            stat: self.stat,
        }
    }

    /// For a change of our own that has left the content as it was. A later write changes the time of
    /// modification, which is an old one.
    pub fn restamp(&mut self, stat: Stat) {
        self.stat = stat;
        self.is_racy = false;
    }

    pub fn now(tree: &Tree, path: &Path) -> Result<Option<Self>> {
        Self::at(
            tree,
            path,
            tree.stat(path)?.map(|found| Stat::from(&found)),
            None,
        )
    }
}

pub fn fingerprint(seen: &Option<Seen>) -> Option<&Fingerprint> {
    seen.as_ref().map(|seen| &seen.fingerprint)
}

impl LayerState {
    /// If it is damaged, every private file that differs from the host's is held anew.
    pub fn load(store: &Store) -> Result<Self> {
        let bytes = files::if_present(fs::read(store.folder.join(NAME)))?;
        Ok(bytes
            .and_then(|bytes| postcard::from_bytes(&bytes).ok())
            .unwrap_or_default())
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        let draft = store.folder.join("layer-draft");
        files::write(&draft, &postcard::to_stdvec(self)?)?;
        Ok(fs::rename(draft, store.folder.join(NAME))?)
    }

    /// The innermost site that a path is, or lies in.
    pub fn site_of<'p>(&self, path: &'p Path) -> Option<(&'p Path, Site)> {
        path.ancestors()
            .find_map(|above| Some((above, *self.sites.get(above.as_os_str())?)))
    }

    /// The files that a run does not see whole.
    pub fn hidden_from(&self, area: &Area) -> BTreeMap<PathBuf, Redaction> {
        let hidden = self.secrets.iter().filter(|(path, _)| !area.reveals(path));
        hidden
            .map(|(path, secret)| (path.to_path_buf(), secret.redaction))
            .collect()
    }

    pub fn holds_anything_in(&self, site: &Path) -> bool {
        snapshot::under(&self.files, site).any(|(_, record)| record.held.is_some())
    }
}

/// The caller has the store's lock.
pub fn check(checkup: &mut Checkup, store: &Store) {
    let state = checkup.state;
    let path = store.folder.join(NAME);
    let read = || match files::if_present(fs::read(&path))? {
        Some(bytes) if postcard::from_bytes::<LayerState>(&bytes).is_err() => {
            Err(Damaged(path.clone()).into())
        }
        _ => Ok(()),
    };
    let cost = "what sandboxes changed in protected files there is held anew";
    checkup.examine(&path, read(), cost, || state.set_aside(&path));
}

/// A run whose sandbox can write the area, or could until a crash that nobody has dealt with.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Guest {
    pub started: i64,
    /// The sites that its sandbox cannot have reached on the host, each with the inode of the folder
    /// that held it. Another folder in that one's place has no cover.
    pub covered: BTreeMap<OsText, u64>,
}

fn guests_folder(store: &Store) -> PathBuf {
    store.folder.join("guests")
}

pub fn guests(store: &Store) -> Result<BTreeMap<RunId, Guest>> {
    let folder = guests_folder(store);
    let read = |name: &String| {
        // One that is damaged has covered nothing.
        let guest = fs::read(folder.join(name))
            .ok()
            .and_then(|bytes| postcard::from_bytes(&bytes).ok());
        Some((name.parse().ok()?, guest.unwrap_or_default()))
    };
    Ok(files::names_in(&folder)?.iter().filter_map(read).collect())
}

pub fn save_guest(store: &Store, run: &RunId, guest: &Guest) -> Result<()> {
    files::make_private_folder(&guests_folder(store))?;
    files::write(
        &guests_folder(store).join(run.to_string()),
        &postcard::to_stdvec(guest)?,
    )
}

/// Returns once a power cut cannot make the layer forget the run.
pub fn flush_guest(store: &Store, run: &RunId) -> Result<()> {
    let file = files::if_present(fs::File::open(guests_folder(store).join(run.to_string())))?;
    Ok(file.map_or(Ok(()), |file| file.sync_all())?)
}

/// Notes that the run is still alive.
pub fn heartbeat(store: &Store, run: &RunId) -> std::io::Result<()> {
    let file = fs::File::open(guests_folder(store).join(run.to_string()))?;
    file.set_modified(std::time::SystemTime::now())
}

/// In nanoseconds since 1970.
pub fn last_heartbeat(store: &Store, run: &RunId) -> Option<i64> {
    let found = fs::metadata(guests_folder(store).join(run.to_string())).ok()?;
    Some(Stat::from(&found).modified)
}

pub fn remove_guest(store: &Store, run: &RunId) -> Result<()> {
    Ok(files::if_present(fs::remove_file(guests_folder(store).join(run.to_string()))).map(drop)?)
}
