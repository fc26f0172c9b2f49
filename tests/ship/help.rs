//! Help, completions, the manual page and colour.

use crate::common::{self, Fixture, NEMOGATE};

/// Each command's words, and its help.
fn commands(fixture: &Fixture, words: &[&str]) -> Vec<(String, String)> {
    let help = fixture.nemogate(&[words, &["--help"]].concat()).ok();
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let below = listed
        .filter_map(|line| line.split_whitespace().next())
        .filter(|name| *name != "help");
    let mut all: Vec<_> = below
        .flat_map(|name| commands(fixture, &[words, &[name]].concat()))
        .collect();
    all.push(([&["nemogate"], words].concat().join(" "), help));
    all
}

#[test]
fn every_command_has_an_example_whose_options_exist() {
    let all = commands(&Fixture::new(), &[]);
    assert!(all.len() > 30);
    for (words, help) in &all {
        let examples = help
            .split_once("\nExample")
            .map_or("", |(_, examples)| examples);
        assert!(
            examples.contains(words),
            "`{words}` has no example: add one to src/cli/examples.rs"
        );
        for example in examples
            .lines()
            .filter_map(|line| line.strip_prefix("  "))
            .filter(|line| line.starts_with("nemogate "))
        {
            let example = ["  ", " -- ", " | ", " && "]
                .iter()
                .fold(example, |text, end| text.split(end).next().unwrap());
            let (_, help) = all
                .iter()
                .find(|(words, _)| format!("{example} ").starts_with(&format!("{words} ")))
                .unwrap();
            let options = help.split("\nExample").next().unwrap();
            for option in example.split(' ').filter(|word| word.starts_with("--")) {
                assert!(
                    options.split_whitespace().any(|word| word == option),
                    "{example}: no option {option}"
                );
            }
        }
    }
}

#[test]
fn the_manual_page_renders_without_warnings_and_has_every_command() {
    let fixture = Fixture::new();
    common::write(
        fixture.workspace.join("nemogate.1"),
        fixture.nemogate(&["manual"]).ok() + "\n",
    );
    let ran = common::run(fixture.program("groff").args([
        "-man",
        "-Tascii",
        "-P-cbou",
        "-ww",
        "-rLL=200n",
        "nemogate.1",
    ]));
    assert_eq!(ran.stderr, "");
    let page = ran.ok();
    for (words, _) in commands(&fixture, &[]) {
        assert!(page.contains(&words), "{words}");
    }
    assert!(page.contains("--allow-host <HOST[:PORT]>") && page.contains("EXIT STATUS"));
}

#[test]
fn bash_completes_commands_and_options() {
    let fixture = Fixture::new();
    common::write(
        fixture.workspace.join("script"),
        fixture.nemogate(&["completions", "bash"]).ok(),
    );
    let complete = |line: &str| {
        let script = format!(
            "source ./script; COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _nemogate nemogate ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[*]}}"
        );
        common::run(fixture.program("bash").args(["-c", &script])).ok()
    };
    assert_eq!(complete("nemogate profile im"), "import");
    assert_eq!(complete("nemogate run --allow-h"), "--allow-host");
}

#[test]
fn no_color_turns_colour_off_at_a_terminal_and_reaches_the_command() {
    let fixture = Fixture::new();
    let is_coloured = |arguments: &str, no_color: &str| {
        let mut terminal = fixture.program("script");
        terminal
            .args(["-qc", &format!("{NEMOGATE} {arguments}"), "/dev/null"])
            .env("TERM", "xterm")
            .env("NO_COLOR", no_color);
        common::run(&mut terminal).stdout.contains('\x1b')
    };
    for arguments in ["--help", "status --help", "no-such-command"] {
        assert!(
            is_coloured(arguments, "") && !is_coloured(arguments, "1"),
            "{arguments}"
        );
    }
    assert_eq!(
        common::run(
            fixture
                .sh_command(&[], "echo $NO_COLOR")
                .env("NO_COLOR", "1")
        )
        .ok(),
        "1"
    );
}
