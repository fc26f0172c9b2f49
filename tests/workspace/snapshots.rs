use std::fs;

use crate::project::{Project, Succeeded};

const FILL: &str =
    "cd; mkdir -p a/closed empty; echo one > a/closed/file; echo x > \"$(printf 'odd \\377')\"; chmod 751 a/closed/file
    touch -d 2001-01-01 a/closed/file; ln -s /etc/passwd link; mkfifo pipe; chmod 500 a/closed";
const SHOW: &str = "cd; find a empty link odd* -printf '%p %y %m %l\\n' | sort | od -c; stat -c %Y a/closed/file; cat a/closed/file";

fn filled() -> (Project, String) {
    let project = Project::plain("");
    let content = project
        .inside(&format!("{FILL}; {SHOW}"))
        .succeeded()
        .to_owned();
    (project, content)
}

#[test]
fn restore_brings_a_home_back_and_keeps_the_one_it_replaces() {
    let (project, content) = filled();
    assert_eq!(
        project.nemogate("snapshot create t good").succeeded(),
        "good\n"
    );
    project
        .inside("cd; chmod -R u+w a; rm -r a link; echo later > later")
        .succeeded();
    project.nemogate("snapshot restore t").succeeded();
    assert_eq!(
        project
            .inside(&format!("{SHOW}; ! test -e later"))
            .succeeded(),
        content
    );

    let listed = project.nemogate("snapshot list t");
    let replaced = listed
        .succeeded()
        .split_whitespace()
        .find(|word| word.starts_with("replaced-"))
        .unwrap();
    project
        .nemogate(&format!("snapshot restore t {replaced}"))
        .succeeded();
    assert_eq!(project.inside("cat ~/later").succeeded(), "later\n");
}

#[test]
fn an_export_is_imported_on_another_machine_by_its_digest() {
    let ((project, content), other) = (filled(), Project::plain(""));
    let digest = project
        .nemogate("snapshot export t home.tar")
        .succeeded()
        .trim()
        .to_owned();
    assert_eq!(
        format!(
            "sha256:{}",
            project.host("sha256sum home.tar | cut -d' ' -f1").trim()
        ),
        digest
    );
    fs::copy(project.path("home.tar"), other.path("home.tar")).unwrap();

    assert_ne!(
        other
            .nemogate(&format!(
                "snapshot import home.tar --digest sha256:{}",
                "0".repeat(64)
            ))
            .code,
        0
    );
    other
        .nemogate(&format!("snapshot import home.tar --digest {digest}"))
        .succeeded();
    assert_eq!(other.inside(SHOW).succeeded(), content);
    assert!(
        other
            .nemogate("snapshot import home.tar")
            .stderr
            .contains("--force")
    );
}

#[test]
fn a_damaged_archive_is_refused_and_the_home_stays_whole() {
    let (project, content) = filled();
    project.nemogate("snapshot export t home.tar").succeeded();
    let whole = fs::read(project.path("home.tar")).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..30 {
        let (mut damaged, at) = (whole.clone(), random.usize(..whole.len()));
        match round % 3 {
            0 => damaged.truncate(at),
            _ => damaged[at] ^= 1 << random.u8(..8),
        }
        fs::write(project.path("damaged.tar"), damaged).unwrap();
        let refused = project.nemogate("snapshot import damaged.tar t --force");
        assert!(
            refused.code != 0 && refused.stderr.contains("damaged.tar"),
            "{round} {at}: {}",
            refused.stderr
        );
    }
    assert_eq!(project.inside(SHOW).succeeded(), content);
}

/// An archive with a good header and checksum around these entries: a path, a type and a link's target.
fn forged(entries: &[(&str, tar::EntryType, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    let append =
        |tar: &mut tar::Builder<Vec<u8>>, path: &str, kind, target: &str, content: &[u8]| {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(kind);
            header.set_size(content.len() as u64);
            header.set_mode(0o600);
            header.set_uid(0);
            header.set_gid(0);
            header.set_cksum();
            tar.append(&header, content).unwrap();
        };
    append(
        &mut tar,
        "nemogate-snapshot.json",
        tar::EntryType::Regular,
        "",
        br#"{"v":1,"name":"t"}"#,
    );
    entries
        .iter()
        .for_each(|(path, kind, target)| append(&mut tar, path, *kind, target, b""));
    let digest = nemogate::digest::Digest::of(tar.get_ref()).hex();
    append(
        &mut tar,
        "SHA256",
        tar::EntryType::Regular,
        "",
        digest.as_bytes(),
    );
    tar.into_inner().unwrap()
}

#[test]
fn an_archive_cannot_write_outside_the_home() {
    use tar::EntryType::{Char, Link, Regular, Symlink};
    let project = Project::plain("echo safe > canary");
    let (workspace, canary) = (
        project.path("").display().to_string(),
        project.path("canary").display().to_string(),
    );
    let import = |entries: &[_]| {
        fs::write(project.path("forged.tar"), forged(entries)).unwrap();
        project.nemogate("snapshot import forged.tar").code
    };
    assert_ne!(
        import(&[("home/../../../../../../work/app/canary", Regular, "")]),
        0
    );
    assert_ne!(import(&[(&canary, Regular, "")]), 0);
    assert_ne!(
        import(&[
            ("home/out", Symlink, &workspace),
            ("home/out/canary", Regular, "")
        ]),
        0
    );
    assert_ne!(import(&[("home/hard", Link, &canary)]), 0);
    assert_ne!(import(&[("home/device", Char, "")]), 0);
    assert_eq!(
        import(&[("home/out", Symlink, &canary), ("home/out", Regular, "")]),
        0
    );
    assert_eq!(project.host("cat canary"), "safe\n");
}

#[test]
fn migrating_an_agents_folder_leaves_credentials_out() {
    let project = Project::plain("");
    project.inside("echo kept > ~/kept").succeeded();
    project.host(
        r#"mkdir -p ~/.claude/skills/a; cd ~/.claude; echo skill > skills/a/SKILL.md; echo CANARY > .credentials.json
        echo '{"model":"big","env":{"ANTHROPIC_API_KEY":"CANARY-1234"}}' > settings.json
        printf 'model = "big"\nbearer_token = "CANARY-1234"\n' > config.toml; echo CANARY > ~/outside; ln -s ../outside link
        echo "said sk-ant-CANARY$(seq -s '' 30)" > history.jsonl"#,
    );
    let imported = project.nemogate(&format!(
        "snapshot import {}/.claude t",
        project.home().display()
    ));
    assert!(
        imported.code == 0 && imported.stderr.contains(".credentials.json"),
        "{}",
        imported.stderr
    );
    let seen = project
        .inside("cd; grep -Rs CANARY .; cat kept .claude/skills/a/SKILL.md; grep -lr -e big -e said .claude | wc -l");
    assert_eq!(seen.succeeded(), "kept\nskill\n3\n");
}

#[test]
fn a_running_or_unknown_sandbox_is_a_clear_error() {
    let project = Project::plain("");
    for command in ["create nobody", "restore nobody", "export nobody out.tar"] {
        let refused = project.nemogate(&format!("snapshot {command}"));
        assert!(
            refused.code != 0 && refused.stderr.contains("nobody"),
            "{}",
            refused.stderr
        );
    }
    let mut run = project.start("t", "pause");
    run.until_paused();
    assert!(
        project
            .nemogate("snapshot create t")
            .stderr
            .contains("nemogate stop t")
    );
    run.finish().succeeded();
}

#[test]
fn a_long_copy_shows_progress_and_a_killed_or_failed_one_leaves_the_home_whole() {
    let project = Project::plain("");
    project
        .inside("truncate -s 130M ~/large; echo old > ~/small")
        .succeeded();
    assert!(
        project
            .nemogate("snapshot create t")
            .stderr
            .contains("(100%)")
    );
    project.inside("echo new > ~/small").succeeded();

    project.kill_when(
        "snapshot restore t",
        "../../.local/state/nemogate/drafts/t/home",
    );
    // A limit on file size stands in for a full disk.
    let full = project.host(&format!(
        "trap '' XFSZ; ulimit -f 1000; ! {} snapshot restore t 2>&1",
        crate::common::NEMOGATE
    ));
    assert!(full.contains("cannot write"), "{full}");
    assert_eq!(
        project
            .inside("cat ~/small; stat -c %s ~/large")
            .succeeded(),
        "new\n136314880\n"
    );
    assert_eq!(project.host("ls ~/.local/state/nemogate/drafts"), "");
}
