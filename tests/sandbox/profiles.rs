use crate::common::{Fixture, run, text, write};

#[test]
fn lists_add_up_and_the_later_scalar_wins() {
    let fixture = Fixture::new();
    let (one, two) = (
        write(fixture.outside.join("one"), "1"),
        write(fixture.outside.join("two"), "2"),
    );
    fixture.profile(
        "base",
        &format!(
            "[filesystem]\nread = [{one:?}]\n[process]\nenv = {{ A = \"base\", B = \"base\" }}"
        ),
    );
    let child = fixture.profile(
        "child",
        &format!("extends = [\"base.toml\"]\n[filesystem]\nread = [{two:?}]\n[process]\nenv = {{ B = \"child\" }}"),
    );
    assert_eq!(
        fixture
            .sh(
                &["--profile", &child],
                &format!("cat {one:?} {two:?}; echo $A $B")
            )
            .ok(),
        "12base child"
    );
    assert_eq!(
        fixture
            .sh(&["--profile", &child, "--env", "B=flag"], "echo $B")
            .ok(),
        "flag"
    );
}

#[test]
fn a_profile_saved_on_windows_loads_as_usual() {
    let fixture = Fixture::new();
    let profile = fixture.profile("saved", "\u{feff}[process]\r\nenv = { A = \"1\" }\r\n");
    assert_eq!(
        fixture.sh(&["--profile", &profile], "echo \"[$A]\"").ok(),
        "[1]"
    );
}

#[test]
fn a_bad_profile_is_refused_with_its_cause() {
    let fixture = Fixture::new();
    for (toml, cause) in [
        (
            "\n[filesystem]\nraed = []",
            "bad.toml:3: unknown key `raed`",
        ),
        ("[filesystem]\nraed = []", "did you mean `read`"),
        ("unsandboxed = true", "unknown key `unsandboxed`"),
        (
            "[filesystem]\nread = [\"/no/such/path\"]",
            "/no/such/path does not exist",
        ),
        ("[filesystem]\nread = [\"/\"]", "the whole machine"),
        ("[filesystem]\nread = [\"/proc/1\"]", "/proc"),
        (
            "[process]\ntimeout = \"soon\"",
            "bad.toml:2: \"soon\" is not a time",
        ),
        ("extends = [\"bad.toml\"]", "extends itself"),
        ("extends = [\"strcit\"]", "no profile is named \"strcit\""),
        ("extends = [\"mine\"]", "nemogate/profiles/mine.toml"),
        (&"#".repeat(2 << 20), "larger than the limit"),
        (&format!("a = {}", "[".repeat(100_000)), "bad.toml:1"),
    ] {
        fixture
            .sh(
                &["--profile", &fixture.profile("bad", toml)],
                "touch started",
            )
            .refused(cause);
    }
    assert!(!fixture.workspace.join("started").exists());
}

#[test]
fn a_profile_that_an_agent_could_write_is_trusted_by_content() {
    let fixture = Fixture::new();
    write(
        fixture.workspace.join("p.toml"),
        "[process]\nenv = { A = \"1\" }",
    );
    fixture
        .sh(&["--profile", "p.toml"], "true")
        .refused("nemogate profile trust");
    let digest = format!("sha256:{}", &fixture.host_sh("sha256sum p.toml")[..64]);
    fixture
        .sh(&["--profile", "p.toml", "--digest", &digest], "true")
        .ok();
    fixture.nemogate(&["profile", "trust", "p.toml"]).ok();
    fixture
        .sh(
            &["--profile", "p.toml"],
            "echo 'pass_env = [\"*\"]' | sed '1i\\\\' >> p.toml",
        )
        .ok();
    fixture
        .sh(&["--profile", "p.toml"], "true")
        .refused("is not trusted");
}

#[test]
fn a_profile_cannot_shed_distrust_by_dropping_its_own_grant() {
    let fixture = Fixture::new();
    let profile = fixture.profile(
        "own",
        &format!("[filesystem]\nwrite = [{:?}]", fixture.outside),
    );
    fixture.nemogate(&["profile", "trust", &profile]).ok();
    fixture
        .sh(
            &["--profile", &profile],
            &format!("echo 'process.pass_env = [\"*\"]' > {profile}"),
        )
        .ok();
    fixture
        .sh(&["--profile", &profile], "true")
        .refused("is not trusted");
}

#[test]
fn a_link_in_the_workspace_cannot_choose_the_profile() {
    let fixture = Fixture::new();
    std::os::unix::fs::symlink(
        fixture.profile("generous", "process.pass_env = [\"*\"]"),
        fixture.workspace.join("p.toml"),
    )
    .unwrap();
    fixture
        .sh(&["--profile", "p.toml"], "true")
        .refused("is not trusted");
}

#[test]
fn own_profiles_are_listed_and_shown_as_loadable_toml() {
    let fixture = Fixture::new();
    write(
        fixture.home.join(".config/nemogate/profiles/mine.toml"),
        "description = \"For me\"\nprocess.env.A = \"1\"",
    );
    let listed = fixture.nemogate(&["profile", "list"]).ok();
    assert!(
        listed.lines().any(|line| line.starts_with("strict "))
            && listed
                .lines()
                .any(|line| line.starts_with("mine ") && line.ends_with("For me")),
        "{listed}"
    );
    let shown = write(
        fixture.outside.join("shown.toml"),
        fixture.nemogate(&["profile", "show", "mine"]).ok(),
    );
    assert_eq!(
        fixture.sh(&["--profile", &text(&shown)], "echo $A").ok(),
        "1"
    );
    assert!(
        !fixture
            .nemogate(&["profile", "show", &fixture.profile("bare", "")])
            .ok()
            .contains("description")
    );
}

#[test]
fn only_harmless_and_named_variables_pass() {
    let fixture = Fixture::new();
    let mut command = fixture.command(&["run", "--env", "WANTED", "--", "env"]);
    let environment = run(command.envs([
        ("WANTED", "yes"),
        ("LC_TIME", "C"),
        ("API_TOKEN", "canary"),
        ("LD_PRELOAD", ""),
    ]))
    .ok();
    assert!(
        environment.contains("WANTED=yes") && environment.contains("LC_TIME=C"),
        "{environment}"
    );
    assert!(
        !environment.contains("canary") && !environment.contains("LD_PRELOAD"),
        "{environment}"
    );
}

#[test]
fn show_refuses_the_rules_that_a_run_would_refuse() {
    let fixture = Fixture::new();
    for (toml, cause) in [
        (
            "[[rails.rules]]\nrail = 'action'\npattern = '('",
            "is not a regular expression",
        ),
        ("[[actions]]\nname = 'a'\nrun = []", "`run` needs a program"),
    ] {
        fixture
            .nemogate(&["profile", "show", &fixture.profile("bad", toml)])
            .refused(cause);
    }
    for line in fixture.nemogate(&["profile", "list"]).ok().lines() {
        fixture
            .nemogate(&["profile", "show", line.split(' ').next().unwrap()])
            .ok();
    }
}

#[test]
fn a_reader_that_has_gone_is_not_reported_as_a_refusal() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let ended = Fixture::new()
        .command(&["profile", "show"])
        .stdout(writer)
        .status()
        .unwrap();
    assert_eq!(ended.code(), Some(141));
}
