//! Progress of a long copy, on standard error. A short one prints nothing.

use std::cell::Cell;
use std::io::{self, IsTerminal, Read, Write};
use std::time::{Duration, Instant};

const QUIET_FOR: Duration = Duration::from_millis(500);
/// A copy of this size says so at once, however fast the disk.
const LONG: u64 = 128 << 20;

pub struct Progress {
    doing: &'static str,
    total: u64,
    done: Cell<u64>,
    next_report: Cell<Instant>,
    has_reported: Cell<bool>,
}

impl Progress {
    pub fn new(doing: &'static str, total: u64) -> Self {
        let first_report = Instant::now()
            + if total < LONG {
                QUIET_FOR
            } else {
                Duration::ZERO
            };
        Self {
            doing,
            total,
            done: 0.into(),
            next_report: first_report.into(),
            has_reported: false.into(),
        }
    }

    /// A reader whose bytes count.
    pub fn of<R: Read>(&self, source: R) -> impl Read + use<'_, R> {
        Counted {
            source,
            progress: self,
        }
    }

    fn advance(&self, bytes: usize) {
        self.done.set(self.done.get() + bytes as u64);
        if Instant::now() >= self.next_report.get() {
            self.report(false);
        }
    }

    /// A terminal gets one line that is rewritten, and a log a line every few seconds.
    fn report(&self, is_last: bool) {
        let is_terminal = io::stderr().is_terminal();
        self.next_report
            .set(Instant::now() + Duration::from_millis(if is_terminal { 200 } else { 3000 }));
        self.has_reported.set(true);
        let (done, total) = (self.done.get().min(self.total), self.total);
        let (start, end) = (
            if is_terminal { "\r\x1b[K" } else { "" },
            if is_terminal && !is_last { "" } else { "\n" },
        );
        let percent = u128::from(done) * 100 / u128::from(total.max(1));
        let _ = write!(
            io::stderr(),
            "{start}nemogate: {} {} of {} ({percent}%){end}",
            self.doing,
            size(done),
            size(total)
        );
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.has_reported.get() {
            self.report(true);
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
