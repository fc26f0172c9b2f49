//! Which of many patterns occur in a text, from one reading of it.
//!
//! An automaton waits for memory at every byte, so this reads four parts of the text in step. That
//! is the bulk of the rails' cost on clean text.

use std::sync::Mutex;

use anyhow::Result;
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::util::syntax;
use regex_automata::{Input, MatchKind};

use crate::sync::lock;

const LANES: usize = 4;
const SHORTEST_LANE: usize = 64;

pub struct Sieve {
    dfa: DFA,
    cache: Mutex<Cache>,
}

impl Sieve {
    /// The patterns are over bytes, and ignore ASCII case.
    pub fn new(patterns: &[&str]) -> Result<Self> {
        // Clearing a full cache would void the states that the other lanes hold, so it is an error.
        let config = DFA::config()
            .match_kind(MatchKind::All)
            .cache_capacity(16 << 20)
            .minimum_cache_clear_count(Some(0));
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

    /// The indices of the patterns that match. If the automaton outgrows its memory, of them all.
    pub fn matches(&self, text: &[u8]) -> Vec<usize> {
        let mut cache = lock(&self.cache);
        let mut reading = Reading {
            dfa: &self.dfa,
            cache: &mut cache,
            found: Vec::new(),
        };
        if reading.read(text).is_some() {
            return reading.found;
        }
        cache.reset(&self.dfa);
        (0..self.dfa.pattern_len()).collect()
    }
}

struct Reading<'a> {
    dfa: &'a DFA,
    cache: &'a mut Cache,
    found: Vec<usize>,
}

impl Reading<'_> {
    fn read(&mut self, text: &[u8]) -> Option<()> {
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
            let (mut states, mut at) = (starts, 0);
            while at < length {
                (states, at) = self.glide(states, parts, at);
                for (state, part) in states.iter_mut().zip(parts).filter(|_| at < length) {
                    *state = self.step(*state, part[at])?;
                }
                at += 1;
            }
            state = states[0];
            for lane in 1..LANES {
                state = self.join(state, starts[lane], states[lane], parts[lane])?;
            }
        }
        for &byte in &text[LANES * length..] {
            state = self.step(state, byte)?;
        }
        let last = self.dfa.next_eoi_state(self.cache, state).ok()?;
        self.note(last);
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
        part: &[u8],
    ) -> Option<LazyStateID> {
        for &byte in part {
            if carried == fresh {
                return Some(end);
            }
            (carried, fresh) = (self.step(carried, byte)?, self.step(fresh, byte)?);
        }
        Some(carried)
    }

    fn start(&mut self, text: &[u8], at: usize) -> Option<LazyStateID> {
        self.dfa
            .start_state_forward(self.cache, &Input::new(text).range(at..))
            .ok()
    }

    fn step(&mut self, state: LazyStateID, byte: u8) -> Option<LazyStateID> {
        let next = self.dfa.next_state(self.cache, state, byte).ok()?;
        if next.is_match() {
            self.note(next);
        }
        Some(next)
    }

    #[cold]
    fn note(&mut self, state: LazyStateID) {
        for at in 0..if state.is_match() {
            self.dfa.match_len(self.cache, state)
        } else {
            0
        } {
            let pattern = self.dfa.match_pattern(self.cache, state, at).as_usize();
            if !self.found.contains(&pattern) {
                self.found.push(pattern);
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
            let mut found = sieve.matches(&text);
            found.sort_unstable();
            assert_eq!(
                found,
                plain.matches(&text).into_iter().collect::<Vec<_>>(),
                "{:?}",
                str::from_utf8(&text)
            );
        }
    }
}
