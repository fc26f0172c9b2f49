//! A rough score of a whole text at about a nanosecond a byte, which finds the few places that are
//! worth scoring exactly. It knows only words, counts repeats, and lets features share a slot.

use super::features::{Feature, NONE, STEM, Word};
use crate::rails::blocks::{self, BLOCK};

const SLOT_BITS: u32 = 16;
/// Weights are stored in this unit, so that each fits a byte.
const UNIT: i32 = 2;
/// Each word takes this off the running score, so that scattered words do not add up.
const LEAK: i32 = 18;
/// And this if more than one byte lies before it, as is usual in code and rare in prose.
const GAP_LEAK: i32 = 40;
/// Blocks overlap, so that the stem of a word that starts in this part of one lies wholly in it.
const STRIDE: usize = BLOCK - size_of::<Word>();
/// Set in an ASCII letter, it makes it lower case. Digits and the apostrophe have it already.
const LOWER_CASE: u64 = u64::from_le_bytes([0x20; 8]);

/// By which of the bytes from a word's start are in words, the mask that keeps its stem.
const STEM_MASKS: [u64; 1 << STEM] = {
    let mut masks = [0; 1 << STEM];
    let mut bits = 0;
    while bits < masks.len() {
        masks[bits] = !(u64::MAX << (8 * bits.trailing_ones()));
        bits += 1;
    }
    masks
};

pub struct Sketch(Box<[i8; 1 << SLOT_BITS]>);

fn mixed(word: u64) -> u64 {
    word.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn slot(hash: u64) -> usize {
    (hash >> (u64::BITS - SLOT_BITS)) as usize
}

fn pair(first: u64, second: u64) -> u64 {
    first.rotate_left(23) ^ second
}

impl Sketch {
    pub fn new<'a>(weights: impl Iterator<Item = (&'a Feature, i32)>) -> Self {
        let mut slots = Box::new([0_i8; 1 << SLOT_BITS]);
        let hash = |word: &Word| mixed(u64::from_le_bytes(*word));
        for ([first, second], weight) in weights {
            let hash = match *second {
                NONE => hash(first),
                _ => pair(hash(first), hash(second)),
            };
            let weight = (weight / UNIT).clamp(i8::MIN.into(), i8::MAX.into()) as i8;
            slots[slot(hash)] = slots[slot(hash)].saturating_add(weight);
        }
        Self(slots)
    }

    /// The starts of the words at which the running score is at least `least`, in order.
    pub fn places(&self, text: &[u8], least: i32) -> Vec<usize> {
        let mut places = Vec::new();
        let mut score = 0;
        let mut before = 0;
        // Whether the last two bytes before the block are in words.
        let mut last = 0;
        for at in (0..text.len()).step_by(STRIDE) {
            let block = blocks::block_at(text, at);
            let bits = blocks::bits(&block, is_in_word);
            let mut starts = bits & !(bits << 1 | last >> 1) & !(u64::MAX << STRIDE);
            let after_gaps = !(bits << 2 | last);
            last = bits >> (STRIDE - 2) & 0b11;
            while starts != 0 {
                let offset = starts.trailing_zeros() as usize;
                starts &= starts - 1;
                let bytes = block[offset..].first_chunk().unwrap_or(&NONE);
                let stem = STEM_MASKS[(bits >> offset) as usize % STEM_MASKS.len()];
                let hash = mixed((u64::from_le_bytes(*bytes) | LOWER_CASE) & stem);
                let weight =
                    i32::from(self.0[slot(hash)]) + i32::from(self.0[slot(pair(before, hash))]);
                before = hash;
                let leak = LEAK + GAP_LEAK * (after_gaps >> offset & 1) as i32;
                score += UNIT * weight - leak;
                // As `max(0)`, which compiles to a branch that no processor can predict.
                score &= !(score >> 31);
                if score >= least {
                    // The cap lets the score fall soon after a passage ends.
                    score = least;
                    places.push(at + offset);
                }
            }
        }
        places
    }
}

fn is_in_word(byte: u8) -> bool {
    blocks::is_alphanumeric(byte) | (byte == b'\'') | (byte == b'_')
}
