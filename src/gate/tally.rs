//! Counts denials, for the summary at the end of a run and to keep a flood of them off the disk.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Map;

use super::Question;
use crate::policy::{Decision, Remedy, RuleName};
use crate::text;

/// Each rule has its own allowance, so that a flood under one hides nothing under another.
const SUBJECTS_PER_RULE: usize = 500;
const RECORDS_PER_RULE: u64 = 1000;
const SHOWN: usize = 20;

#[derive(Clone, Debug, Serialize)]
pub struct Blocked {
    /// Without its details, which differ among those that are counted together.
    #[serde(flatten)]
    pub question: Question,
    #[serde(flatten)]
    pub decision: Decision,
    pub count: u64,
    #[serde(skip)]
    order: u64,
}

#[derive(Default)]
struct UnderRule {
    total: u64,
    subjects: BTreeMap<String, Blocked>,
}

#[derive(Default)]
pub(super) struct Tally {
    total: u64,
    rules: BTreeMap<RuleName, UnderRule>,
}

impl Tally {
    /// Counts a denial. Gives `None` if it gets no record, 1 if it gets one of its own, and in a
    /// flood the rule's total, each time that has doubled.
    pub fn count(&mut self, question: &Question, decision: &Decision) -> Option<u64> {
        self.total += 1;
        let rule = self.rules.entry(decision.rule.clone()).or_default();
        rule.total += 1;
        if let Some(blocked) = rule.subjects.get_mut(&question.subject) {
            blocked.count += 1;
        } else if rule.subjects.len() < SUBJECTS_PER_RULE {
            let bare = Question {
                details: Map::new(),
                unlogged: Map::new(),
                ..question.clone()
            };
            let blocked = Blocked {
                question: bare,
                decision: decision.clone(),
                count: 1,
                order: self.total,
            };
            rule.subjects.insert(question.subject.clone(), blocked);
            return Some(1);
        }
        if rule.total <= RECORDS_PER_RULE {
            Some(1)
        } else {
            Some(rule.total).filter(|total| total.is_power_of_two())
        }
    }

    pub fn denials(&self) -> Denials {
        let mut blocked: Vec<_> = self
            .rules
            .values()
            .flat_map(|rule| rule.subjects.values())
            .cloned()
            .collect();
        let unlisted = self.total - blocked.iter().map(|blocked| blocked.count).sum::<u64>();
        // The denial of the connection that follows a lookup says more.
        let is_lookup = |blocked: &Blocked| blocked.decision.rule == RuleName::NetworkLookup;
        let dialled: Vec<_> = blocked
            .iter()
            .filter(|b| !is_lookup(b))
            .filter_map(|b| b.question.host.clone())
            .collect();
        blocked.retain(|blocked| {
            !is_lookup(blocked)
                || blocked
                    .question
                    .host
                    .as_ref()
                    .is_none_or(|host| !dialled.contains(host))
        });
        blocked.sort_by_key(|blocked| blocked.order);
        Denials {
            total: unlisted + blocked.iter().map(|blocked| blocked.count).sum::<u64>(),
            blocked,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Denials {
    /// Includes those that are too many to list.
    pub total: u64,
    pub blocked: Vec<Blocked>,
}

impl Denials {
    /// What the operator is told when the run ends: nothing, if nothing was denied.
    pub fn summary(&self) -> Option<String> {
        let shown = &self.blocked[..self.blocked.len().min(SHOWN)];
        let (mut lines, mut flags) = (Vec::new(), Vec::new());
        for Blocked {
            question,
            decision,
            count,
            ..
        } in shown
        {
            let times = if *count > 1 {
                format!(", {count} times")
            } else {
                String::new()
            };
            lines.push(format!(
                "blocked {}{times} ({})",
                text::line(&question.subject),
                text::line(&decision.reason)
            ));
            let Some(remedy) = &decision.remedy else {
                continue;
            };
            let shown = text::line(&remedy.to_string()).into_owned();
            match remedy {
                Remedy::Step(_) => lines.push(format!("  to allow it: {shown}")),
                _ if flags.contains(&shown) => {}
                Remedy::AllowHost(_) | Remedy::Flag(_) => flags.push(shown),
            }
        }
        let more = self.total - shown.iter().map(|blocked| blocked.count).sum::<u64>();
        lines.extend((more > 0).then(|| format!("and {more} more, which `nemogate log` shows")));
        lines.extend(
            (!flags.is_empty()).then(|| format!("to allow next time: {}", flags.join(" "))),
        );
        (!lines.is_empty()).then(|| lines.join("\n  "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gate::Layer;

    #[test]
    fn a_flood_gets_few_records_and_hides_no_other_rule() {
        let mut tally = Tally::default();
        let mut count = |subject: String, rule| {
            tally.count(
                &Question::new(Layer::Network, subject),
                &Decision::deny(rule, ""),
            )
        };
        let records = (0..200_000)
            .filter_map(|n| count(format!("host {n}"), RuleName::NetworkUnlisted))
            .count();
        assert_eq!(records, 1008);
        assert_eq!(count("secret".into(), RuleName::RailsSecret), Some(1));
        assert_eq!(tally.denials().total, 200_001);
        assert!(tally.denials().summary().unwrap().lines().count() < 25);
    }
}
