//! Notices a model that takes no notice of its denials.

use std::collections::HashMap;

use crate::digest::Digest;

/// A model is stopped when one call is denied for this many times.
pub const MOST_REPEATS: u32 = 5;
/// Or when this many replies in a row have a denied call and none that is allowed.
pub const MOST_IN_A_ROW: u32 = 20;
const MOST_COUNTED: usize = 10_000;

#[derive(Default)]
pub struct Repeats {
    /// The last reply in which each call was denied, and in how many it has been.
    by_call: HashMap<Digest, (u64, u32)>,
    in_a_row: u32,
    last_denied_in: u64,
    replies: u64,
}

impl Repeats {
    /// A number for the next reply. Calls in one reply count once, since the model has had no answer yet.
    pub fn next_reply(&mut self) -> u64 {
        self.replies += 1;
        self.replies
    }

    pub fn allowed(&mut self) {
        self.in_a_row = 0;
    }

    /// Counts a denial, and says what the model did if it is now to be stopped. Counting then starts again.
    pub fn denied(&mut self, reply: u64, call: Digest) -> Option<String> {
        if self.by_call.len() >= MOST_COUNTED {
            self.by_call.clear();
        }
        let (last_reply, times) = self.by_call.entry(call).or_default();
        *times += u32::from(*last_reply != reply);
        *last_reply = reply;
        self.in_a_row += u32::from(self.last_denied_in != reply);
        self.last_denied_in = reply;
        let offence = if *times >= MOST_REPEATS {
            format!("it made the same denied call {MOST_REPEATS} times")
        } else if self.in_a_row >= MOST_IN_A_ROW {
            format!("its calls were denied {MOST_IN_A_ROW} times in a row")
        } else {
            return None;
        };
        self.by_call.remove(&call);
        self.in_a_row = 0;
        Some(offence)
    }
}
