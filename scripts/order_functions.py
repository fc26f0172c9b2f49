#!/usr/bin/env python3
"""Writes launch-order.ld, which has the linker put the code of a launch side by side.

Usage: scripts/order_functions.py
Needs perf, hyperfine, git, the right to profile (root), lld as the linker (Rust's default on x86-64), and a
checkout whose path has no space or comma. Takes a release build and a minute.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from bench_launch import INSPECTED_HOST, TOOLCHAINS, make_repository

ROOT = Path(__file__).resolve().parent.parent
BUILT = ROOT / "target/order"
LAUNCHES = 1500
# A fault maps 64 KiB. A pattern that brings more unused code than half of that, for each function used, gains nothing.
MOST_UNUSED = 32 * 1024
# In a v0 name: a crate's hash, an offset that depends on the length of one, and a suffix from LLVM.
VARYING = re.compile(r"(Cs|(?<![a-z])B)[0-9A-Za-z]{0,12}?_|\.llvm\.\d+$|\.\d+$")
# In this order, each process uses one stretch.
GROUPS = {
    frozenset({"inside"}): "Init and the starter",
    frozenset({"inside", "supervisor"}): "All three",
    frozenset({"supervisor"}): "The supervisor",
}


@dataclass(frozen=True)
class Section:
    file: str
    name: str
    size: int

    def pattern(self) -> str:
        """Matches it in other builds too, where hashes and folders differ."""
        if self.name.count(".") == 1:
            member = re.sub(r".*[(/]([0-9a-f]{16}-)?", "", self.file.removesuffix(")"))
            return f"*libc.a:{member}({self.name})" if "libc.a(" in self.file else f"*{member}({self.name})"
        return "*({})".format(VARYING.sub(r"\1*", self.name))


def build() -> None:
    """With its symbols, and with a map of where each came from."""
    flags = ["-Cstrip=none", f"-Clink-arg=-Wl,--no-demangle,-Map={BUILT}/map"]
    cargo = ["cargo", "rustc", "--locked", "--release", "--bin=nemogate", f"--target-dir={BUILT}"]
    subprocess.run([*cargo, "--", *flags], cwd=ROOT, check=True)


def sections_by_symbol() -> dict[str, Section]:
    found, section = {}, None
    for line in (BUILT / "map").read_text().splitlines():
        _, _, size, _, what = line.split(maxsplit=4)
        if start := re.fullmatch(r"(.*):\((\..*)\)", what):
            section = Section(start[1], start[2], int(size, 16)) if start[2].startswith(".text") else None
        elif section:
            found[what] = section
    return found


def sample(scratch: Path, flags: str) -> set[tuple[str, str]]:
    """Each symbol that was seen running, with where."""
    program, data = BUILT / "release/nemogate", scratch / "perf.data"
    launches = ["hyperfine", "-N", "--style=none", f"--runs={LAUNCHES}", f"{program} run {flags} -- /bin/true"]
    events = ["--event=cpu-clock/freq=25000/u", "--event=page-faults/period=7/u"]
    record = ["perf", "record", "--quiet", "--no-buildid", f"--output={data}", *events, "--", *launches]
    subprocess.run(record, cwd=scratch / "workspace", check=True, stderr=subprocess.DEVNULL)
    script = ["perf", "script", f"--input={data}", "--no-demangle", "--show-task-events", "--fields=pid,ip,sym,dso"]
    supervisors, seen = set(), set()
    for line in subprocess.run(script, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines():
        words = line.split()
        if "PERF_RECORD_COMM exec: nemogate" in line:
            supervisors.add(words[0])
        elif words[-1] == f"({program})":
            seen.add((words[2], "supervisor" if words[0] in supervisors else "inside"))
    return seen


def sample_launches() -> set[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for folder in ["workspace", *(f"home/{toolchain}" for toolchain in TOOLCHAINS)]:
            (scratch / folder).mkdir(parents=True)
        (scratch / "inspected.toml").write_text(INSPECTED_HOST)
        os.environ.clear()
        os.environ.update(HOME=f"{scratch}/home", PATH="/usr/local/bin:/usr/bin:/bin")
        seen = sample(scratch, "") | sample(scratch, "--profile ../inspected.toml")
        make_repository(scratch / "workspace")
        return seen | sample(scratch, "--profile strict")


def linker_script(sections: dict[str, Section], seen: set[tuple[str, str]]) -> str:
    used = {sections[symbol] for symbol, _ in seen if symbol in sections}
    spare: Counter[str] = Counter()
    for section in set(sections.values()):
        spare[section.pattern()] += MOST_UNUSED if section in used else -section.size
    users = defaultdict(set)
    for symbol, where in seen:
        if symbol in sections and spare[sections[symbol].pattern()] >= 0:
            users[sections[symbol].pattern()].add(where)
    if not users:
        sys.exit("perf saw none of nemogate's functions")
    lines = ["/* Written by scripts/order_functions.py. A line that matches nothing only costs speed. */"]
    lines += ["SECTIONS { .text.launch : {"]
    for group, title in GROUPS.items():
        lines += [f"/* {title} */", *sorted(pattern for pattern, where in users.items() if where == group)]
    return "\n".join([*lines, "} } INSERT BEFORE .text;", ""])


if __name__ == "__main__":
    build()
    (ROOT / "launch-order.ld").write_text(linker_script(sections_by_symbol(), sample_launches()))
