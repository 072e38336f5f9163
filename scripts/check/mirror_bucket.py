"""Nodes that have only an invite, and a run whose mirror is a real S3 bucket behind real redirects.

    sudo .venv/bin/python -m scripts.check.mirror_bucket

It needs SeaweedFS's `weed`, `rclone`, `nginx`, `openssl`, `ip` and `unshare` on the PATH. It runs
in a network namespace with no way out, where 11.0.0.0/24 stands for the internet.
"""

import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import trio

from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.store.home import Home
from tests.commands import cli
from tests.node.swarms import Member, start_member, until
from tests.processes import eventually
from tests.runs import Run

HOSTS = """
127.0.0.1 localhost
11.0.0.1 s3.example.org
11.0.0.2 hub.example.org
11.0.0.3 cdn.example.org
10.0.0.1 router.example.org
12.0.0.1 neighbour.example.org
"""
NETWORK = """
link set lo up
route add local 11.0.0.0/24 dev lo
address add 10.0.0.1/24 dev lo
address add 12.0.0.1/24 dev lo
"""
S3 = "http://s3.example.org:8333"
TRAP_PORT = 8000  # a socket of ours on every address, which no node may connect to
OWNER = {"accessKey": "owner", "secretKey": "owners-secret"}
IDENTITIES = [
    {"name": "owner", "credentials": [OWNER], "actions": ["Admin", "Read", "List", "Write"]},
    {"name": "anonymous", "actions": ["Read:open"]},
]
RCLONE = {
    "type": "s3",
    "provider": "SeaweedFS",
    "endpoint": S3,
    "access_key_id": OWNER["accessKey"],
    "secret_access_key": OWNER["secretKey"],
}
# As on the Hub: a relative redirect, and then one to a signed URL on another host.
NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    log_format logins '$host $status $http_authorization'; access_log access.log logins;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    ssl_certificate cert.pem; ssl_certificate_key key.pem;
    map_hash_bucket_size 256;
    map $uri $signed { include signed.map; }
    server {
        listen 11.0.0.2:80; listen 11.0.0.2:443 ssl;
        absolute_redirect off;
        location ~ ^/resolve/(.*) { return 307 /signed/$1; }
        location /signed/ { if ($signed = "") { return 404; } return 302 $signed; }
        location ~ ^/gated/(.*) {
            if ($http_authorization != "Basic bWU6cHc=") { return 401; }
            return 302 https://cdn.example.org/$1;
        }
        location /to-loopback/ { return 302 http://127.0.0.1:8000/; }
        location /to-router/ { return 302 http://router.example.org:8000/; }
    }
    server { listen 11.0.0.3:80; return 301 https://cdn.example.org$request_uri; }
    server { listen 11.0.0.3:443 ssl; location / { proxy_pass http://11.0.0.1:8333/open/run/; } }
}
"""
DELIVERING = {
    "a public bucket": f"{S3}/open/run/",
    "a CDN in front of it, by a redirect to https": "http://cdn.example.org/",
    "a closed bucket, by redirects to signed URLs": "https://hub.example.org/resolve/",
}
REFUSED = {
    f"http://router.example.org:{TRAP_PORT}/": "private network",
    f"http://neighbour.example.org:{TRAP_PORT}/": "private network",
    "https://hub.example.org/to-loopback/": "private network",
    "https://hub.example.org/to-router/": "private network",
    "https://11.0.0.3/": "certificate",
    f"{S3}/closed/run/": "HTTP 403",
}


def shell(*command: object, stdin: str | None = None) -> str:
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@contextmanager
def server(root: Path, address: tuple[str, int], *command: object) -> Iterator[None]:
    def is_listening() -> bool:
        assert process.poll() is None, log.read_text()
        with socket.socket() as client:
            return client.connect_ex(address) == 0

    with (
        (log := root / f"{command[0]}.log").open("w") as out,
        subprocess.Popen(list(map(str, command)), stdout=out, stderr=out, cwd=root) as process,
    ):
        try:
            eventually(is_listening)
            yield
        finally:
            process.kill()


def prepare(root: Path) -> None:
    shell("ip", "-batch", "-", stdin=NETWORK)
    (root / "hosts").write_text(HOSTS)
    shell("mount", "--bind", root / "hosts", "/etc/hosts")
    names = "subjectAltName=DNS:hub.example.org,DNS:cdn.example.org"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=check"]
    files = ["-keyout", root / "key.pem", "-out", root / "cert.pem"]
    shell("openssl", *request, "-addext", names, *files)
    os.environ["SSL_CERT_FILE"] = str(root / "cert.pem")
    os.environ |= {f"RCLONE_CONFIG_REMOTE_{key.upper()}": value for key, value in RCLONE.items()}
    (root / "s3.json").write_text(json.dumps({"identities": IDENTITIES}))
    (root / "nginx.conf").write_text(NGINX)


def upload(run: Run, bucket: str) -> None:
    """The commands in docs/owners.md."""
    cli("mirror", folder := run.root / "mirror", "--home", run.path)
    target = f"remote:{bucket}/run"
    shell("rclone", "sync", folder, target, "--exclude", "/.partial/**", "--exclude", "/head")
    header = ["--header-upload", "Cache-Control: no-cache"]
    shell("rclone", "copyto", folder / "head", f"{target}/head", *header)


def sign_urls(root: Path) -> None:
    paths = shell("rclone", "lsf", "-R", "--files-only", "remote:closed/run").split()
    links = {path: shell("rclone", "link", f"remote:closed/run/{path}") for path in paths}
    assert all("X-Amz-Signature" in link for link in links.values())
    (root / "signed.map").write_text("".join(f'/signed/{p} "{to}";' for p, to in links.items()))


def invite_to(run: Run, url: str) -> Invite:
    """Makes `url` the run's one mirror. The invite has no other address."""
    home = ["--home", run.path]
    cli("mirrors", *home, "--add", url, *(f"--remove={old}" for old in Home(run.path).mirrors()))
    return Invite.decode(cli("invite", *home))


async def check(run: Run) -> None:
    root = run.root
    for number, (case, url) in enumerate(DELIVERING.items()):
        invite = invite_to(run, url)
        upload(run, "closed" if "hub" in url else "open")
        sign_urls(root) if "hub" in url else (root / "signed.map").write_text("")
        with nginx(root):
            async with trio.open_nursery() as nursery:
                node = await start_member(nursery, root, f"node-{number}", invite)
                await node.holds(max(run.folders))
                if not number:  # while it runs, a new version comes
                    run.publish()
                    upload(run, "open")
                    await node.holds(max(run.folders))
                await node.stop()
        run.assert_exact(node.path)
        print(f"{case}: held and exact")
    with nginx(root), socket.create_server(("", TRAP_PORT)) as trap:
        async with trio.open_nursery() as nursery:
            bare, login = Invite(Home(run.path).run, 0, ()), "https://me:pw@hub.example.org/gated/"
            node = await start_member(nursery, root, "gated", bare, mirrors=(login,))
            await node.holds(max(run.folders))
            await node.stop()
            at_cdn = [line for line in (root / "access.log").open() if line.startswith("cdn")]
            assert at_cdn and not any("Basic" in line for line in at_cdn)
            print("a --mirror with a password: held, and the CDN never saw the password")
            for number, (url, why) in enumerate(REFUSED.items()):
                node = await start_member(nursery, root, f"wary-{number}", invite_to(run, url))
                said = await until(partial(failure_of, node))
                assert why in said, said
                print(said)
                await node.stop()
        assert not select.select([trap], [], [], 0)[0]
        print("no node connected to a private address")


def failure_of(node: Member) -> str | None:
    return live.mirror_failure if (live := node.summary().node) else None


def nginx(root: Path) -> AbstractContextManager[None]:
    return server(root, ("11.0.0.3", 443), "nginx", "-p", root, "-c", "nginx.conf", "-e", "stderr")


def main() -> None:
    if sys.argv[1:] != ["--inside"]:
        inside = [sys.executable, "-m", "scripts.check.mirror_bucket", "--inside"]
        clean = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        os.execvpe("unshare", ["unshare", "--net", "--mount", *inside], clean)
    assert not shell("ip", "address", "show", "up"), "run it without --inside"
    with tempfile.TemporaryDirectory() as folder:
        prepare(root := Path(folder))
        weed = ["weed", "server", f"-dir={root}", "-ip=11.0.0.1", "-s3", "-s3.config=s3.json"]
        small = ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"]
        with server(root, ("11.0.0.1", 8333), *weed, *small, "-master.telemetry=false"):
            run = Run(root, weights=1_500_000)
            run.publish(2)
            trio.run(check, run)


if __name__ == "__main__":
    main()
