#!/usr/bin/env python3
"""Prints the licence notices of every crate in the binary, and fails on a licence that is not known to be permissive."""

import json
import re
import subprocess
import sys
from pathlib import Path

PERMISSIVE = {"0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "ISC", "MIT", "Unicode-3.0", "Unlicense", "Zlib"}
NOTICE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True, cwd=Path(__file__).parent)


def is_permissive(expression: str) -> bool:
    parts = [re.split(r" OR |/", part.strip("()")) for part in expression.split(" AND ")]
    return all(PERMISSIVE & {choice.strip() for choice in choices} for choices in parts)


def notices(folder: Path) -> list[str]:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and NOTICE_FILE.match(path.name)]
    return [path.read_text(errors="replace").strip() for path in files if path.suffix != ".rs"]


def main() -> None:
    tree = cargo("tree", "--edges", "normal,no-proc-macro", "--prefix", "none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()[1:]}
    crates_with: dict[str, list[str]] = {}
    print("nemogate contains the GNU C Library (LGPL-2.1-or-later, https://www.gnu.org/software/libc/), unmodified.")
    print("To link it with another version, build nemogate from its sources.")
    print("It also contains the Rust standard library (MIT OR Apache-2.0) and these crates.\n")
    for package in json.loads(cargo("metadata", "--format-version", "1"))["packages"]:
        if (package["name"], f"v{package['version']}") not in linked:
            continue
        name, licence = f"{package['name']} {package['version']}", package["license"] or "none"
        if not is_permissive(licence):
            sys.exit(f"{name} has the licence {licence!r}: check it, and add it to {Path(__file__).name}")
        print(f"{name}: {licence}")
        authors = ", ".join(package["authors"]) or "its authors"
        for text in notices(Path(package["manifest_path"]).parent) or [f"Copyright {authors}. Licence: {licence}."]:
            crates_with.setdefault(text, []).append(name)
    for text, names in crates_with.items():
        print(f"\n{'=' * 80}\n{', '.join(dict.fromkeys(names))}\n\n{text}")


if __name__ == "__main__":
    main()
