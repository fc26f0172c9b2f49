//! Progress of a long copy, on standard error. A short one prints nothing.

use std::io::{self, IsTerminal, Read};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::sync::lock;

const QUIET_FOR: Duration = Duration::from_millis(500);
/// A copy of this size says so at once, however fast the disk.
const LONG: u64 = 128 << 20;
const MANY_FILES: usize = 10_000;

pub struct Progress {
    doing: &'static str,
    bytes: u64,
    files: Option<usize>,
    done: Mutex<Done>,
}

struct Done {
    bytes: u64,
    files: usize,
    next_report: Instant,
    has_reported: bool,
}

impl Progress {
    pub fn new(doing: &'static str, bytes: u64) -> Self {
        let quiet = if bytes < LONG {
            QUIET_FOR
        } else {
            Duration::ZERO
        };
        let done = Done {
            bytes: 0,
            files: 0,
            next_report: Instant::now() + quiet,
            has_reported: false,
        };
        Self {
            doing,
            bytes,
            files: None,
            done: Mutex::new(done),
        }
    }

    /// Counts files too.
    pub fn of_files(mut self, files: usize) -> Self {
        self.files = Some(files);
        if files >= MANY_FILES {
            lock(&self.done).next_report = Instant::now();
        }
        self
    }

    /// A reader whose bytes count.
    pub fn of<R: Read>(&self, source: R) -> impl Read + use<'_, R> {
        Counted {
            source,
            progress: self,
        }
    }

    pub fn count_file(&self) {
        lock(&self.done).files += 1;
    }

    pub fn advance(&self, bytes: usize) {
        let mut done = lock(&self.done);
        done.bytes += bytes as u64;
        if Instant::now() >= done.next_report {
            self.report(&mut done, false);
        }
    }

    /// A terminal gets one line that is rewritten, and a log a line every few seconds.
    fn report(&self, done: &mut Done, is_last: bool) {
        let is_terminal = io::stderr().is_terminal();
        done.next_report =
            Instant::now() + Duration::from_millis(if is_terminal { 200 } else { 3000 });
        done.has_reported = true;
        let bytes = done.bytes.min(self.bytes);
        let percent = match self.files {
            Some(files) if self.bytes == 0 => 100 * done.files as u128 / files.max(1) as u128,
            _ => u128::from(bytes) * 100 / u128::from(self.bytes.max(1)),
        };
        let files = self
            .files
            .map(|files| format!("{} of {files} files, ", done.files))
            .unwrap_or_default();
        let start = if is_terminal { "\r\x1b[K" } else { "" };
        let end = if is_terminal && !is_last { "" } else { "\n" };
        let line = format!(
            "{start}nemogate: {} {files}{} of {} ({percent}%){end}",
            self.doing,
            size(bytes),
            size(self.bytes)
        );
        crate::spool::to_stderr(line.as_bytes());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let mut done = lock(&self.done);
        if done.has_reported {
            self.report(&mut done, true);
        }
    }
}

struct Counted<'a, R> {
    source: R,
    progress: &'a Progress,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source
            .read(buffer)
            .inspect(|count| self.progress.advance(*count))
    }
}

pub fn size(bytes: u64) -> String {
    let units = [("GiB", 30), ("MiB", 20), ("KiB", 10)];
    match units.into_iter().find(|(_, bits)| bytes >> bits > 0) {
        Some((unit, bits)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << bits) as f64),
        None => format!("{bytes} B"),
    }
}
