//! Copies an agent's folder from the host into a sandbox's home.

use std::fs::{File, Metadata};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::archive::room_for;
use super::{AUTOMATIC, Home, Snapshot, credentials, flush, timestamp};
use crate::progress::Progress;
use crate::staging::{Kind, Limits, Tree, commit_folder};
use crate::state::files;
use crate::text;
use crate::workspace::Rulebook;

/// A larger file is not searched for keys, and so is left out.
const LARGEST_SEARCHED: u64 = 256 << 20;

#[derive(Default)]
pub struct Migration {
    /// Where the folder now is, relative to the home.
    pub place: PathBuf,
    pub copied: usize,
    pub left_out: Vec<PathBuf>,
    /// Copied without the credentials in them.
    pub scrubbed: Vec<PathBuf>,
    /// The home as it was, if it had that folder already.
    pub replaced: Option<Snapshot>,
}

impl Home<'_> {
    /// The folder gets the place that it has in the host's home or, if it is elsewhere, its own name.
    pub fn migrate(&self, folder: &Path, replace: bool, book: &Rulebook) -> Result<Migration> {
        let (named, real) = (std::path::absolute(folder)?, folder.canonicalize()?);
        let holds_too_much = [&self.state.home, &self.state.root, &self.state.config]
            .into_iter()
            .any(|ours| {
                ours.canonicalize()
                    .is_ok_and(|ours| ours.starts_with(&real))
            });
        ensure!(
            !holds_too_much && !real.starts_with(&self.state.root),
            "{} holds more than one agent's files; name a folder such as ~/.claude",
            text::path(folder)
        );
        let in_home = [&named, &real].into_iter().find_map(|path| {
            path.strip_prefix(&self.state.home)
                .ok()
                .filter(|path| !path.iter().any(|name| name == ".."))
        });
        let place = in_home
            .or(real.file_name().map(Path::new))
            .context("the folder has no name")?;

        let (staged_home, mut migration) = (
            self.draft.join("home"),
            Migration {
                place: place.into(),
                ..Migration::default()
            },
        );
        files::make_private_folder(&staged_home.join(place))?;
        let is_taken =
            self.exists() && Tree::open(&self.path())?.insistent().stat(place)?.is_some();
        ensure!(
            replace || !is_taken,
            "the home of {} has {} already; --force replaces it",
            self.name,
            text::path(place)
        );
        migration.copy(
            &Tree::open(&real)?,
            &Tree::open(&staged_home.join(place))?.insistent(),
            book,
        )?;
        migration.replaced = is_taken
            .then(|| self.store(&format!("{AUTOMATIC}{}", timestamp())))
            .transpose()?;
        flush(&staged_home)?;
        if self.exists() {
            // This refuses a link that the sandbox left on the way.
            let home = Tree::open(&self.path())?.insistent();
            home.make_folders(place.parent().unwrap_or(place))?;
            commit_folder(&staged_home.join(place), &self.path().join(place))?;
        } else {
            commit_folder(&staged_home, &self.path())?;
        }
        Ok(migration)
    }
}

impl Migration {
    fn copy(&mut self, source: &Tree, staged: &Tree, book: &Rulebook) -> Result<()> {
        let progress = Progress::new(
            "copying",
            room_for(source, Path::new(""), &File::open(staged.path())?)?,
        );
        source.visit(Path::new(""), Limits::NONE, |path, metadata| {
            match Kind::of(metadata) {
                Kind::Special => {}
                Kind::Folder | Kind::Link => drop(staged.copy_from(source, path, path)?),
                Kind::File => match self.clean_content(source, path, metadata, &progress, book)? {
                    Some(content) => {
                        staged.put_file(path, source.mode(metadata), &content[..])?;
                        self.copied += 1;
                    }
                    None => self.left_out.push(path.into()),
                },
            }
            Ok(true)
        })
    }

    fn clean_content(
        &mut self,
        source: &Tree,
        path: &Path,
        metadata: &Metadata,
        progress: &Progress,
        book: &Rulebook,
    ) -> Result<Option<Vec<u8>>> {
        if credentials::is_store(book, &self.place.join(path)) || metadata.len() > LARGEST_SEARCHED
        {
            return Ok(None);
        }
        let Some(file) = source.file(path)? else {
            return Ok(None);
        };
        let mut content = Vec::new();
        progress
            .of(file.take(metadata.len()))
            .read_to_end(&mut content)?;
        Ok(
            match (
                credentials::scrub(path, &String::from_utf8_lossy(&content), book.shapes()?),
                str::from_utf8(&content),
            ) {
                (None, _) => Some(content),
                (Some(clean), Ok(_)) => {
                    self.scrubbed.push(path.into());
                    Some(clean.into_bytes())
                }
                // A database would not survive having a key cut out of it.
                (Some(_), Err(_)) => None,
            },
        )
    }
}
