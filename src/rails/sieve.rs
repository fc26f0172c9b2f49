//! Where each of many patterns occurs in a text, from one reading of it.
//!
//! A lazy automaton follows a match from one place. A table, which grows as texts are read, follows the
//! matches from all places at once. The lazy automaton could do that too, but it would go through
//! the beginnings of all patterns again for each new step, which makes new text very slow.
//!
//! A step in the table waits for memory, so several parts of the text are read side by side.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, Input, MatchKind};

use super::steps::{LOST, State, Steps};
use crate::sync::lock;

const LANES: usize = 6;
/// So many steps are taken before a look at whether a lane is lost.
const STRIDE: usize = 8;
const SHORTEST_LANE: usize = 64;
const CACHE_BYTES: usize = 32 << 20;

/// The lazy automaton's states for the matches that are under way, in order.
type Threads = Vec<LazyStateID>;

pub struct Sieve(Mutex<Automaton>);

struct Automaton {
    dfa: DFA,
    cache: Cache,
    /// How often the cache had been cleared when the table was begun.
    clears: usize,
    /// It lacks the steps that give a match, so those are never taken unnoticed.
    steps: Steps,
    /// By state. The first is [`LOST`].
    threads: Vec<Threads>,
    states: HashMap<Threads, State>,
    found: Vec<(usize, usize)>,
}

impl Sieve {
    /// The patterns are over bytes, and ignore ASCII case.
    pub fn new(patterns: &[&str]) -> Result<Self> {
        Self::with_capacity(patterns, CACHE_BYTES)
    }

    fn with_capacity(patterns: &[&str], cache_bytes: usize) -> Result<Self> {
        let config = DFA::config()
            .match_kind(MatchKind::All)
            .cache_capacity(cache_bytes);
        let syntax = syntax::Config::new()
            .unicode(false)
            .utf8(false)
            .case_insensitive(true);
        let dfa = DFA::builder()
            .configure(config)
            .syntax(syntax)
            .build_many(patterns)?;
        Ok(Self(Mutex::new(Automaton {
            cache: dfa.create_cache(),
            dfa,
            clears: 0,
            steps: Steps::new(),
            threads: vec![Threads::new()],
            states: HashMap::new(),
            found: Vec::new(),
        })))
    }

    /// The end of each match with the index of its pattern, in order.
    pub fn matches(&self, text: &[u8]) -> Vec<(usize, usize)> {
        let mut automaton = lock(&self.0);
        if automaton.read_in_lanes(text).is_none() {
            automaton.found.clear();
            automaton.read_slowly(text);
            automaton.clear_table();
        }
        let mut found = std::mem::take(&mut automaton.found);
        found.sort_unstable();
        found.dedup();
        found
    }
}

impl Automaton {
    /// `None` if the automaton outgrew its memory, which voids the table and the lanes' states.
    fn read_in_lanes(&mut self, text: &[u8]) -> Option<()> {
        let mut state = self.start(text, 0)?;
        let mut length = 0;
        if text.len() >= LANES * SHORTEST_LANE {
            length = text.len() / (LANES * STRIDE) * STRIDE;
            let mut starts = [state; LANES];
            for (lane, start) in starts.iter_mut().enumerate().skip(1) {
                *start = self.start(text, lane * length)?;
            }
            let ends = self.read_parts(starts, text, length)?;
            state = ends[0];
            for lane in 1..LANES {
                let part = lane * length..(lane + 1) * length;
                state = self.join(state, starts[lane], ends[lane], text, part)?;
            }
        }
        for at in LANES * length..text.len() {
            state = self.step(state, text, at)?;
        }
        for thread in self.threads[usize::from(state)].clone() {
            self.finish(thread, text.len())?;
            self.check_table()?;
        }
        Some(())
    }

    /// Takes each lane through its part of the text.
    fn read_parts(
        &mut self,
        mut states: [State; LANES],
        text: &[u8],
        length: usize,
    ) -> Option<[State; LANES]> {
        let parts = std::array::from_fn(|lane| text[lane * length..][..length].as_chunks().0);
        for stride in 0..length / STRIDE {
            let ends = glide(&self.steps, states, parts.map(|part| &part[stride]));
            for lane in 0..LANES {
                if ends[lane] != LOST {
                    states[lane] = ends[lane];
                    continue;
                }
                let start = lane * length + stride * STRIDE;
                for at in start..start + STRIDE {
                    states[lane] = self.step(states[lane], text, at)?;
                }
            }
        }
        Some(states)
    }

    /// With the lazy automaton alone, whose one state survives when its memory is cleared.
    fn read_slowly(&mut self, text: &[u8]) -> Option<()> {
        let input = Input::new(text);
        let mut id = self.dfa.start_state_forward(&mut self.cache, &input).ok()?;
        for (at, &byte) in text.iter().enumerate() {
            id = self.lazy_step(id, byte, at)?;
        }
        self.finish(id, text.len())
    }

    fn finish(&mut self, id: LazyStateID, end: usize) -> Option<()> {
        let last = self.dfa.next_eoi_state(&mut self.cache, id).ok()?;
        self.note(last, end);
        Some(())
    }

    /// A match may run on from the part before. This follows it until the lane that began at
    /// `fresh` is in the same state, from where that lane's reading holds.
    fn join(
        &mut self,
        mut carried: State,
        mut fresh: State,
        end: State,
        text: &[u8],
        part: Range<usize>,
    ) -> Option<State> {
        for at in part {
            if carried == fresh {
                return Some(end);
            }
            carried = self.step(carried, text, at)?;
            fresh = self.step(fresh, text, at)?;
        }
        Some(carried)
    }

    fn start(&mut self, text: &[u8], at: usize) -> Option<State> {
        self.state_of(Threads::new(), text[..at].last().copied())
    }

    #[inline]
    fn step(&mut self, state: State, text: &[u8], at: usize) -> Option<State> {
        match self.steps.next(state, text[at]) {
            LOST => self.learn_step(state, text[at], at),
            next => Some(next),
        }
    }

    #[cold]
    fn learn_step(&mut self, state: State, byte: u8, at: usize) -> Option<State> {
        let mut threads = self.threads[usize::from(state)].clone();
        for thread in &mut threads {
            *thread = self.lazy_step(*thread, byte, at)?;
            self.check_table()?;
        }
        let is_match = threads.iter().any(LazyStateID::is_match);
        let next = self.state_of(threads, Some(byte))?;
        if !is_match {
            self.steps.add(state, byte, next);
        }
        Some(next)
    }

    /// A new step is dear, and in lower case one serves for both cases.
    fn lazy_step(&mut self, id: LazyStateID, byte: u8, at: usize) -> Option<LazyStateID> {
        let byte = byte.to_ascii_lowercase();
        let next = self.dfa.next_state(&mut self.cache, id, byte).ok()?;
        self.note(next, at);
        Some(next)
    }

    /// The state of these threads and a new one, which starts after the byte `last`.
    fn state_of(&mut self, mut threads: Threads, last: Option<u8>) -> Option<State> {
        let start = start::Config::new()
            .anchored(Anchored::Yes)
            .look_behind(last);
        threads.push(self.dfa.start_state(&mut self.cache, &start).ok()?);
        self.check_table()?;
        threads.retain(|thread| !thread.is_dead());
        threads.sort_unstable();
        threads.dedup();
        let state = self.states.entry(threads).or_insert_with_key(|threads| {
            self.threads.push(threads.clone());
            (self.threads.len() - 1) as State
        });
        Some(*state)
    }

    /// `None` if the table is full, or the lazy automaton has dropped the states that it names.
    fn check_table(&self) -> Option<()> {
        let is_valid = self.cache.clear_count() == self.clears;
        (is_valid && self.threads.len() < State::MAX.into()).then_some(())
    }

    fn clear_table(&mut self) {
        self.steps = Steps::new();
        self.threads.truncate(1);
        self.states.clear();
        self.clears = self.cache.clear_count();
    }

    /// The automaton reports a match one byte late, so `end` is the place of the byte just read.
    fn note(&mut self, id: LazyStateID, end: usize) {
        if id.is_match() {
            for at in 0..self.dfa.match_len(&self.cache, id) {
                let pattern = self.dfa.match_pattern(&self.cache, id, at);
                self.found.push((end, pattern.as_usize()));
            }
        }
    }
}

/// Takes each lane through its bytes by the table alone.
#[inline]
fn glide(
    steps: &Steps,
    mut states: [State; LANES],
    bytes: [&[u8; STRIDE]; LANES],
) -> [State; LANES] {
    for at in 0..STRIDE {
        for (state, own) in states.iter_mut().zip(bytes) {
            *state = steps.next(*state, own[at]);
        }
    }
    states
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_search_wherever_a_match_lies() {
        let patterns = [r"\bab +cd\b", r"x[^y]*z", r"cd\b{end-half}q?$"];
        let plain = regex::bytes::RegexSetBuilder::new(patterns)
            .unicode(false)
            .case_insensitive(true)
            .build()
            .unwrap();
        let (sieve, mut random) = (Sieve::new(&patterns).unwrap(), fastrand::Rng::with_seed(9));
        for _ in 0..3000 {
            let mut text = vec![b' '; random.usize(2..600)];
            for _ in 0..random.usize(..5) {
                let (at, piece) = (
                    random.usize(..text.len() - 1),
                    ["AB", "cd", "x ", "y ", "z "][random.usize(..5)],
                );
                text[at..at + 2].copy_from_slice(piece.as_bytes());
            }
            let matches = sieve.matches(&text);
            let mut ends = matches.iter().filter(|(_, pattern)| *pattern == 0);
            assert!(ends.all(|(end, _)| text[..*end].ends_with(b"cd")));
            let mut found: Vec<_> = matches.iter().map(|(_, pattern)| *pattern).collect();
            found.sort_unstable();
            found.dedup();
            assert_eq!(
                found,
                plain.matches(&text).into_iter().collect::<Vec<_>>(),
                "{:?}",
                str::from_utf8(&text)
            );
        }
    }

    #[test]
    fn no_match_is_lost_when_the_automaton_outgrows_its_memory() {
        let patterns = ["[ab]*a[ab]{9}c"];
        let roomy = Sieve::new(&patterns).unwrap();
        let cramped = Sieve::with_capacity(&patterns, 8 << 10).unwrap();
        let mut random = fastrand::Rng::with_seed(9);
        for _ in 0..300 {
            let length = random.usize(..600);
            let text: Vec<u8> = (0..length).map(|_| b"aaabbbc"[random.usize(..7)]).collect();
            assert_eq!(cramped.matches(&text), roomy.matches(&text));
        }
        assert!(lock(&cramped.0).clears > 0);
    }
}
