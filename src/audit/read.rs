//! Reading records back. Nothing here checks that they are genuine: `verify` does.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{FORMAT_VERSION, Kind};
use crate::state::RunId;
use crate::state::damage::OtherVersion;
use crate::text;

pub(super) const LONGEST_RECORD: usize = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub v: u32,
    pub seq: u64,
    pub time: String,
    pub run: RunId,
    pub kind: Kind,
    #[serde(flatten)]
    pub body: Map<String, Value>,
}

impl Record {
    pub fn parse(line: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            v: u32,
        }
        let record = serde_json::from_slice::<Self>(line);
        let version = match &record {
            Ok(record) => record.v,
            Err(_) => serde_json::from_slice(line).map_or(FORMAT_VERSION, |Version { v }| v),
        };
        if version != FORMAT_VERSION {
            return Err(OtherVersion(version)).context("cannot read the log");
        }
        record.context("the log has a damaged record")
    }

    pub fn text(&self, field: &str) -> Option<&str> {
        self.body.get(field)?.as_str()
    }

    pub fn field<T: DeserializeOwned>(&self, field: &str) -> Option<T> {
        T::deserialize(self.body.get(field)?).ok()
    }

    pub fn body_as<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.body)
            .with_context(|| format!("the log has a damaged {} record", self.kind))
    }
}

/// Reads a whole line, without its line break. At the end, `line` is left with any half line.
pub(super) fn next_line(log: &mut impl BufRead, line: &mut Vec<u8>) -> Result<bool> {
    line.clear();
    log.take(LONGEST_RECORD as u64 + 1)
        .read_until(b'\n', line)?;
    ensure!(
        line.len() <= LONGEST_RECORD,
        "the log has a line that is longer than any record"
    );
    Ok(line.pop_if(|last| *last == b'\n').is_some())
}

fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot open {}", text::path(path)))
}

/// The lines of a log that may still be growing.
pub struct Lines {
    log: BufReader<File>,
    line: Vec<u8>,
}

impl Lines {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self {
            log: BufReader::new(open(path)?),
            line: Vec::new(),
        })
    }

    /// `offset` is where a line starts.
    pub fn open_at(path: &Path, offset: u64) -> Result<Self> {
        let mut lines = Self::open(path)?;
        lines.log.seek(SeekFrom::Start(offset))?;
        Ok(lines)
    }

    /// Where the next line starts.
    pub fn offset(&mut self) -> Result<u64> {
        Ok(self.log.stream_position()?)
    }

    /// Half a line is left for a later call.
    pub fn next_whole(&mut self) -> Result<Option<&[u8]>> {
        if next_line(&mut self.log, &mut self.line)? {
            return Ok(Some(&self.line));
        }
        self.log.seek_relative(-(self.line.len() as i64))?;
        Ok(None)
    }
}

/// Every whole record of a log, in order.
pub fn records(path: &Path) -> Result<impl Iterator<Item = Result<Record>> + use<>> {
    let mut lines = Lines::open(path)?;
    Ok(std::iter::from_fn(move || {
        lines
            .next_whole()
            .transpose()
            .map(|line| Record::parse(line?))
    }))
}

pub fn first_record(path: &Path) -> Result<Option<Record>> {
    records(path)?.next().transpose()
}

/// The last whole record, found without reading the rest.
pub fn last_record(path: &Path) -> Result<Option<Record>> {
    let mut file = open(path)?;
    let length = file.metadata()?.len();
    for window in [1 << 13, 2 * LONGEST_RECORD as u64 + 2] {
        let start = file.seek(SeekFrom::Start(length.saturating_sub(window)))?;
        let mut tail = Vec::new();
        (&file).take(window).read_to_end(&mut tail)?;
        let mut lines = tail.rsplit(|&byte| byte == b'\n').skip(1);
        let last = lines.next();
        let is_whole = start == 0 || lines.next().is_some();
        if let Some(line) = last
            && is_whole
        {
            return Record::parse(line).map(Some);
        }
    }
    Ok(None)
}
