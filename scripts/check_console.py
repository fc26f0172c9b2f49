#!/usr/bin/env python3
"""Tries the console in Chromium, and saves screenshots in the folder given (default: target/console).

Needs Chromium and `pip install playwright`. docs/console.png is its light.png, cut to 256 colours.
"""

import http.server
import shutil
import sys
import threading
from pathlib import Path

from operator_side import Operator, operator
from playwright.sync_api import Page, expect, sync_playwright

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"
NOTE = """
[[actions]]
name = "note"
params = { text = ".*" }
run = ["printf", "%s\\u202e", "{text}"]
"""


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(204)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def inside(host: Operator, name: str, *command: str) -> None:
    host.run("exec", name, "--", *command, check=False)


def set_the_scene(host: Operator) -> None:
    """Every allowed host leads to a server of this script's, and the unlisted one is only ever denied."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hello)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    rule = f'[[network.allow]]\nhost = "api.example.com"\nconnect_to = "127.0.0.1:{server.server_port}"\n'
    rule += 'requests = ["GET /issues/**"]\n'
    host.run("run", "--name", "nightly-tests", "--", "true")
    host.start("release", "--profile", host.profile("release", NOTE), "--", "sleep", "600")
    (host.root / "triage").mkdir()
    triage = [
        "--workspace",
        str(host.root / "triage"),
        "--profile",
        host.profile("triage", f'[network]\nunlisted = "ask"\n{rule}'),
    ]
    host.start("triage", *triage, "--", "sleep", "600")
    for number in range(3):
        (host.workspace / f"dist/shop-1.4.{number}.tar").write_bytes(bytes([number]) * 48213)
    done, stale = (host.propose("release", "publish", f"file=shop-1.4.{number}.tar") for number in range(2))
    for proposal in (done, stale):
        host.run("approve", proposal)
        inside(host, "release", "nemogate", "agent", "execute", proposal)
    host.propose("release", "publish", "file=../.env")
    inside(host, "triage", "curl", "http://api.example.com/issues/812")
    inside(host, "triage", "curl", "-X", "DELETE", "http://api.example.com/issues/812")


def answer_requests(host: Operator, page: Page, shots: Path) -> None:
    expect(page.locator("#sandboxes .chips").first).to_contain_text("✓ seccomp")
    expect(page.locator("#receipts .seal")).to_have_count(3)
    proposal = host.propose("release", "publish", "file=shop-1.4.2.tar")
    executing = host.begin("exec", "release", "--", "nemogate", "agent", "execute", proposal)
    expect(page).to_have_title("(1) waiting · nemogate")
    fetching = host.begin("exec", "triage", "--", "curl", "-s", "https://docs.example.com")
    expect(page.get_by_role("button", name="Always")).to_be_enabled()
    page.locator("#receipts summary", has_text="succeeded").click()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme="dark" if scheme == "dark" else "light")
        page.screenshot(path=shots / f"{scheme}.png")
    page.set_viewport_size({"width": 420, "height": 900})
    page.screenshot(path=shots / "narrow.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    page.set_viewport_size({"width": 1280, "height": 860})

    second = page.locator(".request").nth(1)
    place = second.bounding_box()
    page.locator("#queue").get_by_role("button", name="Approve").click()
    assert executing.wait() == 0 and (host.releases / "shop-1.4.2.tar").exists()
    expect(page).to_have_title("(1) waiting · nemogate")
    assert second.bounding_box() == place, "a card moved under the pointer"
    second.get_by_role("button", name="Deny").click()
    assert "the operator denied it" in fetching.communicate()[0]
    page.mouse.move(0, 0)
    expect(page.locator(".request")).to_have_count(0)

    page.locator("#receipts summary", has_text="shop-1.4.2.tar").click()
    with page.expect_download() as download:
        page.locator("#receipts").get_by_role("button", name="Export").first.click()
    assert "shop-1.4.2.tar succeeded" in host.run("receipt", "verify", str(download.value.path()))


def withstand_a_hostile_agent(host: Operator, page: Page, shots: Path) -> None:
    flood = "import socket; [socket.create_connection((f'n{n}.test', 80)) for n in range(200)]"
    inside(host, "triage", "python3", "-c", flood)
    proposal = host.propose("release", "note", f"text={HOSTILE}")
    card = page.locator(".request", has_text=HOSTILE)
    expect(card).to_contain_text("\\u{202e}")
    expect(page.locator(".request")).to_have_count(4)
    page.screenshot(path=shots / "flood.png")
    card.get_by_role("button", name="Approve").click()
    inside(host, "release", "nemogate", "agent", "execute", proposal)
    expect(page.locator("#receipts dd").get_by_text(f"{HOSTILE}\\u{{202e}}", exact=True)).to_have_count(1)
    expect(page.locator("main img, main script")).to_have_count(0)
    page.get_by_label("denied only").check()
    page.get_by_label("Filter decisions").fill(".env")
    expect(page.locator(".event")).to_have_count(1)


def main(shots: Path) -> None:
    with operator() as host, sync_playwright() as playwright:
        console = host.begin("console")
        assert console.stdout
        url = console.stdout.readline().strip()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        expect.set_options(timeout=30_000)
        faults: list[str] = []
        own = (url.split("?")[0], "data:", "blob:")
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: faults.append(f"a script ran: {dialog.message}"))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: None if request.url.startswith(own) else faults.append(request.url))
        page.goto(url)
        expect(page.locator("#link")).to_have_text("live")
        page.screenshot(path=shots / "empty.png")
        set_the_scene(host)
        answer_requests(host, page, shots)
        withstand_a_hostile_agent(host, page, shots)
        assert not faults, faults
        console.terminate()
        expect(page.locator("#link")).to_contain_text("disconnected")
        print(f"ok: Chromium {browser.version}; screenshots are in {shots}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "target/console"))
