//! The model APIs as they cross the wire: which endpoint a request names, what text it holds, and
//! what text and tool calls a reply holds. No I/O, and no opinion: the caller judges.

mod anthropic;
mod chat;
mod denied;
mod endpoint;
mod gemini;
pub mod guard;
mod history;
mod json;
mod reply;
mod request;
mod responses;
mod sources;
mod sse;
mod ways_out;

use serde_json::Value;

pub use denied::{DeniedCalls, STAND_IN_PREFIX};
pub use endpoint::{Endpoint, Kind, error_body, error_event};
pub use reply::{Stream, review_reply};
pub use request::{Remembered, Review, Reviewed, Text};
pub use sources::Source;
pub use ways_out::WayOut;

/// The most that is held in memory of one request or one reply.
pub const MAX_BODY_BYTES: usize = 128 << 20;

/// The shape of a model's reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Messages,
    Chat,
    Responses,
    Gemini,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    /// An object, or a string for a tool that takes free text. `None` if the call is not whole.
    pub arguments: Option<Value>,
}

impl ToolCall {
    pub fn new(name: impl Into<String>, arguments: Value) -> Self {
        Self {
            name: name.into(),
            arguments: Some(arguments),
        }
    }

    fn from_json(name: &str, arguments: &str) -> Self {
        let arguments = if arguments.trim().is_empty() {
            "{}"
        } else {
            arguments
        };
        Self {
            name: name.into(),
            arguments: serde_json::from_str(arguments).ok(),
        }
    }

    /// What a history can show of a call that is not whole.
    fn arguments_or_none(&self) -> Value {
        let none = || Value::Object(Default::default());
        self.arguments.clone().unwrap_or_else(none)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ruling {
    Pass,
    /// It does not run, the model gets this as its result, and the job goes on.
    Deny(String),
    /// It does not run, and the agent gets this as the model's words, which ends its turn.
    Stop(String),
}

/// Decides what of a reply reaches the agent.
pub trait Judge: Send {
    /// The next piece of the model's text. Pieces in one lane continue each other. The answer is
    /// `None`, or the text that ends the reply in its place.
    fn text(&mut self, lane: u64, piece: &str) -> impl Future<Output = Option<String>> + Send;
    fn call(&mut self, call: &ToolCall) -> impl Future<Output = Ruling> + Send;
    /// Where denied calls are remembered for later requests.
    fn denied(&self) -> &DeniedCalls;
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The array at `pointer`, to be changed in place.
fn items_mut<'a>(value: &'a mut Value, pointer: &str) -> &'a mut [Value] {
    value
        .pointer_mut(pointer)
        .and_then(Value::as_array_mut)
        .map_or(&mut [], Vec::as_mut_slice)
}

/// Indexing panics on what is not an object, and an upstream may send anything.
fn set(object: &mut Value, key: &str, value: impl Into<Value>) {
    if let Some(object) = object.as_object_mut() {
        object.insert(key.into(), value.into());
    }
}

fn remove(object: &mut Value, key: &str) {
    object.as_object_mut().map(|object| object.remove(key));
}
