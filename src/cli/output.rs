//! Writing to standard output, and asking the operator.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use anyhow::Result;
use serde::Serialize;

use crate::{spool, text, wait};

/// Prints text and a line break. Control characters are shown, not obeyed.
pub fn print(message: impl Display) -> Result<()> {
    let message = message.to_string();
    print_line(&text::block(message.trim_end_matches('\n')))
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_line(&text::safe_json(&serde_json::to_string_pretty(value)?))
}

fn print_line(safe_text: &str) -> Result<()> {
    // What a run has left to say comes first.
    spool::flush_while_read();
    let line = format!("{safe_text}\n");
    Ok(spool::write_all(io::stdout().as_fd(), line.as_bytes()).map_err(ClosedOutput)?)
}

/// Prints a signed line of the log. A genuine one has nothing to escape, so it comes out unchanged.
pub fn print_signed(line: &str) -> Result<()> {
    print(text::line(line))
}

/// Prints rows in columns. Each cell is one line.
pub fn print_table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<[String; N]> = rows
        .into_iter()
        .map(|row| row.map(|cell| text::line(&cell).into_owned()))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
            .min(200)
    });
    let line = |row: &[String; N]| {
        let cells: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:<width$}  "))
            .collect();
        cells.trim_end().to_owned() + "\n"
    };
    print(rows.iter().map(line).collect::<String>())
}

#[derive(Debug)]
struct ClosedOutput(io::Error);

impl Display for ClosedOutput {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "cannot write to standard output: {}", self.0)
    }
}

impl std::error::Error for ClosedOutput {}

/// `| head` closes the pipe early, which needs no message.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<ClosedOutput>()
        .is_some_and(|error| error.0.kind() == io::ErrorKind::BrokenPipe)
}

pub fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Asks at the terminal. Anything but a yes is a no.
pub fn confirm(question: impl Display) -> Result<bool> {
    Ok(matches!(
        prompt(format_args!("{question} [y/N]"))?.as_str(),
        "y" | "yes"
    ))
}

/// Asks at the terminal, and gives the answer in lower case.
pub fn prompt(question: impl Display) -> Result<String> {
    // Keys that were typed ahead are no answer to a question that was not yet on the screen.
    nix::sys::termios::tcflush(io::stdin(), nix::sys::termios::FlushArg::TCIFLUSH)?;
    spool::flush_while_read();
    let question = format!("{} ", text::block(&question.to_string()));
    spool::write_all(io::stderr().as_fd(), question.as_bytes())?;
    // Another program may have left the terminal non-blocking.
    wait::until_readable([io::stdin().as_fd()], None)?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(answer.trim().to_lowercase())
}
