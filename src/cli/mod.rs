//! Arguments in, text or JSON out. Nothing is decided here.

mod agent;
mod approvals;
mod blueprint;
mod changes;
mod console;
mod doctor;
mod examples;
mod import;
mod lab;
mod learn;
mod log;
mod options;
mod output;
mod plan;
mod policy;
mod profile;
mod rails;
mod receipt;
mod reference;
mod run;
mod sandboxes;
mod selftest;
mod skills;
mod snapshot;
mod status;
mod taint;
mod undo;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::exit;
use crate::state::State;
use crate::supervisor::{self, Prepared, recovery};

/// A Linux sandbox launcher for AI agents
#[derive(Parser)]
#[command(name = "nemogate", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "Examples:
  nemogate run -- make test                 the current folder is writable, and nothing else
  nemogate run --read ~/data -- ./train.py  grant one more folder
  nemogate plan --why ~/.ssh                is this path reachable, and by which rule?
  nemogate doctor                           can this machine make a sandbox?";

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a command in a sandbox
    Run(run::Run),
    /// Show what `run` would do, or save it for `apply`
    Plan(plan::Plan),
    /// Run a saved plan, if planning again gives the same one
    Apply(run::Apply),
    /// List sandboxes, or show one's layers as the kernel reports them
    Status(status::Status),
    /// Run a second command in a live sandbox, under the same locks
    Exec(sandboxes::Exec),
    /// End a sandbox
    Stop(sandboxes::Stop),
    /// Delete an ended sandbox's home and snapshots
    Rm(sandboxes::Remove),
    /// Change what a running sandbox may reach
    #[command(subcommand)]
    Policy(policy::Policy),
    /// Show what waits for your approval
    Approvals(approvals::Approvals),
    /// Allow a request that waits
    Approve(approvals::Approve),
    /// Refuse a request that waits
    Deny(approvals::Deny),
    /// Serve a page that shows sandboxes, decisions, the queue and receipts, live
    Console(console::Console),
    /// List, export and verify the receipts of actions
    #[command(subcommand, alias = "receipts")]
    Receipt(receipt::Receipt),
    /// Inside a sandbox: propose and execute actions
    #[command(subcommand)]
    Agent(agent::Agent),
    #[command(name = crate::actions::runner::VERB, hide = true)]
    ActionSandbox,
    #[command(name = crate::gateway::process::VERB, hide = true)]
    Gateway,
    #[command(name = crate::upkeep::VERB, hide = true)]
    PruneState { root: std::path::PathBuf },
    /// Show or verify a run's record of decisions
    Log(log::Log),
    /// Show or clear the marks that untrusted data leaves on workspaces and homes
    #[command(subcommand)]
    Taint(taint::Taint),
    /// List, add, approve and revoke the skills that agents keep for later runs
    Skills(skills::Skills),
    /// Show all that a run changed
    Diff(undo::Diff),
    /// Put back what a run changed
    Undo(undo::Undo),
    /// List, show, apply or discard what a run wrote that is being held
    Changes(changes::Changes),
    /// Store, restore, export and import a sandbox's home
    #[command(subcommand)]
    Snapshot(snapshot::Snapshot),
    /// Make, seal, verify and install blueprints
    #[command(subcommand)]
    Blueprint(blueprint::Blueprint),
    /// List, show, trust and learn profiles
    #[command(subcommand)]
    Profile(profile::Profile),
    /// Run the rails for another harness
    #[command(subcommand)]
    Rails(rails::Rails),
    /// Check the stored state, try the whole set-up, and name the cure for whatever is wrong
    Doctor(doctor::Doctor),
    /// Print a completion script for your shell
    Completions(reference::Completions),
    /// Print the manual page
    Manual,
    /// Try to escape, with and without a sandbox, and show both side by side
    Selftest(selftest::Selftest),
    #[command(hide = true)]
    Probe(selftest::Probe),
    /// Show a scripted agent under attack, governed and ungoverned, side by side
    Lab(lab::Lab),
    #[command(hide = true)]
    LabAgent,
}

/// Runs the command line, and gives the status to exit with.
pub fn main() -> u8 {
    crate::sys::names::use_built_in_lookups();
    // These exit with their command's status, so their own failures need a status apart.
    let stands_for_a_command = std::env::args_os()
        .nth(1)
        .is_some_and(|verb| ["run", "apply", "exec"].iter().any(|own| verb == *own));
    // Started before the arguments are parsed, the kernel's work overlaps with that too, and init's
    // memory stays small. If it fails, `run` tries again and says why.
    let mut prepared = None;
    if run::is_plain() {
        prepared = supervisor::prepare(&Default::default()).ok();
    }
    let command = match parse() {
        Ok(command) => command,
        Err(error) => {
            let _ = documented()
                .try_get_matches()
                .err()
                .as_ref()
                .unwrap_or(&error)
                .print();
            return if error.use_stderr() && stands_for_a_command {
                exit::REFUSED
            } else {
                error.exit_code() as u8
            };
        }
    };
    let status = dispatch(command, prepared).unwrap_or_else(|error| {
        if output::is_closed_pipe(&error) {
            exit::CLOSED_PIPE
        } else {
            exit::NotStarted::of(error).report()
        }
    });
    crate::spool::finish(status)
}

/// Describing every verb to the parser takes a tenth of a launch, so `run` is parsed by itself.
fn parse() -> Result<Command, clap::Error> {
    match std::env::args_os().nth(1) {
        Some(verb) if verb == "run" => {
            run::Run::try_parse_from(std::env::args_os().skip(1)).map(Command::Run)
        }
        _ => Cli::try_parse().map(|cli| cli.command),
    }
}

/// The command line with all its examples, which a launch does not need.
fn documented() -> clap::Command {
    examples::add(Cli::command())
}

fn dispatch(command: Command, prepared: Option<Prepared>) -> Result<u8> {
    let command = match command {
        // One has no state folder, and the other works for a run that is alive.
        Command::Agent(agent) => return agent.run(),
        Command::ActionSandbox => return crate::supervisor::actions::supervise_one(),
        Command::Gateway => return crate::gateway::process::main().map(|()| 0),
        Command::PruneState { root } => {
            let state = State {
                root,
                ..State::locate()?
            };
            return crate::upkeep::prune_unless_busy(&state).map(|()| 0);
        }
        // These fork init before they open the state, which may load the signing key.
        Command::Run(run) => return run.run(prepared),
        Command::Apply(apply) => return apply.run(),
        Command::Profile(profile::Profile::Learn(learn)) => return learn.run(),
        other => other,
    };
    // These make user namespaces or stand for an agent, and load no key.
    if !matches!(
        command,
        Command::Selftest(_) | Command::Probe(_) | Command::Lab(_) | Command::LabAgent
    ) {
        crate::sys::process::forbid_dumps()?;
    }
    let state = State::locate()?;
    match (recover(&state), &command) {
        // These are how the operator finds the cause, such as a full disk, and removes it.
        (
            Err(error),
            Command::Status(_)
            | Command::Log(_)
            | Command::Doctor(_)
            | Command::Stop(_)
            | Command::Rm(_)
            | Command::Diff(_)
            | Command::Undo(_)
            | Command::Changes(_),
        ) => crate::text::say(format_args!("{error:#}")),
        (finished, _) => finished?,
    }
    match command {
        Command::Exec(exec) => return exec.run(&state),
        Command::Policy(policy) => policy.run(&state),
        Command::Approvals(approvals) => approvals.run(&state),
        Command::Approve(approve) => approve.run(&state),
        Command::Deny(deny) => deny.run(&state),
        Command::Console(console) => console.run(&state),
        Command::Receipt(receipt) => receipt.run(&state),
        Command::Agent(_)
        | Command::ActionSandbox
        | Command::Gateway
        | Command::PruneState { .. }
        | Command::Run(_)
        | Command::Apply(_) => {
            unreachable!("they were run above")
        }
        Command::Log(log) => log.run(&state),
        Command::Skills(skills) => skills.run(&state),
        Command::Taint(taint) => taint.run(&state),
        Command::Changes(changes) => return changes.run(&state),
        Command::Diff(diff) => diff.run(&state),
        Command::Undo(undo) => undo.run(&state),
        Command::Snapshot(snapshot) => snapshot.run(&state),
        Command::Plan(plan) => plan.run(&state),
        Command::Status(status) => status.run(&state),
        Command::Stop(stop) => stop.run(&state),
        Command::Rm(remove) => remove.run(&state),
        Command::Blueprint(blueprint) => blueprint.run(&state),
        Command::Profile(profile) => return profile.run(&state),
        Command::Rails(rails) => rails.run(&state),
        Command::Doctor(doctor) => doctor.run(&state),
        Command::Completions(completions) => completions.run(),
        Command::Manual => reference::print_manual(),
        Command::Selftest(selftest) => return selftest.run(),
        Command::Lab(lab) => return lab.run(),
        Command::LabAgent => output::print_json(&crate::lab::agent::work()?),
        Command::Probe(probe) => probe.run(),
    }
    .map(|()| 0)
}

/// Finishes what interrupted commands and crashed runs have left.
fn recover(state: &State) -> Result<()> {
    let recovered = crate::workspace::transaction::finish_interrupted(state);
    recovery::finish_crashed_runs(state).and(recovered)
}

fn open_state() -> Result<State> {
    let state = State::locate()?;
    recover(&state)?;
    Ok(state)
}
