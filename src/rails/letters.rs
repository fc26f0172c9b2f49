//! Characters that pass for Latin letters or show nothing, and how to tell them from honest text in another script.

use std::sync::OnceLock;

use unicode_normalization::char::{decompose_compatible, is_combining_mark};

/// So many letters in a row that pass for Latin ones are no coincidence.
const LONGEST_COINCIDENCE: usize = 16;
/// The shortest word that is worth folding where it stands beside a Latin one.
const SHORTEST_WORD: usize = 3;
/// A run ends at the next letter of another script after this many bytes.
const LONG_RUN: usize = 256;

/// What a character comes to when it is folded.
#[derive(Clone, Copy)]
pub enum Class {
    /// It is a letter or digit of ASCII, or the start of an escape.
    Ascii,
    /// Any other character of ASCII.
    Gap,
    /// It passes for this one.
    Letter(u8),
    /// It comes to several letters, or shows nothing.
    Disguise,
    /// An accent, or a vowel sign.
    Mark,
    /// Folding leaves it as it is.
    Foreign,
    /// It folds to something else that no rule knows.
    Variant,
}

/// Characters outside ASCII, with the gaps between them, up to this place.
pub enum Run {
    /// No folding would turn any of it into a word that a rule knows.
    Foreign(usize),
    Disguised(usize),
}

/// From a table that is filled in a block of 256 characters at a time.
#[inline]
pub fn class(c: char) -> Class {
    static BLOCKS: [OnceLock<Box<[Class; 256]>>; 0x200] = [const { OnceLock::new() }; 0x200];
    let Some(block) = BLOCKS.get(c as usize >> 8) else {
        return if is_invisible(c) {
            Class::Disguise
        } else {
            Class::Variant
        };
    };
    let of_low_byte = |low: usize| {
        char::from_u32(u32::from(c) & !0xff | low as u32).map_or(Class::Foreign, classify)
    };
    block.get_or_init(|| Box::new(std::array::from_fn(of_low_byte)))[c as usize & 0xff]
}

fn classify(c: char) -> Class {
    let matters = |plain: u8| plain.is_ascii_alphanumeric() || b"%&\\<>".contains(&plain);
    let mut folded = String::new();
    fold_slowly(c, &mut folded);
    match *folded.as_bytes() {
        [plain] if c.is_ascii() && matters(plain) => Class::Ascii,
        _ if is_invisible(c) => Class::Disguise,
        _ if c.is_ascii() => Class::Gap,
        [] => Class::Mark,
        [plain] if matters(plain) => Class::Letter(plain),
        [plain, ..] if matters(plain) => Class::Disguise,
        _ if folded.chars().eq([c]) => Class::Foreign,
        _ => Class::Variant,
    }
}

pub fn run_at(text: &str, start: usize) -> Run {
    let follows_letter = text[..start].ends_with(|c: char| c.is_ascii_alphabetic());
    let mut has_foreign = false;
    let mut is_disguised = false;
    // Letters that pass for Latin ones, since the last that does not.
    let mut latin = 0;
    let mut end = text.len();
    for (at, c) in text[start..].char_indices() {
        match class(c) {
            Class::Foreign | Class::Variant if at > LONG_RUN => {
                latin = 0;
                end = start + at;
                break;
            }
            Class::Foreign | Class::Variant => {
                has_foreign = true;
                latin = 0;
            }
            Class::Letter(_) => {
                latin += 1;
                is_disguised |= latin > LONGEST_COINCIDENCE || (at == 0 && follows_letter);
            }
            Class::Gap => is_disguised |= !has_foreign && latin >= SHORTEST_WORD,
            Class::Mark => is_disguised |= at == 0 && follows_letter,
            Class::Disguise => is_disguised = true,
            Class::Ascii => {
                end = start + at;
                is_disguised |= latin > 0 && !text[..end].ends_with(|c: char| c.is_ascii());
                break;
            }
        }
    }
    if is_disguised || !has_foreign || latin >= SHORTEST_WORD {
        Run::Disguised(end)
    } else {
        Run::Foreign(end)
    }
}

/// Tag characters and variation selectors each carry an ASCII character that no screen shows.
pub fn smuggled(c: char) -> Option<char> {
    match c {
        '\u{e0020}'..='\u{e007e}' => char::from_u32(c as u32 - 0xe0000),
        '\u{e0110}'..='\u{e016e}' => char::from_u32(c as u32 - 0xe0100 + 16),
        _ => None,
    }
}

pub fn is_invisible(c: char) -> bool {
    (c.is_control() && !c.is_whitespace())
        || matches!(c,
            '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}' | '\u{180b}'..='\u{180f}'
            | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{3164}'
            | '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{ffa0}' | '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e0fff}')
}

/// Cyrillic, Greek and small capitals, with the Latin letter that each passes for.
const LOOK_ALIKES: [(&str, &str); 3] = [
    (
        "аеорсухіјѕԁһԛԝӏпгАВЕКМНОРСТУХІЈЅ",
        "aeopcyxijsdhqwlnrABEKMHOPCTYXIJS",
    ),
    ("αεικνορτυχηΑΒΕΖΗΙΚΜΝΟΡΤΥΧ", "aeikvoptuxnABEZHIKMNOPTYX"),
    (
        "ᴀʙᴄᴅᴇꜰɢʜɪᴊᴋʟᴍɴᴏᴘʀꜱᴛᴜᴠᴡʏᴢıɡɑօս",
        "abcdefghijklmnoprstuvwyzigaou",
    ),
];

fn look_alike(c: char) -> Option<char> {
    match c {
        '\u{1f150}'..='\u{1f189}' => char::from_u32('a' as u32 + (c as u32 - 0x1f150) % 32),
        '\u{1f1e6}'..='\u{1f1ff}' => char::from_u32('a' as u32 + c as u32 - 0x1f1e6),
        '\u{131}'..='\u{585}' | '\u{1d00}'..='\u{1d22}' | '\u{a730}' | '\u{a731}' => {
            let mut pairs = LOOK_ALIKES
                .iter()
                .flat_map(|(odd, latin)| odd.chars().zip(latin.chars()));
            pairs.find(|&(odd, _)| odd == c).map(|(_, latin)| latin)
        }
        _ => None,
    }
}

#[inline]
pub fn fold(c: char, plain: &mut String) {
    match class(c) {
        Class::Letter(letter) => plain.push(letter.into()),
        Class::Ascii | Class::Gap | Class::Foreign => plain.push(c),
        Class::Mark => {}
        Class::Disguise | Class::Variant => fold_slowly(c, plain),
    }
}

fn fold_slowly(c: char, plain: &mut String) {
    if let Some(carried) = smuggled(c) {
        plain.push(carried);
    } else if !is_invisible(c) {
        decompose_compatible(c, |part| {
            if !is_combining_mark(part) {
                plain.push(look_alike(part).unwrap_or(part));
            }
        });
    }
}
