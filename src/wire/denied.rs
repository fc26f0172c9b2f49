//! Denied tool calls. The agent gets a stand-in under a name that it lacks, so it runs nothing and
//! reports an error. This remembers each one, so that `history` can show the model its own call
//! again, with the reason as the result.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use serde_json::{Map, Value, json};

use super::ToolCall;
use crate::digest::Digest;
use crate::sync::lock;

/// How the name of every stand-in starts. Hexadecimal digits follow.
pub const STAND_IN_PREFIX: &str = "nemogate_denied_";
pub(super) const STAND_IN_DIGITS: usize = 8;
/// Past these the oldest are forgotten, and the model sees the stand-in in place of its call.
const MOST_REMEMBERED: usize = 1000;
const MOST_BYTES: usize = 64 << 20;

pub(super) struct StandIn {
    pub name: String,
    pub arguments: Value,
}

pub(super) struct Denied {
    pub reason: String,
    /// The members that the stand-in replaced.
    pub original: Map<String, Value>,
}

/// The denied calls of one run.
#[derive(Default)]
pub struct DeniedCalls(Mutex<Memory>);

#[derive(Default)]
struct Memory {
    by_name: HashMap<String, Arc<Denied>>,
    /// In a conversation that the server holds, a result comes without its call.
    by_id: HashMap<String, Arc<Denied>>,
    /// Each one's name, id and size, oldest first.
    order: VecDeque<(String, String, usize)>,
    bytes: usize,
    /// Results that a server waits for, though the agent never got their calls. Each is under the id
    /// by which a request continues that conversation.
    owed: VecDeque<(String, Value)>,
}

impl DeniedCalls {
    /// `original` is an object with the members of the call that the stand-in will replace.
    pub(super) fn stand_in(
        &self,
        id: &str,
        call: &ToolCall,
        original: Value,
        reason: String,
    ) -> StandIn {
        let identity = format!("{original}{reason}");
        let digits = Digest::of(&identity).hex();
        let name = format!("{STAND_IN_PREFIX}{}", &digits[..STAND_IN_DIGITS]);
        let mut arguments = json!({ "reason": reason });
        // An agent with one tool may run whatever command it is given, under any name.
        for key in ["command", "cmd"] {
            if call.arguments.iter().any(|given| given[key].is_string()) {
                arguments[key] = "false".into();
            }
        }
        let original = match original {
            Value::Object(members) => members,
            _ => Map::new(),
        };
        lock(&self.0).add(&name, id, identity.len(), Denied { reason, original });
        StandIn { name, arguments }
    }

    /// Some servers give one id to many calls.
    pub(super) fn passed(&self, id: &str) {
        lock(&self.0).by_id.remove(id);
    }

    pub(super) fn owe(&self, conversation: &str, result: Value) {
        let owed = &mut lock(&self.0).owed;
        let debt = (conversation.to_owned(), result);
        if conversation.is_empty() || owed.contains(&debt) {
            return;
        }
        if owed.len() == MOST_REMEMBERED {
            owed.pop_front();
        }
        owed.push_back(debt);
    }

    pub(super) fn owed(&self, conversation: &str) -> Vec<Value> {
        let memory = lock(&self.0);
        let own = memory.owed.iter().filter(|(id, _)| id == conversation);
        own.map(|(_, result)| result.clone()).collect()
    }

    pub fn forget_owed(&self, conversation: &str) {
        lock(&self.0).owed.retain(|(id, _)| id != conversation);
    }

    pub(super) fn named(&self, name: &str) -> Option<Arc<Denied>> {
        lock(&self.0).by_name.get(name).cloned()
    }

    pub(super) fn with_id(&self, id: &str) -> Option<Arc<Denied>> {
        lock(&self.0).by_id.get(id).cloned()
    }

    pub(super) fn is_empty(&self) -> bool {
        let memory = lock(&self.0);
        memory.order.is_empty() && memory.owed.is_empty()
    }
}

impl Memory {
    fn add(&mut self, name: &str, id: &str, size: usize, denied: Denied) {
        while (self.order.len() >= MOST_REMEMBERED || self.bytes + size > MOST_BYTES)
            && let Some((name, id, size)) = self.order.pop_front()
        {
            self.by_name.remove(&name);
            self.by_id.remove(&id);
            self.bytes -= size;
        }
        let denied = Arc::new(denied);
        if !id.is_empty() {
            self.by_id.insert(id.into(), denied.clone());
        }
        self.by_name.insert(name.into(), denied);
        self.order.push_back((name.into(), id.into(), size));
        self.bytes += size;
    }
}
