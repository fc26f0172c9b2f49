//! Undoes the ways in which text is hidden from a matcher and still read by a model.

use std::ops::Range;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::blocks::{self, BLOCK};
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
        self.open(source, range.start);
        self.text += with;
        self.close(range.end);
    }

    fn replace_by_ascii(&mut self, source: &str, range: Range<usize>, with: u8) {
        self.open(source, range.start);
        self.text.push(with.into());
        self.close(range.end);
    }

    /// Copies the source up to `at` and starts a replacement there, unless the last one goes on.
    #[inline]
    fn open(&mut self, source: &str, at: usize) {
        if self.replaced.is_empty() {
            self.text.reserve(source.len());
        } else if self.consumed == at {
            return;
        }
        self.text += &source[self.consumed..at];
        let start = self.text.len();
        self.replaced.push((start..start, at..at));
    }

    #[inline]
    fn close(&mut self, end: usize) {
        self.consumed = end;
        if let Some((here, there)) = self.replaced.last_mut() {
            here.end = self.text.len();
            there.end = end;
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
    let mut unusual = Unusual::new(text.as_bytes());
    while let Some(found) = unusual.first_from(at) {
        at = found;
        let rest = &text[at..];
        let Some(first) = rest.chars().next() else {
            break;
        };
        let escaped = escape(rest);
        if first.is_ascii_graphic() && escaped.is_none() {
            at += 1;
            continue;
        }
        if at >= folds_to && !first.is_ascii() {
            match letters::run_at(text, at) {
                Run::Foreign(end) => {
                    at = end;
                    continue;
                }
                Run::Disguised(end) => folds_to = end,
            }
        }
        at = fold_letters(&mut view, text, at..folds_to.max(at));
        if at > found {
            continue;
        }
        let (read, length) = escaped.unwrap_or((first, first.len_utf8()));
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

/// Folds a run up to the first character that needs more than a look at a table. Gives where it stopped.
fn fold_letters(view: &mut View, text: &str, run: Range<usize>) -> usize {
    for (offset, c) in text[run.clone()].char_indices() {
        let at = run.start + offset;
        match letters::class(c) {
            Class::Letter(letter) => view.replace_by_ascii(text, at..at + c.len_utf8(), letter),
            Class::Gap | Class::Foreign => {}
            _ => return at,
        }
    }
    run.end
}

/// Finds the bytes that are not printable ASCII or may start an escape, a block at a time.
struct Unusual<'a> {
    text: &'a [u8],
    /// The part of the text that `bits` are of.
    block: Range<usize>,
    bits: u64,
}

impl<'a> Unusual<'a> {
    fn new(text: &'a [u8]) -> Self {
        Self {
            text,
            block: 0..0,
            bits: 0,
        }
    }

    fn first_from(&mut self, mut at: usize) -> Option<usize> {
        let is_unusual = |b: u8| {
            (b >= 0x7f) | (b == b'%') | (b == b'&') | (b == b'\\') | (b < 9) | ((b > 13) & (b < 32))
        };
        while at < self.text.len() {
            if !self.block.contains(&at) {
                self.block = at..at + BLOCK;
                self.bits = blocks::bits(&blocks::block_at(self.text, at), is_unusual);
            }
            let ahead = self.bits >> (at - self.block.start);
            if ahead != 0 {
                let found = at + ahead.trailing_zeros() as usize;
                return (found < self.text.len()).then_some(found);
            }
            at = self.block.end;
        }
        None
    }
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

fn is_in_run(byte: u8) -> bool {
    blocks::is_alphanumeric(byte)
        | (byte == b'+')
        | (byte == b'/')
        | (byte == b'-')
        | (byte == b'_')
}

/// The start of the first run that is long enough to decode.
fn find_run(bytes: &[u8], from: usize) -> Option<usize> {
    // Blocks overlap, so that the shortest run lies wholly in one.
    let mut blocks = (from..bytes.len()).step_by(BLOCK - SHORTEST_RUN + 1);
    blocks.find_map(|block| {
        let mut starts = blocks::bits(&blocks::block_at(bytes, block), is_in_run);
        for shift in [1, 2, 4, 8, SHORTEST_RUN - 16] {
            starts &= starts >> shift;
        }
        (starts != 0).then(|| block + starts.trailing_zeros() as usize)
    })
}

/// With each run of Base64 or hex that holds text decoded.
pub fn decoded_runs(text: &str) -> Option<View> {
    let bytes = text.as_bytes();
    let mut view = View::default();
    let mut done = 0;
    while let Some(start) = find_run(bytes, done) {
        let run_end = |from: usize| {
            bytes[from..]
                .iter()
                .position(|&byte| !is_in_run(byte))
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
        done = end;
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
