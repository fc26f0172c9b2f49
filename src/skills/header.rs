//! The Agent Skills format: `SKILL.md` is a YAML header between two lines of `---`, and then a body.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};

use super::content::{Content, MAIN_FILE};

const LONGEST_NAME: usize = 64;
const LONGEST_DESCRIPTION: usize = 1024;
const LONGEST_COMPATIBILITY: usize = 500;
const LARGEST_HEADER: usize = 16 << 10;
const LARGEST_MAIN_FILE: usize = 1 << 20;

pub struct Document<'a> {
    pub description: String,
    pub fields: Map<String, Value>,
    pub header: &'a str,
    pub body: &'a str,
}

pub fn is_name(name: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty()
            && word
                .bytes()
                .all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
    };
    name.len() <= LONGEST_NAME && name.split('-').all(is_word)
}

/// The header and the body.
pub fn split(text: &str) -> Option<(&str, &str)> {
    let (first, rest) = text.trim_start_matches('\u{feff}').split_once('\n')?;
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
    /// Reads the skill whose folder is named `folder`, and checks it against the format.
    pub fn of(folder: &str, content: &'a Content) -> Result<Self> {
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
        let (header, body) = split(text).with_context(|| {
            format!("{MAIN_FILE} does not start with a header between two lines of ---")
        })?;
        let fields = parse(header)?;
        let text_of = |key: &str, longest: usize| -> Result<Option<String>> {
            let text = match fields.get(key) {
                None | Some(Value::Null) => return Ok(None),
                Some(Value::String(text)) => text.trim().to_owned(),
                Some(Value::Number(number)) => number.to_string(),
                Some(_) => anyhow::bail!("its `{key}` is not text"),
            };
            ensure!(
                text.chars().count() <= longest,
                "its `{key}` is longer than {longest} characters"
            );
            Ok(Some(text).filter(|text| !text.is_empty()))
        };
        let name = text_of("name", LONGEST_NAME)?.context("its header has no `name`")?;
        ensure!(
            is_name(&name),
            "its name {name:?} is not lower-case letters, digits and single hyphens"
        );
        ensure!(
            name == folder,
            "its header says `name: {name}`, which is not its folder's name"
        );
        let description = text_of("description", LONGEST_DESCRIPTION)?
            .context("its header has no `description`")?;
        text_of("license", LARGEST_HEADER)?;
        text_of("compatibility", LONGEST_COMPATIBILITY)?;
        let is_map = |value: &Value| value.is_object() || value.is_null();
        ensure!(
            fields.get("metadata").is_none_or(is_map),
            "its `metadata` is not a map"
        );
        Ok(Self {
            description,
            fields,
            header,
            body,
        })
    }
}

fn parse(header: &str) -> Result<Map<String, Value>> {
    ensure!(
        header.len() <= LARGEST_HEADER,
        "its header is larger than the limit of 16 KiB"
    );
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_depth: 16, max_aliases: 16, max_nodes: 4096 },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 1024 },
        strict_booleans: true,
        with_snippet: false,
    };
    // The added line stands for the opening `---`, so that an error names the file's own line.
    serde_saphyr::from_str_with_options(&format!("\n{header}"), options)
        .map_err(|error| anyhow!("its header is not a YAML map within the limits: {error}"))
}
