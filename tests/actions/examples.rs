//! The examples, exactly as a user runs them.

use std::path::Path;

use crate::common::{Fixture, NEMOGATE, Running, SYSTEM_PATH, text};

fn run_and_approve(example: &str, subject: &str) -> String {
    let fixture = Fixture::new();
    let mut script = fixture.program(format!(
        "{}/examples/{example}/run.sh",
        env!("CARGO_MANIFEST_DIR")
    ));
    script.env(
        "PATH",
        format!(
            "{}:{SYSTEM_PATH}",
            text(Path::new(NEMOGATE).parent().unwrap())
        ),
    );
    let running = Running::spawn(&mut script);
    fixture.nemogate(&["approve", &fixture.asked(subject)]).ok();
    running.finish().ok()
}

#[test]
fn failed_build_example_has_its_three_outcomes() {
    let said = run_and_approve("failed-build", "retry-build job=42");
    let outcomes: Vec<_> = said
        .lines()
        .filter_map(|line| line.strip_prefix("\"outcome\":"))
        .collect();
    assert_eq!(
        outcomes,
        ["\"succeeded\"", "\"succeeded\"", "\"refused\""],
        "{said}"
    );
    assert!(
        said.contains("mirror timed out")
            && said.ends_with("queued: 42\nstill there: the output of job 17"),
        "{said}"
    );
}

#[test]
fn push_example_hands_a_branch_to_a_repository_out_of_reach() {
    let said = run_and_approve("push-branch", "push branch=agent/fix-greeting");
    assert!(
        said.starts_with("a plain push fails") && said.ends_with("on the remote: Fix the greeting"),
        "{said}"
    );
}
