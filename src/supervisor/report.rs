//! What comes of a run's denials when it ends: the summary, `--fail-on-block` and `--report`.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::json;

use super::record::Ended;
use super::{Outcome, Run, Service};
use crate::gate::{Denials, Gate};
use crate::plan::view::refuse_planted_links;
use crate::resolve::resolve;
use crate::staging::Tree;
use crate::{exit, text};

const FORMAT_VERSION: u32 = 1;

/// The last service, so that it sees the denials of all the others.
pub struct Report {
    /// `None` under `--unsandboxed`.
    gate: Option<Arc<Gate>>,
    file: Option<Destination>,
}

enum Destination {
    Open(File),
    /// Where the sandbox can write, the file is replaced, whatever has been left under its name.
    Named(Tree, PathBuf),
}

impl Report {
    pub fn start(run: &Run, gate: Option<Arc<Gate>>) -> Result<Self> {
        let open = |path: &Path| {
            open(run, path)
                .with_context(|| format!("cannot write the report to {}", text::path(path)))
        };
        Ok(Self {
            gate,
            file: run.plan.request.report.as_deref().map(open).transpose()?,
        })
    }
}

fn open(run: &Run, path: &Path) -> Result<Destination> {
    let writable: Vec<_> = run
        .plan
        .lasting_folders()
        .into_iter()
        .filter_map(|(folder, writable)| writable.then_some(folder))
        .collect();
    let folder = resolve(path.parent().context("it is not a file")?)?;
    refuse_planted_links(&folder, &writable)?;
    if writable
        .iter()
        .any(|granted| folder.real.starts_with(granted))
    {
        return Ok(Destination::Named(
            Tree::open(&folder.real)?,
            path.file_name().context("it is not a file")?.into(),
        ));
    }
    // `/dev/stderr` may be a file that others are writing too.
    let is_stream = path.starts_with("/dev") && !path.starts_with("/dev/shm");
    Ok(Destination::Open(
        File::options()
            .create(true)
            .write(true)
            .append(is_stream)
            .truncate(!is_stream)
            .open(path)?,
    ))
}

impl Service for Report {
    fn finish(&mut self, run: &Run, outcome: &mut Outcome) -> Result<()> {
        let denials = self
            .gate
            .as_ref()
            .map_or_else(Denials::default, |gate| gate.denials());
        outcome.summary.extend(denials.summary());
        let end = &mut outcome.end;
        let command_status = end.exit_code;
        if run.plan.request.fail_on_block
            && denials.total > 0
            && !matches!(end.ended, Ended::Failed | Ended::TimedOut)
        {
            end.exit_code = Some(exit::BLOCKED);
        }
        let report = json!({
            "v": FORMAT_VERSION,
            "run": run.log.run(),
            "name": run.log.run().name,
            "governed": self.gate.is_some(),
            "ended": end.ended,
            "exit_code": end.exit_code,
            "command_exit_code": command_status,
            "tainted": self.gate.as_ref().filter(|_| self.file.is_some()).and_then(|gate| gate.taint()),
            "denials": denials.total,
            "blocked": denials.blocked,
        });
        if let Some(Err(error)) = self.file.take().map(|file| file.write(&report)) {
            outcome
                .summary
                .push(format!("cannot write the report: {error:#}"));
            end.exit_code = Some(exit::REFUSED);
        }
        self.gate.as_ref().map_or(Ok(()), |gate| gate.finish())
    }
}

impl Destination {
    fn write(self, report: &serde_json::Value) -> Result<()> {
        let report = format!(
            "{}\n",
            text::safe_json(&serde_json::to_string_pretty(report)?)
        );
        match self {
            Self::Open(mut file) => Ok(file.write_all(report.as_bytes())?),
            Self::Named(folder, name) => folder.put_file(&name, 0o644, report.as_bytes()).map(drop),
        }
    }
}
