//! `status`.

use anyhow::{Context, Result};
use clap::Args;
use serde_json::Value;

use super::output::{print, print_json, print_table};
use crate::state::State;
use crate::supervisor::status::{self, Layer};
use crate::text;

const ENDED_RUNS_LISTED: usize = 20;

#[derive(Args)]
pub struct Status {
    /// A sandbox's name, or a run's id
    name: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// List every ended run, not only the latest
    #[arg(long)]
    all: bool,
}

impl Status {
    pub fn run(self, state: &State) -> Result<()> {
        let Some(name) = &self.name else {
            return self.list(state);
        };
        let run = state.find_run(name)?;
        let read = || {
            status::Status::of(state, &run)?.with_context(|| {
                format!("no sandbox is named {name:?}; `nemogate status` lists them")
            })
        };
        let mut status = read()?;
        if let Err(error) = status.observe(state, std::time::Duration::from_secs(3)) {
            // It may have ended just now.
            status = read()?;
            if status.is_running() {
                text::say(format_args!("its layers are not shown: {error:#}"));
            }
        }
        if self.json {
            print_json(&status)
        } else {
            show(state, &status)
        }
    }

    fn list(&self, state: &State) -> Result<()> {
        let mut all = status::Status::list(state)?;
        all.sort_by_key(|status| !status.is_running());
        if self.json {
            return print_json(&all);
        } else if all.is_empty() {
            return print("no sandboxes yet; `nemogate run -- CMD` starts one");
        }
        let mut room = if self.all {
            usize::MAX
        } else {
            ENDED_RUNS_LISTED
        };
        all.retain(|status| {
            let has_own_home = status.start.home.as_ref() == Some(&status.name);
            status.is_running()
                || has_own_home
                || room.checked_sub(1).map(|left| room = left).is_some()
        });
        let rows = all.iter().map(|status| {
            let workspace = status
                .start
                .workspace
                .as_ref()
                .map_or("-".into(), |workspace| workspace.path.to_string());
            [
                status.name.to_string(),
                status.status.into(),
                progress(status),
                to_the_second(&status.started_at),
                status.start.program.to_string(),
                workspace,
            ]
        });
        print_table(
            std::iter::once(
                ["NAME", "STATUS", "STATE", "STARTED", "PROGRAM", "WORKSPACE"].map(String::from),
            )
            .chain(rows),
        )
    }
}

fn to_the_second(time: &str) -> String {
    format!("{}Z", time.split('.').next().unwrap_or(time))
}

fn progress(status: &status::Status) -> String {
    match &status.end {
        Some(end) => end.to_string(),
        None if status.is_running() => "running".into(),
        None => "unknown: its log has no end".into(),
    }
}

fn show(state: &State, status: &status::Status) -> Result<()> {
    let start = &status.start;
    let mut rows = vec![
        ["name".to_owned(), status.name.to_string()],
        ["status".into(), status.status.into()],
        ["state".into(), progress(status)],
    ];
    let mut add =
        |name: &str, value: Option<String>| rows.extend(value.map(|value| [name.into(), value]));
    add(
        "reason",
        status.end.as_ref().and_then(|end| end.reason.clone()),
    );
    add("started", Some(to_the_second(&status.started_at)));
    add("ended", status.ended_at.as_deref().map(to_the_second));
    let words = status
        .observed
        .as_ref()
        .map_or(std::slice::from_ref(&start.program), |observed| {
            &observed.command
        });
    add(
        "command",
        Some(
            words
                .iter()
                .map(|word| text::shell_word(&word.0))
                .collect::<Vec<_>>()
                .join(" "),
        ),
    );
    add(
        "pid",
        status
            .observed
            .as_ref()
            .map(|observed| observed.pid.to_string()),
    );
    add(
        "workspace",
        start
            .workspace
            .as_ref()
            .map(|workspace| workspace.path.to_string()),
    );
    add(
        "home",
        start
            .home
            .as_ref()
            .map(|home| format!("{home} (persistent)")),
    );
    add("output", status.output.as_ref().map(ToString::to_string));
    add(
        "holding",
        crate::workspace::release::reminder(state, &status.name)?,
    );
    add("blueprint", Some(start.blueprint.to_string()));
    add(
        "profiles",
        Some(
            start
                .profiles
                .iter()
                .map(|profile| profile.name.to_string())
                .collect::<Vec<_>>()
                .join(", "),
        ),
    );
    add("plan", Some(start.plan_digest.to_string()));
    for (topic, value) in status
        .observed
        .iter()
        .flat_map(|observed| &observed.details)
    {
        add(topic, Some(plainly(value)).filter(|text| !text.is_empty()));
    }
    print_table(rows)?;
    status
        .observed
        .as_ref()
        .map_or(Ok(()), |observed| print_layers(&observed.layers))
}

pub fn plainly(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plainly).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

fn print_layers(layers: &[Layer]) -> Result<()> {
    print("\nlayers, as the kernel reports them")?;
    print_table(layers.iter().flat_map(|layer| {
        let notes = layer
            .notes
            .iter()
            .map(|note| [String::new(), String::new(), note.clone()]);
        std::iter::once([
            format!("  {}", layer.name),
            if layer.active { "on" } else { "OFF" }.into(),
            layer.detail.clone(),
        ])
        .chain(notes)
    }))
}
