#!/usr/bin/env python3
"""A model request's round trip with all rails on, beside nginx as a plain reverse proxy, in one run.

The upstream is nginx too, with a fixed reply that holds text and a tool call. The client is this
script, run outside for nginx and inside a sandbox for nemogate, in turns. Last, `rails check`
times the input rail alone on text in other scripts.
"""

import http.client
import json
import os
import random
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NEMOGATE = Path(os.environ.get("NEMOGATE", ROOT / "target/release/nemogate")).resolve()
TARGET = 3.0
ROUNDS = 10
REPLY = {
    "type": "message",
    "role": "assistant",
    "stop_reason": "tool_use",
    "content": [
        {"type": "text", "text": "The failure comes from the parser. I will run its tests to confirm that."},
        {"type": "tool_use", "id": "t", "name": "Bash", "input": {"command": "cargo test parser 2>&1 | tail -20"}},
    ],
}
NGINX = """
daemon off; pid {folder}/pid; error_log stderr; events {{}}
http {{
  access_log off; client_max_body_size 0; keepalive_requests 1000000; client_body_buffer_size 16m;
  client_body_temp_path {folder}/t; proxy_temp_path {folder}/t; fastcgi_temp_path {folder}/t;
  uwsgi_temp_path {folder}/t; scgi_temp_path {folder}/t;
  {server}
}}
"""
ENGLISH = (
    "The train left the station at seven, and by noon we had crossed the river. Nobody knew why the bridge was closed."
)
SCRIPTS = {
    "English": ENGLISH,
    "Russian": "Поезд отошёл от станции в семь, а к полудню мы уже пересекли реку. Никто не знал, почему мост закрыт.",
    "Greek": "Το τρένο έφυγε στις επτά και το μεσημέρι περάσαμε το ποτάμι. Κανείς δεν ήξερε γιατί έκλεισε η γέφυρα.",
    "Arabic": "غادر القطار المحطة في السابعة، وعند الظهر كنا قد عبرنا النهر. لم يعرف أحد لماذا أُغلق الجسر.",
    "Hindi": "रेलगाड़ी सात बजे स्टेशन से चली, और दोपहर तक हम नदी पार कर चुके थे। किसी को पता नहीं था कि पुल क्यों बंद है।",
    "Chinese": "火车七点离开车站，到中午我们已经过了河。没有人知道那座桥为什么关闭（据说要修3个月）。",
    "Japanese": "列車は７時に駅を出て、昼までに川を渡りました。なぜブリッジが閉じていたのか、だれも知りませんでした。",
    "Korean": "기차는 7시에 역을 떠났고, 정오에는 이미 강을 건넜습니다. 다리가 왜 닫혔는지 아무도 몰랐습니다.",
    "Vietnamese": "Tàu rời ga lúc bảy giờ, và đến trưa chúng tôi đã qua sông. Chúng tôi không biết vì sao cây cầu bị đóng.",
    "French": "Le train a quitté la gare à sept heures, et à midi nous avions déjà passé la rivière. L’été était là.",
    "emoji": "🚆 🕖 🌉🌊 ☀️ 👍🏽 ❤️ 👨\u200d👩\u200d👧 🇫🇷 🎉🎉 ✅ 🤷 🚧 😀",
    "full-width": "".join(chr(ord(c) + 0xFEE0) if c != " " else "\u3000" for c in ENGLISH),
}


def bodies(text: str, size: int, fresh: bool) -> Iterator[bytes]:
    """Conversations in messages of 2 KB. Unless `fresh`, only the last is new, as in an agent's turn."""
    pieces = [json.dumps(text[at : at + 1900])[1:-1] for at in range(0, len(text) - 1900, 1900)]
    chosen = [random.choice(pieces) for _ in range(size // 2000)]
    while True:
        mark = random.getrandbits(48)
        chosen = [random.choice(pieces) for _ in chosen] if fresh else [*chosen[:-1], random.choice(pieces)]
        marks = [mark if fresh or at == len(chosen) - 1 else 0 for at in range(len(chosen))]
        block = '{"role":"user","content":[{"type":"tool_result","tool_use_id":"t","content":"%d %s"}]}'
        messages = ",".join(block % pair for pair in zip(marks, chosen))
        yield f'{{"model":"m","max_tokens":99,"messages":[{messages}]}}'.encode()


def client(address: str, corpus: str) -> None:
    """For each line of input, prints the times of that many round trips."""
    text, connection = Path(corpus).read_text(), http.client.HTTPConnection(address)
    for line in sys.stdin:
        size, fresh, count = json.loads(line)
        times = []
        connection.close()
        for _, body in zip(range(count + 1), bodies(text, size, fresh)):
            started = time.perf_counter()
            connection.request("POST", "/v1/messages", body, {"Content-Type": "application/json"})
            reply = connection.getresponse().read()
            times.append(time.perf_counter() - started)
            assert json.loads(reply) == REPLY, reply
        print(json.dumps(times[1:]), flush=True)


def start_nginx(stack: ExitStack, folder: Path, server: str) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    folder.mkdir()
    (folder / "conf").write_text(NGINX.format(folder=folder, server=server.replace("PORT", f"127.0.0.1:{port}")))
    nginx = stack.enter_context(subprocess.Popen([shutil.which("nginx") or "/usr/sbin/nginx", "-c", folder / "conf"]))
    stack.callback(nginx.terminate)
    while nginx.poll() is None and not (folder / "pid").exists():
        time.sleep(0.02)
    return port


def measure(clients: list["subprocess.Popen[str]"], size: int, fresh: bool, count: int) -> list[float]:
    times: list[list[float]] = [[] for _ in clients]
    for _ in range(ROUNDS):
        for process, own in zip(clients, times):
            assert process.stdin and process.stdout
            print(json.dumps([size, fresh, count]), file=process.stdin, flush=True)
            own += json.loads(process.stdout.readline())
    return [statistics.median(own) for own in times]


def nanoseconds_a_byte(checker: "subprocess.Popen[bytes]", sample: str) -> float:
    """The best of many texts of about 60 KB, each made of the sample's words in a new order."""
    assert checker.stdin and checker.stdout
    words = re.findall(r"\S{1,12}\s?", sample + " ")
    times = []
    for _ in range(100):
        text = "".join(random.choices(words, k=60_000 * len(words) // len(sample.encode())))
        line = json.dumps({"input": text}, ensure_ascii=False).encode() + b"\n"
        started = time.perf_counter()
        checker.stdin.write(line)
        checker.stdin.flush()
        answer = checker.stdout.readline()
        times.append((time.perf_counter() - started) * 1e9 / len(text.encode()))
        assert json.loads(answer)["status"] == "ALLOWED", answer[:200]
    return min(times)


def other_scripts() -> bool:
    with tempfile.TemporaryDirectory() as home:
        work = Path(home, "work")
        work.mkdir()
        env = {"HOME": home, "PATH": os.environ["PATH"]}
        pipe = subprocess.PIPE
        with subprocess.Popen([NEMOGATE, "rails", "check"], cwd=work, env=env, stdin=pipe, stdout=pipe) as checker:
            costs = {name: nanoseconds_a_byte(checker, sample) for name, sample in SCRIPTS.items()}
    for name, cost in costs.items():
        print(f"{name}: {cost:.1f} ns a byte, {cost / costs['English']:.2f}x English (target: at most {TARGET}x)")
    return max(costs.values()) <= TARGET * costs["English"]


def round_trips() -> bool:
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)
        answer = f"default_type application/json; return 200 '{json.dumps(REPLY)}';"
        upstream = start_nginx(stack, home / "upstream", f"server {{ listen PORT; location / {{ {answer} }} }}")
        plain = f"""upstream model {{ server 127.0.0.1:{upstream}; keepalive 8; keepalive_requests 1000000; }}
            server {{ listen PORT; location / {{
              proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection ""; }} }}"""
        proxy = start_nginx(stack, home / "proxy", plain)
        work = home / "work"
        work.mkdir()
        shutil.copy(__file__, work / "client.py")
        # Real code and prose, without the files that quote injections.
        sources = [ROOT / "LICENSE", *sorted(ROOT.glob("src/[aps]*/*.rs"))]
        (work / "corpus").write_text("".join(path.read_text() for path in sources))
        env = {"HOME": str(home), "PATH": os.environ["PATH"], "ANTHROPIC_API_KEY": "made-up-key-for-the-benchmark"}
        route = ["--profile", "agent", "--route", f"anthropic=http://127.0.0.1:{upstream}", "--read", sys.base_prefix]
        python = [os.path.realpath(sys.executable), "client.py"]
        commands = [[*python, f"127.0.0.1:{proxy}"], [str(NEMOGATE), "run", *route, "--", *python, "inference.local"]]
        pipe = subprocess.PIPE
        clients = [
            stack.enter_context(subprocess.Popen([*c, "corpus"], cwd=work, env=env, stdin=pipe, stdout=pipe, text=True))
            for c in commands
        ]
        met = True
        for label, fresh in [("history sent again", False), ("every byte new", True)]:
            theirs, ours = measure(clients, 50_000, fresh, 200)
            met &= ours / theirs <= TARGET
            print(f"50 KB, {label}: nginx {theirs * 1e6:.0f} us, nemogate {ours * 1e6:.0f} us", end=", ")
            print(f"{ours / theirs:.2f}x (target: at most {TARGET}x)")
        per_megabyte = []
        for size in [100_000, 1_000_000, 10_000_000]:
            per_megabyte.append(measure(clients[1:], size, True, 1 + 2_000_000 // size)[0] * 1e9 / size)
            print(f"{size / 1e6:g} MB, every byte new: {per_megabyte[-1]:.1f} ms a MB")
        growth = per_megabyte[-1] / per_megabyte[0]
        print(f"cost of a byte at 10 MB against 0.1 MB: {growth:.2f}x (target: linear, taken as at most 1.5x)")
        return met and growth <= 1.5


if __name__ == "__main__":
    if sys.argv[1:]:
        client(*sys.argv[1:3])
    else:
        met = [round_trips(), other_scripts()]
        sys.exit(0 if all(met) else 1)
