//! Keys stay in the supervisor's memory, and out of core dumps.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::children_of;
use crate::common::{Fixture, NEMOGATE, Running, read, run, text, wait_until};

const CANARY: &str = "canary-key-3f9a1c77e2d04b58";

/// A detached sandbox, which is stopped when the test ends.
struct Detached<'a> {
    fixture: &'a Fixture,
    supervisor: u32,
    command: u32,
}

impl<'a> Detached<'a> {
    fn start(fixture: &'a Fixture, arguments: &[&str]) -> Self {
        run(fixture.command(arguments).env("MODEL_KEY", CANARY)).ok();
        let mut status = serde_json::Value::Null;
        wait_until("its command runs", || {
            status = fixture.nemogate(&["status", "box", "--json"]).json();
            status["pid"].is_u64()
        });
        Self {
            fixture,
            supervisor: status["supervisor_pid"].as_u64().unwrap() as u32,
            command: status["pid"].as_u64().unwrap() as u32,
        }
    }
}

impl Drop for Detached<'_> {
    fn drop(&mut self) {
        self.fixture.nemogate(&["stop", "box"]);
    }
}

fn profile_with_a_key(fixture: &Fixture) -> String {
    let route = r#"
        [[inference.routes]]
        api = "openai"
        key = { env = "MODEL_KEY" }
        key_optional = true
    "#;
    fixture.profile("keyed", route)
}

fn memory_holds_canary(pid: u32) -> std::io::Result<bool> {
    let memory = File::open(format!("/proc/{pid}/mem"))?;
    // From the stack down. The supervisor's other mappings come and go.
    for mapping in read(format!("/proc/{pid}/maps")).lines().rev() {
        let (range, permissions) = mapping.split_once(' ').unwrap();
        if !permissions.starts_with("rw") {
            continue;
        }
        let (start, end) = range.split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start)?;
        // Half of it, since the allocator overwrites the start of what is freed.
        if memchr::memmem::find(&bytes, &CANARY.as_bytes()[16..]).is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Root can look, and finds the key in the supervisor alone. Nobody else can look at all.
#[track_caller]
fn assert_only_the_supervisor_holds_it(supervisor: u32) {
    let init = children_of(supervisor)[0];
    let command_line = |pid: u32| fs::read(format!("/proc/{pid}/cmdline")).ok();
    let mut children = children_of(init).into_iter();
    let starter = children.find(|pid| command_line(*pid) == command_line(init));
    let found = [supervisor, init, starter.unwrap()]
        .map(|pid| memory_holds_canary(pid).map_err(|error| error.kind()));
    if crate::is_root() {
        assert_eq!(found, [Ok(true), Ok(false), Ok(false)]);
    } else {
        assert_eq!(found, [Err(std::io::ErrorKind::PermissionDenied); 3]);
    }
}

#[test]
fn no_key_from_the_environment_is_in_the_memory_of_init_or_the_starter() {
    let fixture = Fixture::new();
    let profile = profile_with_a_key(&fixture);
    let flags = ["--name", "box", "--profile", &profile];

    let mut plain = fixture.sh_command(&flags, "touch up; cat");
    plain
        .env("MODEL_KEY", CANARY)
        .stdin(std::process::Stdio::piped());
    let mut running = Running::spawn(&mut plain);
    wait_until("it runs", || fixture.workspace.join("up").exists());
    assert_only_the_supervisor_holds_it(running.child().id());
    running.finish().ok();

    let detached = [&flags[..], &["--detach", "--", "sleep", "60"]].concat();
    let plan = text(&fixture.outside.join("saved.plan"));
    let save = [&["plan", "--out", &plan], &detached[..]].concat();
    run(fixture.command(&save).env("MODEL_KEY", CANARY)).ok();
    for arguments in [[&["run"], &detached[..]].concat(), vec!["apply", &plan]] {
        let sandbox = Detached::start(&fixture, &arguments);
        assert_only_the_supervisor_holds_it(sandbox.supervisor);
    }
}

#[test]
fn the_supervisor_is_not_dumpable_and_commands_are() {
    let fixture = Fixture::new();
    let arguments = ["run", "--name", "box", "--detach", "--", "sleep", "60"];
    let sandbox = Detached::start(&fixture, &arguments);
    // The kernel gives the files of a process that is not dumpable to root.
    let owner = |pid: u32| fs::metadata(format!("/proc/{pid}/environ")).unwrap().uid();
    assert_eq!(owner(sandbox.supervisor), 0);
    assert_eq!(owner(sandbox.command), nix::unistd::geteuid().as_raw());
    let script = "import ctypes; print(ctypes.CDLL(None).prctl(3, 0, 0, 0, 0))";
    let dumpable = fixture.nemogate(&["exec", "box", "--", "python3", "-c", script]);
    assert_eq!(dumpable.ok(), "1");
}

#[test]
fn a_supervisor_that_crashes_dumps_no_core() {
    use std::os::unix::process::ExitStatusExt;
    let fixture = Fixture::new();
    let script = format!(
        "ulimit -c $(ulimit -Hc); exec {} run -- sh -c 'touch up; sleep 60'",
        NEMOGATE
    );
    let mut running = Running::spawn(fixture.program("sh").args(["-c", &script]));
    wait_until("it runs", || fixture.workspace.join("up").exists());
    running.signal(nix::sys::signal::Signal::SIGABRT);
    let status = running.child().wait().unwrap();
    assert_eq!(status.signal(), Some(libc::SIGABRT));
    assert!(!status.core_dumped());
}
