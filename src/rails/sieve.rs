//! Where each of many patterns occurs in a text, from one reading of it.
//!
//! An automaton waits for memory at every byte, so this reads four parts of the text in step. That
//! is the bulk of the rails' cost on clean text.

use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::util::syntax;
use regex_automata::{Input, MatchKind};

use crate::sync::lock;

const LANES: usize = 4;
const SHORTEST_LANE: usize = 64;
const CACHE_BYTES: usize = 32 << 20;

pub struct Sieve {
    dfa: DFA,
    cache: Mutex<Cache>,
}

impl Sieve {
    /// The patterns are over bytes, and ignore ASCII case.
    pub fn new(patterns: &[&str]) -> Result<Self> {
        let config = DFA::config()
            .match_kind(MatchKind::All)
            .cache_capacity(CACHE_BYTES);
        let syntax = syntax::Config::new()
            .unicode(false)
            .utf8(false)
            .case_insensitive(true);
        let dfa = DFA::builder()
            .configure(config)
            .syntax(syntax)
            .build_many(patterns)?;
        Ok(Self {
            cache: dfa.create_cache().into(),
            dfa,
        })
    }

    /// The end of each match with the index of its pattern, in order.
    pub fn matches(&self, text: &[u8]) -> Vec<(usize, usize)> {
        let mut cache = lock(&self.cache);
        let mut reading = Reading {
            dfa: &self.dfa,
            clears: cache.clear_count(),
            cache: &mut cache,
            found: Vec::new(),
        };
        if reading.read_in_lanes(text).is_none() {
            reading.found.clear();
            reading.read_slowly(text);
        }
        reading.found.sort_unstable();
        reading.found.dedup();
        reading.found
    }
}

struct Reading<'a> {
    dfa: &'a DFA,
    cache: &'a mut Cache,
    /// How often the cache had been cleared when the lanes began.
    clears: usize,
    found: Vec<(usize, usize)>,
}

impl Reading<'_> {
    /// `None` if the automaton outgrew its memory, which voids the states that the lanes hold.
    fn read_in_lanes(&mut self, text: &[u8]) -> Option<()> {
        let length = Some(text.len() / LANES)
            .filter(|length| *length >= SHORTEST_LANE)
            .unwrap_or(0);
        let mut state = self.start(text, 0)?;
        if length > 0 {
            let parts: [&[u8]; LANES] =
                std::array::from_fn(|lane| &text[lane * length..][..length]);
            let starts = [
                state,
                self.start(text, length)?,
                self.start(text, 2 * length)?,
                self.start(text, 3 * length)?,
            ];
            let mut states = starts;
            let mut at = 0;
            loop {
                (states, at) = self.glide(states, parts, at);
                if at == length {
                    break;
                }
                for (lane, state) in states.iter_mut().enumerate() {
                    *state = self.step(*state, text, lane * length + at)?;
                }
                at += 1;
            }
            state = states[0];
            for lane in 1..LANES {
                let part = lane * length..(lane + 1) * length;
                state = self.join(state, starts[lane], states[lane], text, part)?;
            }
        }
        for at in LANES * length..text.len() {
            state = self.step(state, text, at)?;
        }
        self.finish(state, text.len())
    }

    /// With one lane, whose state survives when the automaton's memory is cleared.
    fn read_slowly(&mut self, text: &[u8]) -> Option<()> {
        let input = Input::new(text);
        let mut state = self.dfa.start_state_forward(self.cache, &input).ok()?;
        for (at, &byte) in text.iter().enumerate() {
            state = self.dfa.next_state(self.cache, state, byte).ok()?;
            self.note(state, at);
        }
        self.finish(state, text.len())
    }

    fn finish(&mut self, state: LazyStateID, end: usize) -> Option<()> {
        let last = self.dfa.next_eoi_state(self.cache, state).ok()?;
        self.note(last, end);
        Some(())
    }

    /// Goes on for as long as every step is known already and none is a match. Gives where it stopped.
    fn glide(
        &self,
        mut states: [LazyStateID; LANES],
        parts: [&[u8]; LANES],
        mut at: usize,
    ) -> ([LazyStateID; LANES], usize) {
        if states.iter().any(LazyStateID::is_tagged) {
            return (states, at);
        }
        let [first, second, third, fourth] = parts.map(|part| &part[at..]);
        let step = |state, &byte| self.dfa.next_state_untagged(self.cache, state, byte);
        for (((w, x), y), z) in first.iter().zip(second).zip(third).zip(fourth) {
            let [a, b, c, d] = [
                step(states[0], w),
                step(states[1], x),
                step(states[2], y),
                step(states[3], z),
            ];
            if a.max(b).max(c.max(d)).is_tagged() {
                break;
            }
            (states, at) = ([a, b, c, d], at + 1);
        }
        (states, at)
    }

    /// A match may run on from the part before. This follows it until the lane that began at
    /// `fresh` is in the same state, from where that lane's reading holds.
    fn join(
        &mut self,
        mut carried: LazyStateID,
        mut fresh: LazyStateID,
        end: LazyStateID,
        text: &[u8],
        part: Range<usize>,
    ) -> Option<LazyStateID> {
        for at in part {
            if carried == fresh {
                return Some(end);
            }
            carried = self.step(carried, text, at)?;
            fresh = self.step(fresh, text, at)?;
        }
        Some(carried)
    }

    fn start(&mut self, text: &[u8], at: usize) -> Option<LazyStateID> {
        let input = Input::new(text).range(at..);
        let state = self.dfa.start_state_forward(self.cache, &input).ok()?;
        (self.cache.clear_count() == self.clears).then_some(state)
    }

    fn step(&mut self, state: LazyStateID, text: &[u8], at: usize) -> Option<LazyStateID> {
        let next = self.dfa.next_state(self.cache, state, text[at]).ok()?;
        self.note(next, at);
        (self.cache.clear_count() == self.clears).then_some(next)
    }

    /// The automaton reports a match one byte late, so `end` is the place of the byte just read.
    fn note(&mut self, state: LazyStateID, end: usize) {
        if state.is_match() {
            for at in 0..self.dfa.match_len(self.cache, state) {
                let pattern = self.dfa.match_pattern(self.cache, state, at);
                self.found.push((end, pattern.as_usize()));
            }
        }
    }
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
}
