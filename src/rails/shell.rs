//! A shell script as the flat list of commands that it may run, with their words unquoted.

use std::collections::HashMap;
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rable::{Node, NodeKind};

/// The kernel's limit on one argument, which is how agents hand a script to a shell.
const MAX_BYTES: usize = 128 << 10;
const MAX_NESTING: usize = 24;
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
}

type Job = Box<dyn FnOnce() + Send>;

/// The parser recurses, and its time grows with the fourth power of nesting. The count of brackets
/// stops that for honest input. For input that fools the count, the parser has a thread with a stack
/// for the deepest script that fits the size limit, and nobody waits for it long.
static PARSER: LazyLock<mpsc::SyncSender<Job>> = LazyLock::new(|| {
    let (jobs, queue) = mpsc::sync_channel::<Job>(64);
    // If the thread cannot start, the queue closes and every script is refused.
    let _ = std::thread::Builder::new()
        .stack_size(256 << 20)
        .spawn(|| queue.into_iter().for_each(|job| job()));
    jobs
});

pub fn steps(script: &str, variables: HashMap<String, String>) -> Result<Vec<Step>> {
    ensure!(
        script.len() <= MAX_BYTES,
        "it is longer than {} KiB",
        MAX_BYTES >> 10
    );
    ensure!(
        substitution_depth(script) <= MAX_NESTING,
        "it nests more than {MAX_NESTING} deep"
    );
    let read = |script: &str| {
        let mut reader = Reader {
            steps: Vec::new(),
            variables,
            depth: 0,
            expanded: 0,
        };
        reader.script(script).map(|()| reader.steps)
    };
    // Most commands are too small to nest far, and cost less than a change of thread.
    if script.len() <= 160 && script.matches(['(', '{', '`']).count() <= 6 {
        return read(script);
    }
    let (script, (answer, answered)) = (script.to_owned(), mpsc::channel());
    let job = move || drop(answer.send(read(&script)));
    PARSER
        .try_send(Box::new(job))
        .ok()
        .context("the parser is busy")?;
    answered
        .recv_timeout(Duration::from_secs(3))
        .ok()
        .context("it takes too long to parse")?
}

fn substitution_depth(script: &str) -> usize {
    let (mut open, mut depth, mut deepest, mut before) = (Vec::new(), 0, 0, b' ');
    for byte in script.bytes() {
        match byte {
            b'(' => {
                open.push(usize::from(b"$<>".contains(&before)));
                depth += open.last().unwrap_or(&0);
            }
            b')' => depth -= open.pop().unwrap_or(0),
            _ => {}
        }
        (deepest, before) = (deepest.max(depth), byte);
    }
    deepest
}

struct Reader {
    steps: Vec<Step>,
    variables: HashMap<String, String>,
    depth: usize,
    /// Bytes that variables have added, which could otherwise double with each assignment.
    expanded: usize,
}

impl Reader {
    fn script(&mut self, script: &str) -> Result<()> {
        rable::parse(script, true)?
            .iter()
            .try_for_each(|node| self.node(node))
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        self.depth += 1;
        ensure!(self.depth <= 8 * MAX_NESTING, "it nests too deeply");
        self.visit(&node.kind)?;
        self.depth -= 1;
        Ok(())
    }

    fn visit(&mut self, kind: &NodeKind) -> Result<()> {
        use NodeKind::*;
        let (inner, redirects): (Vec<&Node>, &[Node]) = match kind {
            Command {
                assignments,
                words,
                redirects,
            } => return self.command(assignments, words, redirects),
            Word { parts, .. } => return self.unquote(parts).map(drop),
            Pipeline { commands, .. } => return self.pipeline(commands),
            Subshell { body, redirects } => {
                return self
                    .subshell(body)
                    .and_then(|()| self.command(&[], &[], redirects));
            }
            CondTerm { value, .. } => return self.substitutions_in(value),
            List { items } => (items.iter().map(|item| &item.command).collect(), &[]),
            If {
                condition,
                then_body,
                else_body,
                redirects,
            } => (
                [condition, then_body]
                    .into_iter()
                    .chain(else_body)
                    .map(Box::as_ref)
                    .collect(),
                redirects,
            ),
            While {
                condition,
                body,
                redirects,
            }
            | Until {
                condition,
                body,
                redirects,
            } => (vec![condition, body], redirects),
            For {
                var,
                words,
                body,
                redirects,
            }
            | Select {
                var,
                words,
                body,
                redirects,
            } => {
                self.variables.remove(var);
                (words.iter().flatten().chain([&**body]).collect(), redirects)
            }
            Case {
                word,
                patterns,
                redirects,
            } => (
                [&**word]
                    .into_iter()
                    .chain(patterns.iter().filter_map(|case| case.body.as_ref()))
                    .collect(),
                redirects,
            ),
            ForArith {
                body, redirects, ..
            }
            | BraceGroup { body, redirects }
            | ConditionalExpr { body, redirects } => (vec![body], redirects),
            BinaryTest { left, right, .. } | CondAnd { left, right } | CondOr { left, right } => {
                (vec![left, right], &[])
            }
            Function { body, .. } | Coproc { command: body, .. } => return self.subshell(body),
            Negation { pipeline: one } | Time { pipeline: one, .. } | CondParen { inner: one } => {
                (vec![one], &[])
            }
            UnaryTest { operand, .. } | CondNot { operand } => (vec![operand], &[]),
            _ => return Ok(()),
        };
        self.command(&[], &[], redirects)?;
        inner.into_iter().try_for_each(|node| self.node(node))
    }

    fn subshell(&mut self, body: &Node) -> Result<()> {
        self.steps.push(Step::EnterSubshell);
        self.node(body)?;
        self.steps.push(Step::LeaveSubshell);
        Ok(())
    }

    fn pipeline(&mut self, commands: &[Node]) -> Result<()> {
        let mut stages = Vec::new();
        for command in commands {
            self.node(command)?;
            if let Some(Step::Run(last)) = self.steps.last() {
                stages.push(last.words.join(" "));
            }
        }
        self.steps.push(Step::Pipeline(stages.join(" | ")));
        Ok(())
    }

    fn command(&mut self, assignments: &[Node], words: &[Node], redirects: &[Node]) -> Result<()> {
        let assignments = assignments
            .iter()
            .map(|word| self.word(word))
            .collect::<Result<Vec<_>>>()?;
        let words = words
            .iter()
            .map(|word| self.word(word))
            .collect::<Result<_>>()?;
        let mut command = Command {
            words,
            ..Command::default()
        };
        let lasting = match command.words.split_first() {
            None => &assignments[..],
            Some((first, rest)) if ["export", "local", "declare"].contains(&first.as_str()) => rest,
            Some(_) => &[],
        };
        let lasting = lasting
            .iter()
            .filter_map(|assignment| assignment.split_once('='));
        self.variables
            .extend(lasting.map(|(name, value)| (name.into(), value.into())));
        for redirect in redirects {
            match &redirect.kind {
                NodeKind::Redirect { op, target, .. } => match (op.as_str(), self.word(target)?) {
                    ("<<<", text) => command.input = Some(text),
                    (op, to)
                        if op.contains('&')
                            && to.chars().all(|c| c.is_ascii_digit() || c == '-') => {}
                    (op, path) if op.contains('>') => command.writes.push(path),
                    (_, path) => command.reads.push(path),
                },
                NodeKind::HereDoc {
                    content, quoted, ..
                } => {
                    self.substitutions_in(if *quoted { "" } else { content })?;
                    command.input = Some(content.clone());
                }
                _ => {}
            }
        }
        if command != Command::default() {
            self.steps.push(Step::Run(command));
        }
        Ok(())
    }

    /// Reads the commands in a text that the parser leaves as it is.
    fn substitutions_in(&mut self, text: &str) -> Result<()> {
        if !text.contains("$(") && !text.contains('`') {
            return Ok(());
        }
        // Prose with a stray backquote is common, and runs nothing.
        let parsed =
            rable::parse(&format!("\"{}\"", text.replace('"', "")), true).unwrap_or_default();
        for node in &parsed {
            if let NodeKind::Command { words, .. } = &node.kind {
                words.iter().try_for_each(|word| self.node(word))?;
            }
        }
        Ok(())
    }

    fn word(&mut self, word: &Node) -> Result<String> {
        match &word.kind {
            NodeKind::Word { parts, .. } => self.unquote(parts),
            _ => Ok(UNKNOWN.into()),
        }
    }

    fn unquote(&mut self, parts: &[Node]) -> Result<String> {
        let (mut word, mut quote) = (String::new(), None);
        for part in parts {
            match &part.kind {
                // The parser leaves a substitution as text when it lies inside two others.
                NodeKind::WordLiteral { value }
                    if quote != Some('\'') && value.starts_with("$(") =>
                {
                    self.script(value[2..].strip_suffix(')').unwrap_or(&value[2..]))?;
                    word.push(UNKNOWN);
                }
                NodeKind::WordLiteral { value } => remove_quotes(value, &mut quote, &mut word),
                NodeKind::AnsiCQuote { decoded: text, .. }
                | NodeKind::LocaleString { inner: text, .. } => word += text,
                NodeKind::BraceExpansion { content } => word += content,
                NodeKind::ParamExpansion {
                    param, op: None, ..
                } if let Some(value) = self.variables.get(param) => {
                    self.expanded += value.len();
                    ensure!(
                        self.expanded <= 8 * MAX_BYTES,
                        "its variables grow too large"
                    );
                    word += value;
                }
                NodeKind::CommandSubstitution { command, .. }
                | NodeKind::ProcessSubstitution { command, .. } => {
                    self.subshell(command)?;
                    word.push(UNKNOWN);
                }
                NodeKind::ParamExpansion {
                    arg: Some(fallback),
                    ..
                } => {
                    self.substitutions_in(fallback)?;
                    word.push(UNKNOWN);
                }
                _ => word.push(UNKNOWN),
            }
        }
        Ok(word)
    }
}

/// `quote` is the one that is open, since a quotation may span several parts of a word.
fn remove_quotes(literal: &str, quote: &mut Option<char>, word: &mut String) {
    let mut characters = literal.chars();
    while let Some(c) = characters.next() {
        match (*quote, c) {
            (None, '"' | '\'') => *quote = Some(c),
            (Some(open), _) if open == c => *quote = None,
            (None | Some('"'), '\\') => match characters.next() {
                Some('\n') | None => {}
                Some(next) if quote.is_some() && !"$`\"\\".contains(next) => word.extend([c, next]),
                Some(next) => word.push(next),
            },
            _ => word.push(c),
        }
    }
}
