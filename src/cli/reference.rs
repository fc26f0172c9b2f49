//! `completions` and `manual`: the command line, described for shells and for man(1).

use anyhow::Result;
use clap::{Arg, Args, Command};
use clap_complete::Shell;
use roff::{Roff, bold, italic, roman};

use super::output::print;

const DESCRIPTION: &str = "nemogate runs a command in a sandbox that the kernel enforces. By default the current \
    folder is writable, the system and toolchains are read-only, and there is nothing else: no home, no secrets and \
    no network. Profiles and options grant more, and every decision goes in a signed log.";

const SECTIONS: [(&str, &[(&str, &str)]); 3] = [
    (
        "EXIT STATUS",
        &[
            (
                "0 to 255",
                "run, apply and exec exit with the command's status, or 128+N for signal N.",
            ),
            (
                "123",
                "--fail-on-block was given, and something was denied.",
            ),
            ("124", "The command timed out."),
            ("125", "nemogate refused, or failed."),
            ("126, 127", "The command cannot be run, or was not found."),
        ],
    ),
    (
        "ENVIRONMENT",
        &[
            (
                "NO_COLOR",
                "Turns colour off, and is passed to the command.",
            ),
            ("XDG_CONFIG_HOME, XDG_STATE_HOME", "Move the folders below."),
            (
                "HTTPS_PROXY, HTTP_PROXY, NO_PROXY",
                "The proxy for connections that nemogate makes for a sandbox.",
            ),
        ],
    ),
    (
        "FILES",
        &[
            ("~/.config/nemogate", "Your profiles. No sandbox sees it."),
            (
                "~/.local/state/nemogate",
                "Logs, persistent homes and held changes. No sandbox sees it.",
            ),
        ],
    ),
];

#[derive(Args)]
pub struct Completions {
    /// The shell that will read it
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(
            self.shell,
            &mut super::documented(),
            "nemogate",
            &mut script,
        );
        print(String::from_utf8(script)?)
    }
}

pub fn print_manual() -> Result<()> {
    let mut root = super::documented().disable_help_subcommand(true);
    root.build();
    let mut page = Roff::new();
    page.control(
        "TH",
        [
            "NEMOGATE",
            "1",
            "\"\"",
            concat!("nemogate ", env!("CARGO_PKG_VERSION")),
        ],
    );
    page.control("SH", ["NAME"])
        .text([roman(concat!("nemogate - ", env!("CARGO_PKG_DESCRIPTION")))]);
    page.control("SH", ["SYNOPSIS"]).text([
        bold("nemogate "),
        italic("COMMAND "),
        roman("[OPTIONS]"),
    ]);
    page.control("SH", ["DESCRIPTION"])
        .text([roman(DESCRIPTION)]);
    add_examples(&mut page, &root);
    page.control("SH", ["COMMANDS"]);
    add_commands(&mut page, &mut root);
    for (title, entries) in SECTIONS {
        page.control("SH", [title]);
        for (term, meaning) in entries {
            page.control("TP", [])
                .text([bold(*term)])
                .text([roman(*meaning)]);
        }
    }
    print(page.render())
}

fn add_commands(page: &mut Roff, parent: &mut Command) {
    for command in parent
        .get_subcommands_mut()
        .filter(|command| !command.is_hide_set())
    {
        if !command.is_subcommand_required_set() {
            let usage = command.render_usage().to_string();
            page.control(
                "SS",
                [usage
                    .trim_start_matches("Usage: ")
                    .lines()
                    .next()
                    .unwrap_or_default()],
            );
            page.text([roman(
                command
                    .get_about()
                    .map(ToString::to_string)
                    .unwrap_or_default(),
            )]);
            command
                .get_arguments()
                .for_each(|argument| add_argument(page, argument));
            add_examples(page, command);
        }
        add_commands(page, command);
    }
}

fn add_argument(page: &mut Roff, argument: &Arg) {
    if let Some(help) = argument
        .get_help()
        .filter(|_| !argument.is_hide_set() && argument.get_id() != "help")
    {
        page.control("TP", [])
            .text([bold(argument.to_string())])
            .text([roman(help.to_string())]);
    }
}

fn add_examples(page: &mut Roff, command: &Command) {
    for paragraph in command
        .get_after_help()
        .map(ToString::to_string)
        .unwrap_or_default()
        .split("\n\n")
    {
        let is_laid_out = paragraph.contains("\n  ");
        page.control("PP", [])
            .control(if is_laid_out { "nf" } else { "fi" }, [])
            .text([roman(paragraph)])
            .control("fi", []);
    }
}
