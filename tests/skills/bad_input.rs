//! What is not a skill, and what only looks odd.

use crate::common::{text, write};
use crate::world::{World, document};

#[track_caller]
fn assert_rejected(world: &World, name: &str, cause: &str) {
    let shown = world.show(name);
    assert!(
        shown["status"] == "rejected" && shown["reason"].as_str().unwrap().contains(cause),
        "{name}: {shown:#}"
    );
}

#[test]
fn links_pipes_and_oversized_trees_are_rejected_one_by_one() {
    let world = World::new();
    let secret = text(&write(
        world.outside.join("secret/SKILL.md"),
        document("secret", "canary-text"),
    ));
    let cases = [
        (
            "link",
            format!("ln -s {secret} $S/link/more.md"),
            "more.md is a symlink",
        ),
        (
            "secret",
            format!("rm -r $S/secret; ln -s $(dirname {secret}) $S/secret"),
            "is a symlink",
        ),
        (
            "pipe",
            "mkfifo $S/pipe/more.md".into(),
            "device, socket or pipe",
        ),
        (
            "huge",
            "truncate -s 1T $S/huge/more.md".into(),
            "it holds more than the limit of 16777216 bytes",
        ),
        (
            "many",
            "(cd $S/many; touch $(seq 1001))".into(),
            "limit of 1000 files",
        ),
        (
            "deep",
            "mkdir -p $S/deep/$(seq -s / 200)".into(),
            "nested deeper",
        ),
        (
            "file",
            "rm -r $S/file; echo > $S/file".into(),
            "a skill is a folder",
        ),
        (
            "latin",
            r"printf 'caf\351' >> $S/latin/SKILL.md".into(),
            "not UTF-8",
        ),
        (
            "latin-notes",
            r"printf 'caf\351' > $S/latin-notes/more.md".into(),
            "not UTF-8",
        ),
        (
            "odd-name",
            r#"touch "$S/odd-name/$(printf 'a\nb').md""#.into(),
            "not plain text",
        ),
        (
            "closed",
            r"printf 'a\342\200\213b' > $S/closed/a.md; chmod 0 $S/closed/a.md $S/closed".into(),
            "U+200B",
        ),
    ];
    let script: String = cases
        .iter()
        .map(|(name, script, _)| format!("skill {name} Fine.; {script}\n"))
        .collect();
    world.agent(&format!("{script}skill good Fine."));
    for (name, _, cause) in cases {
        assert_rejected(&world, name, cause);
    }
    world
        .skills(&["approve", "--force", "link"])
        .refused("symlink");
    assert_eq!(world.seen(), "good");
    assert_eq!(world.host_sh("grep -rl canary-text ~ || true"), "");
    assert_eq!(
        std::fs::read_dir(world.state().join("skills/default/staged"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn headers_beyond_reading_are_rejected_with_the_cause() {
    let world = World::new();
    let laughs: String = (1..10)
        .map(|n| format!("l{n}: &l{n} [{}]\n", format!("*l{},", n - 1).repeat(9)))
        .collect();
    let narrow: String = (1..8)
        .map(|n| format!("l{n}: &l{n} [*l{0}, *l{0}]\n", n - 1))
        .collect();
    let fine = "description: Fine\n";
    let cases = [
        (
            "colon",
            "description: Use it: now\n".into(),
            "not a YAML map",
        ),
        ("twice", format!("{fine}{fine}"), "duplicate"),
        (
            "bomb",
            format!("{fine}l0: &l0 ha\n{laughs}"),
            "within the limits",
        ),
        (
            "narrow",
            format!("{fine}l0: &l0 [{}]\n{narrow}", "a,".repeat(500)),
            "within the limits",
        ),
        (
            "nested",
            format!("{fine}a: {}{}\n", "[".repeat(5000), "]".repeat(5000)),
            "within the limits",
        ),
        ("hidden", "description: \"a\\u200bb\"\n".into(), "U+200B"),
        ("tags", "description: Fine\u{e0041}\n".into(), "U+E0041"),
    ];
    for (name, header, _) in &cases {
        world.folder(name, format!("---\nname: {name}\n{header}---\nFine.\n"));
    }
    world.folder("unclosed", "---\nhooks: x\nFine.");
    let own = text(&world.outside.join("own"));
    world.agent_with(&["--read", &own], &format!("cp -r {own}/* $S"));
    for (name, _, cause) in cases {
        assert_rejected(&world, name, cause);
    }
    assert_rejected(&world, "unclosed", "between two lines of ---");
    world
        .skills(&["approve", "--force", "unclosed"])
        .refused("cannot be used");
    assert_eq!(world.seen(), "");
}

#[test]
fn bom_crlf_and_optional_keys_are_read_as_usual() {
    let world = World::new();
    let header = format!(
        "description: >\n  {}\nlicense: MIT\ncompatibility: Needs git\n",
        "é".repeat(1024)
    );
    let saved = format!(
        "\u{feff}---\nname: saved\n{header}metadata:\n  version: 1.0\nmodel: fast\n---\nFine 👍.\n"
    );
    let folder = world.folder("saved", saved.replace('\n', "\r\n"));
    world.agent_with(&["--read", &folder], &format!("cp -r {folder} $S"));
    assert_eq!(world.fate("saved"), "active model skills.provenance");
    assert_eq!(world.show("saved")["description"], "é".repeat(1024));
    world.agent_with(
        &["--read", &folder],
        &format!("cmp {folder}/SKILL.md $S/saved/SKILL.md"),
    );
}

#[test]
fn whatever_agents_load_is_taken_from_the_operator_and_from_a_model() {
    let wordy = format!(
        "---\nname: wordy\ndescription: {}\n---\n",
        "é ".repeat(2000)
    );
    let cases = [
        ("Capitals", "---\nname: PDF Tools\ndescription: Fine\n---\n"),
        ("bare", "---\n---\n"),
        (
            "differs",
            "---\nname: other\ndescription: [a, b]\nmetadata: text\n---\n",
        ),
        ("headless", "# Title\n"),
        ("no_name", "---\ndescription: Fine\n---\n"),
        ("wordy", &wordy),
    ];
    let names = cases.map(|(name, _)| name).join(" ");
    for is_operators in [true, false] {
        let world = World::new();
        for (name, start) in cases {
            world.folder(name, format!("{start}Fine.\n"));
        }
        let own = text(&world.outside.join("own"));
        if is_operators {
            world.host_sh(&format!("mv {own}/bare ../outside; ln -s ../bare {own}"));
            world.skills(&["add", &own]).ok();
        } else {
            world.agent_with(&["--read", &own], &format!("cp -r {own}/* $S"));
        }
        assert_eq!(world.seen(), names);
        assert_eq!(world.show("headless")["description"], "Title");
    }
}
