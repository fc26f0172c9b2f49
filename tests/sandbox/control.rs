//! The commands that reach a live run, when it or they misbehave.

use std::io::Write;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;

use nemogate::procfs::Process;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::common::{Fixture, Running, run, wait_until};

fn suspend(running: &mut Running) {
    running.signal(Signal::SIGSTOP);
    let pid = Pid::from_raw(running.child().id() as i32);
    wait_until("it has stopped", || {
        Process::read(pid).unwrap().is_stopped()
    });
}

#[test]
fn a_detached_run_starts_though_nobody_reads_its_name() {
    let fixture = Fixture::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = fixture.sh_command(&["--detach", "--name", "box"], "sleep 60");
    let ran = run(command.stdout(writer));
    let exec = fixture.nemogate(&["exec", "box", "--", "true"]);
    fixture.nemogate(&["stop", "box"]).ok();
    assert!(
        ran.stderr.starts_with("nemogate: box is running"),
        "{ran:#?}"
    );
    assert_eq!([ran.code, exec.code], [0, 0]);
}

#[test]
fn ending_exec_ends_all_that_its_command_started_and_nothing_else() {
    let fixture = Fixture::new();
    let _running = fixture.start("box", &[], "");
    let exec = |script| fixture.command(&["exec", "box", "--", "sh", "-c", script]);
    run(&mut exec("sleep 600 >/dev/null 2>&1 & echo $! >server")).ok();
    let children = "
        sleep 600 & echo $! >pids
        setsid sleep 600 & echo $! >>pids
        (sleep 600 & echo $! >>pids)
        (trap '' TERM; sleep 600 & echo $! >>pids; touch up; wait) &
        wait";
    let survivors = "for pid in $(cat pids); do kill -0 $pid 2>/dev/null && echo $pid; done; true";
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut client = Running::spawn(&mut exec(children));
        wait_until("it is up", || {
            std::fs::remove_file(fixture.workspace.join("up")).is_ok()
        });
        assert_eq!(run(&mut exec(survivors)).ok().lines().count(), 4);
        client.signal(signal);
        wait_until("they are gone", || {
            run(&mut exec(survivors)).ok().is_empty()
        });
        assert_eq!(client.finish().code, 128 + signal as i32);
    }
    run(&mut exec("kill -0 $(cat server)")).ok();
}

#[test]
fn a_suspended_run_is_named_as_such_and_does_nothing_later() {
    let fixture = Fixture::new();
    let mut running = fixture.start("box", &[], "");
    let policy =
        || fixture.nemogate(&["status", "box", "--json"]).json()["details"]["policy"].take();
    let before = policy();
    suspend(&mut running);
    for command in [
        &["exec", "box", "--", "touch", "late"][..],
        &["policy", "allow", "box", "example.test"],
        &["policy", "reload", "box"],
    ] {
        fixture.nemogate(command).refused("box is suspended");
    }
    assert!(
        fixture
            .nemogate(&["status", "box"])
            .stderr
            .contains("box is suspended")
    );
    running.signal(Signal::SIGCONT);
    assert!(before.is_string());
    assert_eq!(policy(), before);
    assert!(!fixture.workspace.join("late").exists());
    suspend(&mut running);
    fixture.nemogate(&["stop", "box"]).ok();
    assert_eq!(running.finish().code, 143);
}

#[test]
fn a_request_that_its_client_gave_up_on_is_not_carried_out() {
    use nemogate::channel::Channel;
    use nemogate::policy::network::Edit;
    use nemogate::supervisor::control::{Request, Response};
    use nemogate::supervisor::reload::Change;

    let fixture = Fixture::new();
    let mut running = fixture.start("box", &[], "");
    suspend(&mut running);
    let socket = UnixStream::connect(fixture.state().join("live/box.sock")).unwrap();
    let client = Channel::<Request, Response>::new(socket);
    let allow = Edit::Allow("example.test".parse().unwrap());
    client.send(&Request::Policy(Change::Edit(allow))).unwrap();
    // Another test's fork may hold the descriptor for a moment, so closing it is not enough.
    let fd = std::os::fd::AsRawFd::as_raw_fd(&std::os::fd::AsFd::as_fd(&client));
    nix::sys::socket::shutdown(fd, nix::sys::socket::Shutdown::Both).unwrap();
    running.signal(Signal::SIGCONT);
    let status = fixture.nemogate(&["status", "box", "--json"]).json();
    assert_eq!(status["details"]["hosts"], serde_json::json!([]));
}

#[test]
fn clients_that_stall_or_send_nonsense_hold_nobody_up() {
    let fixture = Fixture::new();
    let _running = fixture.start("box", &[], "");
    let mut clients = Vec::new();
    for start in [
        &b""[..],
        b"\x10",
        b"\x10\0\0\0\"sta",
        b"\x01\0\0\0?",
        b"\xff\xff\xff\xff",
    ] {
        for _ in 0..10 {
            let mut client = UnixStream::connect(fixture.state().join("live/box.sock")).unwrap();
            client.write_all(start).unwrap();
            clients.push(client);
        }
    }
    let status = fixture.nemogate(&["status", "box", "--json"]).json();
    assert!(status["layers"].is_array(), "{status}");
}

#[test]
fn a_reload_leaves_the_login_port_as_it_was() {
    let fixture = Fixture::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let free = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let ports = format!(
        "agent.login_ports = [{free}, {}]",
        taken.local_addr().unwrap().port()
    );
    let profile = fixture.profile("login", &ports);
    let _running = fixture.start("box", &["--profile", &profile], "");
    drop(taken);
    let details = || fixture.nemogate(&["status", "box", "--json"]).json()["details"].take();
    let before = details();
    assert_eq!(before["published"].as_array().unwrap().len(), 1);
    for _ in 0..2 {
        fixture.nemogate(&["policy", "reload", "box"]).ok();
        assert_eq!(details(), before);
        assert!(TcpListener::bind(("127.0.0.1", free)).is_err());
    }
}
