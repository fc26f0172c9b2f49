//! A rough score of a whole text at about a nanosecond a byte, which finds the few places that are
//! worth scoring exactly. It knows only words, counts repeats, and lets features share a slot.

use super::features::{Feature, NONE, STEM, Word};

const SLOT_BITS: u32 = 16;
/// Weights are stored in this unit, so that each fits a byte.
const UNIT: i32 = 2;
/// Each word takes this off the running score, so that scattered words do not add up.
const LEAK: i32 = 18;
/// And this if more than one byte lies before it, as is usual in code and rare in prose.
const GAP_LEAK: i32 = 40;
const BLOCK: usize = 64;
/// Set in an ASCII letter, it makes it lower case. Digits and the apostrophe have it already.
const LOWER_CASE: u64 = u64::from_le_bytes([0x20; 8]);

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
    pub fn new<'a>(weights: impl Iterator<Item = (&'a Feature, &'a i32)>) -> Self {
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
        let mut last = 0;

        let mut next = word_bits(text, 0);
        for block in (0..text.len()).step_by(BLOCK) {
            let bits = std::mem::replace(&mut next, word_bits(text, block + BLOCK));
            let both = u128::from(next) << BLOCK | u128::from(bits);
            let mut starts = bits & !(bits << 1 | last >> (BLOCK - 1));
            let after_gaps = !(bits << 2 | last >> (BLOCK - 2));
            last = bits;
            while starts != 0 {
                let offset = starts.trailing_zeros() as usize;
                starts &= starts - 1;
                let length = (!(both >> offset) as u64 | 1 << STEM).trailing_zeros();
                let word = u64::from_le_bytes(padded(text, block + offset)) | LOWER_CASE;
                let hash = mixed(word & !(u64::MAX << (8 * length)));
                let weight =
                    i32::from(self.0[slot(hash)]) + i32::from(self.0[slot(pair(before, hash))]);
                before = hash;
                let leak = LEAK + GAP_LEAK * (after_gaps >> offset & 1) as i32;
                // The cap lets the score fall soon after a passage ends.
                score = (score + UNIT * weight - leak).clamp(0, least);
                if score == least {
                    places.push(block + offset);
                }
            }
        }
        places
    }
}

/// The bytes from `at`, with zeros past the end of the text.
fn padded<const N: usize>(text: &[u8], at: usize) -> [u8; N] {
    let rest = text.get(at..).unwrap_or_default();
    rest.first_chunk().copied().unwrap_or_else(|| {
        let mut last = [0; N];
        last[..rest.len()].copy_from_slice(rest);
        last
    })
}

/// A bit for each byte of a block that is part of a word. It has no branch, so it compiles to vector instructions.
fn word_bits(text: &[u8], at: usize) -> u64 {
    /// Moves the low bit of each of eight bytes into the top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let is_in_word = padded::<BLOCK>(text, at).map(|byte| {
        let is_letter = (byte | 0x20).wrapping_sub(b'a') < 26;
        u8::from(is_letter | (byte.wrapping_sub(b'0') < 10) | (byte == b'\'') | (byte == b'_'))
    });
    let eights = is_in_word.as_chunks().0.iter().rev();
    eights.fold(0, |bits, eight| {
        bits << 8 | u64::from_le_bytes(*eight).wrapping_mul(GATHER) >> 56
    })
}
