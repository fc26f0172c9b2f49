//! What the operator is told when a run has ended.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::staging::Change;
use crate::state::Name;
use crate::text::{self, OsText};

const MOST_NAMED: usize = 20;
/// A sandbox chooses the paths, and must not be able to make a record too long for the log.
const LONGEST_SHOWN: usize = 600;

#[derive(Debug, Default, Serialize)]
pub struct Findings {
    /// How many paths have a held change.
    pub held: usize,
    /// The first of them, protected ones foremost.
    pub named: Vec<Named>,
    /// Secrets that the sandbox could read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unhidden: Vec<OsText>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Named {
    path: OsText,
    change: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

impl Findings {
    /// Paths under `workspace` are shown relative to it.
    pub fn new(
        workspace: &Path,
        changes: Vec<Change>,
        unhidden: Vec<PathBuf>,
        problems: &BTreeMap<PathBuf, String>,
    ) -> Self {
        let shown = |path: &Path| {
            let inside = path
                .strip_prefix(workspace)
                .ok()
                .filter(|inside| *inside != Path::new(""));
            shortened(inside.unwrap_or(path).as_os_str().as_bytes())
        };
        let last: BTreeMap<PathBuf, Change> = changes
            .into_iter()
            .map(|change| (change.host_path(), change))
            .collect();
        let mut ordered: Vec<_> = last.iter().collect();
        ordered.sort_by_key(|(_, change)| change.reason.is_none());
        let named = |(path, change): (&PathBuf, &Change)| Named {
            path: shown(path),
            change: change.verb(),
            reason: change.reason.clone(),
        };
        let worth_naming = ordered
            .into_iter()
            .filter(|(_, change)| !change.is_gits_own());
        Self {
            held: last.len(),
            named: worth_naming.take(MOST_NAMED).map(named).collect(),
            unhidden: unhidden
                .iter()
                .take(MOST_NAMED)
                .map(|path| shown(path))
                .collect(),
            problems: problems
                .iter()
                .take(MOST_NAMED)
                .map(|(path, problem)| format!("{} {}", shown(path), shortened(problem.as_bytes())))
                .collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held == 0 && self.unhidden.is_empty() && self.problems.is_empty()
    }

    /// One message for each thing to say.
    pub fn messages(&self, name: &Name) -> Vec<String> {
        let mut messages: Vec<String> = self
            .problems
            .iter()
            .map(|problem| format!("look at this before you use the workspace: {problem}"))
            .collect();
        let late = |path| {
            format!(
                "{path} was not hidden: it is new, and deep in a large workspace. It is hidden from the next run on"
            )
        };
        messages.extend(self.unhidden.iter().map(late));
        if self.held > 0 {
            let mut message = format!(
                "holding {} for you to review",
                super::release::counted(self.held)
            );
            for Named {
                path,
                change,
                reason,
            } in &self.named
            {
                let reason = reason
                    .as_ref()
                    .map(|reason| format!("  ({})", text::line(reason)))
                    .unwrap_or_default();
                let _ = write!(message, "\n  {change:8}{path}{reason}");
            }
            if self.held > self.named.len() {
                let _ = write!(message, "\n  and {} more", self.held - self.named.len());
            }
            let _ = write!(
                message,
                "\n  see them:    nemogate changes {name} diff\n  then either: nemogate changes {name} apply\n  or:          nemogate changes {name} discard"
            );
            messages.push(message);
        }
        messages
    }
}

fn shortened(text: &[u8]) -> OsText {
    let ends = || {
        [
            &text[..LONGEST_SHOWN / 2],
            b"...",
            &text[text.len() - LONGEST_SHOWN / 2..],
        ]
        .concat()
    };
    OsString::from_vec(if text.len() > LONGEST_SHOWN {
        ends()
    } else {
        text.into()
    })
    .into()
}
