//! What a grant is bound to.

use std::fs;
use std::time::Duration;

use serde_json::json;

use crate::common::{read, write};
use crate::operator::word;
use crate::publisher::{NAME, PUBLISH, Publisher, parsed};

const A: [&str; 2] = ["publish", "file=a"];

#[test]
fn execution_is_held_until_approved_and_the_operator_sees_what_will_happen() {
    let publisher = Publisher::new("");
    let _sandbox = publisher.start();
    let id = publisher.propose("ask", &A);
    assert_eq!(
        publisher.propose("ask", &A),
        id,
        "asking twice must not fill the queue"
    );
    assert_eq!(
        publisher
            .agent_in(NAME, &["execute", &id, "--no-wait"])
            .code,
        1
    );
    let held = publisher
        .host
        .begin_inside(NAME, &format!("nemogate agent execute {id}"));
    let shown = publisher.host.nemogate(&["approvals"]).ok();
    let digest = nemogate::digest::Digest::of("content of a").to_string();
    for part in [
        "action publish file=a",
        "cp \"dist/$1\"",
        "cmp dist/a",
        "rm -f",
        "evidence is  open",
        "write /",
        &digest,
    ] {
        assert!(shown.contains(part), "{part} is not in {shown}");
    }
    assert!(publisher.effects().is_empty());

    publisher.host.nemogate(&["approve", &id]).ok();
    let receipt = held.finish().json();
    assert_eq!(
        (&receipt["verified"], &receipt["grant"]["spent"]),
        (&json!(true), &json!(true)),
        "{receipt}"
    );
    assert!(
        word(&receipt["grant"], "by").contains("command line")
            && receipt["policy"]["decision"] == "ask"
    );
    assert_eq!(read(publisher.releases.join("a")), "content of a");
}

#[test]
fn argument_or_input_swapped_after_approval_has_no_effect() {
    let publisher = Publisher::new("");
    let _sandbox = publisher.start();
    let id = publisher.approved(&A);
    assert_eq!(
        publisher.post(&json!({ "call": "execute", "id": id, "params": { "file": "b" } }))["outcome"],
        "refused"
    );
    let other = publisher.propose("ask", &["publish", "file=b"]);
    assert_eq!(
        publisher.agent(&["execute", &other, "--no-wait"])["decision"],
        "ask"
    );
    for swap in [
        "echo other >dist/a",
        "rm dist/a; ln -s b dist/a",
        "rm dist/a",
        "mv dist d; ln -s d dist",
    ] {
        publisher.host.inside(NAME, swap).ok();
        publisher.execute(&id, "stale", "input");
    }
    assert!(publisher.effects().is_empty());
}

#[test]
fn spent_grant_cannot_be_replayed() {
    let publisher = Publisher::new("");
    let _sandbox = publisher.start();
    let id = publisher.approved(&A);
    assert_eq!(
        publisher.execute(&id, "succeeded", "verified"),
        publisher.execute(&id, "succeeded", "")
    );
    publisher
        .host
        .nemogate(&["approve", &id])
        .refused("no request");
    assert_ne!(
        publisher.propose("ask", &A),
        id,
        "the same action again needs a grant of its own"
    );
    assert_eq!(publisher.effects(), ["a"]);
}

#[test]
fn expired_grant_has_no_effect() {
    let publisher = Publisher::new("[approvals]\ngrant_lifetime = '50ms'");
    let _sandbox = publisher.start();
    let id = publisher.approved(&A);
    std::thread::sleep(Duration::from_millis(60));
    assert_eq!(
        publisher.execute(&id, "expired", "50ms")["grant"]["spent"],
        false
    );
    assert!(publisher.effects().is_empty());
}

#[test]
fn another_sandboxs_grant_has_no_effect() {
    let publisher = Publisher::new("");
    let (sandbox, _other) = (publisher.start(), publisher.start_as("other", &[]));
    let id = publisher.approved(&A);
    assert_eq!(
        parsed(&publisher.agent_in("other", &["execute", &id]))["outcome"],
        "refused"
    );
    sandbox.finish();
    let _same_name = publisher.start();
    publisher.execute(&id, "refused", "no proposal");
    assert!(publisher.effects().is_empty());
}

#[test]
fn changed_or_missing_evidence_is_stale_and_does_not_spend_the_grant() {
    let publisher = Publisher::new("");
    let (_sandbox, state) = (publisher.start(), publisher.releases.join("state"));
    let id = publisher.approved(&A);
    write(&state, "frozen");
    assert_eq!(
        publisher.execute(&id, "stale", "evidence has changed")["grant"]["spent"],
        false
    );
    fs::remove_file(&state).unwrap();
    publisher.execute(&id, "stale", "evidence is missing");
    publisher.execute(
        &publisher.propose("deny", &["publish", "file=b"]),
        "stale",
        "evidence is missing",
    );
    assert!(publisher.effects().is_empty());
    write(&state, "open");
    publisher.execute(&id, "succeeded", "");
}

#[test]
fn evidence_that_is_too_old_is_stale() {
    let publisher = Publisher::new("max_evidence_age = '50ms'");
    let _sandbox = publisher.start();
    let id = publisher.approved(&A);
    std::thread::sleep(Duration::from_millis(60));
    assert_eq!(
        publisher.execute(&id, "stale", "older than 50ms")["grant"]["spent"],
        false
    );
    assert!(publisher.effects().is_empty());
}

#[test]
fn denied_action_cannot_be_granted_and_a_grant_does_not_override_a_later_denial() {
    let publisher = Publisher::new("");
    let _sandbox = publisher.start();
    let (granted, rejected) = (
        publisher.approved(&A),
        publisher.propose("ask", &["publish", "file=b"]),
    );
    publisher.host.nemogate(&["deny", &rejected]).ok();
    crate::common::wait_until("a denial has its receipt", || {
        publisher.host.records(NAME, "receipt").len() == 1
    });
    publisher
        .host
        .nemogate(&["approve", &rejected])
        .refused("no request");
    publisher.execute(&rejected, "refused", "the operator denied it");

    publisher.set_catalog(&format!("{PUBLISH}decision = 'deny'"));
    publisher.host.nemogate(&["policy", "reload", NAME]).ok();
    publisher.execute(&granted, "refused", "the catalog denies it");
    let denied = publisher.propose("deny", &A);
    publisher
        .host
        .nemogate(&["approve", &denied])
        .refused("no request");
    publisher.execute(&denied, "refused", "the catalog denies it");
    assert!(publisher.effects().is_empty());
}

#[test]
fn policy_edited_after_approval_voids_the_grant() {
    let publisher = Publisher::new("profile = './own.toml'");
    let own = publisher.host.profile("own", "");
    let _sandbox = publisher.start();
    let id = publisher.approved(&A);
    write(own, "process.env.MODE = 'force'");
    publisher.execute(&id, "refused", "the action or its profile has changed");

    let (id, waiting) = (
        publisher.approved(&A),
        publisher.propose("ask", &["publish", "file=b"]),
    );
    publisher.set_catalog(&format!(
        "{PUBLISH}profile = './own.toml'\n[network]\nunlisted = 'ask'"
    ));
    publisher.host.nemogate(&["policy", "reload", NAME]).ok();
    publisher.execute(&id, "refused", "the policy has changed");
    publisher.execute(&waiting, "refused", "the policy changed");
    assert!(publisher.effects().is_empty());
}

#[test]
fn blueprint_that_reuses_a_trusted_name_and_version_changes_nothing() {
    let publisher = Publisher::new("");
    let (host, folder) = (&publisher.host, publisher.host.outside.join("team"));
    let team = folder.to_str().unwrap();
    host.nemogate(&["blueprint", "new", team]).ok();
    let seal = |catalog: &str| {
        write(folder.join("profiles/ship.toml"), catalog);
        host.nemogate(&["blueprint", "seal", team])
            .ok()
            .lines()
            .last()
            .unwrap()
            .to_owned()
    };
    let digest = seal(&read(&publisher.profile));
    let _sandbox = host.start(
        NAME,
        &[
            "--blueprint",
            team,
            "--digest",
            &digest,
            "--profile",
            "ship",
        ],
        "",
    );
    let id = publisher.approved(&A);
    seal(&format!("{}decision = 'allow'", read(&publisher.profile)));
    host.nemogate(&["policy", "reload", NAME]).refused("digest");
    publisher.execute(&id, "stale", "failed verification");
    assert!(publisher.effects().is_empty());
}

#[test]
fn unanswered_or_unaskable_action_is_refused() {
    let publisher = Publisher::new("[approvals]\ntimeout = '100ms'");
    let sandbox = publisher.start();
    publisher.execute(&publisher.propose("ask", &A), "refused", "nobody answered");
    sandbox.finish();
    let sandbox = publisher.start_as(NAME, &["--no-ask", "--fail-on-block"]);
    publisher.execute(&publisher.propose("deny", &A), "refused", "--no-ask");
    assert_eq!(sandbox.finish().code, 123);
    assert!(publisher.effects().is_empty());
}
