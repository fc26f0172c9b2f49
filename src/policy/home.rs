//! Which files in a persistent home later runs follow.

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

/// What shells, git, package managers and other tools read or run by themselves, with all that is in it.
const START_UP: &str = ".profile .bash_profile .bash_login .bash_logout .bashrc .bashrc.d .bash_aliases .bash_completion \
    .zshenv .zprofile .zshrc .zlogin .zlogout .kshrc .mkshrc .cshrc .tcshrc .login .inputrc .envrc .direnvrc \
    .config/fish .config/direnv .config/mise .config/environment.d .tool-versions \
    .gitconfig .gitattributes .config/git .config/gh/config.yml .config/husky .hgrc .ssh/config .ssh/rc \
    .npmrc .yarnrc .yarnrc.yml .bunfig.toml .config/pnpm/rc .node_modules \
    .pip .config/pip .config/uv/uv.toml .pydistutils.cfg .pythonrc .pdbrc .condarc .ipython/*/startup \
    .local/lib/*/site-packages/*.pth .local/lib/*/site-packages/*customize.py \
    .cargo/config .cargo/config.toml .cargo/env .config/go/env .gemrc .irbrc .bundle/config .Rprofile .Renviron \
    .m2/settings.xml .mavenrc .gradle/gradle.properties .gradle/init.d .gradle/init.gradle .gradle/init.gradle.kts .bazelrc \
    .curlrc .config/curlrc .wgetrc .vimrc .config/nvim .tmux.conf .gdbinit .psqlrc .sqliterc \
    bin .local/bin .cargo/bin go/bin .bun/bin .deno/bin .npm-global/bin";
/// With another account's login in its place, a clean run would send its work there.
const LOGINS: &str = ".claude/.credentials.json .codex/auth.json .gemini/oauth_creds.json .local/share/opencode/auth.json \
    .git-credentials .netrc .pypirc .config/gh/hosts.yml .docker/config.json";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// An agent's memory, instructions, hooks or settings.
    Agent,
    StartUp,
    Login,
    /// A folder on the way to one of those.
    OnTheWay,
}

/// Why a later run would follow `path` in its home, if it would.
pub fn purpose_of(path: &Path) -> Option<Purpose> {
    let mut is_on_the_way = match in_home(path) {
        InHome::Loaded => return Some(Purpose::Agent),
        InHome::OnTheWay => true,
        InHome::Other => false,
    };
    let matches = |(wanted, name): (&str, &OsStr)| match wanted.strip_prefix('*') {
        Some(ending) => name.as_encoded_bytes().ends_with(ending.as_bytes()),
        None => name == wanted,
    };
    for (patterns, purpose) in [(START_UP, Purpose::StartUp), (LOGINS, Purpose::Login)] {
        for pattern in patterns.split_ascii_whitespace() {
            if !pattern.split('/').zip(path).all(matches) {
                continue;
            }
            if path.iter().count() >= pattern.split('/').count() {
                return Some(purpose);
            }
            is_on_the_way = true;
        }
    }
    is_on_the_way.then_some(Purpose::OnTheWay)
}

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
