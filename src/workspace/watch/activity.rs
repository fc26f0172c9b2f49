//! What a sandbox's processes have been doing. A change in a shared folder does not say who made it,
//! and this is the only evidence there is.

use std::cell::RefCell;
use std::fs;
use std::time::{Duration, Instant};

use crate::workspace::snapshot;

/// A sandbox with more threads than this is taken to be busy, at no further cost.
const MOST_THREADS: usize = 128;

const REAPING_TRIES: usize = 15;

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
    /// How often init and the processes whose counts are closed to us have run. What a process has written
    /// is no longer counted once one of those has reaped it.
    switches: String,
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
    /// It waits for the answer until `deadline` at most.
    pub fn has_not_written_since(&self, time: i64, deadline: Instant) -> bool {
        // A write is counted only as its call returns, so each thread that is running must come to rest.
        let mut running = Vec::new();
        self.each_thread(|process, thread| {
            running.push(format!("/proc/{process}/task/{thread}/status"));
            Some(())
        });
        while Instant::now() < deadline {
            running.retain(|file| fs::read_to_string(file).is_ok_and(|status| !is_asleep(&status)));
            let is_counted = self.count_writes().1 && running.is_empty();
            let silence = self.silence.borrow();
            let is_silent = silence.as_ref().is_some_and(|silence| silence.since < time);
            if is_counted || !is_silent {
                return is_silent;
            }
            std::thread::sleep(Duration::from_micros(500));
        }
        false
    }

    fn note_silence(&self, characters: u64, switches: String) {
        let mut silence = self.silence.borrow_mut();
        let lasts =
            |silence: &Silence| silence.characters == characters && silence.switches == switches;
        if !silence.as_ref().is_some_and(lasts) {
            *silence = Some(Silence {
                since: snapshot::exact_now(),
                characters,
                switches,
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
        let status_of = |process: &str| {
            fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default()
        };
        let mut switches = switches_in(&status_of(&self.init.to_string()));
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
                if count.is_none() {
                    // One that sleeps is not dumpable, as the starter is not. Any other is just ending.
                    let status = status_of(process);
                    is_complete &= status.contains("State:\tS");
                    switches += &switches_in(&status);
                }
                written += count.unwrap_or(0);
            }
            Some(())
        });
        is_complete &= walked.is_some();
        if is_complete {
            self.note_silence(characters, switches);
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
            threads.push((thread.to_owned(), switches_in(&status)));
            (is_asleep(&status) && threads.len() <= MOST_THREADS).then_some(())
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

fn is_asleep(status: &str) -> bool {
    let states = ["State:\tS", "State:\tT", "State:\tZ"];
    let mut lines = status.lines();
    lines.any(|line| states.iter().any(|state| line.starts_with(state)))
}
