//! The Agent Skills format: `SKILL.md` is a YAML header between two lines of `---`, and then a body.
//! Agents load a skill whatever its header holds, and with none, so that is all that is asked of one.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::content::{Content, MAIN_FILE};

const LARGEST_HEADER: usize = 64 << 10;
const LONGEST_DERIVED_DESCRIPTION: usize = 200;
const LARGEST_MAIN_FILE: usize = 1 << 20;

pub struct Document<'a> {
    pub description: String,
    pub fields: Map<String, Value>,
    pub header: &'a str,
    pub body: &'a str,
}

/// The header and the body.
pub fn split(text: &str) -> Option<(&str, &str)> {
    let (first, rest) = text
        .trim_start_matches('\u{feff}')
        .trim_start()
        .split_once('\n')?;
    let mut end = 0;
    for line in rest
        .split_inclusive('\n')
        .take_while(|_| first.trim_end() == "---")
    {
        if line.trim_end() == "---" {
            return Some((&rest[..end], &rest[end + line.len()..]));
        }
        end += line.len();
    }
    None
}

impl<'a> Document<'a> {
    /// Reads the skill whose folder is named `folder`, which is its name in the store.
    pub fn of(folder: &str, content: &'a Content) -> Result<Self> {
        let is_odd = |c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER;
        ensure!(
            !folder.starts_with('.') && !folder.contains(is_odd),
            "its folder's name starts with a dot, or is not plain text"
        );
        let file = content
            .files
            .get(Path::new(MAIN_FILE))
            .with_context(|| format!("it has no {MAIN_FILE}"))?;
        ensure!(
            file.bytes.len() <= LARGEST_MAIN_FILE,
            "{MAIN_FILE} is larger than the limit of 1 MiB"
        );
        let text = str::from_utf8(&file.bytes)
            .ok()
            .with_context(|| format!("{MAIN_FILE} is not UTF-8 text"))?;
        let start = text.trim_start_matches('\u{feff}').trim_start();
        ensure!(!start.is_empty(), "{MAIN_FILE} is empty");
        let (header, body) = match split(text) {
            Some(parts) => parts,
            // An agent might find a header there, and act on keys that no check has seen.
            None if start.starts_with("---") => {
                bail!("the header of {MAIN_FILE} does not stand between two lines of ---")
            }
            None => ("", start),
        };
        let fields = parse(header)?;
        let description = match fields.get("description") {
            Some(Value::String(text)) => text.trim().to_owned(),
            None | Some(Value::Null) => first_line(body),
            Some(other) => other.to_string(),
        };
        Ok(Self {
            description,
            fields,
            header,
            body,
        })
    }
}

fn first_line(body: &str) -> String {
    let line = body.trim_start().lines().next().unwrap_or_default();
    let words = line.trim_start_matches('#').trim();
    words.chars().take(LONGEST_DERIVED_DESCRIPTION).collect()
}

fn parse(header: &str) -> Result<Map<String, Value>> {
    ensure!(
        header.len() <= LARGEST_HEADER,
        "its header is larger than the limit of 64 KiB"
    );
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_depth: 16, max_aliases: 16, max_nodes: 4096 },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 1024 },
        strict_booleans: true,
        with_snippet: false,
    };
    // The added line stands for the opening `---`, so that an error names the file's own line.
    serde_saphyr::from_str_with_options(&format!("\n{header}"), options)
        .map(Option::unwrap_or_default)
        .map_err(|error| anyhow!("its header is not a YAML map within the limits: {error}"))
}
