//! Telling a damaged file from one in another version's format, and setting it aside in `damaged/`.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result};

use super::{State, files};
use crate::text;

const FOLDER: &str = "damaged";
/// What has been set aside since the last `doctor --fix`.
const UNSEEN: &str = "damaged/new";

/// The file holds something that no version of nemogate writes.
#[derive(Debug)]
pub struct Damaged(pub PathBuf);

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let path = text::path(&self.0);
        write!(
            f,
            "{path} is damaged; `nemogate doctor --fix` sets it aside"
        )
    }
}

impl std::error::Error for Damaged {}

/// The file is in this version of its format, which another nemogate reads.
#[derive(Debug)]
pub struct OtherVersion(pub u32);

impl fmt::Display for OtherVersion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let version = self.0;
        write!(
            f,
            "it has format version {version}: another version of nemogate wrote it"
        )
    }
}

impl std::error::Error for OtherVersion {}

pub fn is_damaged<T>(read: &Result<T>) -> bool {
    read.as_ref().is_err_and(|error| error.is::<Damaged>())
}

/// Takes a damaged file for an absent one.
pub fn unless_damaged<T>(read: Result<Option<T>>) -> Result<Option<T>> {
    if is_damaged(&read) { Ok(None) } else { read }
}

impl State {
    /// Moves a file or a folder of the state to `damaged/`, which is never pruned.
    pub fn set_aside(&self, path: &Path) -> Result<()> {
        files::if_present(fs::rename(path, self.place_aside(path)?))
            .map(drop)
            .with_context(|| format!("cannot set {} aside", text::path(path)))
    }

    /// For a file that is about to be replaced, and must not be absent in between.
    pub fn copy_aside(&self, path: &Path) -> Result<()> {
        files::if_present(fs::copy(path, self.place_aside(path)?))
            .map(drop)
            .with_context(|| format!("cannot set {} aside", text::path(path)))
    }

    fn place_aside(&self, path: &Path) -> Result<PathBuf> {
        let relative = path.strip_prefix(&self.root)?.to_string_lossy();
        let name = format!("{}-{}", super::runs::now(), relative.replace('/', "+"));
        Ok(self.folder(UNSEEN)?.join(name))
    }

    pub fn aside_folder(&self) -> PathBuf {
        self.root.join(FOLDER)
    }
}

/// What `doctor` has to say about one file.
pub enum Finding {
    Damaged {
        path: PathBuf,
        /// What is lost with it.
        cost: &'static str,
    },
    /// A command has met the damage, and put the file here.
    AlreadyAside(PathBuf),
    OtherVersion(PathBuf),
    /// It could not be read, or could not be set aside.
    Failed(PathBuf, anyhow::Error),
}

/// One pass over the state. Each part of nemogate shows it the files that it owns.
pub struct Checkup<'a> {
    pub state: &'a State,
    repairs: bool,
    findings: Vec<Finding>,
}

impl<'a> Checkup<'a> {
    pub fn begin(state: &'a State, repairs: bool) -> Result<Self> {
        let folder = if repairs { FOLDER } else { UNSEEN };
        let mut findings = Vec::new();
        for name in files::names_in(&state.root.join(UNSEEN))? {
            findings.push(Finding::AlreadyAside(state.root.join(folder).join(name)));
        }
        Ok(Self {
            state,
            repairs,
            findings,
        })
    }

    /// `read` is the result of reading `path`. `repair` sets it aside, and must fail closed.
    pub fn examine<T>(
        &mut self,
        path: &Path,
        read: Result<T>,
        cost: &'static str,
        repair: impl FnOnce() -> Result<()>,
    ) {
        let Err(error) = read else { return };
        let path = path.to_owned();
        let finding = if error.is::<OtherVersion>() {
            Finding::OtherVersion(path)
        } else if !error.is::<Damaged>() {
            if path.try_exists().is_ok_and(|exists| !exists) {
                // A run has removed it meanwhile.
                return;
            }
            Finding::Failed(path, error)
        } else if self.repairs
            && let Err(error) = repair()
        {
            Finding::Failed(path, error)
        } else {
            Finding::Damaged { path, cost }
        };
        self.findings.push(finding);
    }

    /// The paths in a folder. One that cannot be listed is a finding.
    pub fn paths_in(&mut self, folder: &Path) -> Vec<PathBuf> {
        match files::names_in(folder) {
            Ok(names) => {
                let lasting = names.iter().filter(|name| !name.starts_with('.'));
                lasting.map(|name| folder.join(name)).collect()
            }
            Err(error) => {
                self.findings.push(Finding::Failed(folder.into(), error));
                Vec::new()
            }
        }
    }

    pub fn finish(self) -> Result<Vec<Finding>> {
        if self.repairs {
            let unseen = self.state.root.join(UNSEEN);
            for name in files::names_in(&unseen)? {
                fs::rename(unseen.join(&name), self.state.aside_folder().join(name))?;
            }
        }
        Ok(self.findings)
    }
}
