#!/usr/bin/env python3
"""Start-up and the check at exit, in a git workspace of 300,000 files.

Usage: [NEMOGATE=path] scripts/bench_workspace.py [FILES]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILES_PER_FOLDER = 30
FOLDERS_PER_FOLDER = 100
ROUNDS = 40
NEMOGATE = Path(os.environ.get("NEMOGATE", Path(__file__).parent.parent / "target/release/nemogate")).resolve()


def git(folder: Path, *arguments: str) -> None:
    settings = ["-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"]
    subprocess.run(["git", *settings, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def make_repository(top: Path, files: int) -> None:
    top.mkdir()
    git(top, "init", "--quiet", "--initial-branch=main")
    for number in range(files // FILES_PER_FOLDER):
        folder = top / f"package{number // FOLDERS_PER_FOLDER}" / f"module{number % FOLDERS_PER_FOLDER}"
        folder.mkdir(parents=True)
        for file in range(FILES_PER_FOLDER):
            os.close(os.open(f"{folder}/file{file}.txt", os.O_CREAT | os.O_WRONLY, 0o644))
    git(top, "add", ".")
    git(top, "commit", "--quiet", "--allow-empty", "--message=files")


def run(workspace: Path) -> tuple[float, float]:
    """Milliseconds until the command runs, and from then until nemogate has ended."""
    launched = time.time_ns()
    command = [str(NEMOGATE), "run", "--", "/bin/date", "+%s%N"]
    started = int(subprocess.run(command, cwd=workspace, check=True, stdout=subprocess.PIPE).stdout)
    return (started - launched) / 1e6, (time.time_ns() - started) / 1e6


def git_status(workspace: Path) -> float:
    began = time.time_ns()
    git(workspace, "status")
    return (time.time_ns() - began) / 1e6


def report(what: str, ours: float, other_name: str, other: float, target: float) -> bool:
    ratio = ours / other
    verdict = "met" if ratio <= target else "MISSED"
    print(f"{what}: {ours:.2f} ms; {other_name}: {other:.2f} ms; ratio {ratio:.2f}, target {target} ({verdict})")
    return ratio <= target


def measure(scratch: Path, files: int) -> bool:
    empty, large = scratch / "empty", scratch / "large"
    make_repository(empty, 0)
    make_repository(large, files)
    os.sync()
    git_status(large)
    run(empty)
    first_start, first_check = run(large)

    starts_empty, starts, checks, statuses = [], [], [], []
    for round_number in range(ROUNDS):
        # A walk of the large workspace empties the processor's caches, so each timed start follows a small run.
        run(empty)
        starts_empty.append(run(empty)[0])
        start, check = run(large)
        starts.append(start)
        checks.append(check)
        if round_number % 4 == 0:
            statuses.append(git_status(large))

    median, status = statistics.median, statistics.median(statuses)
    print(f"{files} files in {files // FILES_PER_FOLDER} folders; medians of {ROUNDS} runs")
    print(f"the first run there starts in {first_start:.2f} ms")
    return all(
        [
            report("start", median(starts), "in an empty repository", median(starts_empty), 1.2),
            report("check at exit", median(checks), "git status", status, 1.0),
            report("the first run's check", first_check, "git status", status, 1.0),
        ]
    )


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch) / "home"
        home.mkdir()
        os.environ.clear()
        os.environ.update(HOME=str(home), PATH="/usr/local/bin:/usr/bin:/bin")
        return 0 if measure(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 300_000) else 1


if __name__ == "__main__":
    sys.exit(main())
