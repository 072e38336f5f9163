"""Our contestant: a `pulse-p2p node` process on each host, as a user would start it."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pulse_p2p.cli.output import note
from pulse_p2p.node import status
from pulse_p2p.protocols.scheduler.limits import TARGET_PEERS
from pulse_p2p.store.home import Home

from .namespaces import Process, wait_until
from .network import Network
from .setup import Host, Setup
from .stopwatch import Delivery, Stopwatch
from .trainer import Trainer

_SETTLED_S = 12.0  # without a new link; longer than a dial that a NAT ignores


@dataclass(frozen=True)
class Links:
    """A node's neighbours, by name."""

    direct: list[str]
    relayed: list[str]


@dataclass(frozen=True)
class Outcome:
    join: Delivery  # of the base, from when the first node was ready
    deliveries: list[Delivery]
    links: dict[str, Links]
    uploaded_bytes: dict[str, int]  # as each node counts them
    patches: list[Path]


def deliver(
    setup: Setup,
    network: Network,
    *,
    base_bytes: int = 0,
    on_start: Callable[[int], None] = lambda _: None,
) -> Outcome:
    """`on_start` is given each version as its delivery begins, and 0 for the base."""
    with ExitStack() as cleanup:
        swarm = _Swarm(setup, network, cleanup, base_bytes)
        join = swarm.join(on_start)
        swarm.settle()
        deliveries = swarm.deliver(on_start)
        time.sleep(1)  # for each node's next status
        links, lives = swarm.links(), swarm.lives()
    note("checking every version on every node")
    for node in setup.nodes:
        swarm.trainer.check(setup.folder / node.name)
    uploaded = {host.name: live.given_bytes for host, live in lives.items()}
    patches = list(map(swarm.trainer.patch_path, setup.versions))
    return Outcome(join, deliveries, links, uploaded, patches)


class _Swarm:
    def __init__(self, setup: Setup, network: Network, cleanup: ExitStack, base_bytes: int) -> None:
        self._setup, self._network, self._cleanup = setup, network, cleanup
        note(f"starting {len(setup.swarm)} nodes")
        patience_s, bootstrap = setup.patience_s(), []
        if setup.bootstrap:
            server = self._start(setup.bootstrap, "bootstrap")
            bootstrap = server.wait_for("ready", patience_s)["addresses"][:1]
        home = Home.create(setup.folder / setup.publisher.name, bootstrap)
        self.trainer = Trainer(setup.scenario, home, base_bytes)
        self.trainer.publish()
        self._publisher = self._start(setup.publisher, "node")
        invite = self._publisher.wait_for("ready", patience_s)["invite"]
        self._nodes = [self._start(node, "node", "--join", invite) for node in setup.nodes]

    def join(self, on_start: Callable[[int], None]) -> Delivery:
        patience_s = self._setup.patience_s()
        started_at = min(node.wait_for("ready", patience_s)["time"] for node in self._nodes)
        on_start(0)
        held = [node.wait_for("held", patience_s, version=0) for node in self._nodes]
        return Delivery([event["time"] - started_at for event in held], started_at=started_at)

    def _start(self, host: Host, *arguments: str) -> Process:
        home = self._setup.folder / host.name
        command = [sys.executable, "-m", "pulse_p2p", *arguments, "--home", home, "--json"]
        command += [] if host.member.uploads else ["--no-upload"]
        return self._network[host].start(self._cleanup, home, command)

    def lives(self) -> dict[Host, status.Live]:
        paths = {host: self._setup.folder / host.name / status.LIVE for host in self._setup.swarm}
        found = {host: status.read(path, status.Live) for host, path in paths.items()}
        return {host: live for host, live in found.items() if live}

    def links(self) -> dict[str, Links]:
        lives = self.lives()
        names = {live.peer_id: host.name for host, live in lives.items()}

        def neighbours(live: status.Live, *, relayed: bool) -> list[str]:
            return sorted(
                names[each.peer_id] for each in live.neighbours if each.relayed == relayed
            )

        return {
            host.name: Links(neighbours(live, relayed=False), neighbours(live, relayed=True))
            for host, live in lives.items()
        }

    def settle(self) -> None:
        """Wait until each node has the links that it can have, or stops gaining any."""
        note("waiting for the mesh")
        swarm = self._setup.swarm
        possible = {
            a.name: min(TARGET_PEERS, sum(a.member.can_link(b.member) for b in swarm if b != a))
            for a in swarm
        }
        with_relayed = min(TARGET_PEERS, len(swarm) - 1)
        most, gained_at = 0, time.monotonic()

        def has_all(name: str, links: Links) -> bool:
            direct = len(links.direct)
            return direct >= possible[name] and direct + len(links.relayed) >= with_relayed

        def is_settled() -> bool:
            nonlocal most, gained_at
            links = self.links()
            if (direct := sum(len(each.direct) for each in links.values())) > most:
                most, gained_at = direct, time.monotonic()
            is_full = all(name in links and has_all(name, links[name]) for name in possible)
            return time.monotonic() - gained_at > (self._setup.rest_s if is_full else _SETTLED_S)

        wait_until(is_settled, self._setup.patience_s(), "the mesh to settle")

    def deliver(self, on_start: Callable[[int], None]) -> list[Delivery]:
        """Publish at the scenario's interval, but skip most of any time in which all is quiet."""
        setup, deliveries = self._setup, list[Delivery]()
        flying: dict[int, Stopwatch] = {}
        next_at, give_up_at = 0.0, math.inf

        def advance() -> bool:
            nonlocal next_at
            for version in list(flying):
                if held_at := self._held_at(version):
                    announced_at = self.trainer.manifests[version].time_ms / 1000
                    deliveries.append(flying.pop(version).stop(announced_at, held_at))
                    note(f"version {version}: {max(deliveries[-1].held_s):.2f} s")
                    if not flying:
                        next_at = min(next_at, time.monotonic() + setup.rest_s)
            return time.monotonic() >= next_at

        for version in setup.versions:
            wait_until(advance, give_up_at, "the next version")
            next_at = time.monotonic() + setup.scenario.interval
            flying[version] = Stopwatch(self._network, [self._publisher, *self._nodes])
            self.trainer.publish()
            on_start(version)
        patience_s = sum(map(setup.patience_s, flying))
        next_at = 0
        wait_until(lambda: advance() and not flying, patience_s, "every node to hold every version")
        return deliveries

    def _held_at(self, version: int) -> list[float] | None:
        """None until all hold it."""
        held = [
            event["time"] for node in self._nodes if (event := node.find("held", version=version))
        ]
        return held if len(held) == len(self._nodes) else None
