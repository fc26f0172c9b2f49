//! An automaton's steps, laid out for the processor's caches.
//!
//! States are numbered as they are met, so the common ones have low numbers. With a column for each
//! byte, their steps lie side by side. Memory that is never written costs nothing.

pub type State = u16;
/// Where a step leads that is not in the table, and every step from there.
pub const LOST: State = 0;

/// One cache line more than the states need, so that the columns do not compete for a cache set.
const COLUMN: usize = (1 << State::BITS) + 32;

pub struct Steps(Box<[State; 256 * COLUMN]>);

impl Steps {
    pub fn new() -> Self {
        let zeros = vec![LOST; 256 * COLUMN];
        Self(zeros.try_into().expect("the lengths are the same"))
    }

    #[inline]
    pub fn next(&self, state: State, byte: u8) -> State {
        self.0[index(state, byte)]
    }

    pub fn add(&mut self, state: State, byte: u8, next: State) {
        self.0[index(state, byte)] = next;
    }
}

#[inline]
fn index(state: State, byte: u8) -> usize {
    usize::from(byte) * COLUMN + usize::from(state)
}
