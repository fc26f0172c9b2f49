#!/usr/bin/env python3
"""Measures `log verify` up to a million records, and how soon an answer releases a held request.

The long logs are written here, in the documented format, and signed by openssl with a throwaway key.
"""

import hashlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from operator_side import NEMOGATE, Operator, operator

PKCS8_PREFIX = bytes.fromhex("302e020100300506032b657004220420")
DECISION = (
    '"kind":"decision","layer":"network","subject":"connection to example.com:443","host":"example.com",'
    '"port":443,"decision":"allow","rule":"network.allow","reason":"the rule for example.com"'
)


def sign(host: Operator, state: Path, text: str) -> str:
    key, message = host.root / "key.der", host.root / "message"
    key.write_bytes(PKCS8_PREFIX + (state / "signing.key").read_bytes()[-32:])
    message.write_text(text)
    command = ["openssl", "pkeyutl", "-sign", "-rawin", "-keyform", "DER", "-inkey", str(key), "-in", str(message)]
    return subprocess.run(command, capture_output=True, check=True).stdout.hex()


def write_log(host: Operator, name: str, records: int) -> Path:
    state, run = host.root / "home/.local/state/nemogate", f"20270101T000000.000000Z-{name}"
    path, line = state / f"runs/{run}.jsonl", run
    with path.open("w") as log:
        for seq in range(records):
            is_last = seq == records - 1
            body = '"kind":"end","ended":"exited","exit_code":0' if is_last else DECISION
            previous = hashlib.sha256(line.encode()).hexdigest()
            line = f'{{"v":1,"seq":{seq},"time":"2027-01-01T00:00:00.000Z","run":"{run}",{body},"prev":"{previous}"'
            line += f',"sig":"{sign(host, state, line)}"}}' if is_last else "}"
            log.write(line + "\n")
    return path


def verify_seconds(host: Operator, name: str) -> float:
    """CPU time."""
    child = subprocess.Popen([NEMOGATE, "log", "verify", name], env=host.env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime


def log_verify(host: Operator) -> bool:
    host.run("run", "--", "true")
    each = {}
    for records in (100_000, 1_000_000):
        path = write_log(host, f"n{records}", records)
        seconds = min(verify_seconds(host, f"n{records}") for _ in range(3))
        each[records] = seconds / records
        print(f"log verify, {records:>9,} records: {seconds:.3f} s of CPU")
    with path.open("r+b") as log:
        log.seek(path.stat().st_size // 2)
        log.write(b"#")
    assert "FAILED" in host.run("log", "verify", "n1000000", check=False)
    ratio = each[1_000_000] / each[100_000]
    print(f"time a record, at a million against 100,000: {ratio:.2f}x (target: at most 1.25x)")
    return ratio <= 1.25


def release(host: Operator) -> bool:
    profile = host.root / "noop.toml"
    profile.write_text('[[actions]]\nname = "noop"\nrun = ["true"]\n')
    host.start("held", "--profile", str(profile), "--", "sleep", "600")
    delays = []
    for _ in range(30):
        proposal = host.propose("held", "noop")
        held = host.begin("exec", "held", "--", "nemogate", "agent", "execute", proposal)
        time.sleep(0.1)
        started = time.perf_counter()
        host.run("approve", proposal)
        assert held.wait() == 0
        delays.append(time.perf_counter() - started)
    direct = []
    for _ in range(30):
        proposal = host.propose("held", "noop")
        started = time.perf_counter()
        host.run("approve", proposal)
        assert json.loads(host.run("exec", "held", "--", "nemogate", "agent", "execute", proposal))["effect"] == "done"
        direct.append(time.perf_counter() - started)
    waited, unheld = statistics.median(delays), statistics.median(direct)
    print(
        f"from `approve` to the receipt: {waited * 1000:.1f} ms if held, {unheld * 1000:.1f} ms if executed straight after"
    )
    print(f"held against not held: {waited / unheld:.2f}x (target: at most 1.10x)")
    return waited / unheld <= 1.1


if __name__ == "__main__":
    with operator() as throwaway:
        sys.exit(0 if all([release(throwaway), log_verify(throwaway)]) else 1)
