#!/usr/bin/env python3
"""What the guard costs in an unchanged repository, and what its first checkpoint costs.

Usage: [NEMOGATE=path] scripts/bench_workspace.py [FILES...]
"""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILES_PER_FOLDER = 30
FOLDERS_PER_FOLDER = 100
ROUNDS = 21
NEMOGATE = Path(os.environ.get("NEMOGATE", Path(__file__).parent.parent / "target/release/nemogate")).resolve()
RUN = [str(NEMOGATE), "run", "--", "/bin/true"]


def git(folder: Path, *arguments: str) -> None:
    settings = ["-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"]
    subprocess.run(["git", *settings, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def make_repository(top: Path, files: int) -> None:
    """Each file has content of its own, of 100 bytes to 4 KiB. The objects stay loose unless there are many."""
    top.mkdir()
    git(top, "init", "--quiet", "--initial-branch=main")
    sizes = random.Random(1)
    for number in range(files):
        module = number // FILES_PER_FOLDER
        folder = top / f"package{module // FOLDERS_PER_FOLDER}" / f"module{module % FOLDERS_PER_FOLDER}"
        if number % FILES_PER_FOLDER == 0:
            folder.mkdir(parents=True)
        (folder / f"file{number}.txt").write_text(f"line {number:14}\n" * sizes.randint(5, 200))
    git(top, "-c", f"core.bigFileThreshold={1 if files > 50_000 else '512m'}", "add", ".")
    git(top, "commit", "--quiet", "--allow-empty", "--message=files")


def milliseconds(command: list[str], folder: Path) -> float:
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return (time.perf_counter() - began) * 1000


def report(what: str, ours: float, other_name: str, other: float, target: float) -> bool:
    ratio = ours / other
    verdict = "met" if ratio <= target else "MISSED"
    print(f"  {what}: {ours:.1f} ms; {other_name}: {other:.1f} ms; ratio {ratio:.2f}, target {target} ({verdict})")
    return ratio <= target


def first_checkpoint(scratch: Path, large: Path) -> bool:
    firsts, copies = [], []
    for number in range(3):
        shutil.rmtree(scratch / "home/.local/state/nemogate/checkouts", ignore_errors=True)
        os.sync()
        firsts.append(milliseconds(RUN, large))
        os.sync()
        copies.append(milliseconds(["cp", "-a", str(large), f"copy{number}"], scratch))
    return report("the first run", statistics.median(firsts), "cp -a", statistics.median(copies), 1.0)


def unchanged_runs(empty: Path, large: Path) -> bool:
    os.sync()
    extras, statuses = [], []
    for _ in range(ROUNDS):
        statuses.append(milliseconds(["git", "status"], large))
        # A walk of the large workspace empties the processor's caches, so the timed small run is the second.
        milliseconds(RUN, empty)
        in_empty = milliseconds(RUN, empty)
        extras.append(milliseconds(RUN, large) - in_empty)
    what = "a run, less one in an empty repository"
    return report(what, statistics.median(extras), "git status", statistics.median(statuses), 1.5)


def measure(files: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "home").mkdir()
        os.environ.clear()
        os.environ.update(HOME=str(scratch / "home"), PATH="/usr/local/bin:/usr/bin:/bin")
        make_repository(scratch / "empty", 0)
        make_repository(scratch / "large", files)
        print(f"{files} files")
        return all([first_checkpoint(scratch, scratch / "large"), unchanged_runs(scratch / "empty", scratch / "large")])


if __name__ == "__main__":
    results = [measure(int(files)) for files in sys.argv[1:] or ["10000", "300000"]]
    sys.exit(0 if all(results) else 1)
