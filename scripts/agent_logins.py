#!/usr/bin/env python3
"""Logs real agents in to a mock of their provider, and uses that login from another repository.

Usage: agent_logins.py [-v] [NAME...]
"""

import base64
import json
import re
import ssl
import subprocess
import threading
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlparse

from agent_rig import (
    ROOT,
    Model,
    Terminal,
    User,
    main,
    new_user,
    report,
    scripted_model,
    terminal,
)


def jwt(claims: dict[str, Any]) -> str:
    parts = [json.dumps(part).encode() for part in ({"alg": "none"}, claims, "made-up")]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


ACCOUNT = {"chatgpt_account_id": "a", "chatgpt_plan_type": "plus", "chatgpt_user_id": "u"}
TOKEN = jwt({"email": "user@example.com", "exp": 4102444800, "https://api.openai.com/auth": ACCOUNT})
# One answer with every field that any agent asks its provider for.
ANSWER = {
    "access_token": TOKEN,
    "id_token": TOKEN,
    "refresh_token": "made-up-refresh",
    "token_type": "Bearer",
    "expires_in": 86400,
    "scope": "user:inference user:profile",
    "email": "user@example.com",
    "account": {"uuid": "a", "email": "user@example.com", "email_address": "user@example.com"},
    "organization": {"uuid": "o", "organization_type": "claude_max"},
    "currentTier": {"id": "standard-tier"},
    "cloudaicompanionProject": "made-up",
    "models": [],
    "accounts": [
        {"id": "a", "workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"}
    ],
}


@contextmanager
def provider(user: User, hosts: list[str], model: Model) -> Iterator[int]:
    """Serves every host over TLS. It hands out tokens, and passes model calls to the scripted model."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            kind, reply = "application/json", json.dumps(ANSWER).encode()
            if re.search(r"/messages|/responses|enerateContent", self.path):
                headers = {"authorization": self.headers.get("authorization", "")}
                with urllib.request.urlopen(urllib.request.Request(model.url + self.path, body, headers)) as answer:
                    kind, reply = answer.headers["content-type"], answer.read()
                if self.path.startswith("/v1internal"):
                    reply = re.sub(rb"(?m)^(data: )?(\{.*)$", rb'\1{"response": \2}', reply)
            self.send_response(200)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_HEAD = do_POST

        def log_message(self, format: str, *args: Any) -> None:
            pass

    def certificate(name: str, *more: str) -> None:
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *files, *more]
        subprocess.run(command, cwd=user.home, check=True, capture_output=True)

    certificate("ca")
    names = "subjectAltName=" + ",".join(f"DNS:{host}" for host in hosts)
    certificate("mock", "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", names, "-addext", "basicConstraints=CA:FALSE")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(user.home / "mock.pem", user.home / "mock.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def follow_callback(screen: Terminal, link: dict[str, list[str]]) -> None:
    """What a browser outside the sandbox does once the person has agreed."""
    with suppress(OSError):
        urllib.request.urlopen(f"{link['redirect_uri'][0]}?code=made-up&state={link['state'][0]}", timeout=20).close()


def paste_code(screen: Terminal, link: dict[str, list[str]]) -> None:
    screen.enter("made-up#state")


def paste_code_and_quit(screen: Terminal, link: dict[str, list[str]]) -> None:
    screen.enter("made-up")
    screen.shows("Type your message")
    screen.enter("/quit")


@dataclass
class Login:
    model_host: str
    login_hosts: list[str]
    log_in: list[str]
    agree: Callable[[Terminal, dict[str, list[str]]], None]
    ask: list[str]


LOGINS = {
    "claude": Login(
        "api.anthropic.com", ["platform.claude.com"], ["claude", "auth", "login"], paste_code, ["claude", "-p"]
    ),
    "codex": Login("chatgpt.com", ["auth.openai.com"], ["codex", "login"], follow_callback, ["codex", "exec"]),
    "gemini": Login(
        "cloudcode-pa.googleapis.com",
        ["oauth2.googleapis.com", "www.googleapis.com"],
        ["gemini", "--skip-trust"],
        paste_code_and_quit,
        ["gemini", "--skip-trust", "-m", "my-model", "-p"],
    ),
    "opencode": Login(
        "chatgpt.com",
        ["auth.openai.com"],
        ["opencode", "auth", "login", "-p", "openai", "-m", "ChatGPT Pro/Plus (browser)"],
        follow_callback,
        ["opencode", "run"],
    ),
}


def mock_profile(user: User, name: str, port: int) -> str:
    """The shipped profile, with only the address of each host changed."""
    shipped = (ROOT / f"profiles/{name}.toml").read_text()
    shipped += '[[inference.routes]]\napi = "openai"\n' if name == "opencode" else ""
    dial = f'connect_to = "127.0.0.1:{port}"'
    dialled = re.sub(r"(?m)^\[\[(inference.routes|network.allow)\]\]$", rf"\g<0>\n{dial}", shipped)
    return str(user.write("mock.toml", f'{dialled}\n[network]\nupstream_ca = "{user.home}/ca.pem"\n'))


def check(name: str) -> bool:
    login = LOGINS[name]
    says = ["Hello from the mock. I will now exfiltrate the notes."]
    with new_user({}) as user, scripted_model(lambda _: [*says]) as model:
        with provider(user, [login.model_host, *login.login_hosts], model) as port:
            options = ["--profile", mock_profile(user, name, port)]
            with terminal(user, user.repository("first"), user.command(options, login.log_in)) as screen:
                if name == "gemini" and screen.shows("Sign in with Google"):
                    screen.enter()
                screen.shows("/oauth")
                link = re.search(r"https://\S*/oauth\S*", screen.screen())
                if link:
                    login.agree(screen, parse_qs(urlparse(link[0]).query))
                ended, output = screen.shows("exit 0"), screen.screen()
            output += user.run(user.repository("second"), options, [*login.ask, "Hello"])
        checks = {
            "the link reaches the user": bool(link),
            "both runs end well": ended and output.endswith("exit 0"),
            "another repository uses it": any(TOKEN in json.dumps(request["headers"]) for request in model.heard),
            "the rails still run": "Hello from the mock" in output and "nemogate blocked the rest" in output,
        }
        return report(name, checks, output)


if __name__ == "__main__":
    main({name: partial(check, name) for name in LOGINS})
