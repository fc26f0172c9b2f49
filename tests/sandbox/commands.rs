//! Ordinary programs work inside as they do outside.

use std::io::Write;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::common::{
    Fixture, NEMOGATE, Running, SYSTEM_PATH, read, run, text, wait_until, write, write_script,
};

#[test]
fn exit_statuses_are_a_shells() {
    let fixture = Fixture::new();
    write(fixture.workspace.join("data"), "");
    for flags in [&[][..], &["--unsandboxed"]] {
        let status = |command: &[&str]| {
            fixture
                .nemogate(&[&["run"], flags, &["--"], command].concat())
                .code
        };
        assert_eq!(status(&["sh", "-c", "exit 7"]), 7);
        assert_eq!(status(&["sh", "-c", "kill -TERM $$"]), 143);
        assert_eq!(status(&["sh", "-c", "kill -35 $$"]), 163);
        assert_eq!(status(&["./data"]), 126);
        assert_eq!(status(&["no-such-program"]), 127);
    }
    assert_eq!(
        fixture
            .nemogate(&["run", "--no-such-flag", "--", "true"])
            .code,
        125
    );
}

#[test]
fn a_run_with_nothing_to_report_prints_nothing() {
    let ran = Fixture::new().nemogate(&["run", "--profile", "strict", "--", "true"]);
    assert_eq!(
        (ran.code, ran.stdout.as_str(), ran.stderr.as_str()),
        (0, "", "")
    );
}

#[test]
fn pipes_end_of_input_and_head_behave() {
    let fixture = Fixture::new();
    let mut upper = Running::spawn(
        fixture
            .command(&["run", "--", "tr", "a-z", "A-Z"])
            .stdin(Stdio::piped()),
    );
    upper
        .child()
        .stdin
        .as_ref()
        .unwrap()
        .write_all(b"quiet")
        .unwrap();
    assert_eq!(upper.finish().ok(), "QUIET");
    assert_eq!(
        fixture.host_sh(&format!(
            "{{ {NEMOGATE} run -- yes || echo $? >status; }} | head -1; cat status"
        )),
        "y\n141"
    );
}

#[test]
fn dev_stdout_and_process_substitution_work_on_a_file() {
    let fixture = Fixture::new();
    let out = fixture.outside.join("out");
    fixture.host_sh(&format!(
        "{NEMOGATE} run -- bash -c 'cat <(echo one) >/dev/stdout' >{out:?}"
    ));
    assert_eq!(read(out), "one\n");
    assert_eq!(
        fixture.host_sh(&format!(
            "{NEMOGATE} run -- sh -c 'echo two >/dev/stdout' | cat"
        )),
        "two"
    );
}

#[test]
fn a_folder_as_standard_input_is_refused() {
    let fixture = Fixture::new();
    run(fixture
        .sh_command(&[], "touch started")
        .stdin(std::fs::File::open(&fixture.outside).unwrap()))
    .refused("is a folder");
}

#[test]
fn signals_reach_the_command() {
    let fixture = Fixture::new();
    for (signal, name) in [
        (Signal::SIGTERM, "TERM"),
        (Signal::SIGINT, "INT"),
        (Signal::SIGHUP, "HUP"),
    ] {
        let mut running = Running::spawn(&mut fixture.sh_command(
            &[],
            &format!("trap 'exit 9' {name}; touch {name}; for i in $(seq 600); do sleep 0.1; done"),
        ));
        wait_until("it traps", || fixture.workspace.join(name).exists());
        running.signal(signal);
        assert_eq!(running.finish().code, 9);
    }
}

#[test]
fn the_command_may_use_the_same_processors() {
    let (fixture, script) = (Fixture::new(), "grep Cpus_allowed_list /proc/self/status");
    assert_eq!(fixture.sh(&[], script).ok(), fixture.host_sh(script));
}

#[test]
fn init_reaps_orphans() {
    let script = "(sleep 0.01 & echo $! >pid); for i in $(seq 3000); do kill -0 $(cat pid) 2>/dev/null || exit 0; sleep 0.01; done; exit 1";
    Fixture::new().sh(&[], script).ok();
}

#[test]
fn toolchains_in_the_home_run_and_stay_read_only() {
    let fixture = Fixture::new();
    write_script(
        fixture.home.join(".nvm/versions/node/v1/lib/cli"),
        "cat \"$HOME/.nvm/versions/node/v1/lib/data\" \"$HOME/.nvm/versions/node/v1/etc/npmrc\"",
    );
    write(
        fixture.home.join(".nvm/versions/node/v1/lib/data"),
        "runtime",
    );
    write(
        fixture.home.join(".nvm/versions/node/v1/etc/npmrc"),
        "token",
    );
    std::fs::create_dir_all(fixture.home.join(".local/bin")).unwrap();
    symlink(
        fixture.home.join(".nvm/versions/node/v1/lib/cli"),
        fixture.home.join(".local/bin/tool"),
    )
    .unwrap();
    let path = format!("{}/.local/bin:{SYSTEM_PATH}", text(&fixture.home));
    assert_eq!(
        run(fixture
            .sh_command(&[], "tool; ! touch ~/.nvm/planted 2>/dev/null")
            .env("PATH", path))
        .ok(),
        "runtime"
    );
}

#[test]
fn a_program_named_by_path_is_granted_alone() {
    let fixture = Fixture::new();
    let tool = write_script(fixture.home.join("Downloads/tool"), "ls ~/Downloads");
    write(fixture.home.join("Downloads/taxes.pdf"), "");
    assert_eq!(fixture.nemogate(&["run", "--", &text(&tool)]).ok(), "tool");
}

#[test]
fn a_link_in_the_workspace_grants_no_program() {
    let fixture = Fixture::new();
    symlink(
        write_script(fixture.outside.join("private"), "echo canary"),
        fixture.workspace.join("build.sh"),
    )
    .unwrap();
    let ran = fixture.nemogate(&["run", "--", "./build.sh"]);
    assert_eq!((ran.code, ran.stdout.as_str()), (127, ""));
}

#[test]
fn a_virtualenv_outside_the_workspace_works() {
    let fixture = Fixture::new();
    let environment = fixture.outside.join("venv");
    fixture.host_sh(&format!("python3 -m venv --without-pip {environment:?}; for site in {environment:?}/lib/*/site-packages; do echo 'A = 42' >$site/mine.py; done"));
    assert_eq!(
        fixture
            .nemogate(&[
                "run",
                "--",
                &text(&environment.join("bin/python")),
                "-c",
                "import mine; print(mine.A)"
            ])
            .ok(),
        "42"
    );
}

#[test]
fn additions_to_a_package_cache_stay_private() {
    let fixture = Fixture::new();
    let cached = write(fixture.home.join(".cargo/registry/crate"), "host");
    assert_eq!(
        fixture
            .sh(
                &["--name", "a"],
                "cd ~/.cargo/registry; cat crate; echo -n sandbox >crate"
            )
            .ok(),
        "host"
    );
    assert_eq!(
        fixture
            .sh(&["--name", "a"], "cat ~/.cargo/registry/crate")
            .ok(),
        "sandbox"
    );
    assert_eq!(fixture.sh(&[], "cat ~/.cargo/registry/crate").ok(), "host");
    assert_eq!(read(cached), "host");
}

#[test]
fn python_gets_what_its_standard_library_needs() {
    let script = r#"
import asyncio, multiprocessing, os, pty, socket, subprocess, threading
assert multiprocessing.Pool(2).map(abs, [-1, -2]) == [1, 2]
asyncio.run(asyncio.sleep(0))
server = socket.socket(socket.AF_UNIX); server.bind("/tmp/s"); server.listen()
socket.socket(socket.AF_UNIX).connect("/tmp/s")
local = socket.create_server(("127.0.0.1", 0)); socket.create_connection(local.getsockname())
socket.gethostbyname(socket.gethostname())
pty.openpty()
thread = threading.Thread(target=print); thread.start(); thread.join()
assert os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)[1] == 0
assert subprocess.check_output(["sh", "-c", "readlink /proc/self/exe"]).endswith(b"readlink\n")
print("done")
"#;
    assert_eq!(
        Fixture::new()
            .nemogate(&["run", "--", "python3", "-c", script])
            .ok(),
        "done"
    );
}

#[test]
fn tar_unpacks_another_users_archive() {
    let fixture = Fixture::new();
    fixture.host_sh(
        "mkdir d; echo a > d/a; tar --owner=1234 --group=1234 --mode=g+s -cf t.tar d; rm -r d",
    );
    assert_eq!(
        fixture
            .sh(&[], "set -e; tar xf t.tar; tar cf again.tar d; cat d/a")
            .ok(),
        "a"
    );
}

#[test]
fn node_lists_its_interfaces() {
    let script = "console.log(require('os').networkInterfaces().lo[0].address, require('os').userInfo().uid === process.getuid())";
    assert_eq!(
        Fixture::new()
            .nemogate(&["run", "--", "node", "-e", script])
            .ok(),
        "127.0.0.1 true"
    );
}

#[test]
fn make_and_gcc_build_a_program_that_runs_from_tmp() {
    let fixture = Fixture::new();
    write(
        fixture.workspace.join("hello.c"),
        "#include <stdio.h>\nint main(void) { puts(\"hello\"); }\n",
    );
    assert_eq!(
        fixture
            .sh(&[], "make -s hello && cp hello /tmp && /tmp/hello")
            .ok(),
        "hello"
    );
}
