//! A file of JSON lines whose writer may be killed in the middle of one.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::files;
use crate::text;

pub struct Journal {
    pub path: PathBuf,
    pub version: u32,
}

#[derive(Serialize, Deserialize)]
struct Line<T> {
    v: u32,
    change: T,
}

impl Journal {
    pub fn length(&self) -> Result<u64> {
        Ok(files::if_present(self.path.metadata())?.map_or(0, |found| found.len()))
    }

    /// Each entry with the byte at which it starts, oldest first.
    pub fn read<T: DeserializeOwned>(&self) -> Result<Vec<(u64, T)>> {
        let read = || -> Result<_> {
            let bytes = files::if_present(fs::read(&self.path))?.unwrap_or_default();
            let (mut entries, mut next) = (Vec::new(), 0);
            for line in bytes.split(|byte| *byte == b'\n') {
                let at = next;
                next += line.len() as u64 + 1;
                // Half a line is a write that was cut short, and never took effect.
                match serde_json::from_slice::<Line<IgnoredAny>>(line) {
                    Err(error) if error.is_eof() => continue,
                    other => ensure!(
                        other?.v == self.version,
                        "another version of nemogate wrote it"
                    ),
                }
                entries.push((at, serde_json::from_slice::<Line<T>>(line)?.change));
            }
            Ok(entries)
        };
        read().with_context(|| format!("cannot read {}", text::path(&self.path)))
    }

    /// Adds entries in one write. They are on disk once the file that this gives is synced.
    pub fn append(&self, entries: &[impl Serialize]) -> Result<File> {
        let append = || -> Result<File> {
            let mut file = files::private()
                .create(true)
                .append(true)
                .open(&self.path)?;
            file.write_all(&self.lines(entries)?)?;
            Ok(file)
        };
        append().with_context(|| format!("cannot write {}", text::path(&self.path)))
    }

    /// Starts afresh with these entries, in one step.
    pub fn replace(&self, entries: &[impl Serialize]) -> Result<()> {
        files::replace(&self.path, &self.lines(entries)?)
    }

    /// Each line starts with its break, which ends any half line before it.
    fn lines(&self, entries: &[impl Serialize]) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for change in entries {
            bytes.push(b'\n');
            serde_json::to_writer(
                &mut bytes,
                &Line {
                    v: self.version,
                    change,
                },
            )?;
        }
        Ok(bytes)
    }
}
