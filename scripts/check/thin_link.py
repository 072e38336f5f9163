"""Weights outrank work: how long a patch takes over a volunteer's thin link, idle and under load.

    python -m scripts.check.thin_link [--mbps 2] [--rounds 1]      # as root, with iproute2

    publisher, gateway --- internet --- router --- volunteer
                              |
                           follower

Each box is a network namespace. The follower can reach only the volunteer, so it gets every patch
over the volunteer's uplink. The link is made thin by the router, which the node cannot see, or by
the node's own cap. The volunteer is a real node whose backend needs no model, and it is given more
work than the link can carry: long replies for the uplink, and long prompts for the downlink.
"""

import argparse
import ctypes
import json
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import trio

from pulse_p2p.api.backend import Capacity, Piece, Start, Token, version_fields
from pulse_p2p.node import status
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.owner.grants import delegate
from pulse_p2p.protocols.records.addresses import key_of_peer
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.rollouts.volunteer import Volunteer
from pulse_p2p.store.home import Home
from sim.lab.namespaces import Namespace
from tests.processes import COMMAND, eventually
from tests.runs import Run

LAB_IP, VOLUNTEER_IP, FOLLOWER_IP = "10.0.1.2", "10.0.2.2", "10.0.3.2"
SLOTS, QUEUE_S, SETTLE_S, PATIENCE_S = 8, 0.1, 4.0, 300
MOST_DELAY = 1.5  # times the idle link's; if work took just its fifth, this would be 1.25
LOADS = {
    "up": {"prompt": [1], "max_tokens": 50, "logprobs": 20},
    "down": {"prompt": "word " * 4000, "max_tokens": 1},
}


class Wordy:
    """Answers at once from the home's newest version, with as many alternatives as are asked."""

    def __init__(self, home: Path) -> None:
        self._home = Home(home)

    def card(self) -> dict:
        self._home.refresh()
        return version_fields(self._home.require())

    def capacity(self) -> Capacity:
        return Capacity(SLOTS)

    async def run(self, job, send) -> None:
        send(Start.of(self._home.require(), [[1]]))
        token = Token(1234, " word", -1.5, top=[Token(1234, " word", -1.5)] * (job.top_count or 0))
        for count in range(1, job.max_tokens + 1):
            send([Piece(0, " word", [token], "length" if count == job.max_tokens else None)])
        await trio.lowlevel.checkpoint()


def volunteer(home: str, invite: str, have: str, caps: str) -> None:
    def emit(event: str, **facts: object) -> None:
        print(json.dumps({"event": event, "time": time.time(), **facts}), flush=True)

    Home.join(Path(home), Invite.decode(invite))
    backend, listen = Wordy(Path(home)), (f"/ip4/{VOLUNTEER_IP}/tcp/0",)
    role = Volunteer(lambda: backend)
    settings = Settings(listen=listen, have=Path(have), role=role, **json.loads(caps))
    BackgroundNode(Path(home), settings, emit=emit)
    sys.stdin.read()


def network(stack: ExitStack, thin: str | None, bytes_per_s: float) -> list[Namespace]:
    internet, router, lab, home, far = (Namespace(stack) for _ in range(5))
    router.cable("downlink", home, "eth0")
    router.cable("uplink", internet, "router")
    internet.cable("lab", lab, "eth0")
    internet.cable("far", far, "eth0")
    for forwarder in (internet, router):
        forwarder.set({"ip_forward": 1, "conf/all/rp_filter": 0, "conf/default/rp_filter": 0})
    router.batch("ip", f"route add {VOLUNTEER_IP} dev downlink", "route add default dev uplink")
    ports = {LAB_IP: "lab", VOLUNTEER_IP: "router", FOLLOWER_IP: "far"}
    internet.batch("ip", *(f"route add {ip} dev {port}" for ip, port in ports.items()))
    for host, ip in zip((lab, home, far), ports, strict=True):
        route = f"route add {'default' if host is home else VOLUNTEER_IP} dev eth0"
        host.batch("ip", f"address add {ip} dev eth0", route, "link set lo up")
    if thin:
        tbf = f"tbf rate {8 * bytes_per_s:.0f}bit burst 4000 limit {QUEUE_S * bytes_per_s:.0f}"
        router.batch("tc", f"qdisc add dev {thin}link root {tbf}")
    return [lab, home, far]


@contextmanager
def working(url: str, lab: Namespace, body: dict):
    """Keeps the volunteer's slots full. Yields the list of the times at which replies came."""

    def keep_asking() -> None:
        with Path(lab.path).open() as handle:  # this moves only the one thread
            assert not ctypes.CDLL(None).setns(handle.fileno(), 0)
        with closing(HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_S)) as connection:
            while not done.is_set():
                connection.request("POST", "/v1/completions", json.dumps(body))
                reply = connection.getresponse()
                assert b'"receipt"' in (text := reply.read()), text
                times.append(time.time())

    done, times = threading.Event(), []
    with ThreadPoolExecutor(2 * SLOTS) as pool:
        clients = [pool.submit(keep_asking) for _ in range(2 * SLOTS)]
        try:
            eventually(lambda: times, PATIENCE_S)
            time.sleep(SETTLE_S)
            yield times
        finally:
            done.set()
        for each in clients:
            each.result()


def case(root: Path, stack: ExitStack, way: str, is_capped: bool, options) -> bool:
    def node(where: Namespace, name: str, ip: str, command: str, *flags: object):
        flags += "--home", root / name, "--listen", f"/ip4/{ip}/tcp/0", "--json"
        return where.start(stack, root / name, [*COMMAND, command, *flags])

    def deliver() -> tuple[float, float]:
        """From the moment that the publisher's node has a new patch until the receiver has."""
        version = run.publish().version
        began, ended = (n.wait_for("held", PATIENCE_S, version=version) for n in (seed, receiver))
        return began["time"], ended["time"]

    bytes_per_s = options.mbps * 125_000
    lab, home, far = network(stack, None if is_capped else way, bytes_per_s)
    run = Run(root, weights=8_000_000, lr=2e-5)
    run.publish()
    seed, have = node(lab, "publisher", LAB_IP, "node"), run.folders[0]
    invite = seed.wait_for("ready", PATIENCE_S)["invite"]
    flags = "--join", invite, "--have", have, "--no-upload", "--port", 0, "--check", 0
    gateway = node(lab, "gateway", LAB_IP, "gateway", *flags)
    caps = json.dumps({f"max_{way}_bytes_per_s": bytes_per_s} if is_capped else {})
    command = sys.executable, "-m", __spec__.name, "volunteer", root / "volunteer", invite, have
    receiver = home.start(stack, root / "volunteer", [*command, caps])
    delegate(Home(run.path), key_of_peer(gateway.wait_for("ready", PATIENCE_S)["peer_id"]))
    if way == "up":
        flags = "--join", receiver.wait_for("ready", PATIENCE_S)["invite"], "--have", have
        receiver = node(far, "follower", FOLLOWER_IP, "node", *flags)
    receiver.wait_for("held", PATIENCE_S, version=0)
    eventually(lambda: status.volunteers(root / "gateway"), PATIENCE_S)

    idle_s, busy_s, before, during = [], [], [], []
    for _ in range(options.rounds):
        with working(gateway.wait_for("api", PATIENCE_S)["url"], lab, LOADS[way]) as times:
            began, ended = deliver()
        busy_s.append(ended - began)
        before.append(sum(began - SETTLE_S / 2 <= at < began for at in times) / (SETTLE_S / 2))
        during.append(sum(began <= at < ended for at in times) / (ended - began))
        began, ended = deliver()
        idle_s.append(ended - began)
    idle, busy, *rates = map(statistics.mean, (idle_s, busy_s, before, during))
    patch_mb = Home(run.path).require().patch.size_bytes / 1e6
    print(
        f"{way}link, {'capped' if is_capped else 'shaped'}: {patch_mb:.1f} MB takes {idle:.1f} s, "
        f"and {busy:.1f} s under work ({busy / idle:.2f} times); "
        f"replies go from {rates[0]:.1f} to {rates[1]:.1f} a second",
        flush=True,
    )
    return busy <= MOST_DELAY * idle and rates[1] > 0


def main() -> None:
    def run(way: str, is_capped: bool) -> bool:
        with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
            return case(Path(root), stack, way, is_capped, options)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbps", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    with ThreadPoolExecutor(4) as pool:  # each case waits on its link, and needs little CPU
        results = [pool.submit(run, way, capped) for way in LOADS for capped in (False, True)]
    sys.exit(not all(result.result() for result in results))


if __name__ == "__main__":
    volunteer(*sys.argv[2:]) if sys.argv[1:2] == ["volunteer"] else main()
