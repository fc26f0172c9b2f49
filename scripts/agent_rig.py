"""What the checks on real agents share: the install, a namespace with no way out, and a scripted model."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
NEMOGATE = Path(os.environ.get("NEMOGATE", ROOT / "target/debug/nemogate")).resolve()
MODEL = ROOT / "target/debug/examples/scripted_model"
INSTALLED = Path(os.environ.get("NEMOGATE_AGENTS", Path.home() / ".cache/nemogate-agents"))
PACKAGES = ["@anthropic-ai/claude-code", "@openai/codex", "@google/gemini-cli", "opencode-ai"]

Say = str | dict[str, Any]


def install_and_isolate() -> None:
    """Installs what is missing, and starts this script again where only loopback exists."""
    if os.environ.get("NEMOGATE_ISOLATED"):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    subprocess.run(["cargo", "build", "-q", "--bins", "--example", "scripted_model"], cwd=ROOT, check=True)
    if not (INSTALLED / "node_modules/.bin/opencode").exists():
        subprocess.run(["npm", "install", "--prefix", INSTALLED, "--no-audit", "--no-fund", *PACKAGES], check=True)
    if not list(INSTALLED.glob("venv/lib/*/site-packages/openai")):
        subprocess.run([sys.executable, "-m", "venv", INSTALLED / "venv"], check=True)
        subprocess.run([INSTALLED / "venv/bin/pip", "install", "-q", "openai", "anthropic"], check=True)
    node = Path(shutil.which("node") or "node").resolve().parent
    env = {
        "PATH": f"{INSTALLED}/node_modules/.bin:{node}:/usr/bin:/bin:/usr/sbin:/sbin",
        "NEMOGATE": str(NEMOGATE),
        "NEMOGATE_AGENTS": str(INSTALLED),
        "NEMOGATE_ISOLATED": "1",
    }
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    sys.exit(subprocess.run([*unshare, sys.executable, "-B", "-u", *sys.argv], env=env, check=False).returncode)


@dataclass
class Model:
    url: str
    heard: list[dict[str, Any]] = field(default_factory=list)


@contextmanager
def scripted_model(script: Callable[[dict[str, Any]], list[Say]]) -> Iterator[Model]:
    with subprocess.Popen([MODEL], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        requests, answers = server.stdout, server.stdin
        assert requests and answers
        model = Model(f"http://127.0.0.1:{int(requests.readline())}")

        def serve() -> None:
            for line in requests:
                model.heard.append(json.loads(line))
                print(json.dumps(script(model.heard[-1])), file=answers, flush=True)

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield model
        finally:
            server.kill()
            thread.join()


@dataclass
class User:
    """A user with an empty home and environment."""

    home: Path
    env: dict[str, str]

    def repository(self, name: str) -> Path:
        path = self.home / name
        subprocess.run(["git", "init", "-q", path], env=self.env, check=True)
        return path

    def write(self, name: str, text: str) -> Path:
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def command(self, options: list[str], program: list[str]) -> list[str]:
        interpreter = Path(sys.base_prefix).resolve()
        return [str(NEMOGATE), "run", "--read", str(INSTALLED), "--read", str(interpreter), *options, "--", *program]

    def run(self, folder: Path, options: list[str], program: list[str]) -> str:
        done = subprocess.run(
            self.command(["--timeout", "120", *options], program),
            cwd=folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        return f"{done.stdout}\nexit {done.returncode}"


@contextmanager
def new_user(env: dict[str, str]) -> Iterator[User]:
    with tempfile.TemporaryDirectory() as home:
        yield User(Path(home), {"HOME": home, "PATH": os.environ["PATH"], "LANG": "C.UTF-8", **env})


@dataclass
class Terminal:
    tmux: list[str]

    def screen(self) -> str:
        return subprocess.check_output([*self.tmux, "capture-pane", "-p", "-J", "-S", "-200"], text=True)

    def shows(self, text: str, seconds: float = 40) -> bool:
        deadline = time.monotonic() + seconds
        while text not in self.screen() and time.monotonic() < deadline:
            time.sleep(0.2)
        return text in self.screen()

    def enter(self, *keys: str) -> None:
        for key in (*keys, "Enter"):
            # Keys that come together are taken for a paste.
            time.sleep(0.7)
            subprocess.run([*self.tmux, "send-keys", key], check=True)


@contextmanager
def terminal(user: User, folder: Path, command: list[str]) -> Iterator[Terminal]:
    tmux = ["tmux", "-S", str(user.home / "tmux.socket")]
    stay = ["sh", "-c", '"$@"; echo "exit $?"; sleep 60', "sh"]
    subprocess.run([*tmux, "new", "-d", "-x", "900", "-y", "50", *stay, *command], cwd=folder, env=user.env, check=True)
    try:
        yield Terminal(tmux)
    finally:
        subprocess.run([*tmux, "kill-server"], check=False)


def report(name: str, checks: dict[str, bool], output: str) -> bool:
    failed = [check for check, passed in checks.items() if not passed]
    print(f"{name}: {len(checks) - len(failed)} of {len(checks)}" + "".join(f"\n  FAILED: {check}" for check in failed))
    if failed or "-v" in sys.argv:
        print(output)
    return not failed


def main(checks: dict[str, Callable[[], bool]]) -> None:
    """Runs the checks that the command line names, or all of them."""
    install_and_isolate()
    chosen = [name for name in sys.argv[1:] if name != "-v"] or list(checks)
    passed = [checks[name]() for name in chosen]
    sys.exit(0 if all(passed) else 1)
