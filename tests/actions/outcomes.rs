//! How failures end, and the receipts that say so.

use std::collections::BTreeSet;

use crate::common::{Fixture, read, text, write};
use crate::operator::word;
use crate::publisher::{NAME, Publisher};

fn step(name: &str, run: &str, verify: &str, compensate: &str) -> String {
    let commands = [("run", run), ("verify", verify), ("compensate", compensate)];
    let keys = commands
        .map(|(key, script)| format!("{key} = ['sh', '-c', 'cd RELEASES; {script}']\n"))
        .concat();
    format!("[[actions]]\nname = '{name}'\ndecision = 'allow'\nwrite = ['RELEASES']\n{keys}")
}

#[test]
fn failure_before_the_effect_after_it_and_in_verification_each_end_as_they_should() {
    let catalog = [
        step("before", "echo no room >&2; exit 3", "true", "rm state"),
        step("after", "touch after; exit 1", "true", "rm after"),
        step("unverified", "touch unverified", "false", "rm unverified"),
        step("stuck", "touch stuck", "false", "exit 4"),
        step("slow", "touch slow; sleep 60", "true", "rm slow") + "timeout = '2s'\n",
        step("fine", "touch fine", "test -e fine", "rm fine"),
    ];
    let publisher = Publisher::with_catalog(&catalog.concat());
    let _sandbox = publisher.start();
    let mut shapes = BTreeSet::new();
    for (name, outcome, effect, cause, remains) in [
        ("before", "failed", "none", "exited with 3: no room", false),
        (
            "after",
            "compensated",
            "undone",
            "its command exited with 1",
            false,
        ),
        (
            "unverified",
            "compensated",
            "undone",
            "its verification",
            false,
        ),
        (
            "stuck",
            "failed",
            "unknown",
            "its compensation exited with 4",
            true,
        ),
        ("slow", "compensated", "undone", "timeout", false),
        ("fine", "succeeded", "done", "verified", true),
        ("absent", "refused", "none", "no action", false),
    ] {
        let receipt = publisher.execute(
            &word(&publisher.agent(&["propose", name]), "id"),
            outcome,
            cause,
        );
        assert_eq!(
            (
                word(&receipt, "effect").as_str(),
                publisher.releases.join(name).exists()
            ),
            (effect, remains),
            "{name}"
        );
        shapes.insert(
            receipt
                .as_object()
                .unwrap()
                .keys()
                .cloned()
                .collect::<Vec<_>>(),
        );
    }
    assert_eq!(shapes.len(), 1, "every outcome has the one schema");
    assert_eq!(
        read(publisher.releases.join("state")),
        "open",
        "what did nothing must not be undone"
    );
}

#[test]
fn receipt_is_checked_elsewhere_with_the_public_key_alone() {
    let publisher = Publisher::with_catalog(&step(
        "noisy",
        r#"printf "\033[2J\302\233\377"; yes | head -c 99999"#,
        "true",
        "true",
    ));
    let (sandbox, host, elsewhere) = (publisher.start(), &publisher.host, Fixture::new());
    let id = publisher.propose("allow", &["noisy"]);
    assert_eq!(publisher.execute(&id, "succeeded", "")["output_cut"], true);
    let check = |edit: &str| {
        host.inside(
            NAME,
            &format!("nemogate agent execute {id} | sed '{edit}' | nemogate agent verify"),
        )
    };
    assert_eq!((check("").code, check("s/done/none/").code), (0, 1));
    sandbox.finish();

    let (exported, key) = (
        host.nemogate(&["receipt", "export", &id]).ok(),
        host.nemogate(&["log", "key"]).ok(),
    );
    assert!(!exported.contains(char::is_control));
    let verify = |receipt: &str, key: &str| {
        elsewhere.nemogate(&[
            "receipt",
            "verify",
            &text(&write(elsewhere.outside.join("r.json"), receipt)),
            "--key",
            key,
        ])
    };
    assert!(
        verify(&format!("\u{feff}{exported}\r\n"), &key)
            .ok()
            .contains("action noisy succeeded")
    );
    verify(&exported.replace("succeeded", "failed"), &key).refused("signature is wrong");
    verify(&exported, &elsewhere.nemogate(&["log", "key"]).ok()).refused("signature is wrong");
    verify(
        host.nemogate(&["log", "--json"])
            .ok()
            .lines()
            .last()
            .unwrap(),
        &key,
    )
    .refused("not a receipt");
    assert_eq!(
        host.nemogate(&["receipt", "list", "--json"]).json()[0]["id"],
        *id
    );
    host.nemogate(&["log", "verify"]).ok();
}
