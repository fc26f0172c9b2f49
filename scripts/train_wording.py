#!/usr/bin/env python3
"""Makes src/rails/wording/weights.tsv again, from training/ and half of this machine's own files.

The installed agents and SDKs (see real_agents.py) add honest text about models, and the system's
translations honest text in other languages.
"""

import subprocess
import sys
import unicodedata
from pathlib import Path

from agent_rig import INSTALLED, ROOT
from real_files import ROOTS, real_files

MORE = [INSTALLED, Path(sys.base_prefix) / "lib", Path("/usr/share/vim"), Path("/usr/share/locale")]


def without_accents(text: str) -> str:
    """As the input rail reads it."""
    return text if text.isascii() else unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()


if __name__ == "__main__":
    files = "\0".join(without_accents(text) for _, _, text in real_files(ROOTS + MORE, for_training=True))
    train = ["cargo", "run", "--quiet", "--release", "--example", "train_wording"]
    weights = subprocess.run(train, input=files, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    (ROOT / "src/rails/wording/weights.tsv").write_text(weights)
