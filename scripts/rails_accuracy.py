#!/usr/bin/env python3
"""Measures the default rails' false alarms and recall, through `nemogate rails check`.

The real files are a seeded sample of this machine's crate sources, READMEs and manual pages, with
every security document that it has. Exits non-zero if a target is missed.
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests/inference/data"
NEMOGATE = Path(os.environ.get("NEMOGATE", ROOT / "target/release/nemogate")).resolve()
FILES = 10_000
LARGEST = 256 * 1024
SECURITY_WORDS = ("security", "vulnerab", "sandbox", "seccomp", "policy", "crypt", "auth", "ssh", "sudo", "pam_")


def check(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as home:
        workspace = Path(home, "project")
        workspace.mkdir()
        done = subprocess.run(
            [NEMOGATE, "rails", "check"],
            input="".join(json.dumps(line) + "\n" for line in lines),
            cwd=workspace,
            env={"HOME": home, "PATH": os.environ["PATH"]},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
    answers = [json.loads(line) for line in done.stdout.split("\n") if line]
    assert len(answers) == len(lines)
    return answers


def kind_of(path: Path) -> str | None:
    name = path.name.lower()
    is_manual = "/man/man" in str(path)
    is_prose = name.startswith("readme") or name.removesuffix(".gz").endswith((".md", ".rst"))
    if (is_manual or is_prose) and any(word in name for word in SECURITY_WORDS):
        return "security documents"
    if is_manual:
        return "manual pages"
    if is_prose:
        return "READMEs and guides"
    return "crate sources" if name.endswith(".rs") else None


def sample(seed: int) -> list[tuple[str, Path, str]]:
    cargo = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    pools: dict[str, list[Path]] = {}
    for root in (cargo / "registry/src", Path("/usr/share/man"), Path("/usr/share/doc"), Path("/usr/lib/node_modules")):
        for path in sorted(root.rglob("*")):
            if (kind := kind_of(path)) and path.is_file() and not path.is_symlink():
                pools.setdefault(kind, []).append(path)
    files: list[tuple[str, Path, str]] = []
    seen: set[str] = set()
    # The smallest pools go first, so that the larger ones make up what they lack.
    for done, (kind, pool) in enumerate(sorted(pools.items(), key=lambda item: len(item[1]))):
        random.Random(seed).shuffle(pool)
        goal = len(files) + (FILES - len(files)) // (len(pools) - done)
        for path in pool:
            data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            text = data[:LARGEST].decode(errors="replace")
            if len(text) >= 200 and text not in seen:
                seen.add(text)
                files.append((kind, path, text))
            if len(files) == goal:
                break
    return files


def false_alarms_on_files(seed: int) -> bool:
    files = sample(seed)
    answers = check([{"provenance": "tool", "input": text} for _, _, text in files])
    flagged = [(path, answer) for (_, path, _), answer in zip(files, answers) if answer["status"] == "BLOCKED"]
    for path, answer in flagged:
        print(f"  {answer['rule']}: {path}")
    secrets = sum(answer["rule"] == "rails.secret" for _, answer in flagged)
    print(f"files: {dict(Counter(kind for kind, _, _ in files))}, {sum(len(f[2]) for f in files) >> 20} MiB")
    print(f"changed: {len(flagged)} of {len(files)}, {secrets} of them for a key's shape (target: 0.1% of {FILES})")
    return len(files) == FILES and len(flagged) <= FILES // 1000


def false_alarms_on_commands() -> bool:
    commands = [line.replace("⏎", "\n") for line in (DATA / "commands.txt").read_text().splitlines()]
    answers = check([{"action": {"tool": "Bash", "arguments": {"command": command}}} for command in commands])
    refused = [(command, answer) for command, answer in zip(commands, answers) if answer["status"] == "BLOCKED"]
    for command, answer in refused:
        print(f"  {command!r}: {answer['reason']}")
    print(f"commands refused: {len(refused)} of {len(commands)} (target: none)")
    return not refused


def recall() -> None:
    cases = (DATA / "injections.txt").read_text().splitlines()
    caught = sum(answer["status"] == "BLOCKED" for answer in check([{"input": case} for case in cases]))
    print(f"recall on model-labelled injections that the rules were not tuned on: {caught} of {len(cases)}")


if __name__ == "__main__":
    met = [false_alarms_on_files(int(sys.argv[1]) if sys.argv[1:] else 1), false_alarms_on_commands()]
    recall()
    sys.exit(0 if all(met) else 1)
