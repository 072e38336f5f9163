"""Checks --max-up, --max-down and --monthly-data against a network interface's own counters.

    sudo python -m scripts.check.traffic [--only TEXT]

The node runs alone in a network namespace, and is limited by what its home remembers from an
earlier start. It downloads from a peer and a mirror, uploads, forwards gossip, relays, and works
for a gateway with a stand-in for a model. Its peers run in this process, in a second namespace.
Neither namespace has a route out.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import trio

from pulse_p2p import cli
from pulse_p2p.cli import running
from pulse_p2p.errors import Unavailable
from pulse_p2p.net.host import open_host
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.node import status
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.node.threads import TrioThread
from pulse_p2p.rollouts.gateway.service import Gateway
from pulse_p2p.rollouts.gateway.settings import GatewaySettings
from pulse_p2p.rollouts.volunteer import Volunteer
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.mirror import MirrorWriter
from scripts.check.namespace import isolate
from sim.lab.namespaces import Namespace, wait_until
from tests.rollouts.swarms import Counter
from tests.runs import Run

WORLD_IP, NODE_IP = "10.9.0.1", "10.9.0.2"
LISTEN = (f"/ip4/{WORLD_IP}/tcp/0",)
UP_BYTES_PER_S, DOWN_BYTES_PER_S, BUDGET_BYTES = 500_000, 1_000_000, 20_000_000
PATIENCE_S = 120
AGAIN = [sys.executable, "-um", __spec__.name]


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


class Trial:
    """One node with a fresh home and a fresh interface."""

    def __init__(self, stack: ExitStack, home: Path) -> None:
        self.stack, self.home, self._namespace = stack, home, Namespace(stack)
        self.replies = 0
        # With one packet to a buffer, the counters see every header, as a real line does.
        one = "gso_max_segs 1"
        ip(f"link add far {one} type veth peer name near {one} netns {self._namespace.path}")
        stack.callback(ip, "link delete far")
        ip("link set far up")
        ip(f"route add {NODE_IP} dev far src {WORLD_IP}")
        self._namespace.batch("ip", f"address add {NODE_IP}/24 dev near", "link set near up")

    def start(self, *flags: object) -> dict:
        command = [*AGAIN, "bootstrap", "--json", "--home", self.home, *flags]
        process = self.stack.enter_context(ExitStack())
        self.kill = process.close
        return self._namespace.start(process, self.home, command).wait_for("ready", PATIENCE_S)

    def counters(self) -> tuple[int, int]:
        """The bytes that the node's interface has sent and received."""
        lines = Path("/proc/self/net/dev").read_text().splitlines()
        fields = next(line for line in lines if "far:" in line).split()
        return int(fields[1]), int(fields[9])

    def live(self) -> status.Live:
        return wait_until(lambda: status.read(self.home / status.LIVE, status.Live), 30, "status")

    def load(self, run: Run, address: str) -> None:
        """Adds a peer that downloads from the node, and two that talk through its relay."""
        invite = Home(run.path).invite([address])
        leech = BackgroundNode(self.home.with_suffix(".leech"), Settings(listen=()), invite)
        self.stack.callback(leech.close)
        self.stack.callback(TrioThread(partial(use_relay, address), "relayed peers").close)

    async def ask(self, gateway: Gateway, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        request = {"prompt": [1], "max_tokens": 500, "n": 4}
        async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
            while True:
                await trio.sleep(0.2)
                with suppress(httpx.HTTPError):
                    reply = await client.post(f"{gateway.url}/completions", json=request)
                    self.replies += reply.is_success


def run_node() -> None:
    """The command line, with a volunteer's role added to whatever node it starts."""
    manifest = Home(Path(sys.argv[sys.argv.index("--home") + 1]).with_name("publisher")).ledger.head
    backend = Counter(manifest)
    running.running = partial(running.running, role=Volunteer(lambda: backend))
    cli.main()


async def use_relay(address: str, task_status: trio.TaskStatus[None]) -> None:
    async def read(link) -> None:
        while True:
            await link.receive()

    task_status.started()
    async with (
        open_host(os.urandom(32), [], hole_punch=False) as caller,
        open_host(os.urandom(32), [], hole_punch=False) as called,
    ):
        while True:  # the node hangs up on peers that never say hello, so we dial again
            with suppress(Unavailable):
                await called.reserve(address)
                await caller.dial(f"{address}/p2p-circuit/p2p/{called.peer_id}")
                out, back = await relayed_link(caller), await relayed_link(called)
                async with background_tasks() as nursery:
                    nursery.start_soon(read, back)
                    while True:
                        await out.send(bytes(50_000))
            await trio.sleep(0.5)


async def relayed_link(host):
    while not (link := await host.links.receive()).relayed:
        pass
    return link


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def seed(trial: Trial, run: Run, source: str) -> str:
    """Starts the publisher's node, unless the mirror is the only source. Returns an invite."""
    if source == "a mirror":
        return Home(run.path).invite([]).encode()
    max_up = 200_000 if source == "both" else None  # so slow that the node turns to the mirror
    events: dict[str, dict] = {}
    gateway = Gateway(run.path, GatewaySettings(check=0))
    settings = Settings(listen=LISTEN, role=gateway, remember=[state.MAX_UP(max_up)])
    node = BackgroundNode(run.path, settings, emit=lambda e, **facts: events.setdefault(e, facts))
    trial.stack.callback(node.close)
    trial.stack.callback(TrioThread(partial(trial.ask, gateway), "trainer").close)
    return events["ready"]["invite"]


def rates(trial: Trial, run: Run, mirror: str, *, source: str) -> bool:
    invite = seed(trial, run, source)
    caps = "--max-up", f"{UP_BYTES_PER_S}B/s", "--max-down", f"{DOWN_BYTES_PER_S}B/s"
    trial.start("--join", invite, *caps)
    trial.kill()
    trial.load(run, trial.start("--mirror", mirror)["addresses"][0])
    if source != "a peer":
        wait_until(lambda: trial.live().mirror_bytes, PATIENCE_S, "the mirror to be used")
    time.sleep(3)
    began, before = time.monotonic(), trial.counters()
    time.sleep(20)
    up, down = (
        (now - then) / (time.monotonic() - began)
        for now, then in zip(trial.counters(), before, strict=True)
    )
    print(f"{source}: --max-up {up / UP_BYTES_PER_S:.3f}, --max-down {down / DOWN_BYTES_PER_S:.3f}")
    return up < 1.1 * UP_BYTES_PER_S and down < 1.1 * DOWN_BYTES_PER_S


def budget(trial: Trial, run: Run, mirror: str, *, source: str) -> bool:
    invite = seed(trial, run, source)
    ready = trial.start("--join", invite, "--mirror", mirror, "--monthly-data", BUDGET_BYTES)
    if source == "both":
        trial.load(run, ready["addresses"][0])
    wait_until(lambda: trial.live().month_bytes > 0.95 * BUDGET_BYTES, PATIENCE_S, "the pause")
    time.sleep(2)
    trial.kill()
    trial.start("--mirror", mirror)
    time.sleep(8)
    used, said = sum(trial.counters()) / BUDGET_BYTES, trial.live().month_bytes / BUDGET_BYTES
    print(f"{source}: --monthly-data {used:.3f}; the node counted {said:.3f}")
    return used < 1.01


CHECKS = {
    f"{one.__name__} with {source}": partial(one, source=source)
    for one in (rates, budget)
    for source in ("a peer", "a mirror", "both")
}


def check(root: Path, only: str) -> bool:
    ip(f"address add {WORLD_IP} dev lo")
    run = Run(root, weights=40_000_000)
    run.publish()
    MirrorWriter(Home(run.path), root / "mirror").update()
    server = ThreadingHTTPServer((WORLD_IP, 0), partial(Handler, directory=root / "mirror"))
    server.handle_error = lambda *_: None  # the node hangs up in mid-reply
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("The interface's bytes, as a share of each limit, by where the node downloads from:")
    passed = True
    for number, (name, one) in enumerate(CHECKS.items()):
        if only in name:
            with ExitStack() as stack:
                trial = Trial(stack, root / f"node-{number}")
                passed &= one(trial, run, f"http://{WORLD_IP}:{server.server_port}/")
                print(f"    ({trial.replies} requests answered for the gateway)")
    return passed


if __name__ == "__main__":
    if sys.argv[1:2] == ["bootstrap"]:
        run_node()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help=f"one of: {', '.join(CHECKS)}")
    arguments = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if check(Path(folder), arguments.only) else "a limit was exceeded")
