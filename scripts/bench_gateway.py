#!/usr/bin/env python3
"""Measures the gateway against a local nginx, beside a direct connection and tinyproxy.

Run as root. Needs curl, nginx, tinyproxy and wrk. NEMOGATE names the binary.
"""

import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import testnet

BULK_BYTES = 1 << 30
ROUNDS = 3

# Prints the median time to connect, shake hands and fetch one small file.
CONNECT = """
import socket, ssl, statistics, sys, time
host, context, times = sys.argv[1], ssl.create_default_context(), []
context.load_verify_locations("ca.pem")
for _ in range(200):
    start = time.perf_counter()
    with context.wrap_socket(socket.create_connection((host, 443)), server_hostname=host) as tls:
        tls.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tls.sendall(f"GET /hello HTTP/1.1\\r\\nHost: {host}\\r\\n\\r\\n".encode())
        answer = b""
        while not answer.endswith(b"hello\\n"):
            answer += tls.recv(4096) or sys.exit("cut short")
    times.append(time.perf_counter() - start)
print(statistics.median(times) * 1000)
"""


def output(net: testnet.Net, command: list[str]) -> str:
    done = net.run(command)
    if done.returncode != 0:
        sys.exit(f"{command} failed: {done.stderr}")
    return done.stdout


def medians(rounds: int, **measures: Callable[[], float]) -> dict[str, float]:
    """Takes the measures in turn, so that a noisy moment hits them all."""
    taken = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: statistics.median(one[name] for one in taken) for name in measures}


def show(title: str, figures: dict[str, float]) -> None:
    print(f"{title}: " + ", ".join(f"{name} {figure:.6g}" for name, figure in figures.items()), flush=True)


def judge(what: str, value: float, bound: str, target: float) -> bool:
    met = value >= target if bound == "at least" else value <= target
    print(f"  {what}: {value:.2f} (target: {bound} {target}) {'met' if met else 'MISSED'}", flush=True)
    return met


def bulk(net: testnet.Net) -> list[bool]:
    def speed(*prefix: str) -> Callable[[], float]:
        curl = [*prefix, "-sSf", "-o", "/dev/null", "-w", "%{speed_download}", "http://tunnel.test/bulk"]
        return lambda: float(output(net, curl)) / 1e9

    proxied = speed("curl", "--proxytunnel", "-x", f"{testnet.ADDRESS}:8888")
    found = medians(ROUNDS, native=speed("curl"), tinyproxy=proxied, tunnel=speed(*net.sandboxed(), "curl"))
    show("bulk download, GB/s", found)
    return [judge("tunnel / tinyproxy", found["tunnel"] / found["tinyproxy"], "at least", 3)]


def new_connections(net: testnet.Net) -> list[bool]:
    def latency(prefix: list[str], host: str) -> Callable[[], float]:
        return lambda: float(output(net, [*prefix, "python3", "-c", CONNECT, host]))

    inside = net.sandboxed()
    found = medians(
        5,
        native=latency([], "tunnel.test"),
        tunnel=latency(inside, "tunnel.test"),
        inspected=latency(inside, "inspect.test"),
    )
    show("new TLS connection, ms", found)
    return [judge(f"{way} / native", found[way] / found["native"], "at most", 1.25) for way in ("tunnel", "inspected")]


def wrk(host: str, connections: int, seconds: int) -> list[str]:
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", f"https://{host}/hello"]
    return ["prlimit", "--nofile=4096", "wrk", *options]


def requests_and_rate(report: str) -> tuple[int, float]:
    """Any error ends the benchmark."""
    found = re.search(r"(\d+) requests in.*Requests/sec: *([\d.]+)", report, re.DOTALL)
    if not found or "errors" in report or "Non-2xx" in report:
        sys.exit(report)
    return int(found[1]), float(found[2])


def keep_alive(net: testnet.Net) -> list[bool]:
    def rate(prefix: list[str], host: str) -> Callable[[], float]:
        return lambda: requests_and_rate(output(net, [*prefix, *wrk(host, 32, 2)]))[1]

    inside = net.sandboxed()
    found = medians(
        ROUNDS,
        native=rate([], "tunnel.test"),
        tunnel=rate(inside, "tunnel.test"),
        inspected=rate(inside, "inspect.test"),
    )
    show("keep-alive over TLS, 32 connections, requests/s", found)
    return [judge("inspected / native", found["inspected"] / found["native"], "at least", 0.45)]


def records(net: testnet.Net) -> int:
    """How far the log of the run named "load" has come. It has a record for each request."""
    for path in net.root.glob("home/.local/state/nemogate/runs/*-load.jsonl"):
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - 4096))
            return max(map(int, re.findall(rb'"seq":(\d+)', log.read())), default=0)
    return 0


def peak_mebibytes(supervisor: int) -> float:
    """Of the supervisor and its children: the gateway and init."""
    children = subprocess.check_output(["pgrep", "-P", str(supervisor)], text=True).split()
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in [str(supervisor), *children]]
    return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024


def load(net: testnet.Net) -> list[bool]:
    command = [*net.sandboxed("--name", "load"), *wrk("inspect.test", 1000, 90)]
    peaks = []
    with subprocess.Popen(command, cwd=net.workspace, env=net.env, stdout=subprocess.PIPE, text=True) as run:
        # By the first mark every connection is open.
        for mark in (30_000, 130_000):
            while records(net) < mark:
                if run.poll() is not None:
                    sys.exit(f"only {records(net)} requests were made")
                time.sleep(0.1)
            peaks.append(peak_mebibytes(run.pid))
        run.send_signal(signal.SIGINT)
        total, _ = requests_and_rate(run.communicate()[0])
    print(f"1,000 connections at once, {total} inspected requests, no error")
    print(f"  peak MiB: {peaks[0]:.1f} after 30,000 requests, {peaks[1]:.1f} after 100,000 more")
    return [judge("growth", peaks[1] / peaks[0], "at most", 1.1)]


def launch(net: testnet.Net) -> list[bool]:
    def duration(prefix: list[str]) -> Callable[[], float]:
        def measure() -> float:
            start = time.perf_counter()
            subprocess.run([*prefix, "/bin/true"], cwd=net.workspace, env=net.env, check=True)
            return (time.perf_counter() - start) * 1000

        return measure

    found = medians(300, strict=duration([testnet.NEMOGATE, "run", "--"]), inspected=duration(net.sandboxed()))
    show("launch, ms", found)
    return [judge("inspected / strict", found["inspected"] / found["strict"], "at most", 1.15)]


def main() -> int:
    with testnet.enter() as net:
        with (net.www / "bulk").open("wb") as file:
            file.truncate(BULK_BYTES)
        (net.workspace / "ca.pem").write_bytes((net.root / "ca.pem").read_bytes())
        (net.root / "tinyproxy.conf").write_text("Port 8888\nTimeout 60\nLogLevel Critical\n")
        net.serve_web()
        net.serve(8888, "tinyproxy", "-d", "-c", "tinyproxy.conf")
        parts = [launch, bulk, new_connections, keep_alive, load]
        chosen = [part for part in parts if part.__name__ in sys.argv[1:]] or parts
        return sum(not met for part in chosen for met in part(net))


if __name__ == "__main__":
    sys.exit(main())
