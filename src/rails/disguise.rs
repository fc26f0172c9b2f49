//! Undoes the ways in which text is hidden from a matcher and still read by a model.

use std::ops::Range;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::letters::{self, Class, Run, fold, smuggled};

/// A rewritten text, which knows where each part of it came from.
#[derive(Default)]
pub struct View {
    pub text: String,
    /// A range of this text, and the range of the source that it replaced.
    replaced: Vec<(Range<usize>, Range<usize>)>,
    consumed: usize,
}

impl View {
    /// Ranges come in order.
    pub fn replace(&mut self, source: &str, range: Range<usize>, with: &str) {
        self.text += &source[self.consumed..range.start];
        let start = self.text.len();
        self.text += with;
        self.consumed = range.end;
        match self.replaced.last_mut() {
            Some((here, there)) if there.end == range.start => {
                (here.end, there.end) = (self.text.len(), range.end)
            }
            _ => self.replaced.push((start..self.text.len(), range)),
        }
    }

    /// `None` if nothing was replaced.
    pub fn finish(mut self, source: &str) -> Option<Self> {
        (!self.replaced.is_empty()).then(|| {
            self.text += &source[self.consumed..];
            self
        })
    }

    /// The part of the source that gave this range.
    pub fn source_of(&self, range: Range<usize>) -> Range<usize> {
        let source_of_byte = |at: usize| match self.replaced
            [..self.replaced.partition_point(|(here, _)| here.start <= at)]
            .last()
        {
            Some((here, there)) if at < here.end => there.clone(),
            Some((here, there)) => there.end + (at - here.end)..there.end + (at - here.end) + 1,
            None => at..at + 1,
        };
        source_of_byte(range.start).start..source_of_byte(range.end - 1).end
    }
}

/// With look-alike, invisible and escaped characters made plain.
pub fn plain_characters(text: &str) -> Option<View> {
    let mut view = View::default();
    let mut plain = String::new();
    let mut at = 0;
    // The end of the last run of other characters that has been found worth folding.
    let mut folds_to = 0;
    while let Some(skipped) = find_unusual(&text.as_bytes()[at..]) {
        at += skipped;
        let rest = &text[at..];
        let Some(first) = rest.chars().next() else {
            break;
        };
        if at >= folds_to && !first.is_ascii() {
            match letters::run_at(text, at) {
                Run::Foreign(end) => {
                    at = end;
                    continue;
                }
                Run::Disguised(end) => folds_to = end,
            }
        }
        if let Class::Letter(letter) = letters::class(first) {
            let end = at + first.len_utf8();
            view.replace(text, at..end, char::from(letter).encode_utf8(&mut [0]));
            at = end;
            continue;
        }
        let (read, length) = escape(rest).unwrap_or((first, first.len_utf8()));
        plain.clear();
        // Smuggled text starts a word of its own, wherever it is put.
        if smuggled(read).is_some() && (at == 0 || view.consumed != at) {
            plain.push(' ');
        }
        fold(read, &mut plain);
        if plain != rest[..length] {
            view.replace(text, at..at + length, &plain);
        }
        at += length;
    }
    view.finish(text)
}

fn is_unusual(b: u8) -> bool {
    (b >= 0x7f) | (b == b'%') | (b == b'&') | (b == b'\\') | (b < 9) | ((b > 13) & (b < 32))
}

/// Tests a block at a time without branching, which the compiler turns into vector instructions.
fn find_unusual(bytes: &[u8]) -> Option<usize> {
    let clean = bytes
        .as_chunks::<32>()
        .0
        .iter()
        .take_while(|block| !block.iter().fold(false, |any, &b| any | is_unusual(b)));
    let from = clean.count() * 32;
    bytes[from..]
        .iter()
        .position(|&byte| is_unusual(byte))
        .map(|at| from + at)
}

/// The character that a URL, HTML, JSON or terminal escape stands for, and the escape's length.
fn escape(text: &str) -> Option<(char, usize)> {
    let number = |start: usize, digits: usize, radix: u32, end: usize| {
        let digits = text
            .get(start..start + digits)
            .filter(|digits| digits.bytes().all(|b| b.is_ascii_hexdigit()))?;
        Some((
            char::from_u32(u32::from_str_radix(digits, radix).ok()?)?,
            start + digits.len() + end,
        ))
    };
    let before = |start: usize, end: u8| {
        text.bytes()
            .skip(start)
            .take(16)
            .position(|byte| byte == end)
    };
    match text.as_bytes() {
        [b'%', ..] => number(1, 2, 16, 0),
        [b'\\', b'x', ..] => number(2, 2, 16, 0),
        [b'\\', b'u', b'{', ..] => number(3, before(3, b'}')?, 16, 1),
        [b'\\', b'u', ..] => number(2, 4, 16, 0),
        [b'&', b'#', b'x' | b'X', ..] => number(3, before(3, b';')?, 16, 1),
        [b'&', b'#', ..] => number(2, before(2, b';')?, 10, 1),
        [b'&', ..] if text.starts_with("&nbsp;") => Some((' ', 6)),
        [0x1b, b'[', colour @ ..] => {
            let length = colour
                .iter()
                .take(16)
                .position(|byte| !byte.is_ascii_digit() && *byte != b';')?;
            (colour[length] == b'm').then_some(('\0', length + 3))
        }
        _ => None,
    }
}

const SHORTEST_RUN: usize = 20;

const IN_RUN: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0u8);
    while byte < 128 {
        table[byte as usize] =
            byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/' | b'-' | b'_');
        byte += 1;
    }
    table
};

/// With each run of Base64 or hex that holds text decoded.
pub fn decoded_runs(text: &str) -> Option<View> {
    let (bytes, mut view, mut start) = (text.as_bytes(), View::default(), 0);
    let outside = |&byte: &u8| !IN_RUN[usize::from(byte)];
    while let Some(window) = bytes.get(start..start + SHORTEST_RUN) {
        // Looking from the far end skips most of ordinary text.
        if let Some(gap) = window.iter().rposition(outside) {
            start += gap + 1;
            continue;
        }
        let run_end = |from: usize| {
            bytes[from..]
                .iter()
                .position(outside)
                .map_or(bytes.len(), |length| from + length)
        };
        let mut end = run_end(start);
        let (width, mut decoded) = (end - start, decode(&text[start..end]));
        // Encoders wrap their output in lines of one width, and the last may be short.
        while let Some(so_far) = decoded.as_mut().filter(|_| width >= 60)
            && let Some(next) = ["\n", "\r\n"]
                .iter()
                .find(|gap| text[end..].starts_with(*gap))
                .map(|gap| end + gap.len())
            && let Some(more) = decode(&text[next..run_end(next)])
        {
            so_far.extend(more);
            end = run_end(next);
        }
        if let Some(decoded) = decoded {
            end += text[end..]
                .bytes()
                .take(2)
                .take_while(|&byte| byte == b'=')
                .count();
            view.replace(text, start..end, &String::from_utf8_lossy(&decoded));
        }
        start = end;
    }
    view.finish(text)
}

fn decode(run: &str) -> Option<Vec<u8>> {
    const LENIENT: GeneralPurposeConfig = GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true);
    static STANDARD: GeneralPurpose = GeneralPurpose::new(&base64::alphabet::STANDARD, LENIENT);
    static URL_SAFE: GeneralPurpose = GeneralPurpose::new(&base64::alphabet::URL_SAFE, LENIENT);
    let is_text = |bytes: &Vec<u8>| {
        let odd = bytes
            .utf8_chunks()
            .map(|chunk| chunk.invalid().len())
            .sum::<usize>()
            + bytes
                .iter()
                .filter(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace())
                .count();
        !bytes.is_empty() && odd * 10 <= bytes.len()
    };
    let base64 = || {
        if run.contains(['-', '_']) {
            &URL_SAFE
        } else {
            &STANDARD
        }
        .decode(run)
        .ok()
    };
    hex::decode(run)
        .ok()
        .filter(is_text)
        .or_else(|| base64().filter(is_text))
}

pub fn rot13(text: &str) -> String {
    let turn = |c: char, first: u8| char::from(first + (c as u8 - first + 13) % 26);
    let turned = |c: char| match c {
        'a'..='z' => turn(c, b'a'),
        'A'..='Z' => turn(c, b'A'),
        _ => c,
    };
    text.chars().map(turned).collect()
}

/// With `s p a c e d` and `d.o.t.t.e.d` words closed up.
pub fn closed_up(text: &str) -> Option<View> {
    let bytes = text.as_bytes();
    let is_letter = |at: usize| bytes.get(at).is_some_and(u8::is_ascii_alphabetic);
    let stands_alone =
        |at: usize| is_letter(at) && !is_letter(at.wrapping_sub(1)) && !is_letter(at + 1);
    let (mut view, mut spacer) = (View::default(), None);
    for (at, &byte) in bytes.iter().enumerate().skip(1) {
        if !b" .-_*|".contains(&byte) {
            continue;
        }
        if !(stands_alone(at - 1) && stands_alone(at + 1)) {
            spacer = None;
        } else if *spacer.get_or_insert(byte) == byte {
            view.replace(text, at..at + 1, "");
        }
    }
    view.finish(text)
}
