//! Terminals and pipes that are not read, do not block, or close.

use std::fs::File;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::process::{Child, Command, Stdio};

use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::Pid;

use crate::common::{Fixture, NEMOGATE, read, wait_until};

/// A process that is killed if the test ends first.
struct Process(Child);

impl Process {
    fn wait(&mut self) -> i32 {
        wait_until("it exits", || self.0.try_wait().unwrap().is_some());
        nemogate::exit::of_status(self.0.wait().unwrap()).into()
    }

    fn terminate(&self) {
        kill(Pid::from_raw(self.0.id() as i32), Signal::SIGTERM).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

/// Starts it on a new terminal, and gives the master end, which no other process has.
fn on_a_terminal(mut command: Command, flags: OFlag) -> (Process, File) {
    let own = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let master = open("/dev/ptmx", own, Mode::empty()).unwrap();
    let slave = nemogate::sys::terminal::open_peer(&master).unwrap();
    fcntl(&slave, FcntlArg::F_SETFL(flags)).unwrap();
    let stream = || slave.try_clone().unwrap();
    command.stdin(stream()).stdout(stream()).stderr(stream());
    (Process(command.spawn().unwrap()), master.into())
}

/// The master's reads fail once nobody has the other end.
fn read_to_end(mut master: File) -> String {
    let mut shown = Vec::new();
    let _ = master.read_to_end(&mut shown);
    String::from_utf8(shown).unwrap()
}

fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let size = fcntl(&writer, FcntlArg::F_GETPIPE_SZ).unwrap();
    writer.write_all(&vec![b'.'; size as usize]).unwrap();
    (reader, writer)
}

/// Writes more than the outer terminal takes, makes `up`, and goes on writing.
const FLOOD: &str = "head -c 70000 /dev/zero; touch up; yes";

fn wait_for_file(fixture: &Fixture, name: &str) {
    wait_until(name, || fixture.workspace.join(name).exists());
}

#[test]
fn an_unread_terminal_does_not_stall_the_timeout() {
    let fixture = Fixture::new();
    let command = fixture.sh_command(&["--timeout", "1s"], "yes");
    let (mut run, _master) = on_a_terminal(command, OFlag::empty());
    assert_eq!(run.wait(), 124);
}

#[test]
fn an_unread_terminal_does_not_stall_sigterm() {
    let fixture = Fixture::new();
    let (mut run, _master) = on_a_terminal(fixture.sh_command(&[], FLOOD), OFlag::empty());
    wait_for_file(&fixture, "up");
    run.terminate();
    assert_eq!(run.wait(), 143);
}

#[test]
fn an_unread_terminal_stalls_neither_the_guard_nor_stop() {
    let fixture = Fixture::new();
    let command = fixture.sh_command(&["--name", "box"], FLOOD);
    let (mut run, _master) = on_a_terminal(command, OFlag::empty());
    wait_for_file(&fixture, "up");
    let plant = ["exec", "box", "--", "sh", "-c", "echo planted >.envrc"];
    fixture.nemogate(&plant).ok();
    wait_until("the guard has taken it", || {
        let on_host = std::fs::read(fixture.workspace.join(".envrc"));
        on_host.unwrap_or_default().is_empty()
    });
    fixture.nemogate(&["stop", "box"]).ok();
    assert_eq!(run.wait(), 143);
}

#[test]
fn output_waits_for_a_reader_that_comes_after_the_end() {
    let fixture = Fixture::new();
    let script = "head -c 70000 /dev/zero | tr '\\0' x";
    let command = fixture.sh_command(&["--name", "box"], script);
    let (mut run, master) = on_a_terminal(command, OFlag::empty());
    wait_until("the run is on record as ended", || {
        let status = fixture.nemogate(&["status", "box", "--json"]);
        status.code == 0 && status.json()["ended"] == "exited"
    });
    assert!(read_to_end(master) == "x".repeat(70000));
    assert_eq!(run.wait(), 0);
}

#[test]
fn output_that_a_timeout_cuts_off_is_no_success() {
    let fixture = Fixture::new();
    let command = fixture.sh_command(&["--timeout", "2s"], "head -c 70000 /dev/zero");
    let (mut run, _master) = on_a_terminal(command, OFlag::empty());
    assert_eq!(run.wait(), 124);
}

#[test]
fn a_non_blocking_terminal_loses_no_output() {
    let fixture = Fixture::new();
    let _running = fixture.start("box", &[], "");
    let expected: String = (1..=100_000).map(|line| format!("{line}\r\n")).collect();
    for verb in [&["run"][..], &["exec", "box"]] {
        let command = fixture.command(&[verb, &["--", "seq", "100000"]].concat());
        let (mut process, mut master) = on_a_terminal(command, OFlag::O_NONBLOCK);
        // A byte at a time is slower than the writer, so the terminal fills up.
        let mut start = vec![0; 100_000];
        for byte in start.chunks_mut(1) {
            master.read_exact(byte).unwrap();
        }
        let shown = String::from_utf8(start).unwrap() + &read_to_end(master);
        assert!(shown == expected, "{} lines", shown.lines().count());
        assert_eq!(process.wait(), 0);
    }
}

#[test]
fn a_closed_terminal_gives_the_command_end_of_input() {
    let fixture = Fixture::new();
    for modes in ["sane", "raw"] {
        let script = format!("stty {modes}; touch {modes}; cat; exit 7");
        let (mut run, master) = on_a_terminal(fixture.sh_command(&[], &script), OFlag::empty());
        wait_for_file(&fixture, modes);
        drop(master);
        assert_eq!(run.wait(), 7);
    }
}

#[test]
fn a_closed_controlling_terminal_hangs_the_command_up() {
    let fixture = Fixture::new();
    let script = "trap 'echo hung up >result; exit' HUP; touch up; sleep 600 & wait";
    let mut command = fixture.program("setsid");
    command.args(["--ctty", NEMOGATE, "run", "--", "sh", "-c", script]);
    let (mut run, master) = on_a_terminal(command, OFlag::empty());
    wait_for_file(&fixture, "up");
    drop(master);
    run.wait();
    assert_eq!(read(fixture.workspace.join("result")), "hung up\n");
}

#[test]
fn a_full_standard_error_stalls_neither_the_timeout_nor_stop() {
    let fixture = Fixture::new();
    let (_reader, writer) = full_pipe();
    let start = |flags: &[&str]| {
        let mut command = fixture.sh_command(flags, "touch up; exec sleep 600");
        command
            .stdout(Stdio::null())
            .stderr(writer.try_clone().unwrap());
        Process(command.spawn().unwrap())
    };
    // This one has a warning to give before its command starts.
    let mut warned = start(&["--unsandboxed", "--name", "box"]);
    wait_for_file(&fixture, "up");
    fixture.nemogate(&["stop", "box"]).ok();
    assert_eq!(warned.wait(), 143);
    assert_eq!(start(&["--timeout", "1s"]).wait(), 124);
}

#[test]
fn a_message_waits_for_a_full_non_blocking_pipe() {
    let fixture = Fixture::new();
    let (reader, writer) = full_pipe();
    fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
    let mut command = fixture.sh_command(&["--unsandboxed"], "touch up");
    let mut run = Process(command.stderr(writer).spawn().unwrap());
    drop(command);
    wait_for_file(&fixture, "up");
    assert!(
        std::io::read_to_string(reader)
            .unwrap()
            .contains("UNGOVERNED")
    );
    assert_eq!(run.wait(), 0);
}

#[test]
fn sigterm_to_exec_on_a_terminal_ends_other_process_groups_too() {
    let fixture = Fixture::new();
    let _running = fixture.start("box", &[], "");
    let script = "set -m; trap '' HUP; sleep 600 & echo $! >pid; touch up; wait";
    let command = fixture.command(&["exec", "box", "--", "sh", "-c", script]);
    let (mut exec, _master) = on_a_terminal(command, OFlag::empty());
    wait_for_file(&fixture, "up");
    exec.terminate();
    assert_eq!(exec.wait(), 143);
    let probe = ["exec", "box", "--", "sh", "-c", "kill -0 $(cat pid)"];
    wait_until("the child is gone", || fixture.nemogate(&probe).code == 1);
}
