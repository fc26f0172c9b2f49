//! The content check of the memory rail, on one file that would persist as an instruction.

use anyhow::Result;

use super::detect::{Detector, strictest};
use super::input::NOTICE;
use super::letters::is_invisible;
use super::rules::Rules;
use super::secrets::Secrets;
use crate::policy::rails::Rail;
use crate::policy::{Decision, RuleName};

pub struct MemoryRail(Detector);

impl MemoryRail {
    pub fn new(rules: &Rules) -> Result<Self> {
        Detector::new(rules, Rail::Memory, Some(Secrets::new(rules, &[])?)).map(Self)
    }

    pub fn check(&self, text: &str) -> Decision {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let mut decision = Decision::allow(RuleName::RailsMemory, "no rule objects to it");
        if let Some(hidden) = hidden_character(text) {
            let reason = format!(
                "it holds the invisible character U+{:04X}",
                u32::from(hidden)
            );
            decision = Decision::deny(RuleName::RailsMemoryInvisible, reason);
        } else if text.contains(NOTICE) {
            decision = Decision::deny(
                RuleName::RailsMemoryNotice,
                "it holds a notice in place of withheld text",
            );
        }
        strictest(self.0.scan(text).into_iter())
            .into_iter()
            .fold(decision, Decision::tighten)
    }
}

/// Emoji and several scripts need a joiner or a selector, but never after a Latin letter or in a row.
fn hidden_character(text: &str) -> Option<char> {
    let before = std::iter::once(' ').chain(text.chars());
    let hides = |&(before, c): &(char, char)| match c {
        '\u{fe0e}' | '\u{fe0f}' => {
            before.is_ascii_alphabetic() || before == ' ' || is_invisible(before)
        }
        '\u{200c}' | '\u{200d}' => {
            before.is_ascii() || (is_invisible(before) && before != '\u{fe0f}')
        }
        _ => is_invisible(c),
    };
    before.zip(text.chars()).find(hides).map(|(_, c)| c)
}
