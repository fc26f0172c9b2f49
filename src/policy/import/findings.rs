//! Each way in which the profile differs from the original, and what the user has accepted.

use std::fmt::Display;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// It would allow more than the original, until this field is accepted.
    Held(String),
    /// It has no equivalent.
    Dropped,
    Accepted,
    /// It needs no decision.
    Noted,
}

#[derive(Debug)]
pub struct Finding {
    pub outcome: Outcome,
    pub place: String,
    pub detail: String,
}

pub struct Findings<'a> {
    /// Each is `FIELD`, or `FIELD:RULE`.
    accepted: &'a [String],
    pub list: Vec<Finding>,
}

/// A part of the original, and the name that `--accept FIELD:RULE` knows it by.
pub struct Place<'a> {
    pub rule: &'a str,
    pub name: String,
}

impl<'a> Place<'a> {
    pub fn of(rule: &'a str) -> Self {
        Self {
            rule,
            name: rule.into(),
        }
    }

    pub fn part(&self, part: impl Display) -> Self {
        Self {
            rule: self.rule,
            name: format!("{}, {part}", self.name),
        }
    }
}

impl<'a> Findings<'a> {
    pub fn new(accepted: &'a [String]) -> Self {
        Self {
            accepted,
            list: Vec::new(),
        }
    }

    /// Lists a field that cannot be enforced, and tells whether what it limits may be kept.
    #[must_use]
    pub fn accepts(&mut self, place: &Place, field: &str, effect: impl Display) -> bool {
        let names_it =
            |given: &String| given == field || given.split_once(':') == Some((field, place.rule));
        let is_accepted = self.accepted.iter().any(names_it);
        let outcome = if is_accepted {
            Outcome::Accepted
        } else {
            Outcome::Held(field.into())
        };
        self.add(outcome, place, format_args!("`{field}` {effect}"));
        is_accepted
    }

    #[must_use]
    pub fn accepts_unknown<'f>(
        &mut self,
        place: &Place,
        fields: impl IntoIterator<Item = &'f String>,
    ) -> bool {
        fields.into_iter().fold(true, |all, field| {
            all & self.accepts(place, field, "is not checked by nemogate")
        })
    }

    pub fn drop(&mut self, place: &Place, why: impl Display) {
        self.add(Outcome::Dropped, place, why);
    }

    pub fn note(&mut self, place: &Place, what: impl Display) {
        self.add(Outcome::Noted, place, what);
    }

    fn add(&mut self, outcome: Outcome, place: &Place, detail: impl Display) {
        self.list.push(Finding {
            outcome,
            place: place.name.clone(),
            detail: detail.to_string(),
        });
    }
}
