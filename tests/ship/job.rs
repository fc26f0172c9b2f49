//! The Kubernetes Job's own command line, run as its pod would run it.

use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::common::{self, Fixture, NEMOGATE, Ran, Running, SYSTEM_PATH};

/// The manifest's flags, with the digest filled in if `is_pinned`, and this script as the command.
fn job(fixture: &Fixture, is_pinned: bool, script: &str) -> Command {
    let manifest: Value = serde_saphyr::from_str(include_str!("../../deploy/job.yaml")).unwrap();
    let listed = fixture.nemogate(&["blueprint", "list"]).ok();
    let arguments = manifest["spec"]["template"]["spec"]["containers"][0]["args"]
        .as_array()
        .unwrap();
    let arguments =
        arguments[..arguments.len() - 1]
            .iter()
            .map(|argument| match argument.as_str().unwrap() {
                flag if is_pinned && flag.starts_with("--digest=") => {
                    format!("--digest={}", listed.rsplit(' ').next().unwrap())
                }
                other => other.into(),
            });
    let mut command = fixture.program(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/job.sh"));
    let path = format!(
        "{}:{SYSTEM_PATH}",
        Path::new(NEMOGATE).parent().unwrap().display()
    );
    command.args(arguments).arg(script).env("PATH", path);
    command
}

fn assert_streamed_the_whole_log(fixture: &Fixture, ran: &Ran) {
    assert_eq!(
        ran.stdout.trim(),
        fixture.nemogate(&["log", "--json"]).ok(),
        "{ran:#?}"
    );
    assert!(ran.stdout.lines().count() >= 2);
}

#[test]
fn a_job_streams_its_audit_log_and_the_command_cannot_write_there() {
    let fixture = Fixture::new();
    let ran = common::run(&mut job(
        &fixture,
        true,
        "echo forged; echo forged >/dev/stdout; exit 7",
    ));
    assert_eq!((ran.code, ran.stderr.as_str()), (7, "forged\nforged\n"));
    assert_streamed_the_whole_log(&fixture, &ran);
}

#[test]
fn a_job_with_another_digest_does_not_start() {
    let fixture = Fixture::new();
    common::run(&mut job(&fixture, false, "touch started")).refused("sha256:0000");
    assert!(!fixture.workspace.join("started").exists());
}

#[test]
fn a_job_that_is_told_to_stop_ends_its_command_and_its_log() {
    let fixture = Fixture::new();
    let mut running = Running::spawn(&mut job(&fixture, true, "touch started; exec sleep 60"));
    common::wait_until("the command runs", || {
        fixture.workspace.join("started").exists()
    });
    running.signal(Signal::SIGTERM);
    let ran = running.finish();
    assert_eq!(ran.code, 143, "{ran:#?}");
    assert_streamed_the_whole_log(&fixture, &ran);
}
