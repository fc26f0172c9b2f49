"""A small internet in a network namespace of its own, for the gateway's checks. Needs root."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

# Documentation space: public to the gateway, and routed nowhere.
ADDRESS = "203.0.113.10"
HOSTS = ["tunnel.test", "inspect.test", "denied.test"]
NEMOGATE = os.path.abspath(os.environ.get("NEMOGATE", Path(__file__).parent.parent / "target/release/nemogate"))

NGINX = """
daemon off; user root; pid nginx.pid; error_log stderr; worker_rlimit_nofile 16384;
events {{ worker_connections 8192; }}
http {{
  access_log {access_log}; sendfile on; keepalive_requests 100000000; types {{ text/html html; }}
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  ssl_certificate server.pem; ssl_certificate_key server.key; ssl_protocols TLSv1.2 TLSv1.3;
  server {{ listen 80 backlog=4096; listen 443 ssl backlog=4096; root www; }}
}}
"""

PROFILE = """
[network]
upstream_ca = "{root}/ca.pem"

[[network.allow]]
host = "tunnel.test"
ports = [22, 80, 443, 6379]

[[network.allow]]
host = "inspect.test"
requests = ["GET /**"]
"""


class Net:
    def __init__(self, root: Path, stack: contextlib.ExitStack) -> None:
        self.root = root
        self.stack = stack
        self.www = root / "www"
        self.workspace = root / "workspace"
        self.profile = root / "profile.toml"
        self.env = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin", "HOME": str(root / "home")}
        for folder in (self.www, self.workspace, root / "home"):
            folder.mkdir()
        self.profile.write_text(PROFILE.format(root=root))
        (self.www / "hello").write_text("hello\n")
        (root / "hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} {' '.join(HOSTS)}\n")
        self.must("mount", "--bind", "hosts", "/etc/hosts")
        self.must("ip", "link", "set", "lo", "up")
        self.must("ip", "address", "add", ADDRESS, "dev", "lo")
        self.make_certificates()

    def must(self, *command: str | Path) -> str:
        done = subprocess.run(command, cwd=self.root, env=self.env, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{command} failed: {done.stderr}")
        return done.stdout

    def make_certificates(self) -> None:
        new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"]
        self.must(*new, "-subj", "/CN=test root", "-keyout", "ca.key", "-out", "ca.pem")
        names = ",".join(f"DNS:{host}" for host in HOSTS)
        self.must(
            *new,
            *["-subj", "/CN=test server", "-keyout", "server.key", "-out", "server.pem"],
            *["-CA", "ca.pem", "-CAkey", "ca.key"],
            *["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"],
        )

    def start(self, command: Sequence[str | Path], cwd: Path | None = None) -> "subprocess.Popen[bytes]":
        """Starts a process that is stopped when the network is left."""
        process = self.stack.enter_context(
            subprocess.Popen(command, cwd=cwd or self.root, env=self.env, stdout=subprocess.DEVNULL)
        )
        self.stack.callback(process.terminate)
        return process

    def serve(self, port: int, *command: str | Path) -> None:
        self.start(command)
        for _ in range(200):
            with socket.socket() as probe:
                if probe.connect_ex((ADDRESS, port)) == 0:
                    return
            time.sleep(0.05)
        sys.exit(f"{command[0]} did not start")

    def serve_web(self, access_log: str = "off") -> None:
        (self.root / "nginx.conf").write_text(NGINX.format(access_log=access_log))
        self.serve(443, "nginx", "-p", self.root, "-c", "nginx.conf", "-e", "stderr")

    def sandboxed(self, *options: str) -> list[str]:
        """What goes before a command to run it in a sandbox that may reach two of the three hosts."""
        return [NEMOGATE, "run", "--profile", str(self.profile), *options, "--"]

    def run(self, command: Sequence[str]) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            command, cwd=self.workspace, env=self.env, capture_output=True, text=True, timeout=120, check=False
        )


@contextlib.contextmanager
def enter() -> Iterator[Net]:
    """Runs this program again in new network and mount namespaces, and sets them up."""
    if os.environ.get("TESTNET_PARENT") in (None, os.readlink("/proc/self/ns/net")):
        os.environ["TESTNET_PARENT"] = os.readlink("/proc/self/ns/net")
        os.execvp("unshare", ["unshare", "--net", "--mount", sys.executable, *sys.argv])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield Net(Path(folder), stack)
