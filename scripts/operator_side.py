"""A throwaway home and workspace for the checks of approvals, and what the operator does there."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

NEMOGATE = os.path.abspath(os.environ.get("NEMOGATE", Path(__file__).parent.parent / "target/release/nemogate"))

CATALOG = """
[[actions]]
name = "publish"
description = "Copy a build to the releases folder"
params = {{ file = "[a-z0-9.-]+" }}
inputs = ["dist/{{file}}"]
run = ["cp", "dist/{{file}}", "{releases}/"]
evidence = ["ls", "{releases}"]
verify = ["cmp", "dist/{{file}}", "{releases}/{{file}}"]
compensate = ["rm", "-f", "{releases}/{{file}}"]
write = ["{releases}"]
"""


class Operator:
    def __init__(self, root: Path, stack: contextlib.ExitStack) -> None:
        self.root, self.stack = root, stack
        self.releases, self.workspace = root / "releases", root / "shop"
        for folder in (root / "home", self.releases, self.workspace / "dist"):
            folder.mkdir(parents=True)
        self.env = {"HOME": str(root / "home"), "PATH": "/usr/local/bin:/usr/bin:/bin"}

    def profile(self, name: str, more: str = "") -> str:
        path = self.root / f"{name}.toml"
        path.write_text(CATALOG.format(releases=self.releases) + more)
        return str(path)

    def run(self, *arguments: str, check: bool = True) -> str:
        command = [NEMOGATE, *arguments]
        ran = subprocess.run(command, env=self.env, cwd=self.workspace, capture_output=True, text=True, check=False)
        assert ran.returncode == 0 or not check, ran
        return ran.stdout

    def begin(self, *arguments: str) -> "subprocess.Popen[str]":
        """Starts a command that is ended with the check."""
        pipe, null = subprocess.PIPE, subprocess.DEVNULL
        command = [NEMOGATE, *arguments]
        child = subprocess.Popen(
            command, env=self.env, cwd=self.workspace, stdin=null, stdout=pipe, stderr=null, text=True
        )
        self.stack.callback(child.wait)
        self.stack.callback(child.terminate)
        return child

    def start(self, name: str, *arguments: str) -> None:
        self.run("run", "--detach", "--name", name, *arguments)
        self.stack.callback(self.run, "stop", name)

    def propose(self, name: str, *request: str) -> str:
        return str(
            json.loads(self.run("exec", name, "--", "nemogate", "agent", "propose", *request, check=False))["id"]
        )

    def asked(self, subject: str) -> str:
        """Waits until such a request is in the queue, and gives its id."""
        for _ in range(3000):
            for waiting in json.loads(self.run("approvals", "--json")):
                if subject in waiting["subject"]:
                    return str(waiting["id"])
            time.sleep(0.01)
        raise TimeoutError(f"nothing asked for {subject}")


@contextlib.contextmanager
def operator() -> Iterator[Operator]:
    with tempfile.TemporaryDirectory(prefix="") as root, contextlib.ExitStack() as stack:
        yield Operator(Path(root).resolve(), stack)
