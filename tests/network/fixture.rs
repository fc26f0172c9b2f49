//! The shared harness, with a network profile and a made-up key in every command.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::common::{self, Fixture, NEMOGATE, Ran, Running};
use crate::server::ROOT;

pub const KEY: &str = "made-up-0f1e2d3c4b5a69788796a5b4c3d2e1f0";
pub const NAME: &str = "live";

const PYTHON: &str = "import os, socket, ssl
def connect(host, port):
    s = socket.create_connection((host, port), 30); s.setsockopt(6, socket.TCP_NODELAY, 1); return s
def secure(host): return ssl.create_default_context().wrap_socket(connect(host, 443), server_hostname=host)
def ask(s, request):
    try: s.sendall(request); return s.recv(9999)[9:12].decode('latin1') or 'closed'
    except ConnectionError: return 'closed'
";

pub struct Net {
    pub fixture: Fixture,
    env: Vec<(&'static str, &'static str)>,
    descriptors: Option<u32>,
}

impl Net {
    /// `network` is the rest of a `[network]` section.
    pub fn new(network: &str) -> Self {
        let net = Self {
            fixture: Fixture::new(),
            env: vec![("KEY", KEY)],
            descriptors: None,
        };
        common::write(net.outside("root.pem"), ROOT.pem());
        net.set_profile(network);
        net
    }

    pub fn with_env(mut self, name: &'static str, value: &'static str) -> Self {
        self.env.push((name, value));
        self
    }

    pub fn with_descriptor_limit(self, most: u32) -> Self {
        Self {
            descriptors: Some(most),
            ..self
        }
    }

    pub fn set_profile(&self, network: &str) {
        common::write(
            self.outside("net.toml"),
            format!(
                "[network]\nupstream_ca = {:?}\n{network}\n",
                self.outside("root.pem")
            ),
        );
    }

    pub fn outside(&self, name: &str) -> PathBuf {
        self.fixture.outside.join(name)
    }

    pub fn workspace(&self) -> PathBuf {
        self.fixture.workspace.clone()
    }

    pub fn newest_log(&self) -> PathBuf {
        let state = nemogate::state::State::under(&self.fixture.home);
        state.log_path(state.runs().unwrap().last().unwrap())
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.fixture.program("prlimit");
        command
            .args(self.descriptors.map(|most| format!("--nofile={most}")))
            .arg(NEMOGATE)
            .args(arguments)
            .envs(self.env.clone());
        command
    }

    pub fn cli(&self, arguments: &[&str]) -> Ran {
        common::run(&mut self.command(arguments))
    }

    fn profiled(&self, verb: &str, arguments: &[&str]) -> Command {
        self.command(
            &[
                &[verb, "--profile", &common::text(&self.outside("net.toml"))],
                arguments,
            ]
            .concat(),
        )
    }

    pub fn with_profile(&self, verb: &str, arguments: &[&str]) -> Ran {
        common::run(&mut self.profiled(verb, arguments))
    }

    pub fn sh_with(&self, flags: &[&str], script: &str) -> Ran {
        self.with_profile("run", &[flags, &["--", "sh", "-c", script]].concat())
    }

    pub fn sh(&self, script: &str) -> Ran {
        self.sh_with(&[], script)
    }

    /// Runs a script that has `connect`, `secure` and `ask`.
    pub fn python(&self, script: &str) -> Ran {
        self.with_profile(
            "run",
            &["--", "python3", "-c", &format!("{PYTHON}{script}")],
        )
    }

    /// Starts a sandbox named [`NAME`] whose command is a shell that reads from the test.
    pub fn start(&self, flags: &[&str]) -> Live<'_> {
        let running = Running::spawn(
            self.profiled("run", &[&["--name", NAME], flags, &["--", "sh"]].concat())
                .stdin(Stdio::piped()),
        );
        let live = Live { net: self, running };
        common::wait_until("the sandbox runs", || live.sh("true").code == 0);
        live
    }
}

pub struct Live<'a> {
    net: &'a Net,
    pub running: Running,
}

impl Live<'_> {
    pub fn sh(&self, script: &str) -> Ran {
        self.net.cli(&["exec", NAME, "--", "sh", "-c", script])
    }

    pub fn crash(mut self) {
        self.running.child().kill().unwrap();
        self.running.finish();
    }
}

/// A port on loopback where nothing listens.
pub fn unused_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}
