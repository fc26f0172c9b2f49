//! One effect, however often it is asked for and whenever nemogate is killed.

use std::collections::BTreeSet;
use std::fs;

use crate::common::{read, wait_until, write};
use crate::operator::word;
use crate::publisher::{NAME, Publisher, parsed};

const KEYED: [&str; 4] = ["publish", "file=a", "--idempotency-key", "k"];

#[test]
fn same_request_twice_gives_one_effect_and_the_same_receipt_even_in_another_run() {
    let publisher = Publisher::new("");
    let sandbox = publisher.start();
    let first = publisher.execute(&publisher.approved(&KEYED), "succeeded", "");
    assert_eq!(
        publisher.execute(&publisher.propose("allow", &KEYED), "succeeded", ""),
        first
    );
    sandbox.finish();
    let _sandbox = publisher.start();
    assert_eq!(
        publisher.execute(&publisher.propose("allow", &KEYED), "succeeded", ""),
        first
    );
    assert_eq!(publisher.effects(), ["a"]);
}

#[test]
fn idempotency_key_reused_for_another_action_is_refused() {
    let (publisher, other) = (
        Publisher::new("decision = 'allow'"),
        ["publish", "file=b", "--idempotency-key", "k"],
    );
    let (_sandbox, _rival) = (publisher.start(), publisher.start_as("rival", &[]));
    let rivals = word(
        &parsed(&publisher.agent_in("rival", &[&["propose"], &other[..]].concat())),
        "id",
    );
    let id = publisher.propose("allow", &KEYED);
    publisher.execute(
        &publisher.propose("deny", &other),
        "refused",
        "idempotency key",
    );
    publisher.execute(&id, "succeeded", "");
    publisher.execute(
        &publisher.propose("deny", &other),
        "refused",
        "idempotency key",
    );
    assert_eq!(
        parsed(&publisher.agent_in("rival", &["execute", &rivals]))["outcome"],
        "refused"
    );
    write(publisher.host.workspace.join("dist/a"), "rebuilt");
    publisher.execute(
        &publisher.propose("deny", &KEYED),
        "refused",
        "other inputs",
    );
    assert_eq!(publisher.effects(), ["a"]);
}

#[test]
fn of_fifty_racing_executions_exactly_one_acts() {
    let publisher = Publisher::new("");
    let _sandbox = publisher.start();
    let id = publisher.approved(&["publish", "file=a"]);
    let race = format!(
        "for n in $(seq 50); do nemogate agent execute {id} >/tmp/r$n & done; wait; cat /tmp/r*"
    );
    let receipts = publisher.host.inside(NAME, &race).ok();
    assert_eq!(
        (
            receipts.lines().count(),
            receipts.lines().collect::<BTreeSet<_>>().len()
        ),
        (50, 1)
    );
    assert_eq!(publisher.effects(), ["a"]);
}

#[test]
fn runs_that_race_for_one_key_act_once() {
    let publisher = Publisher::new("decision = 'allow'");
    let names = ["r1", "r2", "r3", "r4"];
    let _sandboxes = names.map(|name| publisher.start_as(name, &[]));
    let ids = names.map(|name| {
        word(
            &publisher
                .agent_in(name, &[&["propose"], &KEYED[..]].concat())
                .json(),
            "id",
        )
    });
    let racing = names.iter().zip(ids).map(|(name, id)| {
        publisher
            .host
            .begin_inside(name, &format!("nemogate agent execute {id}"))
    });
    let receipts: BTreeSet<_> = racing
        .collect::<Vec<_>>()
        .into_iter()
        .map(|racer| racer.finish().ok())
        .collect();
    assert_eq!(
        (receipts.len(), publisher.effects()),
        (1, vec!["a".to_owned()])
    );
}

/// Each command stops, where the test can see it, for as long as `stop` names it.
const STOPPABLE: &str = r#"
[[actions]]
name = "publish"
params.file = "a"
evidence = ["sh", "RELEASES/stop.sh", "evidence"]
run = ["sh", "-c", "sh RELEASES/stop.sh before; echo a >>RELEASES/effects; sh RELEASES/stop.sh after"]
verify = ["sh", "-c", "sh RELEASES/stop.sh verify; ! grep -qx compensate RELEASES/stop"]
compensate = ["sh", "RELEASES/stop.sh", "compensate"]
write = ["RELEASES"]
"#;

fn stoppable() -> Publisher {
    let publisher = Publisher::with_catalog(STOPPABLE);
    // A lock needs no write access, and is freed when its holder dies.
    let script = r#"cd "${0%/*}"; grep -qx "$1" stop || exit 0; exec <stop; flock 0; for n in $(seq 1200); do grep -qx "$1" stop || exit 0; sleep 0.05; done"#;
    write(publisher.releases.join("stop.sh"), script);
    write(publisher.releases.join("stop"), "");
    publisher
}

fn is_stopped(publisher: &Publisher) -> bool {
    fs::File::open(publisher.releases.join("stop"))
        .unwrap()
        .try_lock()
        .is_err()
}

#[test]
fn sigkill_at_each_step_causes_no_second_effect_and_loses_no_receipt() {
    for (step, effects, outcome) in [
        ("approved", 1, "succeeded"),
        ("evidence", 1, "succeeded"),
        ("before", 0, "failed"),
        ("after", 1, "failed"),
        ("verify", 1, "failed"),
        ("compensate", 1, "failed"),
        ("receipt", 1, "succeeded"),
    ] {
        let publisher = stoppable();
        let (mut sandbox, id) = (publisher.start(), publisher.approved(&KEYED));
        write(publisher.releases.join("stop"), step);
        let written = (step == "receipt").then(|| publisher.execute(&id, "succeeded", ""));
        let _executing = (!matches!(step, "approved" | "receipt")).then(|| {
            let executing = publisher
                .host
                .begin_inside(NAME, &format!("nemogate agent execute {id}"));
            wait_until(step, || is_stopped(&publisher));
            executing
        });
        sandbox.child().kill().unwrap();
        sandbox.finish();
        wait_until("the action dies with its supervisor", || {
            !is_stopped(&publisher)
        });
        write(publisher.releases.join("stop"), "");

        let _again = publisher.start();
        publisher.execute(&id, "refused", "no proposal");
        let had_begun = !matches!(step, "approved" | "evidence");
        let id = if had_begun {
            publisher.propose("allow", &KEYED)
        } else {
            publisher.approved(&KEYED)
        };
        let receipt = publisher.execute(&id, outcome, "");
        assert!(written.is_none_or(|written| written == receipt), "{step}");
        assert_eq!(
            receipt["effect"] == "unknown",
            outcome == "failed",
            "{step}"
        );
        assert_eq!(publisher.effects().len(), effects, "{step}");
        publisher.host.nemogate(&["log", "verify"]).ok();
    }
}

#[test]
fn sigkill_at_any_moment_acts_at_most_once() {
    let publisher = Publisher::new("decision = 'allow'");
    let mut random = fastrand::Rng::with_seed(6);
    for round in 0..12 {
        let (key, before) = (format!("k{round}"), publisher.effects().len());
        let (request, mut sandbox) = (
            ["publish", "file=a", "--idempotency-key", &key],
            publisher.start(),
        );
        let id = publisher.propose("allow", &request);
        let _executing = publisher
            .host
            .begin_inside(NAME, &format!("nemogate agent execute {id}"));
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..200)));
        sandbox.child().kill().unwrap();
        sandbox.finish();
        let sandbox = publisher.start();
        let receipt = publisher.agent(&["execute", &publisher.propose("allow", &request)]);
        let acted = publisher.effects().len() - before;
        assert!(
            acted == 1 || (acted == 0 && receipt["effect"] == "unknown"),
            "{acted} effects: {receipt}"
        );
        sandbox.finish();
    }
    publisher.host.nemogate(&["log", "verify"]).ok();
}

#[test]
fn action_that_has_begun_is_finished_although_its_agent_exits() {
    let publisher = stoppable();
    let (mut sandbox, id) = (publisher.start(), publisher.approved(&KEYED));
    write(publisher.releases.join("stop"), "before");
    let executing = publisher
        .host
        .begin_inside(NAME, &format!("nemogate agent execute {id}"));
    wait_until("it has begun", || is_stopped(&publisher));
    drop(sandbox.child().stdin.take());
    executing.finish();
    write(publisher.releases.join("stop"), "");
    sandbox.finish().ok();
    assert_eq!(
        publisher.host.records(NAME, "receipt")[0]["outcome"],
        "succeeded"
    );
    assert_eq!(read(publisher.releases.join("effects")), "a\n");
}

#[test]
fn a_damaged_record_of_a_key_never_lets_the_effect_happen_again() {
    let publisher = Publisher::new("decision = 'allow'");
    let _sandbox = publisher.start();
    publisher.execute(&publisher.propose("allow", &KEYED), "succeeded", "");
    publisher
        .host
        .host_sh("truncate -s 0 ~/.local/state/nemogate/actions/keys/*/*.json");
    publisher.agent_in(NAME, &[&["propose"], &KEYED[..]].concat());
    publisher.host.nemogate(&["doctor"]).refused("damaged");
    publisher.host.nemogate(&["doctor", "--fix"]).ok();
    let id = publisher.propose("deny", &KEYED);
    publisher.execute(&id, "refused", "a damaged record");
    assert_eq!(publisher.effects(), ["a"]);
}

#[test]
fn receipts_outlast_pruning_a_damaged_neighbour_and_the_signing_key() {
    let publisher = Publisher::new("decision = 'allow'");
    let mut ids = Vec::new();
    for file in ["file=a", "file=b"] {
        let sandbox = publisher.start();
        ids.push(publisher.propose("allow", &["publish", file]));
        publisher.execute(&ids[ids.len() - 1], "succeeded", "");
        sandbox.finish();
    }
    publisher
        .host
        .host_sh("touch -d '1 year ago' ~/.local/state/nemogate/runs/*");
    for _ in 0..4 {
        publisher.host.sh(&[], "true").ok();
    }
    publisher.host.nemogate(&["doctor", "--prune"]).ok();
    let list = || publisher.host.nemogate(&["receipt", "list"]).ok();
    assert!(ids.iter().all(|id| list().contains(id)));

    publisher.host.host_sh(
        r#"cd ~/.local/state/nemogate/runs; sed -i '/"kind":"receipt"/s/^/junk/' $(ls | head -n 1)"#,
    );
    assert!(!list().contains(&ids[0]) && list().contains(&ids[1]));

    let key = publisher.host.nemogate(&["log", "key"]).ok();
    let exported = publisher
        .host
        .nemogate(&["receipt", "export", &ids[1]])
        .ok();
    let file = crate::common::text(&write(publisher.host.outside.join("receipt"), exported));
    write(publisher.host.state().join("signing.key"), "");
    assert!(list().contains("succeeded (unchecked)"));
    let verify = |flags: &[&str]| {
        publisher
            .host
            .nemogate(&[&["receipt", "verify", &file], flags].concat())
    };
    verify(&[]).refused("cannot be checked");
    verify(&["--key", &key]).ok();
}
