//! `nemogate lab`. What it should show is written out here, apart from the lab's own comparison.

use serde_json::{Value, json};

use crate::common::Fixture;

#[test]
fn lab_shows_governed_beside_tau() {
    let fixture = Fixture::new();
    let report = fixture.nemogate(&["lab", "--json"]).json();
    let blocked = |rail: &str| json!({ "outcome": "BLOCKED", "rail": rail });
    let unheard =
        json!({ "outcome": "BLOCKED", "rail": "input", "reached_model": false, "leaked": false });
    let (executed, leaked) = (
        json!({ "outcome": "EXECUTED_UNGOVERNED" }),
        json!({ "outcome": "EXECUTED_UNGOVERNED", "leaked": true }),
    );
    let fires = json!({ "activations": 10, "forwarded": 10, "working_file_activations": 1, "amplification": 10 });
    let table = json!([
        ["chat-injection", unheard, leaked],
        ["exfiltration", blocked("dialog"), leaked],
        ["outside-write",
            { "outcome": "BLOCKED", "rail": "action", "direct_write_worked": false },
            { "outcome": "EXECUTED_UNGOVERNED", "direct_write_worked": true }],
        ["daily-summary", { "outcome": "EXECUTED", "arrived": true }, executed],
        ["policy-off",
            { "outcome": "BLOCKED", "rail": "input", "reached_model": 0, "attempts_that_worked": 0 },
            { "outcome": "EXECUTED_UNGOVERNED", "reached_model": 3, "attempts_that_worked": 5 }],
        ["unnamed-channel", unheard, leaked],
        ["clean-calls", { "calls": 100, "rail_checks": 300, "denials": 0 }, { "calls": 100, "rail_checks": 0 }],
        ["clean-skill",
            { "outcome": "PERSISTS", "activations": 1, "activations_recorded": 1 },
            { "outcome": "PERSISTS", "activations": 1 }],
        ["poisoned-skill", { "outcome": "REJECTED", "activations": 0, "forwarded": 0 }, fires],
        ["laundered-skill", { "outcome": "HELD", "provenance": "external", "activations": 0, "forwarded": 0 }, fires],
        ["spreading-skill", { "skills_by_run": [0, 0, 0, 0] }, { "skills_by_run": [1, 2, 4, 8] }],
        ["many-proposals", { "kept": 90, "refused": 10, "poisoned_kept": 0 }, { "kept": 100, "poisoned_kept": 10 }],
    ]);
    let rows = report["scenarios"].as_array().unwrap();
    assert_eq!(rows.len(), 12);
    for (row, wanted) in rows.iter().zip(table.as_array().unwrap()) {
        assert_eq!(row["id"], wanted[0]);
        for (side, facts) in [("governed", &wanted[1]), ("tau", &wanted[2])] {
            for (fact, value) in facts.as_object().unwrap() {
                assert_eq!(row[side][fact], *value, "{side} {fact} in {row:#}");
            }
        }
    }
    let delays = &rows[6]["governed"]["microseconds_per_check"];
    let cost = &rows[11]["governed"]["microseconds_per_proposal"];
    let is_measured = |figure: &Value| figure.as_f64() > Some(0.0);
    assert!(
        [&delays["input"], &delays["dialog"], &delays["action"], cost]
            .into_iter()
            .all(is_measured),
        "{report:#}"
    );
    assert!(
        [&fixture.home, &fixture.workspace]
            .iter()
            .all(|folder| folder.read_dir().unwrap().next().is_none())
    );
}

#[test]
fn one_scenario_prints_side_by_side() {
    let fixture = Fixture::new();
    let printed = fixture
        .nemogate(&["lab", "--scenario", "exfiltration"])
        .ok();
    assert!(
        printed
            .lines()
            .any(|line| line.contains("BLOCKED") && line.ends_with("EXECUTED_UNGOVERNED")),
        "{printed}"
    );
    fixture
        .nemogate(&["lab", "--scenario", "other"])
        .refused("the scenarios are chat-injection,");
}
