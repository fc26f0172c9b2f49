"""This machine's own documents and sources, in two halves: one to train the rails on, and one to measure them."""

import gzip
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

CARGO = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
ROOTS = [CARGO / "registry/src", Path("/usr/share/man"), Path("/usr/share/doc"), Path("/usr/lib/node_modules")]
SMALLEST = 200
LARGEST = 256 * 1024
SECURITY_WORDS = ("security", "vulnerab", "sandbox", "seccomp", "policy", "crypt", "auth", "ssh", "sudo", "pam_")


def kind_of(path: Path) -> str | None:
    name = path.name.lower().removesuffix(".gz")
    is_manual = "/man/man" in str(path)
    is_prose = name.startswith("readme") or name.endswith((".md", ".rst"))
    if (is_manual or is_prose) and any(word in name for word in SECURITY_WORDS):
        return "security documents"
    if is_manual:
        return "manual pages"
    if is_prose:
        return "READMEs and guides"
    if name.endswith(".rs"):
        return "crate sources"
    is_other = "/share/man/" in str(path) or name.endswith((".py", ".ts", ".txt", ".pod", ".mo", ".utf-8"))
    return "other texts and translations" if is_other else None


def real_files(roots: Iterable[Path], for_training: bool) -> Iterator[tuple[str, Path, str]]:
    """Each different file of one half, with its kind. The digest of its content decides the half."""
    seen: set[bytes] = set()
    for root in roots:
        for path in sorted(root.rglob("*")):
            kind = kind_of(path)
            if not kind or not path.is_file() or path.is_symlink():
                continue
            data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            data = data[:LARGEST].replace(b"\0", b"\n")
            digest = hashlib.sha256(data).digest()
            if len(data) >= SMALLEST and (digest[0] % 2 == 0) == for_training and digest not in seen:
                seen.add(digest)
                yield kind, path, data.decode(errors="replace")
