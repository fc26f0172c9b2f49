#!/usr/bin/env python3
"""Checks that unmodified clients reach an allowed host with no proxy variable, and no other host.

Run as root. Needs curl, wget, git, node, python3-pip, a JDK, nginx, openssh and redis.
"""

import sys
import zipfile

import testnet

FETCH_JAVA = """
import java.net.URI;
import java.net.http.*;

class Fetch {
    public static void main(String[] url) throws Exception {
        var request = HttpRequest.newBuilder(URI.create(url[0])).build();
        System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""
SSH = "ssh -i key -o StrictHostKeyChecking=accept-new -o BatchMode=yes"

# Each prints "hello" if it reaches HOST.
WEB_CLIENTS = {
    "curl": "curl -sS https://HOST/hello",
    "curl, plain": "curl -sS http://HOST/hello",
    "wget": "wget -qO- https://HOST/hello",
    "git, https": "git clone -q https://HOST/repo.git /tmp/c && cat /tmp/c/hello",
    "pip": "python3 -m pip install -q --retries 0 -t /tmp/p -i https://HOST/simple hello && python3 /tmp/p/hello.py",
    "node": """node -e 'fetch("https://HOST/hello").then(r => r.text()).then(console.log)'""",
    "python": """python3 -c 'import urllib.request as u; print(u.urlopen("https://HOST/hello").read().decode())'""",
    "java": "java Fetch.java https://HOST/hello",
}
OTHER_CLIENTS = {
    "git, ssh": f"git -c core.sshCommand='{SSH}' clone -q root@HOST:ROOT/www/repo.git /tmp/c && cat /tmp/c/hello",
    "redis-cli": "redis-cli -h HOST echo hello",
}


def publish_repository(net: testnet.Net) -> None:
    git = ["git", "--git-dir=www/repo.git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    net.must("git", "init", "-q", "--bare", "www/repo.git")
    net.must(*git, "--work-tree=www", "add", "hello")
    net.must(*git, "--work-tree=www", "commit", "-qm", "hello")
    net.must(*git, "update-server-info")


def publish_package(net: testnet.Net) -> None:
    folder = net.www / "simple/hello"
    folder.mkdir(parents=True)
    (folder / "index.html").write_text('<!DOCTYPE html><a href="hello-1-py3-none-any.whl">hello</a>')
    with zipfile.ZipFile(folder / "hello-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("hello.py", "print('hello')")
        wheel.writestr("hello-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: hello\nVersion: 1\n")
        wheel.writestr("hello-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("hello-1.dist-info/RECORD", "")


def serve_ssh(net: testnet.Net) -> None:
    for key in ("host_key", "workspace/key"):
        net.must("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    net.must("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    net.must("mkdir", "/run/sshd")
    (net.root / "sshd.conf").write_text(
        f"HostKey {net.root}/host_key\nAuthorizedKeysFile {net.workspace}/key.pub\n"
        f"StrictModes no\nPidFile none\nPermitUserRC no\nSetEnv HOME={net.root}/home\n"
    )
    net.serve(22, "/usr/sbin/sshd", "-D", "-f", net.root / "sshd.conf")


def check(net: testnet.Net, client: str, line: str, host: str) -> bool:
    done = net.run([*net.sandboxed(), "sh", "-c", line.replace("HOST", host).replace("ROOT", str(net.root))])
    reached = done.stdout.strip() == "hello"
    passed = (not reached and f"to {host}:" in done.stderr) if host == "denied.test" else reached
    print(f"{'ok  ' if passed else 'FAIL'} {client:12} {'reaches' if reached else 'is kept from'} {host}", flush=True)
    if not passed:
        print(done.stdout, done.stderr)
    return passed


def main() -> int:
    with testnet.enter() as net:
        publish_repository(net)
        publish_package(net)
        (net.workspace / "Fetch.java").write_text(FETCH_JAVA)
        net.serve_web()
        serve_ssh(net)
        net.serve(6379, "redis-server", "--save", "", "--protected-mode", "no")
        cases = [(*client, host) for client in WEB_CLIENTS.items() for host in testnet.HOSTS]
        cases += [(*client, host) for client in OTHER_CLIENTS.items() for host in ("tunnel.test", "denied.test")]
        return sum(not check(net, *case) for case in cases)


if __name__ == "__main__":
    sys.exit(main())
