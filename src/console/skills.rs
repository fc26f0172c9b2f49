//! The skill stores: what waits for a person, what is active, and where each version came from.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Panel;
use crate::digest::Digest;
use crate::skills::Store;
use crate::skills::ledger::{Ruling, Status};
use crate::skills::listing::{self, Row};
use crate::skills::rulings::{Choice, Terms};
use crate::state::{Name, State};
use crate::text;

const MOST_LISTED: usize = 200;

/// The last view, with the stores' lengths at the time.
#[derive(Default)]
pub struct Skills(Option<(Vec<[u64; 2]>, Value)>);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Asked {
    Search(String),
    /// Shows a version, after carrying out the ruling if there is one.
    Version {
        store: Name,
        name: String,
        version: usize,
        digest: Option<Digest>,
        ruling: Option<Ruling>,
    },
}

impl Panel for Skills {
    fn name(&self) -> &'static str {
        "skills"
    }

    fn script(&self) -> &'static str {
        include_str!("page/skills.js")
    }

    fn view(&mut self, state: &State) -> Result<Value> {
        let stores = Store::all(state)?;
        let lengths = stores
            .iter()
            .map(Store::lengths)
            .collect::<Result<Vec<_>>>()?;
        if let Some((_, view)) = self.0.as_ref().filter(|(then, _)| *then == lengths) {
            return Ok(view.clone());
        }
        let mut rows = listing::rows(&stores, false)?;
        rows.sort_by(|one, other| {
            (other.status == Status::Held, &other.time)
                .cmp(&(one.status == Status::Held, &one.time))
        });
        let held = rows.iter().filter(|row| row.status == Status::Held).count();
        let view = json!({ "held": held, "total": rows.len(), "rows": listed(&rows) });
        Ok(self.0.insert((lengths, view)).1.clone())
    }

    fn act(&mut self, state: &State, request: Value) -> Result<Value> {
        match serde_json::from_value(request)? {
            Asked::Search(task) => Ok(listed(&listing::search(&Store::all(state)?, &task)?)),
            Asked::Version {
                store,
                name,
                version,
                digest,
                ruling,
            } => {
                let (store, choice) = (
                    Store::named(state, store.as_str()),
                    Choice {
                        name,
                        version: Some(version),
                        repository: None,
                    },
                );
                ruling
                    .map(|ruling| {
                        store.rule(
                            ruling,
                            &choice,
                            Terms {
                                digest,
                                force: false,
                            },
                        )
                    })
                    .transpose()?;
                let (details, mut versions) = (store.details(&choice)?, store.rows(true)?);
                versions.retain(|row| row.name == choice.name);
                versions.reverse();
                let (facts, diff) = (details.facts(), &details.diff);
                Ok(
                    json!({ "row": brief(&details.row), "facts": facts, "diff": diff, "versions": listed(&versions) }),
                )
            }
        }
    }
}

fn listed(rows: &[Row]) -> Value {
    rows.iter().take(MOST_LISTED).map(brief).collect()
}

fn brief(row: &Row) -> Value {
    let Row {
        store,
        name,
        version,
        digest,
        status,
        provenance,
        activations,
        ..
    } = row;
    json!({
        "id": { "store": store, "name": name, "version": version, "digest": digest },
        "label": text::line(&row.label()), "gist": text::line(&row.gist()),
        "status": status, "provenance": provenance, "activations": activations,
        "shared": row.repository.is_none(), "belongs_to": text::line(&row.belongs_to()),
    })
}
