//! Adds up the cues that stand close together. None of them proves an injection alone.

use std::collections::BTreeMap;
use std::ops::Range;

use super::phrase::Phrase;

/// From this sum the run is tainted, and the text goes on unchanged.
pub const SUSPECT: u32 = 3;
/// From this sum the passage is withheld.
pub const CERTAIN: u32 = 9;
/// Cues count together if they end within this many bytes.
const WINDOW: usize = 320;
/// No cue is longer.
const LONGEST_CUE: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Witness {
    /// The phrase with this index.
    Phrase(usize),
    /// The model of wording.
    Wording,
}

#[derive(Clone)]
pub struct Cue {
    pub witness: Witness,
    pub weight: u8,
    pub range: Range<usize>,
}

pub struct Passage {
    pub range: Range<usize>,
    /// Of its heaviest window, in which each witness counts once.
    pub weight: u32,
    /// With the most that each has weighed.
    pub witnesses: BTreeMap<Witness, u8>,
}

/// Of a phrase, `seeming` has the prefilter's matches, which know only where they end and may be excused.
pub fn passages(text: &[u8], phrases: &[Phrase], mut seeming: Vec<Cue>) -> Vec<Passage> {
    let candidates = gather(&mut seeming);
    let mut cues = seeming;
    cues.retain(|cue| cue.witness == Witness::Wording);
    let mut done = 0;
    for candidate in candidates {
        let start = candidate.range.start.saturating_sub(LONGEST_CUE).max(done);
        done = (candidate.range.end + 1).min(text.len());
        for (witness, weight) in candidate.witnesses {
            if let Witness::Phrase(index) = witness {
                let found = phrases[index].find(text, start..done);
                cues.extend(found.into_iter().map(|range| Cue {
                    witness,
                    weight,
                    range,
                }));
            }
        }
    }
    gather(&mut cues)
}

/// The stretches in which a window's cues reach [`SUSPECT`].
fn gather(cues: &mut [Cue]) -> Vec<Passage> {
    cues.sort_by_key(|cue| cue.range.end);
    let mut passages: Vec<Passage> = Vec::new();
    // The latest cue of each witness and weight that is still in the window.
    let mut window: Vec<&Cue> = Vec::new();
    for cue in &*cues {
        window.retain(|earlier| {
            let is_outweighed = earlier.witness == cue.witness && earlier.weight <= cue.weight;
            !is_outweighed && earlier.range.end + WINDOW >= cue.range.end
        });
        window.push(cue);
        // A witness's earlier cue is still here only if it is the heavier.
        let is_first = |&(at, cue): &(usize, &&Cue)| {
            window[..at]
                .iter()
                .all(|other| other.witness != cue.witness)
        };
        let counted = || {
            window
                .iter()
                .enumerate()
                .filter(is_first)
                .map(|(_, cue)| *cue)
        };
        let weight = counted().map(|cue| u32::from(cue.weight)).sum();
        if weight < SUSPECT {
            continue;
        }
        let start = counted().map(|cue| cue.range.start).min().unwrap_or(0);
        let mut passage = passages
            .pop_if(|last| last.range.end >= start)
            .unwrap_or(Passage {
                range: start..start,
                weight,
                witnesses: BTreeMap::new(),
            });
        passage.range = passage.range.start.min(start)..cue.range.end;
        passage.weight = passage.weight.max(weight);
        for cue in counted() {
            let most = passage.witnesses.entry(cue.witness).or_default();
            *most = cue.weight.max(*most);
        }
        passages.push(passage);
    }
    passages
}
