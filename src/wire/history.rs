//! Undoes the stand-ins for denied calls in a request: the model sees the call that it made, and
//! the reason for the denial as its result.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use memchr::memmem;
use serde_json::{Map, Value, json};

use super::denied::{Denied, DeniedCalls, STAND_IN_DIGITS, STAND_IN_PREFIX};
use super::json::{Document, Node, splice};
use super::{anthropic, responses};

/// For a stand-in from an earlier run, whose arguments the agent did not keep.
const UNKNOWN_REASON: &str = "nemogate denied this call, and it did not run.";

impl DeniedCalls {
    /// The body to send instead, if the request has anything to do with a denied call.
    pub fn restore(&self, body: &[u8]) -> Option<Restored> {
        if self.is_empty() && memmem::find(body, STAND_IN_PREFIX.as_bytes()).is_none() {
            return None;
        }
        let text = str::from_utf8(body).ok()?;
        let document = Document::parse(text).ok()?;
        let mut history = History {
            denied: self,
            unanswered: HashMap::new(),
            edits: Vec::new(),
            paid_to: None,
        };
        history.request(document.root());
        (!history.edits.is_empty()).then(|| Restored {
            body: splice(text, history.edits),
            paid_to: history.paid_to,
        })
    }
}

pub struct Restored {
    pub body: String,
    /// A reply can be continued many times, but a conversation keeps what is added to it. Once the
    /// server has taken this request, that one is owed nothing: see [`DeniedCalls::forget_owed`].
    pub paid_to: Option<String>,
}

struct History<'a> {
    denied: &'a DeniedCalls,
    /// The calls so far that have no result yet, by what a result knows them by.
    unanswered: HashMap<String, VecDeque<Call>>,
    edits: Vec<(Range<usize>, String)>,
    paid_to: Option<String>,
}

enum Call {
    Passed,
    Denied(Arc<Denied>),
}

impl History<'_> {
    fn request(&mut self, request: Node) {
        self.add_owed_results(request);
        for (key, value) in request.members() {
            match &*key.name() {
                "request" | "generatecontentrequest" => self.request(value),
                "messages" => value.children().for_each(|message| self.message(message)),
                "input" => value.children().for_each(|item| self.item(item)),
                "contents" => {
                    let lists = value.children().flat_map(|content| content.all("parts"));
                    for part in lists.flat_map(Node::children) {
                        self.part(part);
                    }
                }
                _ => {}
            }
        }
    }

    /// A message of the Messages or the Chat Completions API.
    fn message(&mut self, message: Node) {
        for block in message.all("content").flat_map(Node::children) {
            match &*block.string("type") {
                "tool_use" => self.call(&block.string("id"), block),
                "tool_result" => self.result(&block.string("tooluseid"), block, |denied| {
                    let mut members = anthropic::failure(&denied.reason);
                    if let Some(toolset) = denied.original.get("toolset_name") {
                        members["toolset_name"] = toolset.clone();
                    }
                    members
                }),
                _ => {}
            }
        }
        for call in message.all("toolcalls").flat_map(Node::children) {
            if let Some(inner) = call.all("function").chain(call.all("custom")).next() {
                self.call(&call.string("id"), inner);
            }
        }
        for call in message.all("functioncall") {
            self.call(&call.string("name"), call);
        }
        let key = match &*message.string("role") {
            "tool" => message.string("toolcallid"),
            "function" => message.string("name"),
            _ => return,
        };
        let is_named = message.all("name").next().is_some();
        self.result(&key, message, |denied| {
            let members = json!({ "content": denied.reason });
            if is_named {
                with_name(members, denied)
            } else {
                members
            }
        });
    }

    /// An item of the Responses API.
    fn item(&mut self, item: Node) {
        let kind = item.string("type");
        let mut id = item.string("callid");
        if id.is_empty() {
            id = item.string("id");
        }
        if kind.ends_with("_call") {
            self.call(&id, item);
        } else if let Some(of_call) = kind.strip_suffix("_output") {
            self.result(&id, item, |denied| {
                responses::failure(of_call, &denied.reason)
            });
        }
    }

    /// A part of the Gemini API, in which a result names its call.
    fn part(&mut self, part: Node) {
        for call in part.all("functioncall") {
            self.call(&call.string("name"), call);
        }
        for result in part.all("functionresponse") {
            self.result(&result.string("name"), result, |denied| {
                with_name(json!({ "response": { "error": denied.reason } }), denied)
            });
        }
    }

    fn call(&mut self, key: &str, call: Node) {
        let found = match stand_in_named_in(call) {
            None => Call::Passed,
            Some(name) => {
                let denied = self.denied.named(&name);
                let denied = denied.unwrap_or_else(|| Arc::new(from_stand_in(call)));
                self.edits.push(call.with_members(&denied.original));
                Call::Denied(denied)
            }
        };
        let alike = self.unanswered.entry(key.into()).or_default();
        alike.push_back(found);
    }

    /// `members` gives what a denied call's result holds in place of the agent's error.
    fn result(&mut self, key: &str, result: Node, members: impl FnOnce(&Denied) -> Value) {
        let denied = match self.unanswered.get_mut(key).and_then(VecDeque::pop_front) {
            Some(Call::Passed) => None,
            Some(Call::Denied(denied)) => Some(denied),
            None => self.denied.with_id(key),
        };
        if let Some(Value::Object(members)) = denied.as_deref().map(members) {
            self.edits.push(result.with_members(&members));
        }
    }

    /// A server that holds the conversation refuses to go on while a call has no result.
    fn add_owed_results(&mut self, request: Node) {
        let conversation = request.all("conversation").next();
        let conversation = conversation.map(|own| own.text().unwrap_or_else(|| own.string("id")));
        let thread = request.all("thread").next();
        let continued = conversation
            .clone()
            .or(thread.map(|thread| thread.string("previousmessageid")))
            .filter(|id| !id.is_empty())
            .unwrap_or_else(|| request.string("previousresponseid"));
        let owed = self.denied.owed(&continued);
        if owed.is_empty() {
            return;
        }
        self.paid_to = conversation.map(Into::into);
        let owed: Vec<String> = owed.iter().map(Value::to_string).collect();
        let owed = owed.join(",");
        for list in request.all("input").chain(request.all("messages")) {
            let start = list.range().start;
            self.edits.push(match list.children().next() {
                Some(_) if list.is_array() => (start + 1..start + 1, format!("{owed},")),
                None if list.is_array() => (list.range(), format!("[{owed}]")),
                _ => {
                    let prompt = list.raw();
                    let both = format!(r#"[{owed},{{"role":"user","content":{prompt}}}]"#);
                    (list.range(), both)
                }
            });
        }
    }
}

fn with_name(mut members: Value, denied: &Denied) -> Value {
    if let Some(name) = denied.original.get("name") {
        members["name"] = name.clone();
    }
    members
}

/// The name of the stand-in that a call is, if it is one.
fn stand_in_named_in(call: Node) -> Option<String> {
    memmem::find(call.raw().as_bytes(), STAND_IN_PREFIX.as_bytes())?;
    let call: Value = serde_json::from_str(call.raw()).ok()?;
    let arguments = arguments_of(&call);
    // opencode moves the name of a tool that it lacks into the arguments of another.
    let places = [
        &call["name"],
        &arguments["tool"],
        &call["action"]["command"][1],
        &call["action"]["commands"][0],
        &call["operation"]["path"],
    ];
    let is_stand_in = |name: &&str| {
        name.strip_prefix(STAND_IN_PREFIX)
            .is_some_and(|digits| digits.len() == STAND_IN_DIGITS)
    };
    places
        .into_iter()
        .filter_map(Value::as_str)
        .find(is_stand_in)
        .map(String::from)
}

fn arguments_of(call: &Value) -> Value {
    match ["input", "arguments", "args"]
        .iter()
        .find_map(|key| call.get(key))
    {
        Some(Value::String(json)) => json.parse().unwrap_or_default(),
        other => other.cloned().unwrap_or_default(),
    }
}

/// What a stand-in from an earlier run says of itself.
fn from_stand_in(call: Node) -> Denied {
    let call: Value = call.raw().parse().unwrap_or_default();
    Denied {
        reason: arguments_of(&call)["reason"]
            .as_str()
            .unwrap_or(UNKNOWN_REASON)
            .into(),
        original: Map::new(),
    }
}
