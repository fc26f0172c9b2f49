//! What a tool call would do, as far as its arguments say: the commands, paths and hosts in it.
//! Arguments are known by their names, which agents share, so a new agent needs no table here.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use regex::Regex;
use serde_json::Value;

use super::commands::{self, Does};
use super::shell::{self, Step, UNKNOWN};
use super::tools::{Call, ToolName, plain_key};
use crate::policy::host::{Host, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Read,
    /// Read among others, or only looked at.
    Search,
    Write,
    /// Harmless if the folder is there already.
    MakeFolder,
}

#[derive(Default)]
pub struct Effects {
    pub commands: Vec<String>,
    pub paths: Vec<UsedPath>,
    /// The hosts that it is sure to connect to from the sandbox.
    pub plain_hosts: Vec<Target>,
    /// Why a command could not be read to its end, if one could not.
    pub unreadable: Option<anyhow::Error>,
    /// The commands, paths and URLs among its arguments, as they are written.
    pub gist: Vec<String>,
    /// The folder in which its last script ends, if that is another than it began in.
    pub moves_to: Option<PathBuf>,
}

pub struct UsedPath {
    pub how: Use,
    pub path: PathBuf,
    /// It is the sandbox's path, the command is sure to use it, and has no fallback if that fails.
    pub is_plain: bool,
}

const MAX_SCRIPTS_WITHIN: usize = 8;
const MAX_WRAPPED: usize = 16;
/// Scripts within scripts multiply, so one call has one budget, in bytes of scripts, words and paths.
const MAX_READ: usize = 8 << 20;
/// A short script can expand to far more than its own length.
const LEAST_SCRIPT_COST: usize = 8 << 10;
const COMMAND_KEYS: [&str; 6] = [
    "command",
    "cmd",
    "commands",
    "script",
    "shellcommand",
    "commandline",
];
const FOLDER_KEYS: [&str; 5] = ["cwd", "workdir", "dirpath", "directory", "workingdirectory"];
const PATH_KEYS: [&str; 8] = [
    "path",
    "paths",
    "filepath",
    "file",
    "filename",
    "absolutepath",
    "notebookpath",
    "targetfile",
];
const TARGET_KEYS: [&str; 4] = ["destination", "dest", "newpath", "outputpath"];

pub fn of(call: &Call, folder: &Path, home: &Path) -> Effects {
    let tool = ToolName::new(&call.tool);
    let mut reader = Reader {
        effects: Effects::default(),
        home,
        folder: Some(folder.into()),
        is_plain: call.is_local,
        variables: HashMap::new(),
        pushed: Vec::new(),
        is_folder_unsure: false,
        depth: 0,
        read: 0,
    };
    let read = reader
        .call(&tool, &call.arguments)
        .and_then(|()| reader.spend(0));
    Effects {
        unreadable: read.err(),
        ..reader.effects
    }
}

struct Reader<'a> {
    effects: Effects,
    home: &'a Path,
    /// `None` after a change to a folder that is known only when the script runs.
    folder: Option<PathBuf>,
    /// As the last script left them, for the scripts that it runs.
    variables: HashMap<String, String>,
    /// The folders that `pushd` has left.
    pushed: Vec<Option<PathBuf>>,
    /// It has changed folder in a command that may not run.
    is_folder_unsure: bool,
    /// Of what is being read: see [`UsedPath::is_plain`].
    is_plain: bool,
    depth: usize,
    read: usize,
}

impl Reader<'_> {
    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.read += bytes;
        ensure!(
            self.read <= MAX_READ,
            "it expands to more than {} MiB",
            MAX_READ >> 20
        );
        Ok(())
    }

    fn call(&mut self, tool: &ToolName, arguments: &Value) -> Result<()> {
        let is_shell = tool.is_shell();
        let members: Vec<(String, &Value)> = match arguments {
            Value::Object(members) => members
                .iter()
                .map(|(key, value)| (plain_key(key), value))
                .collect(),
            // Codex's `exec` takes JavaScript.
            Value::String(text) if is_shell && !tool.is("exec") => return self.given_script(text),
            Value::String(text) => return self.program_text(text),
            _ => Vec::new(),
        };
        let under = |keys: &'static [&str]| {
            members
                .iter()
                .filter(move |(key, _)| keys.contains(&key.as_str()))
        };
        let texts = |keys| under(keys).flat_map(|(_, value)| strings(value));
        if let Some(folder) = texts(&FOLDER_KEYS).next() {
            self.folder = self.resolve(folder);
        }
        let only_views = texts(&["command"]).any(|verb| verb == "view");
        let writes = tool.writes() && !only_views;
        let how = if writes {
            Use::Write
        } else if tool.has("read") {
            Use::Read
        } else {
            Use::Search
        };
        for path in texts(&PATH_KEYS) {
            self.given_path(how, path);
        }
        if tool.has("move rename copy") {
            texts(&["source"]).for_each(|path| self.given_path(how, path));
        }
        if writes || tool.has("copy") {
            texts(&TARGET_KEYS).for_each(|path| self.given_path(Use::Write, path));
        }
        for url in texts(&["url", "urls", "uri", "endpoint"]).filter(|url| url.contains("://")) {
            self.effects.gist.push(url.into());
            self.reach(url, 80);
        }
        texts(&["input", "patch", "patchtext"]).for_each(|patch| self.patch(patch));
        for (key, value) in under(&COMMAND_KEYS).filter(|(key, _)| is_shell || key != "script") {
            let words: Vec<String> = strings(value).map(String::from).collect();
            let read = match value {
                Value::Array(_) if key != "commands" => {
                    self.effects.gist.push(words.join(" "));
                    self.run(&words, None)
                }
                _ => words
                    .iter()
                    .try_for_each(|script| self.given_script(script)),
            };
            // Another tool's `command` may be in any language.
            if is_shell || tool.has("execute run") {
                read?;
            }
        }
        Ok(())
    }

    fn given_script(&mut self, script: &str) -> Result<()> {
        self.effects.gist.push(script.into());
        self.script(script)
    }

    fn given_path(&mut self, how: Use, path: &str) {
        self.effects.gist.push(path.into());
        self.path(how, path);
    }

    /// A patch, or a program whose string literals hold commands and patches.
    fn program_text(&mut self, text: &str) -> Result<()> {
        static LITERAL: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
            Regex::new(
                r#"(?s-u)((?:cmd|command)["']?\s*:\s*)?("(?u:[^"\\]|\\.)*"|'(?u:[^'\\]|\\.)*'|`(?u:[^`\\]|\\.)*`)"#,
            )
        });
        if text.trim_start().starts_with("*** Begin Patch") {
            self.patch(text);
            return Ok(());
        }
        let text = text
            .replace("\"cmd\"", "cmd")
            .replace("\"command\"", "command");
        for found in LITERAL.as_ref().map_err(Clone::clone)?.captures_iter(&text) {
            let inner = &found[2][1..found[2].len() - 1];
            let unescaped = || {
                inner
                    .replace("\\n", "\n")
                    .replace("\\'", "'")
                    .replace("\\`", "`")
                    .replace("\\\\", "\\")
            };
            let literal: String = serde_json::from_str(&found[2]).unwrap_or_else(|_| unescaped());
            match found.get(1) {
                // A template is shell text only once JavaScript has filled it in.
                Some(_) if found[2].starts_with('`') && inner.contains("${") => {
                    drop(self.given_script(&literal))
                }
                Some(_) => self.given_script(&literal)?,
                None => self.patch(&literal),
            }
        }
        Ok(())
    }

    fn patch(&mut self, patch: &str) {
        for header in patch.lines().filter_map(|line| line.strip_prefix("*** ")) {
            if let Some(("Add File" | "Update File" | "Delete File" | "Move to", path)) =
                header.split_once(": ")
            {
                self.given_path(Use::Write, path.trim());
            }
        }
    }

    fn script(&mut self, script: &str) -> Result<()> {
        ensure!(
            self.depth < MAX_SCRIPTS_WITHIN,
            "it has shells more than {MAX_SCRIPTS_WITHIN} deep"
        );
        self.spend(script.len().max(LEAST_SCRIPT_COST))?;
        let mut variables = self.variables.clone();
        variables.insert("HOME".into(), self.home.to_string_lossy().into());
        // A path that starts with a dot is resolved from wherever the script has moved to by then.
        variables.insert("PWD".into(), ".".into());
        self.spend(
            variables
                .iter()
                .map(|(name, value)| name.len() + value.len())
                .sum(),
        )?;
        let (steps, variables) = shell::steps(script, variables)?;
        self.variables = variables;
        let mut outer = vec![self.folder.clone()];
        let was_plain = self.is_plain;
        self.depth += 1;
        for step in steps {
            match step {
                Step::EnterSubshell => outer.push(self.folder.clone()),
                Step::LeaveSubshell => self.folder = outer.pop().flatten(),
                Step::Pipeline(line) => self.effects.commands.push(line),
                Step::Run(command) => {
                    self.is_plain = was_plain && !command.is_guarded;
                    command
                        .reads
                        .iter()
                        .for_each(|path| self.path(Use::Read, path));
                    command
                        .writes
                        .iter()
                        .for_each(|path| self.path(Use::Write, path));
                    self.run(&command.words, command.input.as_deref())?;
                }
            }
        }
        self.depth -= 1;
        self.is_plain = was_plain;
        let ended_in = std::mem::replace(&mut self.folder, outer.pop().flatten());
        if self.depth == 0 && ended_in != self.folder {
            self.effects.moves_to = ended_in;
        }
        Ok(())
    }

    fn run(&mut self, words: &[String], input: Option<&str>) -> Result<()> {
        let mut pending = vec![words];
        for _ in 0..MAX_WRAPPED {
            let Some(words) = pending.pop() else {
                return Ok(());
            };
            let Some((program, arguments)) = words.split_first() else {
                continue;
            };
            self.spend(program.len() + arguments.iter().map(String::len).sum::<usize>())?;
            let program = program.rsplit('/').next().unwrap_or(program);
            self.effects.commands.push(
                [program]
                    .into_iter()
                    .chain(arguments.iter().map(String::as_str))
                    .collect::<Vec<_>>()
                    .join(" "),
            );
            if program == "apply_patch" {
                arguments
                    .iter()
                    .map(String::as_str)
                    .chain(input)
                    .for_each(|patch| self.patch(patch));
            }
            for does in commands::read(program, arguments) {
                match does {
                    Does::Path(how, path) => self.path(how, path),
                    Does::Reach(place, port) => self.reach(place, port),
                    Does::Run(words) => pending.push(words),
                    Does::Script(script) => self.script(&script)?,
                    Does::ScriptFromInput => self.script(input.unwrap_or_default())?,
                    Does::PushFolder => self.pushed.push(self.folder.clone()),
                    Does::PopFolder => self.folder = self.pushed.pop().flatten(),
                    Does::ChangeFolder("-") => self.folder = None,
                    Does::ChangeFolder(folder) => {
                        self.folder = self.resolve(folder);
                        self.is_folder_unsure |= !self.is_plain;
                    }
                }
            }
        }
        anyhow::bail!("one command runs more than {MAX_WRAPPED} others")
    }

    fn path(&mut self, how: Use, path: &str) {
        // Bash's own name for a connection.
        let socket = ["/dev/tcp/", "/dev/udp/"]
            .iter()
            .find_map(|prefix| path.strip_prefix(prefix)?.split_once('/'));
        match socket {
            Some((host, port)) => self.reach(host, port.parse().unwrap_or(80)),
            None => {
                let is_plain =
                    self.is_plain && (!self.is_folder_unsure || path.starts_with(['/', '~']));
                let path = self
                    .resolve(path)
                    .filter(|path| self.spend(path.as_os_str().len()).is_ok());
                self.effects.paths.extend(path.map(|path| UsedPath {
                    how,
                    path,
                    is_plain,
                }));
            }
        }
    }

    /// By its spelling alone. `None` if that is not enough to say where it is.
    fn resolve(&self, path: &str) -> Option<PathBuf> {
        let folders = path.rsplit_once('/').map_or(path, |(folders, _)| folders);
        if path.is_empty()
            || path.len() > 4096
            || folders.contains([UNKNOWN, '{'])
            || path.starts_with(&format!("/{UNKNOWN}"))
        {
            return None;
        }
        let (mut resolved, rest) = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                (self.home.into(), rest.trim_start_matches('/'))
            }
            _ if path.starts_with('/') => (PathBuf::new(), path),
            _ => (self.folder.clone()?, path),
        };
        for component in Path::new(rest).components() {
            match component {
                Component::ParentDir => drop(resolved.pop()),
                Component::CurDir => {}
                other => resolved.push(other),
            }
        }
        Some(resolved).filter(|resolved| resolved.as_os_str().len() <= 4096)
    }

    fn reach(&mut self, place: &str, usual_port: u16) {
        let (scheme, rest) = place.split_once("://").unwrap_or(("", place));
        let port = match scheme.to_ascii_lowercase().as_str() {
            "" => usual_port,
            "http" | "ws" => 80,
            "https" | "wss" => 443,
            "ssh" | "sftp" | "scp" => 22,
            "ftp" => 21,
            "git" => 9418,
            "file" => return self.path(Use::Read, rest),
            _ => return,
        };
        let authority = rest.split(['/', '?', '#', '\\']).next().unwrap_or_default();
        let authority = authority.rsplit('@').next().unwrap_or_default();
        if self.is_plain
            && let Ok((host, given)) = Host::with_port(authority)
        {
            let port = given.unwrap_or(port);
            self.effects.plain_hosts.push(Target { host, port });
        }
    }
}

/// The string, or the strings of a list.
fn strings(value: &Value) -> impl Iterator<Item = &str> {
    value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice)
        .iter()
        .filter_map(Value::as_str)
}
