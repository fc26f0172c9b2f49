//! The gateway's own process: how it is confined, and what becomes of a run when it fails.

use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::signal::{SIGSTOP, kill};

use crate::common::{read, wait_until, write_script};
use crate::fixture::{KEY, NAME, Net, unused_port};
use crate::server::{CHUNKED, Server, send, send_chunk};

const STATUS: &str = "curl -s -m 60 -o /dev/null -w %{http_code}";

#[test]
fn it_starts_with_the_first_packet_confined_and_ends_with_the_run() {
    let server = Server::hello();
    let net = Net::new(&server.rule("a.test", ""));
    let mut live = net.start(&[]);
    assert_eq!(live.running.gateway(), None);
    assert_eq!(live.sh(&format!("{STATUS} https://a.test")).stdout, "200");
    let gateway = live.running.gateway().unwrap();
    let status = read(format!("/proc/{gateway}/status"));
    for line in ["Seccomp:\t2", "NoNewPrivs:\t1", "CapPrm:\t0000000000000000"] {
        assert!(status.contains(line), "{line}: {status}");
    }
    // It is not dumpable, so only root may look.
    match std::fs::read(format!("/proc/{gateway}/environ")) {
        Ok(environment) => assert!(nix::unistd::geteuid().is_root() && environment.is_empty()),
        Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::PermissionDenied),
    }
    live.crash();
    wait_until("the gateway has gone", || {
        nemogate::procfs::Process::read(gateway).is_none_or(|process| !process.is_interruptible())
    });
}

#[test]
fn a_killed_gateway_cuts_its_connections_and_the_next_one_goes_on() {
    let server = Server::with(|seen, client| match seen.line().contains("/stream") {
        true => {
            send(client, CHUNKED);
            send_chunk(client, "open\n");
        }
        false => crate::server::answer(client, "", b"hello"),
    });
    let held = "credential.env = 'KEY'\nwhen_tainted = 'allow'";
    let net = Net::new(&(server.rule("a.test", "") + &server.rule("b.test", held)));
    let outside = unused_port();
    let mut live = net.start(&["--publish", &format!("{outside}:8000")]);
    live.sh("getent hosts a.test | cut -d' ' -f1 >address
             python3 -m http.server 8000 >/dev/null 2>&1 &
             { curl -sN -m 60 https://a.test/stream >out; echo $? >cut; } >/dev/null 2>&1 &
             for i in $(seq 1200); do [ -s out ] && curl -so /dev/null localhost:8000 && break; sleep 0.05; done")
        .ok();
    live.running.crash_gateway();

    let cut = live.sh("for i in $(seq 400); do [ -s cut ] || sleep 0.05; done; cat cut");
    assert!(!["", "0\n"].contains(&&*cut.stdout), "{cut:?}");
    // The new name comes first, and must not get the address that a program remembers for the old one.
    let both = format!(
        "{STATUS} https://b.test; {STATUS} --resolve a.test:443:$(cat address) https://a.test"
    );
    assert_eq!(live.sh(&both).stdout, "200200");
    let bearer = format!("Bearer {KEY}");
    let seen = server.seen();
    assert!(
        seen.iter()
            .any(|seen| seen.header("authorization") == Some(&bearer))
    );
    let mut visitor = TcpStream::connect(("127.0.0.1", outside)).unwrap();
    visitor.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let mut answer = String::new();
    visitor.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.0 200"), "{answer}");

    net.cli(&["stop", NAME]).ok();
    let ended = live.running.finish();
    assert!(
        ended.stderr.contains("the gateway failed 1 time"),
        "{ended:?}"
    );
    assert!(
        read(net.newest_log())
            .contains(r#""kind":"gateway_failed","reason":"it ended with signal: 9"#)
    );
    assert!(net.cli(&["log", "verify"]).ok().contains("signed"));
}

#[test]
fn a_program_cannot_take_a_port_between_two_gateways_and_so_block_a_revocation() {
    let server = Server::hello();
    let net = Net::new(&server.rule("a.test", ""));
    let port = unused_port();
    let mut live = net.start(&["--host-port", &port.to_string()]);
    let squat = format!(
        "import socket, time
s = socket.socket()
open('trying', 'w')
for _ in range(60000):
    try: s.bind(('127.0.0.1', {port})); s.listen(); open('taken', 'w'); time.sleep(60)
    except OSError: time.sleep(0.0005)"
    );
    crate::common::write(net.workspace().join("squat.py"), squat);
    live.sh("python3 squat.py >/dev/null 2>&1 &");
    wait_until("it tries", || net.workspace().join("trying").exists());
    // The second start comes after a pause.
    live.running.crash_gateway();
    live.sh(&format!("{STATUS} https://a.test"));
    live.running.crash_gateway();
    net.cli(&["policy", "revoke", NAME, "a.test"]).ok();
    assert!(!net.workspace().join("taken").exists());
}

#[test]
fn a_gateway_that_hangs_at_the_end_is_on_record() {
    let net = Net::new("");
    let mut live = net.start(&[]);
    live.sh(&format!("{STATUS} https://a.test"));
    kill(live.running.gateway().unwrap(), SIGSTOP).unwrap();
    let ended = live.running.finish();
    assert!(ended.stderr.contains("did not answer in time"), "{ended:?}");
    assert!(net.cli(&["log", "verify"]).ok().contains("signed"));
}

#[test]
fn a_gateway_that_hangs_cannot_keep_a_revoked_host_open() {
    let server = Server::hello();
    let net = Net::new(&server.rule("a.test", ""));
    let mut live = net.start(&[]);
    let status = format!("{STATUS} https://a.test");
    assert_eq!(live.sh(&status).stdout, "200");
    let hung = live.running.gateway().unwrap();
    kill(hung, SIGSTOP).unwrap();
    net.cli(&["policy", "revoke", NAME, "a.test"]).ok();
    assert_eq!(live.sh(&status).stdout, "403");
    assert_ne!(live.running.gateway(), Some(hung));
}

#[test]
fn a_credentials_command_that_hangs_holds_up_no_other() {
    let server = Server::hello();
    let net = Net::new("");
    let [started, release] = ["started", "release"].map(|name| net.outside(name));
    let slow = write_script(
        net.outside("slow"),
        &format!(
            "touch {started:?}; for i in $(seq 1000); do [ -e {release:?} ] || sleep 0.05; done; echo made-up-slow"
        ),
    );
    let held = |command: String| format!("credential.command = {command}\nwhen_tainted = 'allow'");
    net.set_profile(
        &(server.rule("a.test", &held(format!("[{slow:?}]")))
            + &server.rule("b.test", &held("['echo', 'made-up-quick']".into()))),
    );
    let live = net.start(&[]);
    live.sh(&format!("{STATUS} https://a.test >slow.out 2>&1 &"));
    wait_until("the command runs", || started.exists());
    assert_eq!(live.sh(&format!("{STATUS} https://b.test")).stdout, "200");
    net.cli(&["policy", "allow", NAME, "c.test"]).ok();
    assert_eq!(read(net.workspace().join("slow.out")), "");
    crate::common::write(release, "");
    wait_until("its request has ended", || {
        read(net.workspace().join("slow.out")) == "200"
    });
}
