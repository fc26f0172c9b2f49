//! A file of JSON lines whose writer may be killed in the middle of one.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::damage::{Damaged, OtherVersion};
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

#[derive(Deserialize)]
struct Version {
    v: u32,
}

struct Parsed<T> {
    bytes: Vec<u8>,
    entries: Vec<(u64, T)>,
    /// Where the lines are that cannot be read.
    damaged: Vec<Range<usize>>,
}

impl Journal {
    pub fn length(&self) -> Result<u64> {
        Ok(files::if_present(self.path.metadata())?.map_or(0, |found| found.len()))
    }

    /// Each entry with the byte at which it starts, oldest first. A damaged line costs only itself.
    pub fn read<T: DeserializeOwned>(&self) -> Result<Vec<(u64, T)>> {
        Ok(self.parse()?.entries)
    }

    /// Fails with [`Damaged`] if [`Journal::read`] passes over a damaged line.
    pub fn check<T: DeserializeOwned>(&self) -> Result<()> {
        if self.parse::<T>()?.damaged.is_empty() {
            Ok(())
        } else {
            Err(Damaged(self.path.clone()).into())
        }
    }

    /// A crash leaves such a line, and so does a truncation.
    pub fn ends_in_half_a_line(&self) -> Result<bool> {
        let bytes = fs::read(&self.path)?;
        let last = bytes.rsplit(|byte| *byte == b'\n').next();
        Ok(last.is_some_and(|line| serde_json::from_slice::<Version>(line).is_err()))
    }

    /// Turns the damaged lines into spaces, so that every entry stays at its byte.
    pub fn blank_out_damage<T: DeserializeOwned>(&self) -> Result<()> {
        let mut parsed = self.parse::<T>()?;
        for line in parsed.damaged {
            parsed.bytes[line].fill(b' ');
        }
        files::replace(&self.path, &parsed.bytes)
    }

    fn parse<T: DeserializeOwned>(&self) -> Result<Parsed<T>> {
        let context = || format!("cannot read {}", text::path(&self.path));
        let bytes = files::if_present(fs::read(&self.path)).with_context(context)?;
        let bytes = bytes.unwrap_or_default();
        let mut entries = Vec::new();
        let mut damaged = Vec::new();
        let mut next = 0;
        for line in bytes.split(|byte| *byte == b'\n') {
            let place = next..next + line.len();
            next = place.end + 1;
            match serde_json::from_slice::<Version>(line) {
                // Half a line is a write that was cut short, and never took effect.
                Err(error) if error.is_eof() => {}
                Ok(Version { v }) if v != self.version => {
                    return Err(OtherVersion(v)).with_context(context);
                }
                _ => match serde_json::from_slice::<Line<T>>(line) {
                    Ok(line) => entries.push((place.start as u64, line.change)),
                    Err(_) => damaged.push(place),
                },
            }
        }
        Ok(Parsed {
            bytes,
            entries,
            damaged,
        })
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
