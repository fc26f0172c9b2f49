//! Which files in its home an agent takes as instructions. A change to one is held if its run was tainted.

use std::ffi::OsStr;
use std::path::Path;

const FILES: [&str; 5] = [
    "AGENTS.md",
    "AGENTS.override.md",
    "CLAUDE.local.md",
    "CLAUDE.md",
    "GEMINI.md",
];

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

fn is_one_of(name: &OsStr, names: &[&str]) -> bool {
    names.iter().any(|listed| name.eq_ignore_ascii_case(listed))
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
