//! Showing a change to the person who has to judge it.

use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use similar::TextDiff;

use super::{Node, Tree};
use crate::text;

const LARGEST_SHOWN: u64 = 4 << 20;

/// One version of a path.
#[derive(Default)]
pub struct Version {
    pub node: Option<Node>,
    /// What can be compared line by line.
    text: Option<String>,
}

impl Version {
    pub fn read(tree: &Tree, path: &Path) -> Result<Self> {
        let node = tree.node(path)?;
        let is_shown = matches!(node, Some(Node::File { size, .. }) if size <= LARGEST_SHOWN);
        let bytes = if is_shown {
            tree.read(path, LARGEST_SHOWN)?
        } else {
            None
        };
        Ok(Self {
            node,
            text: bytes
                .filter(|bytes| !is_binary(bytes))
                .map(|b| String::from_utf8_lossy(&b).into()),
        })
    }

    fn describe(&self) -> String {
        match &self.node {
            None => "nothing".into(),
            Some(Node::File { mode, .. }) if self.text.is_some() => {
                format!("file, mode {mode:03o}")
            }
            Some(Node::File { mode, size, digest }) => {
                format!("binary or large file, mode {mode:03o}, {size} bytes, {digest}")
            }
            Some(Node::Folder { mode }) => format!("folder, mode {mode:03o}"),
            Some(Node::Link { target }) => format!("link to {target}"),
            Some(Node::Special) => "socket or pipe".into(),
        }
    }
}

/// A shell runs a script that has a few odd bytes in it, so a few must not keep it from being shown.
fn is_binary(bytes: &[u8]) -> bool {
    let odd = |byte: &&u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
    bytes.contains(&0) && bytes.iter().filter(odd).count() * 20 > bytes.len()
}

/// A unified diff that is safe to print, after a line on the type and mode if those differ.
pub fn render(path: &Path, old: &Version, new: &Version) -> String {
    let (path, mut shown) = (text::path(path), String::new());
    let (was, is) = (old.describe(), new.describe());
    if was != is {
        let _ = writeln!(shown, "{path}: {was} -> {is}");
    }
    let is_hidden = |version: &Version| {
        version.text.is_none() && matches!(version.node, Some(Node::File { .. }))
    };
    if !is_hidden(new) {
        let [from, to] = [old, new].map(|version| version.text.as_deref().unwrap_or_default());
        let label = |side, version: &Version| {
            version
                .text
                .as_ref()
                .map_or("/dev/null".into(), |_| format!("{side}/{path}"))
        };
        let lines = TextDiff::configure()
            .timeout(Duration::from_secs(2))
            .diff_lines(from, to);
        shown += &text::block(
            &lines
                .unified_diff()
                .header(&label("a", old), &label("b", new))
                .to_string(),
        );
    }
    shown
}
