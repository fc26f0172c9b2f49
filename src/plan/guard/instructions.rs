//! Which paths later runs take as instructions. A change to one is held if its run was tainted. No I/O.

use std::ffi::OsStr;
use std::path::Path;

use super::rules::{SETTINGS_FOLDERS, is_one_of, is_vendored};

pub const FILES: [&str; 5] = [
    "AGENTS.md",
    "AGENTS.override.md",
    "CLAUDE.local.md",
    "CLAUDE.md",
    "GEMINI.md",
];
pub const REASON: &str = "later runs would follow it, and a tainted run wrote it";

/// Where agents keep their own files, below a home.
const AGENT_FOLDERS: [&str; 6] = [
    ".agents",
    ".claude",
    ".codex",
    ".config/opencode",
    ".gemini",
    ".opencode",
];
/// What in those holds memory, hooks or settings. Transcripts, caches and logins are not instructions.
const LOADED: &str = "agent agent-memory agents command commands config.json config.toml extensions hooks hooks.json \
    memories memory opencode.json opencode.jsonc output-styles plugin plugins policies prompts rules settings.json \
    settings.local.json skill skills tool tools";
/// These have a folder for each project, with that project's memory in it.
const BY_PROJECT: [&str; 2] = ["projects", "tmp"];

/// If an agent would load `path` from a workspace: the folder in which it would have to work.
pub fn in_workspace(path: &Path) -> Option<&Path> {
    let names: Vec<&OsStr> = path.iter().collect();
    let is_loaded = |at: usize| match names[at + 1..] {
        [] => is_one_of(names[at], &FILES),
        [inner, ..] if names[at] == ".github" => is_one_of(
            inner,
            &["copilot-instructions.md", "instructions", "skills"],
        ),
        _ if !is_one_of(names[at], &SETTINGS_FOLDERS) => false,
        [prose] if is_markdown(prose) => true,
        [inner, ..] => is_one_of(inner, &["rules", "skills"]),
    };
    let at = (0..names.len()).find(|at| is_loaded(*at))?;
    path.ancestors()
        .nth(names.len() - at)
        .filter(|_| !names[..at].iter().any(|name| is_vendored(name)))
}

fn is_markdown(name: &OsStr) -> bool {
    Path::new(name)
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("md"))
}

#[derive(Debug, PartialEq)]
pub enum InHome {
    /// With all that is in it.
    Loaded,
    /// A folder on the way to something loaded. A link in its place would lead the agent elsewhere.
    OnTheWay,
    Other,
}

/// What an agent makes of `path` in its home.
pub fn in_home(path: &Path) -> InHome {
    let Some(inside) = AGENT_FOLDERS
        .iter()
        .find_map(|folder| path.strip_prefix(folder).ok())
    else {
        return match path.to_str() {
            Some(".config") => InHome::OnTheWay,
            Some(name) if name == ".mcp.json" || FILES.contains(&name) => InHome::Loaded,
            _ => InHome::Other,
        };
    };
    match inside.iter().collect::<Vec<_>>()[..] {
        [] => InHome::OnTheWay,
        // Claude Code's own plugins keep their state there, in every run.
        [first, second, ..] if first == "plugins" && second == "store" => InHome::Other,
        [first, ..] if is_markdown(first) || LOADED.split(' ').any(|loaded| first == loaded) => {
            InHome::Loaded
        }
        [first, ..] if !is_one_of(first, &BY_PROJECT) => InHome::Other,
        [_] | [_, _] => InHome::OnTheWay,
        [_, _, own, ..] if own == "memory" || is_one_of(own, &FILES) => InHome::Loaded,
        _ => InHome::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instructions_are_found_where_an_agent_would_load_them() {
        for (path, site) in [
            ("AGENTS.md", Some("")),
            ("apps/web/claude.md", Some("apps/web")),
            (".claude/CLAUDE.md", Some("")),
            ("apps/.agents/skills/a/run.sh", Some("apps")),
            (".claude/worktrees/a/GEMINI.md", Some(".claude/worktrees/a")),
            (".claude/plans/a.md", None),
            (".github/workflows/ci.yml", None),
            ("node_modules/a/CLAUDE.md", None),
            ("skills/a/SKILL.md", None),
        ] {
            assert_eq!(in_workspace(path.as_ref()), site.map(Path::new), "{path}");
        }
    }
}
