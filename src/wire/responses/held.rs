//! The events of calls that have begun and not finished.

use serde_json::Value;

use crate::wire::sse::Event;
use crate::wire::string;

/// No model has this many calls open at once. Past it the oldest is dropped, which bounds the search.
const MOST_HELD: usize = 1024;

#[derive(Default)]
pub struct HeldCalls(Vec<Held>);

#[derive(Default)]
pub struct Held {
    pub events: String,
    index: Option<u64>,
    /// Its `id` and `call_id`. Some servers give no index, and name a call by either.
    ids: Vec<String>,
    name: Option<Value>,
    pieces: String,
    summary: Option<String>,
}

fn written_arguments(item: &Value) -> &str {
    item["arguments"].as_str().unwrap_or(string(&item["input"]))
}

fn ids_in(data: &Value) -> Vec<String> {
    let ids = [
        &data["item_id"],
        &data["item"]["id"],
        &data["item"]["call_id"],
    ];
    let ids = ids.into_iter().map(string).filter(|id| !id.is_empty());
    ids.map(String::from).collect()
}

impl Held {
    /// Whether an agent that reads the pieces gets the call that the finished item holds.
    pub fn agrees_with(&self, item: &Value) -> bool {
        let arguments = written_arguments(item);
        self.name.as_ref().is_none_or(|name| *name == item["name"])
            && (self.pieces.is_empty() || self.pieces == arguments)
            && self
                .summary
                .as_ref()
                .is_none_or(|summary| summary == arguments)
    }
}

impl HeldCalls {
    /// Whether the event has the index of a call that is held.
    pub fn has_place_of(&self, data: &Value) -> bool {
        let index = data["output_index"].as_u64();
        index.is_some() && self.0.iter().any(|held| held.index == index)
    }

    /// Holds an event of a call. Gives all that was held of the call, if this finishes it.
    pub fn add(&mut self, event: &Event) -> Option<Held> {
        let kind = event.kind();
        let data = &event.data;
        let position = self.position_of(event).unwrap_or_else(|| self.open(data));
        let held = &mut self.0[position];
        held.events += &event.raw;
        if kind == "response.output_item.done" {
            return Some(self.0.remove(position));
        }
        if data["item"].is_object() {
            held.name = Some(data["item"]["name"].clone());
        } else if kind.contains("function_call") || kind.contains("custom_tool_call") {
            held.pieces += string(&data["delta"]);
            if kind.ends_with(".done") {
                held.summary = Some(written_arguments(data).into());
            }
        }
        None
    }

    fn position_of(&self, event: &Event) -> Option<usize> {
        let mut all = self.0.iter();
        if let Some(index) = event.data["output_index"].as_u64() {
            return all.position(|held| held.index == Some(index));
        }
        let ids = ids_in(&event.data);
        let by_id = all.position(|held| held.ids.iter().any(|id| ids.contains(id)));
        match event.kind() {
            "response.output_item.added" => None,
            "response.output_item.done" => by_id.or((!self.0.is_empty()).then_some(0)),
            _ => by_id.or(self.0.len().checked_sub(1)),
        }
    }

    fn open(&mut self, data: &Value) -> usize {
        if self.0.len() == MOST_HELD {
            self.0.remove(0);
        }
        self.0.push(Held {
            index: data["output_index"].as_u64(),
            ids: ids_in(data),
            ..Held::default()
        });
        self.0.len() - 1
    }
}
