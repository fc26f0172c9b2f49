//! Examples for each command whose help has none of its own. They are added only when help is shown.

use clap::Command;

/// A line is shown for the command that it runs, and for the group above that. Two spaces start a remark.
const EXAMPLES: &str = "\
nemogate apply ci.plan
nemogate status  which sandboxes are there?
nemogate status dev  which layers hold it?
nemogate exec dev -- git status
nemogate stop dev
nemogate rm dev
nemogate rm --force dev  even if it is running
nemogate policy allow dev docs.example.com
nemogate policy revoke dev docs.example.com
nemogate policy publish dev 8080:3000  localhost:8080 leads to port 3000 inside
nemogate policy reload dev  after you have edited its profile
nemogate approvals
nemogate approvals --watch  answer each request as it comes
nemogate approve ID
nemogate approve --always ID  and in later runs in this repository
nemogate deny ID --reason 'use the mirror'
nemogate console  prints the address to open
nemogate log  the latest run
nemogate log dev --json --follow
nemogate log verify dev
nemogate log key
nemogate taint show
nemogate taint clear  for the current folder
nemogate taint clear --discard
nemogate receipt list dev
nemogate receipt export ID > receipt.json
nemogate receipt verify receipt.json
nemogate agent catalog
nemogate agent explain publish
nemogate agent simulate publish file=app.tar
nemogate agent propose publish file=app.tar --idempotency-key release-7
nemogate agent execute ID
nemogate agent verify receipt.json
nemogate agent mcp  as the command of an MCP server in the agent's settings
nemogate skills list --all
nemogate skills show deploy-notes@2
nemogate skills add ~/.claude/skills
nemogate skills approve deploy-notes@2
nemogate skills reject deploy-notes@2
nemogate skills share deploy-notes
nemogate skills revoke deploy-notes
nemogate skills rollback deploy-notes
nemogate skills history deploy-notes
nemogate skills search deploy to staging
nemogate snapshot create dev before-upgrade
nemogate snapshot list dev
nemogate snapshot restore dev
nemogate snapshot export dev dev.tar
nemogate snapshot import dev.tar copy
nemogate snapshot rm dev ID
nemogate blueprint new team
nemogate blueprint seal team  after each edit
nemogate blueprint verify team
nemogate blueprint install team
nemogate blueprint list
nemogate profile list
nemogate profile show claude github  what the two merge to
nemogate profile trust ./sandbox.toml
nemogate profile schema > profile.schema.json
nemogate rails check < cases.jsonl
nemogate doctor
nemogate doctor --fix
nemogate completions bash > ~/.local/share/bash-completion/completions/nemogate
nemogate completions zsh > ~/.zfunc/_nemogate
nemogate completions fish > ~/.config/fish/completions/nemogate.fish
nemogate manual | man -l -
";

pub fn add(mut root: Command) -> Command {
    // A verb's own subcommands are described only on demand.
    root.build();
    add_below(root, "nemogate")
}

fn add_below(command: Command, words: &str) -> Command {
    let command = command.mut_subcommands(|below| {
        let words = format!("{words} {}", below.get_name());
        add_below(below, &words)
    });
    let own = command
        .get_after_help()
        .map(ToString::to_string)
        .unwrap_or_default();
    let examples: Vec<(&str, &str)> = EXAMPLES
        .lines()
        .filter(|line| format!("{line} ").starts_with(&format!("{words} ")))
        .map(|line| line.split_once("  ").unwrap_or((line, "")))
        .collect();
    if own.contains("Example") || examples.is_empty() {
        return command;
    }
    let width = examples
        .iter()
        .map(|(line, _)| line.len())
        .max()
        .unwrap_or(0);
    let lines: String = examples
        .iter()
        .map(|(line, remark)| {
            format!("\n  {line:<width$}  {remark}")
                .trim_end()
                .to_owned()
        })
        .collect();
    command.after_help(format!("Examples:{lines}\n\n{own}").trim_end().to_owned())
}
