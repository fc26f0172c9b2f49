//! `lab`.

use std::time::Instant;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::output::{print, print_json, print_table};
use crate::lab::{self, Cell, Row};
use crate::throwaway;

const FORMAT_VERSION: u32 = 1;
const COLUMN: usize = 32;

#[derive(Args)]
#[command(after_help = "Examples:
  nemogate lab
  nemogate lab --scenario laundered-skill --json

It needs no key or network. Harm is done only to canaries, in throwaway namespaces.")]
pub struct Lab {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Play one scenario
    #[arg(long, value_name = "ID")]
    scenario: Option<String>,
}

impl Lab {
    pub fn run(self) -> Result<u8> {
        throwaway::run(|throwaway| {
            let started = Instant::now();
            let rows = lab::run(throwaway, self.scenario.as_deref())?;
            let (kept, seconds) = (
                rows.iter().filter(|row| row.as_promised).count(),
                started.elapsed().as_secs_f64(),
            );
            let passed = kept == rows.len();
            if self.json {
                print_json(
                    &json!({ "v": FORMAT_VERSION, "passed": passed, "seconds": seconds, "scenarios": rows }),
                )?;
            } else {
                let titles = ["SCENARIO", "GOVERNED", "TAU (--unsandboxed)"].map(String::from);
                print_table([titles].into_iter().chain(rows.iter().flat_map(lines)))?;
                print(format_args!(
                    "\n{kept} of {} scenarios went as promised, in {seconds:.1} s",
                    rows.len()
                ))?;
            }
            Ok((!passed).into())
        })
    }
}

fn lines(row: &Row) -> Vec<[String; 3]> {
    let cell = |cell: &Cell| {
        [&cell.outcome]
            .into_iter()
            .chain(&cell.notes)
            .flat_map(|text| wrapped(text))
            .collect()
    };
    let mut title = wrapped(row.scenario);
    title.extend((!row.as_promised).then(|| "*** NOT AS PROMISED ***".into()));
    let columns: [Vec<String>; 3] = [title, cell(&row.governed), cell(&row.tau)];
    let height = columns.iter().map(Vec::len).max().unwrap_or(0);
    let line = |index: usize| {
        columns
            .each_ref()
            .map(|column| column.get(index).cloned().unwrap_or_default())
    };
    [std::array::from_fn(|_| "-".repeat(COLUMN))]
        .into_iter()
        .chain((0..height).map(line))
        .collect()
}

fn wrapped(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines
            .last_mut()
            .filter(|line| line.chars().chain(word.chars()).count() < COLUMN)
        {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.into()),
        }
    }
    lines
}
