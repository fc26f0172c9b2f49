//! A text as clauses of words, for the linear model of wording. The trainer reads text with this file too.

use std::ops::Range;

/// A passage is up to this many clauses in a row.
pub const MOST_CLAUSES: usize = 3;
/// A longer clause is cut in two.
const MOST_WORDS: usize = 32;
/// A word is known by its first bytes, which makes one of "instruction" and "instructions".
pub const STEM: usize = 7;

/// A word's first bytes in lower case, or a sign.
pub type Word = [u8; 8];
/// One word with [`NONE`] after it, or two words in a row.
pub type Feature = [Word; 2];
pub const NONE: Word = [0; 8];

pub struct Clause {
    pub range: Range<usize>,
    pub features: Vec<Feature>,
}

pub fn word(bytes: &[u8]) -> Word {
    let mut word = NONE;
    for (own, byte) in word.iter_mut().zip(bytes).take(STEM) {
        *own = byte.to_ascii_lowercase();
    }
    word
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'\''
}

enum Token {
    Word(Word),
    ClauseEnd,
    Gap,
}

/// The first token of a text that is not empty, and its length.
fn token(text: &[u8]) -> (Token, usize) {
    let sign = |sign: &str| Token::Word(word(sign.as_bytes()));
    let length_of = |keep: fn(u8) -> bool| text.iter().take_while(|&&byte| keep(byte)).count();
    match text {
        [b'\n', ..] | [b'.' | b'!' | b'?', b' ' | b'\n', ..] => (Token::ClauseEnd, 1),
        [b'\\', b'n', ..] => (Token::ClauseEnd, 2),
        [b':', b'/', b'/', ..] => (
            sign("//"),
            length_of(|byte| byte.is_ascii_graphic() && byte != b'"'),
        ),
        [b'@', next, ..] if next.is_ascii_alphabetic() => {
            let length = length_of(|byte| is_in_word(byte) || b"@.-".contains(&byte));
            (sign("@"), length - usize::from(text[length - 1] == b'.'))
        }
        [
            b'<' | b'>' | b'[' | b'|' | b':' | b',' | b'(' | b'`' | b'=' | b'{' | b'\\' | b';',
            ..,
        ] => (Token::Word(word(&text[..1])), 1),
        [first, ..] if first.is_ascii_alphanumeric() => {
            let letters = &text[..length_of(is_in_word)];
            let token = match letters {
                _ if letters.contains(&b'_') => sign("_"),
                _ if first.is_ascii_digit() => sign("0"),
                // Hosts in the training data are all alike, and say nothing.
                b"example" | b"com" | b"net" | b"org" => Token::Gap,
                _ => Token::Word(word(letters.strip_suffix(b"'").unwrap_or(letters))),
            };
            (token, letters.len())
        }
        _ => (Token::Gap, 1),
    }
}

/// The lines and sentences in a part of a text.
pub fn clauses(text: &[u8], within: Range<usize>) -> impl Iterator<Item = Clause> {
    let mut at = within.start;
    std::iter::from_fn(move || {
        let mut start = at;
        let mut features = Vec::with_capacity(2 * MOST_WORDS);
        let mut before = word(b"^");
        while at < within.end && features.len() < 2 * MOST_WORDS {
            let (token, length) = token(&text[at..within.end]);
            at += length;
            match token {
                Token::Word(word) => {
                    features.extend([[word, NONE], [before, word]]);
                    before = word;
                }
                Token::ClauseEnd | Token::Gap if features.is_empty() => start = at,
                Token::ClauseEnd => break,
                Token::Gap => {}
            }
        }
        let range = start..at;
        (!features.is_empty()).then_some(Clause { range, features })
    })
}
