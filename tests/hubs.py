"""A stand-in for the Hugging Face Hub on loopback, and a cache laid out as its client does."""

import hashlib
import json
import os
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        headers = {"X-Repo-Commit": self.server.commit}
        self.server.answers -= 1
        if self.server.answers < 0:  # the client would retry a listing's 429 for half a minute
            return self.reply(403 if "/tree/" in path else 429, {}, b"{}")
        if self.server.refusal:
            return self.reply(*self.server.refusal, b"{}")
        if path.startswith("/api/models/lab/toy/tree/"):
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": oid(data)}
                for name, data in files.items()
            ]
            return self.reply(200, headers, json.dumps(listing).encode())
        if path.startswith("/api/models/lab/toy"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "lab/toy", "sha": self.server.commit, "siblings": siblings}
            return self.reply(200, headers, json.dumps(info).encode())
        if path.startswith("/lab/toy/resolve/"):
            name = path.split("/", 5)[5]
            if self.command == "GET" and "Range" not in self.headers:  # not a look at a header
                self.server.asked.add(name)
            return self.reply(200, headers | {"ETag": f'"{oid(files[name])}"'}, files[name])
        return self.reply(404, {"X-Error-Code": "RepoNotFound"}, b"{}")

    do_HEAD = do_GET

    def reply(self, code, headers, body):
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving_hub(files, home):
    """Serves `files` as lab/toy. Its `env` is for a client whose HF_HOME is `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked, server.commit = files, set(), COMMIT
        server.answers, server.refusal = 1000, None
        ours = {n: v for n, v in os.environ.items() if not n.startswith(("HF_", "HUGGING"))}
        server.env = ours | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def use_cache(monkeypatch, cache, folder=None):
    """Take this process offline, with `cache` as its cache and `folder` in it as lab/toy."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    repository = cache / "models--lab--toy"
    if folder:
        shutil.copytree(folder, repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT
