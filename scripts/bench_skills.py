#!/usr/bin/env python3
"""Launch-to-exit of /bin/true with 1,000 stored skills, against the same with one.

Usage: [NEMOGATE=path] scripts/bench_skills.py [SKILLS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 300
TARGET = 1.2
NEMOGATE = Path(os.environ.get("NEMOGATE", Path(__file__).parent.parent / "target/release/nemogate")).resolve()


class User:
    """A home whose store has this many skills."""

    def __init__(self, home: Path, skills: int) -> None:
        self.home = home
        (home / "project").mkdir(parents=True)
        (home / "profile.toml").write_text('extends = ["strict"]\nskills.mount = ["~/.claude/skills"]\n')
        for number in range(skills):
            folder = home / f"own/skill-{number}"
            folder.mkdir(parents=True)
            steps = "".join(f"{step}. Check part {step} of form {number}.\n" for step in range(1, 50))
            (folder / "SKILL.md").write_text(f"---\nname: {folder.name}\ndescription: Form {number}\n---\n{steps}")
        self.nemogate("skills", "add", str(home / "own"))
        # The project gets a version of its own, and so a view of its own.
        self.inside("/bin/sh", "-c", "echo 50. Sign it. >> ~/.claude/skills/skill-0/SKILL.md")
        if int(self.inside("/bin/sh", "-c", "ls ~/.claude/skills | wc -l")) != skills:
            sys.exit("a run does not see every skill")

    def nemogate(self, *arguments: str) -> bytes:
        env = {"HOME": str(self.home), "PATH": "/usr/bin:/bin"}
        return subprocess.check_output([NEMOGATE, *arguments], cwd=self.home / "project", env=env)

    def inside(self, *command: str) -> bytes:
        return self.nemogate("run", "--profile", str(self.home / "profile.toml"), "--", *command)

    def launch(self) -> float:
        began = time.perf_counter()
        self.inside("/bin/true")
        return (time.perf_counter() - began) * 1000


def main() -> None:
    skills = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    with tempfile.TemporaryDirectory() as scratch:
        users = User(Path(scratch, "one"), 1), User(Path(scratch, "many"), skills)
        os.sync()
        rounds = [[user.launch() for user in users] for _ in range(ROUNDS)]
    one, many = (statistics.median(times) for times in zip(*rounds, strict=True))
    verdict = "met" if many / one <= TARGET else "MISSED"
    print(f"{skills} skills: {many:.2f} ms; one skill: {one:.2f} ms; ratio {many / one:.2f}, target {TARGET} ({verdict})")
    sys.exit(verdict != "met")


if __name__ == "__main__":
    main()
