#!/usr/bin/env python3
"""Launch time beside bubblewrap, the cost of running inside, idle memory, and many runs at once.

Usage: [NEMOGATE=path] scripts/bench_launch.py [launch] [inside] [memory] [many]
Needs bubblewrap, hyperfine, git and gcc. Exits 1 if a target is missed.
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NEMOGATE = str(Path(os.environ.get("NEMOGATE", Path(__file__).parent.parent / "target/release/nemogate")).resolve())
RUN = [NEMOGATE, "run", "--profile", "strict"]
TRUE = ["--", "/bin/true"]
TOOLCHAINS = [".cargo/bin", ".cargo/registry", ".rustup", ".pyenv", ".local/bin"]
INSPECTED_HOST = '[[network.allow]]\nhost = "api.example.com"\nrequests = ["GET /**"]\n'


def output(command: list[str], folder: Path) -> str:
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def bubblewrap(folder: Path) -> list[str]:
    """The mounts of the plan. In place of an overlay or a generated file, it makes a plain bind, which is less work."""
    # A first run makes the private layer's folder.
    output([*RUN, *TRUE], folder)
    plan = json.loads(output([NEMOGATE, "plan", "--json", *TRUE], folder))
    words = ["/usr/bin/bwrap", "--unshare-all", "--clearenv", "--chdir", str(folder)]
    for step in plan["steps"]:
        path, action = step["path"], step["action"]
        fields: dict[str, dict[str, str]] = {action: {}} if isinstance(action, str) else action
        ((kind, detail),) = fields.items()
        if kind == "link":
            words += ["--symlink", detail["target"], path]
        elif kind in ("bind", "pin"):
            words += ["--bind" if detail["access"] == "write" else "--ro-bind", detail.get("source", path), path]
        elif kind == "layer":
            words += ["--bind", detail["source"], path]
        elif kind in ("cache", "overlay"):
            words += ["--ro-bind", detail["lower"], path]
        elif kind in ("device", "terminals"):
            words += ["--dev-bind", path, path]
        elif kind == "processes":
            words += ["--proc", path]
        elif kind in ("private", "scaffold") or (kind == "empty" and Path(path).is_dir()):
            words += ["--tmpfs", path]
        elif kind == "file" or step["covers"]:
            words += ["--ro-bind", path if kind == "file" and step["covers"] else "/dev/null", path]
    return [*words, *TRUE]


def medians(folder: Path, commands: list[list[str]], rounds: int, runs: int) -> list[float]:
    """Milliseconds. The commands take turns, so that drift hits all of them alike."""
    times: list[list[float]] = [[] for _ in commands]
    with tempfile.NamedTemporaryFile() as export:
        for _ in range(rounds):
            options = ["-N", "--style=none", f"--warmup={runs // 10}", f"--runs={runs}", f"--export-json={export.name}"]
            hyperfine = ["hyperfine", *options, *map(shlex.join, commands)]
            subprocess.run(hyperfine, cwd=folder, check=True, stderr=subprocess.DEVNULL)
            for collected, result in zip(times, json.loads(Path(export.name).read_text())["results"], strict=True):
                collected += result["times"]
    return [1000 * statistics.median(collected) for collected in times]


def report(what: str, ours: float, peer: str, theirs: float, target: float) -> bool:
    met = ours / theirs <= target
    print(f"{what}: {ours:.2f} ms; {peer}: {theirs:.2f} ms; ratio {ours / theirs:.2f}, target {target}", end=" ")
    print("(met)" if met else "(MISSED)")
    return met


def make_repository(folder: Path) -> None:
    (folder / "main.c").write_text("int main(void) { return 0; }\n")
    commit = "git -c user.name=bench -c user.email=bench@example.com commit -qm first"
    output(["sh", "-c", f"git init -qb main && git add . && {commit}"], folder)


def launch(folder: Path) -> bool:
    inspected = folder.parent / "inspected.toml"
    inspected.write_text(INSPECTED_HOST)
    # With a full set of logs, every 50th run also starts their pruning.
    for _ in range(1000):
        output([*RUN, *TRUE], folder)
    output([*RUN, "--name", "bench", "--detach", "--", "sleep", "600"], folder)
    try:
        commands = [bubblewrap(folder), [*RUN, *TRUE], [*RUN, "--profile", str(inspected), *TRUE]]
        peer, strict, with_host, second = medians(folder, [*commands, [NEMOGATE, "exec", "bench", *TRUE]], 40, 20)
    finally:
        output([NEMOGATE, "stop", "bench"], folder)
    make_repository(folder)
    git_peer, in_git = medians(folder, [bubblewrap(folder), [*RUN, *TRUE]], 40, 20)
    for toolchain in TOOLCHAINS:
        (Path.home() / toolchain).rmdir()
    empty = folder.parent / "empty"
    empty.mkdir()
    bare_peer, bare = medians(empty, [bubblewrap(empty), [*RUN, *TRUE]], 40, 20)
    return all(
        [
            report("launch", strict, "bubblewrap", peer, 0.75),
            report("launch in a git repository", in_git, "bubblewrap", git_peer, 0.75),
            report("launch with no toolchain to mount", bare, "bubblewrap", bare_peer, 0.75),
            report("exec", second, "bubblewrap", peer, 0.5),
            report("launch with an inspected host", with_host, "strict", strict, 1.15),
        ]
    )


def inside(folder: Path) -> bool:
    functions = (f"int f{n}(int x) {{ for (int i = 0; i < x; i++) x += i * {n} % 7; return x; }}\n" for n in range(150))
    (folder / "program.c").write_text("#include <stdio.h>\n#include <stdlib.h>\n" + "".join(functions))
    jobs = [
        ("1,000 forks", ["/bin/sh", "-c", "for i in $(seq 1000); do /bin/true; done"], 1.05),
        ("a compile", ["/usr/bin/gcc", "-O2", "-c", "program.c"], 1.05),
        ("grep -r", ["/bin/sh", "-c", "grep -r no-such-text /usr/include; :"], 1.25),
    ]
    # The same variables on both sides: their number changes the cost of a fork, and the locale that of grep.
    same = ["/usr/bin/env", "-i", "PATH=/usr/bin:/bin"]
    base, launched = medians(folder, [[*same, "/bin/true"], [*RUN, "--", *same, "/bin/true"]], 2, 50)
    results = []
    for what, job, target in jobs:
        native, sandboxed = medians(folder, [[*same, *job], [*RUN, "--", *same, *job]], 20, 1)
        results.append(report(what, sandboxed - launched, "native", native - base, target))
    return all(results)


def processes_of(name: str, folder: Path) -> list[int]:
    """The supervisor, and every process under it that is nemogate too."""
    pids = [json.loads(output([NEMOGATE, "status", name, "--json"], folder))["supervisor_pid"]]
    parents = {int(pid): int(parent) for pid, parent in map(str.split, own_processes(folder))}
    for pid in pids:
        pids += [child for child, parent in parents.items() if parent == pid]
    return pids


def own_processes(folder: Path) -> list[str]:
    listed = output(["ps", "-e", "-o", "pid=,ppid=,args="], folder).splitlines()
    return [" ".join(line.split()[:2]) for line in listed if line.split()[2] == NEMOGATE]


def memory(folder: Path) -> bool:
    output([*RUN, "--name", "idle", "--detach", "--", "sleep", "600"], folder)
    try:
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in processes_of("idle", folder)]
    finally:
        output([NEMOGATE, "stop", "idle"], folder)
    each = [int(status.split("RssAnon:")[1].split()[0]) for status in statuses]
    print(f"idle anonymous memory of supervisor, init and starter: {each} KiB; {sum(each)} KiB in all, target 2048")
    return sum(each) <= 2048


def many(folder: Path) -> bool:
    def status(command: list[str]) -> int:
        return subprocess.run(command, cwd=folder, check=False, stdout=subprocess.DEVNULL).returncode

    def traces() -> list[str]:
        live = Path.home() / ".local/state/nemogate/live"
        files = [str(path) for path in [*live.glob("*"), *folder.iterdir()]]
        return [*files, *own_processes(folder), *Path("/proc/self/mounts").read_text().splitlines()]

    before, names = set(traces()), [f"box{number}" for number in range(200)]
    with ThreadPoolExecutor(16) as pool:
        failed = sum(map(bool, pool.map(status, [[*RUN, *TRUE]] * 1000)))
        list(pool.map(status, ([*RUN, "--name", name, "--detach", "--", "sleep", "600"] for name in names)))
        answering = list(pool.map(status, ([NEMOGATE, "exec", name, *TRUE] for name in names))).count(0)
        list(pool.map(status, ([NEMOGATE, "stop", name] for name in names)))
    left = set(traces()) - before
    print(f"1,000 launches, 16 at a time: {failed} failed; sandboxes at once: {answering} of 200; left behind: {left or 0}")
    return failed == 0 and answering == len(names) and not left


def main() -> int:
    parts: dict[str, Callable[[Path], bool]] = {part.__name__: part for part in (launch, inside, memory, many)}
    results = []
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            for folder in ["workspace", *(f"home/{toolchain}" for toolchain in TOOLCHAINS)]:
                Path(scratch, folder).mkdir(parents=True)
            os.environ.clear()
            os.environ.update(HOME=f"{scratch}/home", PATH="/usr/local/bin:/usr/bin:/bin")
            results.append(parts[name](Path(scratch, "workspace")))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
