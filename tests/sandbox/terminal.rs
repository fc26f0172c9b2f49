//! Under a real pseudo-terminal, driven as a person would.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};

use nix::pty::{Winsize, openpty};
use nix::sys::termios::{LocalFlags, tcgetattr};

use crate::common::{Fixture, NEMOGATE, run, wait_until, write};

/// An interactive shell with job control, on a terminal of its own.
struct Session {
    fixture: Fixture,
    master: File,
    slave: File,
    screen: Arc<Mutex<String>>,
    shell: Child,
}

impl Session {
    fn new() -> Self {
        let fixture = Fixture::new();
        let pty = openpty(
            &Winsize {
                ws_row: 24,
                ws_col: 80,
                ws_xpixel: 0,
                ws_ypixel: 0,
            },
            None,
        )
        .unwrap();
        let (master, slave) = (File::from(pty.master), File::from(pty.slave));
        let stream = || slave.try_clone().unwrap();
        let mut shell = fixture.program("setsid");
        shell
            .args(["--ctty", "dash", "-i"])
            .env("N", NEMOGATE)
            .env("PS1", "host> ")
            .env("TERM", "xterm");
        let shell = shell
            .stdin(stream())
            .stdout(stream())
            .stderr(stream())
            .spawn()
            .unwrap();
        let (screen, mut reader) = (
            Arc::new(Mutex::new(String::new())),
            master.try_clone().unwrap(),
        );
        let shown = screen.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                shown
                    .lock()
                    .unwrap()
                    .push_str(&String::from_utf8_lossy(&buffer[..length]));
            }
        });
        let session = Self {
            fixture,
            master,
            slave,
            screen,
            shell,
        };
        session.expect("host> ");
        session
    }

    fn press(&self, keys: &str) -> &Self {
        (&self.master).write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for this text, and forgets everything up to its end.
    #[track_caller]
    fn expect(&self, text: &str) -> &Self {
        wait_until(&format!("the screen shows {text:?}"), || {
            let mut screen = self.screen.lock().unwrap();
            screen
                .find(text)
                .map(|at| screen.drain(..at + text.len()).count())
                .is_some()
        });
        self
    }

    fn is_cooked(&self) -> bool {
        tcgetattr(&self.slave)
            .unwrap()
            .local_flags
            .contains(LocalFlags::ICANON | LocalFlags::ECHO)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "the screen: {:?}",
                self.screen.lock().map(|screen| screen.clone())
            );
        }
        let _ = self.shell.kill().and(self.shell.wait());
    }
}

#[test]
fn the_command_has_its_own_terminal_and_follows_a_resize() {
    let session = Session::new();
    session.press("$N run -- bash -c 'trap \"stty size; exit\" WINCH; tty >/dev/stdout; cat <(stty size </dev/tty); sleep 60 & wait'\n");
    session.expect("/dev/pts/0\r\n24 80\r\n");
    run(session
        .fixture
        .program("stty")
        .args(["rows", "30"])
        .stdin(session.slave.try_clone().unwrap()))
    .ok();
    session.expect("30 80").expect("host> ");
}

#[test]
fn ctrl_c_reaches_the_command_and_the_gateway_survives() {
    let session = Session::new();
    session.press("$N run -- sh -c 'trap : INT; sh -c \"echo up$((1+1)); exec sleep 60\"; curl -s http://example.test | grep -c allow-host'; echo status=$?\n");
    session.expect("up2").press("\x03").expect("status=0");
}

#[test]
fn ctrl_z_suspends_everything_and_fg_resumes() {
    let session = Session::new();
    session
        .press("$N run -- sh -c 'echo up$((1+1)); read line; echo got-$line'\n")
        .expect("up2");
    session.press("\x1a").expect("Stopped").expect("host> ");
    assert!(session.is_cooked());
    session.press("fg\n");
    wait_until("it has the terminal again", || !session.is_cooked());
    session.press("word\r").expect("got-word").expect("host> ");
}

#[test]
fn a_shell_inside_has_job_control() {
    let session = Session::new();
    session
        .press("$N run --env 'PS1=in$((1+1))> ' -- dash -i; echo status=$?\n")
        .expect("in2> ");
    session
        .press("sh -c 'echo up$((1+1)); exec sleep 60'\r")
        .expect("up2")
        .press("\x1a")
        .expect("Stopped")
        .expect("in2> ");
    session
        .press("kill -KILL %1; wait; exit 5\r")
        .press("exit 5\r")
        .expect("status=5");
}

#[test]
fn modes_and_screen_are_restored_after_a_crash() {
    let session = Session::new();
    session.press("$N run -- sh -c 'stty raw -echo; printf \"\\033[?1049h\"; kill -KILL $$'; echo status=$?\n");
    session.expect("\x1b[?1049l").expect("status=137");
    assert!(session.is_cooked());
}

#[test]
fn in_a_pipeline_lines_and_ctrl_d_arrive_and_the_terminal_stays_cooked() {
    let session = Session::new();
    session
        .press("$N run -- sh -c 'echo up$((1+1)); tr a-z A-Z' | cat; echo status=$?\n")
        .expect("up2");
    assert!(session.is_cooked());
    session
        .press("quiet\n\x04")
        .expect("QUIET")
        .expect("status=0");
}

#[test]
fn exec_gets_a_terminal_too() {
    let session = Session::new();
    let _running = session.fixture.start("box", &[], "");
    session.press(
        "$N exec box -- sh -c 'test -t 0 && echo up$((1+1)) && exec sleep 60'; echo status=$?\n",
    );
    session.expect("up2").press("\x03").expect("status=130");
}

#[test]
fn a_yes_at_the_terminal_trusts_a_profile() {
    let session = Session::new();
    write(
        session.fixture.workspace.join("p.toml"),
        "process.env.A = \"from-profile\"",
    );
    session
        .press("$N run --profile p.toml -- true; echo status=$?\n")
        .expect("[y/N]")
        .press("\n")
        .expect("status=125");
    session
        .press("$N run --profile p.toml -- true; echo status=$?\n")
        .expect("[y/N]")
        .press("y\n")
        .expect("status=0");
    assert_eq!(
        session.fixture.sh(&["--profile", "p.toml"], "echo $A").ok(),
        "from-profile"
    );
}
