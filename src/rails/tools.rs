//! What a tool is, as far as its name says, and the calls that a dispatcher makes. Agents share
//! their words for tools, so a new agent needs no table here.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

const SHELL_WORDS: &str = "bash shell sh terminal monitor exec command";
const WRITING_WORDS: &str =
    "write edit multiedit create replace patch delete remove move rename append save mkdir";
/// A name that is made of these words and those above belongs to a tool that acts in the sandbox.
/// Any other word, as in `github_create_file`, names a service whose paths are not the sandbox's.
const LOCAL_WORDS: &str = "apply based cmd copy dir directory editor execute fetch file files folder fs functions \
    glob grep insert list local ls many multi notebook post read run search str text to tool view web webfetch";
const DISPATCHING_WORDS: &str =
    "batch call dispatch execute invoke parallel proxy run tool tools use";
const NAME_KEYS: [&str; 5] = ["tool", "toolname", "toolid", "recipientname", "function"];
const ARGUMENT_KEYS: [&str; 7] = [
    "args",
    "arguments",
    "input",
    "toolinput",
    "parameters",
    "params",
    "toolargs",
];
const MOST_DISPATCHED: usize = 256;
const DEEPEST_DISPATCH: usize = 4;

/// A tool's name, in lower-case words.
pub struct ToolName(Vec<String>);

pub fn among(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// The words of an identifier in any style, in lower case.
pub fn words_of(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut follows_lower_case = false;
    for c in name.chars() {
        if follows_lower_case && c.is_uppercase() {
            spaced.push(' ');
        }
        follows_lower_case = c.is_lowercase();
        spaced.push(c.to_ascii_lowercase());
    }
    let words = spaced.split(|c: char| !c.is_alphabetic());
    words
        .filter(|word| !word.is_empty())
        .map(String::from)
        .collect()
}

impl ToolName {
    pub fn new(name: &str) -> Self {
        Self(words_of(name))
    }

    pub fn has(&self, words: &str) -> bool {
        self.0.iter().any(|own| among(words, own))
    }

    pub fn is(&self, word: &str) -> bool {
        self.0 == [word]
    }

    pub fn is_shell(&self) -> bool {
        self.has(SHELL_WORDS)
    }

    pub fn writes(&self) -> bool {
        self.has(WRITING_WORDS)
    }

    fn acts_locally(&self) -> bool {
        self.is_made_of(&[SHELL_WORDS, WRITING_WORDS, LOCAL_WORDS])
    }

    fn is_made_of(&self, lists: &[&str]) -> bool {
        self.0
            .iter()
            .all(|word| lists.iter().any(|list| among(list, word)))
    }
}

/// A key in lower case and without underscores.
pub fn plain_key(key: &str) -> String {
    key.replace('_', "").to_lowercase()
}

pub struct Call<'a> {
    pub tool: Cow<'a, str>,
    pub arguments: Cow<'a, Value>,
    /// It, and each dispatcher on the way to it, acts in the sandbox.
    pub is_local: bool,
}

/// The call itself, and then each that it hands on. `None` if there are too many to follow.
pub fn calls_in<'a>(tool: &'a str, arguments: &'a Value) -> Option<Vec<Call<'a>>> {
    let mut calls = vec![Call {
        tool: tool.into(),
        arguments: Cow::Borrowed(arguments),
        is_local: ToolName::new(tool).acts_locally(),
    }];
    let mut done = 0;
    for _ in 0..=DEEPEST_DISPATCH {
        let inner: Vec<Call> = calls[done..].iter().flat_map(dispatched_by).collect();
        if inner.is_empty() {
            return Some(calls);
        }
        done = calls.len();
        calls.extend(inner);
        if calls.len() > MOST_DISPATCHED {
            break;
        }
    }
    None
}

fn dispatched_by(call: &Call) -> Vec<Call<'static>> {
    let mut calls = Vec::new();
    let dispatcher = ToolName::new(&call.tool);
    if let Some(members) = call.arguments.as_object()
        && dispatcher.has(DISPATCHING_WORDS)
    {
        add_described(members, Naming::Loose, &mut calls);
        let inner = members.values().flat_map(|value| {
            value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice)
        });
        for described in inner.filter_map(Value::as_object) {
            let function = described.get("function").and_then(Value::as_object);
            add_described(function.unwrap_or(described), Naming::Strict, &mut calls);
        }
    }
    let is_own = dispatcher.is_made_of(&[DISPATCHING_WORDS, LOCAL_WORDS]);
    calls.iter_mut().for_each(|inner| inner.is_local &= is_own);
    calls
}

#[derive(PartialEq)]
enum Naming {
    Loose,
    /// In a list, a `name` or an `id` with no arguments beside it is more likely a record than a call.
    Strict,
}

/// Adds the call that an object describes, under each name by which a rule may know its tool.
fn add_described(members: &Map<String, Value>, naming: Naming, calls: &mut Vec<Call>) {
    let under = |keys: &'static [&str]| {
        let found = members
            .iter()
            .filter(|(key, _)| keys.contains(&&*plain_key(key)));
        found.map(|(_, value)| value)
    };
    let given = under(&ARGUMENT_KEYS).next();
    let arguments = match given {
        Some(Value::String(text)) => text.parse().unwrap_or_else(|_| text.as_str().into()),
        Some(other) => other.clone(),
        None => Map::new().into(),
    };
    let server = under(&["server", "servername"]).find_map(Value::as_str);
    let loose_keys: &[&str] = if naming == Naming::Loose || given.is_some() {
        &["name", "id"]
    } else {
        &[]
    };
    for name in under(&NAME_KEYS)
        .chain(under(loose_keys))
        .filter_map(Value::as_str)
    {
        let mut names = vec![name.to_owned()];
        names.extend(server.map(|server| format!("mcp__{server}__{name}")));
        // An id may say where the tool is from, as in `core:web_fetch`.
        names.extend(
            name.rsplit_once([':', '.', '/'])
                .map(|(_, last)| last.into()),
        );
        let is_local = server.is_none() && ToolName::new(name).acts_locally();
        calls.extend(names.into_iter().map(|tool| Call {
            tool: tool.into(),
            arguments: Cow::Owned(arguments.clone()),
            is_local,
        }));
    }
}

/// The tools that a program calls as `tools.NAME(...)`, as Codex's JavaScript does.
pub fn called_by_program(program: &str) -> impl Iterator<Item = &str> {
    static CALLED: LazyLock<Result<Regex, regex::Error>> =
        LazyLock::new(|| Regex::new(r#"(?-u)\btools\s*(?:\.\s*|\[\s*["'`])([\w-]+)"#));
    let found = CALLED
        .iter()
        .flat_map(|called| called.captures_iter(program));
    found.filter_map(|found| Some(found.get(1)?.as_str()))
}
