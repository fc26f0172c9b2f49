//! Files that a sandbox, or a stranger, may have written.

use std::fs;
use std::path::Path;

use nemogate::audit::{Record, last_record, records};
use nemogate::git::{Index, Repository, config, credentials, edit, gitfile_target, risk};
use nemogate::plan::mirrors;
use nemogate::policy::{Profile, from_toml, import};
use nemogate::skills::{content::Content, header::Document};
use nemogate::staging::Tree;
use nemogate::state::{Name, RunId, State};
use nemogate::{audit, blueprint, snapshot};
use serde_json::Value;

use crate::common::{Fixture, run, write};
use crate::{fuzz, fuzz_text};

#[test]
fn a_git_configuration_has_no_risk_once_its_risks_are_cut() {
    let samples = [
        "[core]\n\tbare = false\n\tfsmonitor = \"a \\\"b\\\" \\\n c\" ; note\n[remote \"o\\\"x\"]\n\turl = ext::a\n",
        "\u{feff}[alias] x = !ls\r\n[user]\r\n name = A\r\n[core] pager = evil\n[a.B] c\n[include]\npath = x",
        "gitdir: ../a/b\r\n",
    ];
    fuzz("git configuration", 3000, &samples, |bytes, _| {
        gitfile_target(bytes);
        for (key, values) in edit::values(&credentials::removed_from(bytes)) {
            assert!(
                !credentials::are_in(&key, &values),
                "{key} in {}",
                bytes.escape_ascii()
            );
        }
        // What git would refuse is held whole, and never edited.
        let bytes = &bytes[..config::parse(bytes).broken_at.unwrap_or(bytes.len())];
        let mut risky = edit::values(bytes);
        risky.retain(|key, values| !values.iter().all(|value| risk::is_harmless(key, value)));
        let mut expected = edit::values(bytes);
        expected.retain(|key, _| !risky.contains_key(key));
        let removals = risky.keys().map(|key| (key.clone(), Vec::new())).collect();
        let kept = edit::apply(bytes, &removals);
        assert_eq!(edit::values(&kept), expected, "{}", bytes.escape_ascii());
        assert_eq!(
            edit::values(&edit::apply(&kept, &risky)),
            edit::values(bytes),
            "{}",
            bytes.escape_ascii()
        );
        for entry in config::parse(bytes).entries {
            let written = [b"[a]\nb = ", &config::quoted(&entry.value)[..], b"\n"].concat();
            assert_eq!(config::parse(&written).entries[0].value, entry.value);
        }
    });
}

#[test]
fn any_git_index_can_be_searched() {
    let fixture = Fixture::new();
    fixture.host_sh("git init -q; mkdir a; for n in $(seq 150); do echo >a/$n; done; git add a");
    let path = fixture.workspace.join(".git/index");
    let samples = [2, 4].map(|version| {
        fixture.host_sh(&format!("git update-index --index-version={version}"));
        fs::read(&path).unwrap()
    });
    let repository = Repository::at(&fixture.workspace, &fixture.workspace).unwrap();
    fuzz("git index", 200, &samples, |bytes, _| {
        write(&path, bytes);
        let index = Index::of(&repository);
        let wanted = Path::new("a/77");
        assert!(index.tracks(wanted) || index.id_of(wanted).is_none());
        write(&path, index.to_bytes());
        assert_eq!(Index::of(&repository).id_of(wanted), index.id_of(wanted));
        Index::staged_digest(bytes);
    });
}

#[test]
fn mirror_settings_lose_their_passwords() {
    let samples = [
        "registry=https://user:PASSWORD@mirror.test/a?b\n//mirror.test/:_authToken=x\n@s:registry=http://b.test/",
        "[global]\nindex-url = https://a.test # c\nextra-index-url =\n  https://user:PASSWORD@mirror.test/simple",
        "GOPROXY=https://user:PASSWORD@mirror.test,https://b.test|direct",
        "[registries.a]\nindex = 'sparse+https://user:PASSWORD@mirror.test/'\ntoken = 'x'\n[[index]]\nurl = 'a'",
    ];
    const LOGIN: &str = "https://user:PASSWORD@mirror.test";
    fuzz_text("mirror settings", 1500, &samples, |text, _| {
        for kept in mirrors::FILES.iter().filter_map(|(_, filter)| filter(text)) {
            assert!(!kept.contains(LOGIN), "{kept}");
        }
    });
}

#[test]
fn a_blueprint_verifies_only_against_its_own_manifest() {
    let fixture = Fixture::new();
    fixture.nemogate(&["blueprint", "new", "mine"]).ok();
    let digest = fixture
        .nemogate(&["blueprint", "seal", "mine"])
        .ok()
        .lines()
        .last()
        .unwrap()
        .parse()
        .unwrap();
    let folder = fixture.workspace.join("mine");
    let sealed = fs::read(folder.join("MANIFEST")).unwrap();
    fuzz("blueprint manifest", 100, &[&sealed], |bytes, _| {
        write(folder.join("MANIFEST"), bytes);
        let verify = |digest| blueprint::resolve_folder(&folder, vec![digest])?.verify(&[]);
        assert_eq!(verify(digest).is_ok(), bytes == sealed);
        let _ = verify(nemogate::digest::Digest::of(bytes));
    });
}

#[test]
fn a_log_verifies_only_as_it_was_written() {
    let fixture = Fixture::new();
    fixture.sh(&[], "getent hosts denied.test; true").ok();
    let state = State::under(&fixture.home);
    let first = fixture.nemogate(&["log", "--json"]).ok();
    let run: RunId = Record::parse(first.lines().next().unwrap().as_bytes())
        .unwrap()
        .run;
    let (path, key) = (
        state.log_path(&run),
        audit::Key::load(&state).unwrap().public(),
    );
    let written = fs::read(&path).unwrap();
    fuzz("audit log", 300, &[&written], |bytes, _| {
        write(&path, bytes);
        assert_eq!(audit::verify(&state, &run, &key).is_ok(), bytes == written);
        let _ = (records(&path).unwrap().count(), last_record(&path));
        assert!(nemogate::actions::receipt::verify(bytes, &key).is_err());
    });
}

#[test]
fn a_snapshot_is_taken_in_only_as_it_was_written() {
    let fixture = Fixture::new();
    fixture
        .sh(
            &["--name", "kept"],
            "mkdir ~/a; echo x >~/a/b; ln -s a/b ~/link",
        )
        .ok();
    fixture
        .nemogate(&["snapshot", "export", "kept", "kept.tar"])
        .ok();
    let (state, name): (_, Name) = (State::under(&fixture.home), "copy".parse().unwrap());
    let (path, written) = (
        fixture.outside.join("case.tar"),
        fs::read(fixture.workspace.join("kept.tar")).unwrap(),
    );
    fuzz("snapshot archives", 60, &[&written], |bytes, _| {
        let _ = snapshot::name_in(&write(&path, bytes));
        let taken = snapshot::Home::claim(&state, &name)
            .unwrap()
            .replace_from(&path, None);
        assert_eq!(taken.is_ok(), bytes == written);
    });
}

#[test]
fn a_skill_s_header_and_body_are_parts_of_its_file() {
    let samples = [
        "---\nname: a\ndescription: >-\n  two\n  lines é\nmetadata: {a: &x [1, 2.5], b: *x}\n---\nBody\n",
        "\u{feff}---\r\nname: 'a'\r\ndescription: \"\\u00e9\"\r\n? [k]\r\n: !!binary aGk=\r\n<<: {c: ~}\r\n---\r\n",
    ];
    let fixture = Fixture::new();
    let tree = Tree::open(&fixture.outside).unwrap();
    fuzz_text("SKILL.md", 500, &samples, |text, _| {
        write(fixture.outside.join("a/SKILL.md"), text);
        if let Ok(document) = Document::of("a", &Content::read(&tree, Path::new("a")).unwrap()) {
            assert!(text.contains(document.header) && text.ends_with(document.body));
        }
    });
}

#[test]
fn an_imported_policy_is_a_valid_profile() {
    let sample = "version: 1
filesystem_policy: {include_workdir: true, read_only: [/usr, /data], read_write: [/tmp, /out]}
network_policies:
  a:
    binaries: [{path: '/**'}]
    endpoints:
      - {host: '**.example.com', port: 443, protocol: rest, enforcement: enforce, access: read-only}
      - host: api.example.org
        ports: [443, 8443]
        allowed_ips: [10.0.0.0/8]
        protocol: rest
        enforcement: enforce
        rules: [{allow: {method: GET, path: '/a/*/b/**'}}]
        deny_rules: [{method: '*', path: '/a/[x]?'}]
";
    fuzz("profile import", 400, &[sample], |bytes, _| {
        if let Ok(imported) = import::from_yaml(bytes, &["binaries".into()]) {
            from_toml::<Profile>(
                "imported",
                toml::to_string(&imported.profile).unwrap().as_bytes(),
            )
            .unwrap();
        }
    });
}

#[test]
fn the_mcp_server_answers_in_json_rpc_whatever_it_is_sent() {
    let samples = [
        r#"{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-06-18","_meta":{}}}"#,
        r#"{"id":"a","method":"tools/call","params":{"name":"propose","arguments":{"action":"a","params":{"b":"c"}}}}"#,
        r#"{"id":2,"method":"tools/call","params":{"name":"verify_receipt","arguments":{"receipt":"{}"}}}"#,
        r#"{"method":"notifications/cancelled","params":{"requestId":1}}"#,
    ];
    let (fixture, mut lines) = (Fixture::new(), Vec::new());
    let profile = fixture.profile(
        "catalog",
        "[[actions]]\nname = 'a'\ndecision = 'deny'\nrun = ['true']",
    );
    let send = |lines: &mut Vec<Vec<u8>>| {
        lines.push(br#"{"id":"last","method":"ping"}"#.into());
        write(
            fixture.workspace.join("lines"),
            std::mem::take(lines).join(&b'\n'),
        );
        let ran =
            run(&mut fixture.sh_command(&["--profile", &profile], "nemogate agent mcp <lines"));
        assert!(
            !ran.stderr.contains("panicked") && ran.stdout.contains("\"last\""),
            "{ran:#?}"
        );
        assert!(
            ran.ok()
                .lines()
                .all(|line| line.parse::<Value>().unwrap()["jsonrpc"] == "2.0")
        );
    };
    fuzz("MCP messages", 100, &samples, |bytes, _| {
        lines.push(bytes.into());
        if lines.len() == 300 {
            send(&mut lines);
        }
    });
    send(&mut lines);
}
