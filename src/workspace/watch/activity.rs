//! What a sandbox's processes have been doing. A change in a shared folder does not say who made it,
//! and this is the only evidence there is.

use std::cell::RefCell;
use std::fs;
use std::time::Duration;

use crate::workspace::snapshot;

/// A sandbox with more threads than this is taken to be busy, at no further cost.
const MOST_THREADS: usize = 128;

const REAPING_TRIES: usize = 15;
const SILENCE_TRIES: usize = 20;

pub struct Activity {
    init: i32,
    /// The line of `/proc/PID/io` that counts writes to the workspace's kind of filesystem.
    counter: &'static str,
    rest: RefCell<Option<Rest>>,
    silence: RefCell<Option<Silence>>,
}

/// A time in which no process has written anything, not even to a pipe or the terminal.
struct Silence {
    since: i64,
    characters: u64,
    /// How often init has run. What a process has written is no longer counted once init has reaped it.
    init_switches: String,
}

/// A time in which no thread has run.
struct Rest {
    since: i64,
    /// Each thread's id, and how often it has left a processor.
    threads: Vec<(String, String)>,
}

impl Activity {
    /// A filesystem in memory writes no pages back, so there every write counts, also one to a pipe.
    pub fn new(init: i32, is_in_memory: bool) -> Self {
        Self {
            init,
            counter: if is_in_memory {
                "wchar: "
            } else {
                "write_bytes: "
            },
            rest: RefCell::new(None),
            silence: RefCell::new(None),
        }
    }

    /// Notes when a rest begins.
    pub fn sample(&self) {
        let threads = self.sleeping_threads();
        let mut rest = self.rest.borrow_mut();
        if rest.as_ref().map(|rest| &rest.threads) != threads.as_ref() {
            *rest = threads.map(|threads| Rest {
                since: snapshot::exact_now(),
                threads,
            });
        }
    }

    /// Whether no thread has run from before `time` until now. A sandbox cannot fake this: to start a
    /// process, or to end one, it has to run.
    pub fn was_idle_at(&self, time: i64) -> bool {
        if self
            .rest
            .borrow()
            .as_ref()
            .is_none_or(|rest| rest.since >= time)
        {
            return false;
        }
        self.sample();
        self.rest
            .borrow()
            .as_ref()
            .is_some_and(|rest| rest.since < time)
    }

    /// Like [`Activity::was_idle_at`] for a sandbox that wakes now and then, but a hint only.
    pub fn has_not_written_since(&self, time: i64) -> bool {
        for _ in 0..SILENCE_TRIES {
            // A write is counted only as its call returns.
            let is_counted = self.sleeping_threads().is_some() && self.count_writes().1;
            let silence = self.silence.borrow();
            let is_silent = silence.as_ref().is_some_and(|silence| silence.since < time);
            if is_counted || !is_silent {
                return is_silent;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        false
    }

    fn note_silence(&self, characters: u64) {
        let status = fs::read_to_string(format!("/proc/{}/status", self.init));
        let init_switches = switches_in(&status.unwrap_or_default());
        let mut silence = self.silence.borrow_mut();
        let lasts = |silence: &Silence| {
            silence.characters == characters && silence.init_switches == init_switches
        };
        if !silence.as_ref().is_some_and(lasts) {
            *silence = Some(Silence {
                since: snapshot::exact_now(),
                characters,
                init_switches,
            });
        }
    }

    /// Changes when a process writes to a file. It is a hint only: the count of a process that nobody waits
    /// for is lost.
    pub fn bytes_written(&self) -> u64 {
        self.count_writes().0
    }

    /// Like [`Activity::bytes_written`], with a short wait for a process that has just ended: its count
    /// cannot be read until its parent has taken it over.
    pub fn bytes_written_once_reaped(&self) -> u64 {
        for _ in 0..REAPING_TRIES {
            if let (written, true) = self.count_writes() {
                return written;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        self.bytes_written()
    }

    /// Also tells whether every process could be read.
    fn count_writes(&self) -> (u64, bool) {
        let mut written = 0;
        let mut characters = 0;
        let mut is_complete = true;
        let walked = self.each_thread(|process, thread| {
            if process == thread {
                let counts = fs::read_to_string(format!("/proc/{process}/io")).unwrap_or_default();
                let count_of = |counter: &str| {
                    let mut lines = counts.lines();
                    lines.find_map(|line| line.strip_prefix(counter)?.parse::<u64>().ok())
                };
                let count = count_of(self.counter);
                characters += count_of("wchar: ").unwrap_or(0);
                is_complete &= count.is_some();
                written += count.unwrap_or(0);
            }
            Some(())
        });
        is_complete &= walked.is_some();
        if is_complete {
            self.note_silence(characters);
        }
        (written, is_complete)
    }

    /// `None` if one is running, or cannot be examined.
    fn sleeping_threads(&self) -> Option<Vec<(String, String)>> {
        let mut threads = Vec::new();
        self.each_thread(|process, thread| {
            let read =
                |file| fs::read_to_string(format!("/proc/{process}/task/{thread}/{file}")).ok();
            let status = read("status")?;
            let is_asleep = status.lines().any(|line| {
                ["State:\tS", "State:\tT", "State:\tZ"]
                    .iter()
                    .any(|state| line.starts_with(state))
            });
            threads.push((thread.to_owned(), switches_in(&status)));
            (is_asleep && threads.len() <= MOST_THREADS).then_some(())
        })?;
        Some(threads)
    }

    /// Shows `visit` each thread but init's, with its process. Gives `None` as soon as `visit` does.
    fn each_thread(&self, mut visit: impl FnMut(&str, &str) -> Option<()>) -> Option<()> {
        let children_of = |process: &str, thread: &str| {
            let listed =
                fs::read_to_string(format!("/proc/{process}/task/{thread}/children")).ok()?;
            Some(
                listed
                    .split_whitespace()
                    .map(String::from)
                    .collect::<Vec<_>>(),
            )
        };
        let init = self.init.to_string();
        let mut pending = children_of(&init, &init)?;
        let mut is_complete = true;
        while let Some(process) = pending.pop() {
            let threads = fs::read_dir(format!("/proc/{process}/task"));
            is_complete &= threads.is_ok();
            for thread in threads.into_iter().flatten().flatten() {
                let thread = thread.file_name().into_string().ok()?;
                visit(&process, &thread)?;
                let children = children_of(&process, &thread);
                is_complete &= children.is_some();
                pending.extend(children.unwrap_or_default());
            }
        }
        is_complete.then_some(())
    }
}

/// The lines of `/proc/PID/status` that count how often it has left a processor.
fn switches_in(status: &str) -> String {
    let lines = status.lines();
    lines
        .filter(|line| line.contains("voluntary_ctxt_switches:"))
        .collect()
}
