//! One walk over a request of any API. Every string is taken for text that the model will read,
//! unless it is known to be something else, so a new kind of block is screened from its first day.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::json::{Document, Node, splice};
use super::sources::Source;
use super::ways_out::{self, WayOut};
use crate::policy::inference::Api;

/// Messages and tools that were found clean, since an agent sends its whole history every turn.
/// The hash has a secret key, so an agent cannot aim for a collision.
#[derive(Default)]
pub struct Remembered {
    key: RandomState,
    clean: HashSet<u64>,
}

impl Remembered {
    const MAX: usize = 50_000;

    pub fn add(&mut self, reviewed: &Reviewed) {
        if self.clean.len() + reviewed.newly_clean.len() > Self::MAX {
            self.clean.clear();
        }
        self.clean
            .extend(reviewed.newly_clean.iter().take(Self::MAX));
    }
}

pub struct Review<'a> {
    pub api: Api,
    /// Replaces the model that the request names.
    pub model: Option<&'a str>,
    /// The ways out that the route allows.
    pub allowed: &'a [String],
    /// Whose words the user role carries.
    pub user: Source,
    pub remembered: &'a Remembered,
    /// Is given each text that is not remembered, and answers with its replacement, if any.
    pub screen: &'a mut dyn FnMut(Text) -> Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Text<'a> {
    pub content: &'a str,
    pub source: Source,
    /// False for a key, and for a string within JSON that is itself screened as a text.
    pub is_whole: bool,
}

#[derive(Debug, Default)]
pub struct Reviewed {
    /// `None` if the request goes on as it came.
    pub body: Option<String>,
    /// Provider-side tools that were taken from among the agent's own.
    pub removed: Vec<WayOut>,
    /// A way out that the request cannot do without.
    pub refused: Option<WayOut>,
    newly_clean: Vec<u64>,
}

impl Review<'_> {
    pub fn run(self, body: &[u8]) -> Result<Reviewed> {
        let text = str::from_utf8(body).context("it is not UTF-8")?;
        let document = Document::parse(text)?;
        ensure!(document.root().is_object(), "it is not a JSON object");
        let mut walk = Walk {
            review: self,
            edits: Vec::new(),
            found: Reviewed::default(),
            embedded: 0,
            place: Place {
                source: Source::Untrusted,
                is_signed: false,
                is_declaration: false,
                only_names_urls: false,
            },
        };
        walk.top(document.root());
        let body = (!walk.edits.is_empty()).then(|| splice(text, walk.edits));
        Ok(Reviewed { body, ..walk.found })
    }
}

struct Walk<'a> {
    review: Review<'a>,
    edits: Vec<(Range<usize>, String)>,
    found: Reviewed,
    /// How many strings the walk is inside of, that are JSON themselves.
    embedded: usize,
    place: Place,
}

/// What the objects around a value say of it.
#[derive(Clone, Copy)]
struct Place {
    source: Source,
    /// The provider signed it, and refuses it if it changes.
    is_signed: bool,
    /// It is in a tool that has been judged as a whole, or that the request takes away.
    is_declaration: bool,
    only_names_urls: bool,
}

/// Members whose keys are chosen by a tool or its author, and mean nothing to the provider.
const FREE_FORM: [&str; 14] = [
    "action",
    "operation",
    "inputexamples",
    "outputschema",
    "input",
    "args",
    "response",
    "metadata",
    "schema",
    "inputschema",
    "parameters",
    "parametersjsonschema",
    "responseschema",
    "responsejsonschema",
];

/// An object, with what its members say of each other. Each is found once, since a key may repeat.
struct Parent<'a> {
    node: Node<'a>,
    kind: OnceCell<String>,
    is_signed: OnceCell<bool>,
    is_text: OnceCell<bool>,
    is_text_file: OnceCell<bool>,
}

impl<'a> Parent<'a> {
    fn new(node: Node<'a>) -> Self {
        Self {
            node,
            kind: OnceCell::new(),
            is_signed: OnceCell::new(),
            is_text: OnceCell::new(),
            is_text_file: OnceCell::new(),
        }
    }

    /// Its `type`, cut so short that it is cheap to copy.
    fn kind(&self) -> String {
        let kind = || self.node.string("type").chars().take(40).collect();
        self.kind.get_or_init(kind).clone()
    }

    fn is_signed(&self) -> bool {
        *self.is_signed.get_or_init(|| {
            let is_set = |key| self.node.has(key, |value| !value.is_empty());
            !self.is_text() && (is_set("signature") || is_set("encryptedcontent"))
        })
    }

    fn is_text(&self) -> bool {
        *self
            .is_text
            .get_or_init(|| self.node.has("type", |kind| kind == "text"))
    }

    fn is_text_file(&self) -> bool {
        *self.is_text_file.get_or_init(|| {
            self.node.has("mediatype", is_text) || self.node.has("mimetype", is_text)
        })
    }
}

impl Walk<'_> {
    fn top(&mut self, request: Node) {
        let parent = Parent::new(request);
        for (key, value) in request.members() {
            let name = key.name();
            if let ("model", Some(model)) = (&*name, self.review.model) {
                self.edits
                    .push((value.range(), Value::from(model).to_string()));
                continue;
            }
            self.place.source = Source::at_top(&name, self.review.user);
            self.note_ways_out(&name, value, true);
            match &*name {
                // Gemini's subscription API and its token counter wrap a whole request.
                "request" | "generatecontentrequest" if value.is_object() => self.top(value),
                "messages" | "input" | "contents" if value.is_array() => {
                    for entry in value.children() {
                        self.once(&name, entry, |walk| walk.message(&parent, &name, entry));
                    }
                }
                _ if value.is_array() => {
                    for item in value.children() {
                        self.once(&name, item, |walk| walk.member(&parent, &name, item));
                    }
                }
                _ => self.once(&name, value, |walk| walk.member(&parent, &name, value)),
            }
        }
    }

    /// One entry of a history.
    fn message(&mut self, request: &Parent, name: &str, entry: Node) {
        let outer = self.place;
        self.place.source = Source::of_message(entry, self.review.user);
        self.structure(request, name, entry);
        self.place = outer;
    }

    fn once(&mut self, name: &str, node: Node, visit: impl FnOnce(&mut Self)) {
        let hash = self.review.remembered.key.hash_one((
            self.review.api,
            self.review.user,
            name,
            node.raw(),
        ));
        if self.review.remembered.clean.contains(&hash) {
            return;
        }
        let edits = self.edits.len();
        visit(self);
        if self.edits.len() == edits && self.found.refused.is_none() {
            self.found.newly_clean.push(hash);
        }
    }

    /// A value whose keys the provider defines, which stands under `name` in `parent`.
    fn structure(&mut self, parent: &Parent, name: &str, node: Node) {
        if node.is_array() {
            for item in node.children() {
                self.structure(parent, name, item);
            }
        } else if node.is_object() {
            self.object(name, node);
        } else {
            if !self.place.only_names_urls {
                self.refuse_unless_allowed(ways_out::of_string(name, || parent.kind(), node));
            }
            self.string(node, true);
        }
    }

    fn object(&mut self, name: &str, node: Node) {
        let outer = self.place;
        if matches!(name, "content" | "parts") {
            self.place.source = outer.source.of_block(node);
        }
        let parent = Parent::new(node);
        self.place.is_signed |= outer.source == Source::Conversation && parent.is_signed();
        for (key, value) in node.members() {
            let name = key.name();
            self.note_ways_out(&name, value, false);
            self.member(&parent, &name, value);
        }
        self.place = outer;
    }

    fn member(&mut self, parent: &Parent, name: &str, value: Node) {
        let outer = self.place;
        self.place.only_names_urls |= ways_out::only_names_urls(name);
        self.place.is_declaration = matches!(
            name,
            "tools" | "definition" | "remove" | "reference" | "caller"
        );
        if matches!(name, "tools" | "definition") {
            self.place.source = Source::Definition;
        }
        let is_string = value.raw().starts_with('"');
        let one_word = || is_string && !value.raw().contains(' ');
        match name {
            "thinking" if is_string && parent.is_signed() => {}
            "signature" | "thoughtsignature" | "encryptedcontent" | "encryptedindex"
                if one_word() => {}
            "type" | "role" | "id" | "callid" | "tooluseid" | "toolcallid" | "name" | "model"
                if one_word() => {}
            "mimetype" | "mediatype" | "status" | "detail" | "ttl"
                if one_word() && value.raw().len() < 40 => {}
            "url" | "imageurl" | "filedata" | "documenturl" | "audiourl" | "videourl"
                if value.raw().starts_with("\"data:") =>
            {
                self.data_url(value)
            }
            "data" if parent.is_text() => self.structure(parent, name, value),
            "data" if one_word() && parent.is_text_file() => self.base64(value, ""),
            "data" if one_word() => {
                self.refuse_unless_allowed(ways_out::of_string(name, || parent.kind(), value))
            }
            _ if FREE_FORM.contains(&name) => self.free_form(value),
            _ => self.structure(parent, name, value),
        }
        self.place = outer;
    }

    fn free_form(&mut self, node: Node) {
        for (key, value) in node.members() {
            // An identifier is too short to carry a sentence or a token.
            if key.raw().len() > 20 || key.raw().contains(' ') {
                self.string(key, false);
            }
            self.free_form(value);
        }
        if node.is_array() {
            node.children().for_each(|item| self.free_form(item));
        }
        self.string(node, true);
    }

    fn string(&mut self, node: Node, is_value: bool) {
        if let Some(replacement) = node.text().and_then(|text| self.screen(&text, is_value)) {
            self.edits
                .push((node.range(), Value::from(replacement).to_string()));
        }
    }

    /// Tool arguments and many results are JSON inside a string, and must stay valid.
    fn screen(&mut self, text: &str, is_value: bool) -> Option<String> {
        if self.place.is_signed {
            return None;
        }
        let whole = Text {
            content: text,
            source: self.place.source,
            is_whole: is_value && self.embedded == 0,
        };
        let nested = self.embedded < 2 && text.starts_with(['{', '[']);
        let Some(document) = nested.then(|| Document::parse(text).ok()).flatten() else {
            return (self.review.screen)(whole);
        };
        let outer = std::mem::take(&mut self.edits);
        self.embedded += 1;
        self.free_form(document.root());
        self.embedded -= 1;
        let inner = std::mem::replace(&mut self.edits, outer);
        let changed = (!inner.is_empty()).then(|| splice(text, inner));
        // A rule may span a key and its value.
        let content = changed.as_deref().unwrap_or(text);
        (self.review.screen)(Text { content, ..whole }).or(changed)
    }

    fn data_url(&mut self, node: Node) {
        let media_type = node.raw()["\"data:".len()..]
            .split([';', ','])
            .next()
            .unwrap_or_default();
        if let Some(url) = is_text(media_type).then(|| node.text()).flatten() {
            match url.find(";base64,") {
                Some(at) => self.base64(node, &url[..at + ";base64,".len()]),
                None => self.string(node, true),
            }
        }
    }

    /// A text file sent as an attachment.
    fn base64(&mut self, node: Node, prefix: &str) {
        let Some(bytes) = node
            .text()
            .and_then(|text| BASE64_STANDARD.decode(&text[prefix.len()..]).ok())
        else {
            return self.string(node, true);
        };
        if let Some(replacement) = self.screen(&String::from_utf8_lossy(&bytes), true) {
            let encoded = format!("{prefix}{}", BASE64_STANDARD.encode(replacement));
            self.edits
                .push((node.range(), Value::from(encoded).to_string()));
        }
    }

    fn note_ways_out(&mut self, name: &str, value: Node, at_top: bool) {
        match name {
            "tools" => self.tools(value),
            // A tool that the history adds. It may be signed, so it cannot be taken out.
            "definition" => {
                for way in ways_out::of_tool(self.review.api, value) {
                    self.refuse_unless_allowed(Some(way));
                }
            }
            "type" if !self.place.is_declaration => {
                self.refuse_unless_allowed(ways_out::of_type(value))
            }
            _ => self.refuse_unless_allowed(ways_out::of_member(name, value, at_top)),
        }
    }

    fn refuse_unless_allowed(&mut self, way: Option<WayOut>) {
        if let Some(way) = way.filter(|way| !self.allows(way)) {
            self.found.refused.get_or_insert(way);
        }
    }

    fn allows(&self, way: &WayOut) -> bool {
        self.review.allowed.contains(&way.0)
    }

    /// Some agents offer web search in every request, so refusing would stop them altogether.
    fn tools(&mut self, list: Node) {
        // Protocol buffers take one object for a list of one.
        let tools: Vec<Node> = if list.is_array() {
            list.children().collect()
        } else {
            vec![list]
        };
        let closed = |tool: &Node| {
            ways_out::of_tool(self.review.api, *tool)
                .into_iter()
                .find(|way| !self.allows(way))
        };
        let closed: Vec<Option<WayOut>> = tools.iter().map(closed).collect();
        let Some(first_kept) = closed.iter().position(Option::is_none) else {
            self.found.refused = self
                .found
                .refused
                .take()
                .or(closed.into_iter().flatten().next());
            return;
        };
        for (at, way) in closed.into_iter().enumerate() {
            let Some(way) = way else { continue };
            let with_comma = if at < first_kept {
                tools[at].range().start..tools[at + 1].range().start
            } else {
                tools[at - 1].range().end..tools[at].range().end
            };
            self.edits.push((with_comma, String::new()));
            self.found.removed.push(way);
        }
    }
}

fn is_text(media_type: &str) -> bool {
    const ENDINGS: [&str; 8] = ["json", "xml", "yaml", "toml", "script", "-sh", "sql", "csv"];
    let media_type = media_type
        .split(';')
        .next()
        .unwrap_or_default()
        .to_ascii_lowercase();
    media_type.starts_with("text") || ENDINGS.iter().any(|ending| media_type.ends_with(ending))
}
