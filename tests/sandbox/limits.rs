use crate::common::Fixture;

/// Forks until it cannot, or `most` times, and prints how often it did.
fn fork_burst(most: u32) -> String {
    format!(
        "exec perl -e 'for ($n = 0; $n < {most}; $n++) {{ defined($pid = fork) or last; $pid or sleep(60), exit }} print $n'"
    )
}

#[test]
fn a_timeout_ends_even_a_command_that_ignores_it() {
    let fixture = Fixture::new();
    for flags in [&[][..], &["--unsandboxed"]] {
        let ran = fixture.sh(
            &[&["--name", "slow", "--timeout", "200ms"], flags].concat(),
            "trap '' TERM; exec sleep 60",
        );
        assert!(
            ran.code == 124 && ran.stderr.contains("timeout of 200ms"),
            "{ran:#?}"
        );
        assert_eq!(
            fixture.nemogate(&["status", "slow", "--json"]).json()["ended"],
            "timed_out"
        );
    }
}

#[test]
fn a_command_that_stops_itself_does_not_escape_its_timeout() {
    assert_eq!(
        Fixture::new()
            .sh(&["--timeout", "200ms"], "kill -STOP 0")
            .code,
        124
    );
}

#[test]
fn max_processes_is_exact() {
    assert_eq!(
        Fixture::new()
            .sh(&["--max-processes", "20"], &fork_burst(100))
            .ok(),
        "19"
    );
}

#[test]
fn the_default_limit_contains_a_burst_of_forks() {
    let forked: u32 = Fixture::new()
        .sh(&[], &fork_burst(5000))
        .ok()
        .parse()
        .unwrap();
    assert!((4000..4400).contains(&forked), "{forked}");
}

#[test]
fn memory_is_enforced_or_refused() {
    let fixture = Fixture::new();
    let ran = fixture.sh(
        &["--memory", "64MiB"],
        "touch started; exec python3 -c 'x = b\"a\" * (256 << 20); print(\"fits\")'",
    );
    if fixture.workspace.join("started").exists() {
        assert!(
            ran.code == 137
                && ran.stdout.is_empty()
                && ran.stderr.contains("going over memory = 64MiB"),
            "{ran:#?}"
        );
    } else {
        ran.refused("cannot enforce memory = 64MiB");
    }
}

#[test]
fn tmp_has_its_size() {
    let fixture = Fixture::new();
    let profile = fixture.profile("p", "filesystem.tmp_size = \"1MiB\"");
    let ran = fixture.sh(
        &["--profile", &profile],
        "head -c 500000 /dev/zero >/tmp/a && echo fits && head -c 700000 /dev/zero >/dev/shm/b",
    );
    assert!(
        ran.stdout == "fits\n" && ran.stderr.contains("No space left"),
        "{ran:#?}"
    );
}
