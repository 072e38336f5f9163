"""What the gateway adds to a request on loopback, and how many streamed tokens one core passes on.

    python -m scripts.bench.gateway [--requests 500] [--seconds 8]

The gateway is the real command. The volunteer is a real node in a process of its own, whose backend
makes tokens at a set pace without a model. It also serves that backend directly, as the baseline.
"""

import argparse
import json
import multiprocessing
import os
import selectors
import socket
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import trio

from pulse_p2p.api import asgi
from pulse_p2p.api.app import Api
from pulse_p2p.api.backend import Capacity, Piece, Start, Token, version_fields
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.volunteer import Volunteer
from tests.processes import NodeProcess
from tests.runs import Run

# Requests at once, choices in each, tokens a second of each choice, and whether with logprobs.
LOADS = [(200, 1, 100, False), (500, 1, 40, False), (64, 8, 40, True), (64, 8, 80, False)]


class Paced:
    """The prompt's first id is the tokens a second of each choice, or 0 for no delay."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def card(self) -> dict:
        return version_fields(self.manifest)

    def capacity(self) -> Capacity:
        return Capacity(1024)

    async def run(self, job, send) -> None:
        send(Start.of(self.manifest, [job.prompt]))
        began_at, pace = trio.current_time(), job.prompt[0]
        token = Token(1234) if job.top_count is None else Token(1234, " word", -1.2345678)
        for count in range(1, job.max_tokens + 1):
            if pace and (due := began_at + count / pace) > trio.current_time():
                await trio.sleep_until(due + 0.1)  # so that this process needs less than a core
            finish = "length" if count == job.max_tokens else None
            send([Piece(choice, " word", [token], finish) for choice in range(job.n)])


def volunteer(home: Path, invite: str, manifest: Manifest, urls) -> None:
    api = Api("direct")
    api.backend = backend = Paced(manifest)
    role = Volunteer(lambda: backend)
    BackgroundNode(home, Settings(listen=(), role=role), Invite.decode(invite))
    with asgi.listening(api.app, "127.0.0.1", 0) as url:
        urls.put(url)
        time.sleep(3600)


def latencies_ms(urls: list[str], count: int, *, stream: bool) -> list[list[float]]:
    """To the whole reply, or to a stream's first token. The URLs take turns."""
    connections, found = [HTTPConnection(urlsplit(url).netloc) for url in urls], [[] for _ in urls]
    body = json.dumps({"prompt": [0, *range(100)], "max_tokens": 16, "stream": stream})
    for _ in range(count):
        for connection, times in zip(connections, found, strict=True):
            began_at = time.perf_counter()
            connection.request("POST", "/v1/completions", body)
            first = (reply := connection.getresponse()).readline()
            times.append((time.perf_counter() - began_at) * 1000)
            assert b" word" in first + reply.read(), first
    return found


def cpu_s(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def pass_on(url: str, pid: int, load: tuple[int, int, int, bool], duration_s: int) -> float:
    streams, choices, pace, logprobs = load
    fields = {"prompt": [pace], "n": choices, "max_tokens": pace * duration_s, "stream": True}
    body = json.dumps(fields | ({"logprobs": 0, "return_token_ids": True} if logprobs else {}))
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}"
    began_at, before_s = time.monotonic(), cpu_s(pid)
    selector, count = selectors.DefaultSelector(), 0
    for _ in range(streams):
        client = socket.create_connection(("127.0.0.1", urlsplit(url).port))
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        selector.register(client, selectors.EVENT_READ, bytearray())
    while selector.get_map():
        for key, _ in selector.select(60) or sys.exit("a stream has stalled"):
            key.data.extend(data := key.fileobj.recv(1 << 20))
            if not data or key.data.endswith(b"\r\n0\r\n\r\n"):
                count += key.data.count(b"data: {")
                selector.unregister(key.fileobj).fileobj.close()
        time.sleep(0.02)
    took_s, used_s = time.monotonic() - began_at, cpu_s(pid) - before_s
    assert count == streams * choices * pace * duration_s, count
    print(
        f"{streams} streams of {choices} x {pace} tokens/s{', with logprobs' * logprobs}: "
        f"{count / took_s:,.0f} tokens/s on {used_s / took_s:.0%} of a core, "
        f"so {count / used_s:,.0f} tokens a CPU-second"
    )
    return count / used_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--seconds", type=int, default=8)
    options, spawn, added_ms = parser.parse_args(), multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        manifest = (run := Run(Path(folder))).publish()
        stack.callback(
            (gateway := NodeProcess(run.path, "--port", 0, "--check", 0, command="gateway")).kill
        )
        arguments = Path(folder, "volunteer"), gateway.invite, manifest, (urls := spawn.Queue())
        (process := spawn.Process(target=volunteer, args=arguments)).start()
        stack.callback(process.kill)
        both = [urls.get(timeout=120), gateway.wait_for("api")["url"]]
        latencies_ms(both, 20, stream=False)
        for stream in (False, True):
            times = latencies_ms(both, options.requests, stream=stream)
            direct, through = (statistics.quantiles(each, n=100) for each in times)
            added_ms.append(through[49] - direct[49])
            print(
                f"{'first token' if stream else 'whole reply'}: {direct[49]:.2f} ms direct, "
                f"{through[49]:.2f} ms through the gateway, so {added_ms[-1]:.2f} ms more "
                f"(99th percentiles: {direct[98]:.2f} and {through[98]:.2f} ms)"
            )
        rates = [pass_on(both[1], gateway.process.pid, load, options.seconds) for load in LOADS]
    sys.exit(max(added_ms) >= 10 or min(rates) < 20_000)


if __name__ == "__main__":
    main()
