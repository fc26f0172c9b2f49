//! Showing a change to the person who has to judge it.

use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use similar::TextDiff;

use super::{Kind, Tree};
use crate::digest::Digest;
use crate::text;

pub const LARGEST_SHOWN: u64 = 4 << 20;

/// One version of a path. By default, there is nothing at it.
#[derive(Default)]
pub struct Version {
    /// Its type and mode.
    description: Option<String>,
    /// What can be compared line by line.
    text: Option<String>,
    /// It is a file, and has no such text.
    is_opaque: bool,
}

impl Version {
    pub fn read(tree: &Tree, path: &Path) -> Result<Self> {
        let Some(found) = tree.stat(path)? else {
            return Ok(Self::default());
        };
        Ok(match Kind::of(&found) {
            Kind::File => Self::file(
                tree.mode(&found),
                found.len(),
                tree.read(path, LARGEST_SHOWN).ok().flatten(),
            ),
            Kind::Folder => Self::folder(tree.mode(&found)),
            Kind::Link => Self::link(&tree.link_target(path)?.unwrap_or_default()),
            Kind::Special => Self::described("socket or pipe".into()),
        })
    }

    /// `content` is `None` if it is too large, or not to be had.
    pub fn file(mode: u32, size: u64, content: Option<Vec<u8>>) -> Self {
        let opaque = |description| Self {
            is_opaque: true,
            ..Self::described(description)
        };
        match content {
            None => opaque(format!(
                "large or unrecorded file, mode {mode:03o}, {size} bytes"
            )),
            Some(bytes) if is_binary(&bytes) => opaque(format!(
                "binary file, mode {mode:03o}, {size} bytes, {}",
                Digest::of(bytes)
            )),
            Some(bytes) => Self {
                text: Some(String::from_utf8_lossy(&bytes).into()),
                ..Self::described(format!("file, mode {mode:03o}"))
            },
        }
    }

    pub fn folder(mode: u32) -> Self {
        Self::described(format!("folder, mode {mode:03o}"))
    }

    pub fn link(target: &Path) -> Self {
        Self::described(format!("link to {}", text::path(target)))
    }

    fn described(description: String) -> Self {
        Self {
            description: Some(description),
            ..Self::default()
        }
    }

    fn describe(&self) -> &str {
        self.description.as_deref().unwrap_or("nothing")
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
    if was != is || new.is_opaque {
        let _ = writeln!(shown, "{path}: {was} -> {is}");
    }
    if !new.is_opaque {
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
