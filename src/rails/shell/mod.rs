//! A shell script as the flat list of commands that it may run, with their words unquoted.
//!
//! The script comes from a hostile model, and general parsers take exponential time on some input.
//! This reader never goes back, and counts its work, so time, memory and stack all have a hard limit.

mod grammar;
mod words;

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};

/// The kernel's limit on one argument, which is how agents hand a script to a shell.
const MAX_BYTES: usize = 128 << 10;
const MAX_NESTING: usize = 64;
/// In bytes that are looked at again, or that variables add.
const MAX_EXTRA_WORK: usize = 8 * MAX_BYTES;
/// Stands for a part of a word that is known only when the script runs.
pub const UNKNOWN: char = '\u{fffd}';

#[derive(Debug, PartialEq)]
pub enum Step {
    Run(Command),
    /// The commands of a pipeline, as one line.
    Pipeline(String),
    /// A change of folder ends with the subshell that made it.
    EnterSubshell,
    LeaveSubshell,
}

#[derive(Debug, Default, PartialEq)]
pub struct Command {
    pub words: Vec<String>,
    pub reads: Vec<String>,
    pub writes: Vec<String>,
    /// A here-document or here-string.
    pub input: Option<String>,
    /// The script expects that it may fail, or runs it only after a test.
    pub is_guarded: bool,
}

/// With the variables that are known at its end.
pub fn steps(
    script: &str,
    variables: HashMap<String, String>,
) -> Result<(Vec<Step>, HashMap<String, String>)> {
    ensure!(
        script.len() <= MAX_BYTES,
        "it is longer than {} KiB",
        MAX_BYTES >> 10
    );
    let mut found = Found {
        steps: Vec::new(),
        variables,
        assigned: Vec::new(),
        unsure: HashSet::new(),
        depth: 0,
        extra_work: 0,
    };
    Reader::new(script, &mut found).script()?;
    Ok((found.steps, found.variables))
}

/// What the readers of a script, and of the texts nested in it, share.
struct Found {
    steps: Vec<Step>,
    variables: HashMap<String, String>,
    /// Each assignment so far: the number of steps before it, its variable, and the value that it replaced.
    assigned: Vec<(usize, String, Option<String>)>,
    /// The variables that were set by a command that may not have run.
    unsure: HashSet<String>,
    depth: usize,
    extra_work: usize,
}

struct Reader<'a> {
    /// What has not been read yet.
    rest: &'a str,
    found: &'a mut Found,
    /// Those whose bodies start at the next line.
    here_documents: Vec<HereDocument>,
    /// The command that is being read has used a variable whose value is not sure.
    has_guessed: bool,
}

struct HereDocument {
    delimiter: String,
    strips_tabs: bool,
    is_expanded: bool,
    /// The step whose input it is, once that is known.
    step: Option<usize>,
}

impl<'a> Reader<'a> {
    fn new(text: &'a str, found: &'a mut Found) -> Self {
        Self {
            rest: text,
            found,
            here_documents: Vec::new(),
            has_guessed: false,
        }
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.found.depth += 1;
        ensure!(
            self.found.depth <= MAX_NESTING,
            "it nests more than {MAX_NESTING} deep"
        );
        let result = read(self);
        self.found.depth -= 1;
        result
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.found.extra_work += bytes;
        ensure!(
            self.found.extra_work <= MAX_EXTRA_WORK,
            "it expands to more than {} MiB",
            MAX_EXTRA_WORK >> 20
        );
        Ok(())
    }

    fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    fn next_char(&mut self) -> Option<char> {
        let next = self.peek()?;
        self.rest = &self.rest[next.len_utf8()..];
        Some(next)
    }

    /// Reads past `text`, if that comes next.
    fn eat(&mut self, text: &str) -> bool {
        let after = self.rest.strip_prefix(text);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn take_while(&mut self, keep: impl Fn(char) -> bool) -> &'a str {
        let end = self.rest.find(|c| !keep(c)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(end);
        self.rest = rest;
        taken
    }
}
