"""What the lab makes of a scenario: which hosts there are, and what it must refuse."""

import os
import random
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from msgspec import structs

from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.sim import population
from pulse_p2p.sim.lines import Line
from pulse_p2p.sim.population import Member, Nat
from pulse_p2p.sim.quantities import Rate
from pulse_p2p.sim.scenario import Scenario, load

MAX_NODES = 200  # each is a process of about 100 MB
MAX_VERSIONS = 500  # so that none is a base
MAX_PATCH_BYTES = 10**9  # versions are made in memory
SERVER_BYTES_PER_S = 1e9 / 8

_INTERNET = 11  # nodes treat private ranges differently, so this is public; it exists only inside
_SIMULATOR_ONLY = ["apply", "newcomers", "restarting", "lying", "stalling", "partitions"]
_SIMULATOR_ONLY += ["encode", "base_every", "max_disk", "revoked", "relay"]
_SIMULATOR_ONLY += ["failed_punches", "origin_patch"]
_PACKAGES = {"ip": "iproute2", "tc": "iproute2", "nft": "nftables"}
_PACKAGES |= dict.fromkeys(("unshare", "nsenter", "setpriv"), "util-linux")
_AVAILABLE_TCP = Path("/proc/sys/net/ipv4/tcp_available_congestion_control")


@dataclass(frozen=True)
class Host:
    name: str
    number: int
    member: Member

    @property
    def subnet(self) -> str:
        return f"{_INTERNET}.{self.member.region}.{self.number}"

    @property
    def ip(self) -> str:
        """As others see it."""
        return f"{self.subnet}.2"

    @property
    def is_reachable(self) -> bool:
        return self.member.nat == "reachable"


@dataclass(frozen=True)
class Setup:
    scenario: Scenario
    publisher: Host
    nodes: list[Host]
    bootstrap: Host | None  # only where there is a NAT
    folder: Path
    rest_s: float

    @classmethod
    def of(
        cls, scenario: Scenario, seed: int, publisher_nat: Nat, folder: Path, rest_s: float
    ) -> "Setup":
        """The same nodes as the simulator draws from this seed."""
        first, *others = population.draw(scenario, random.Random(seed))
        publisher = Host("publisher", 0, replace(first, nat=publisher_nat))
        nodes = [Host(f"node-{n}", n, member) for n, member in enumerate(others, 1)]
        server = Host("bootstrap", len(nodes) + 1, Member(SERVER_BYTES_PER_S, SERVER_BYTES_PER_S))
        has_nat = not all(host.is_reachable for host in (publisher, *nodes))
        return cls(scenario, publisher, nodes, server if has_nat else None, folder, rest_s)

    @property
    def swarm(self) -> list[Host]:
        return [self.publisher, *self.nodes]

    @property
    def versions(self) -> range:
        return range(1, self.scenario.versions + 1)

    def bound_s(self, version: int) -> float:
        peers = [node.member for node in self.nodes]
        size_bytes = self.scenario.patch_bytes(version)
        return population.bound_s(size_bytes, [self.publisher.member], peers)

    def patience_s(self, version: int | None = None) -> float:
        """How long a delivery, or else a start, may take before the lab calls it a failure."""
        return 120 + 5 * len(self.nodes) + (50 * self.bound_s(version) if version else 0)


def region_range(region: int) -> str:
    return f"{_INTERNET}.{region}.0.0/16"


def load_with(name: str, changes: Iterable[str] | None, keys: Mapping[str, object]) -> Scenario:
    """A scenario with `keys` replaced, and then the user's `changes`."""
    return load(name, {**keys, **dict(map(_split, changes or ()))})


def _split(change: str) -> tuple[str, str]:
    key, equals, value = change.partition("=")
    if not equals:
        raise BadInput(f"{change!r} must be written like loss=1%")
    return key.strip(), value.strip()


def check_scenario(scenario: Scenario) -> None:
    if keys := [f"`{key}`" for key in _SIMULATOR_ONLY if getattr(scenario, key)]:
        raise BadInput(
            f"the lab cannot honour {', '.join(keys)}; remove them, or use the simulator"
        )
    limits = {
        f"`nodes` up to {MAX_NODES}": scenario.nodes > MAX_NODES,
        f"`versions` up to {MAX_VERSIONS}": scenario.versions > MAX_VERSIONS,
        "`patch` or `patches` up to 1 GB in all": (
            sum({*scenario.patches, scenario.patch or 0}) > MAX_PATCH_BYTES
        ),
    }
    for limit, is_passed in limits.items():
        if is_passed:
            raise BadInput(f"the lab takes {limit}; use --set, or the simulator")


def missing(*, tcp: str = "cubic", libtorrent: bool = False) -> list[str]:
    """What this machine lacks."""
    if sys.platform != "linux":
        return ["Linux"]
    needs = {f"{tool} (from {source})": shutil.which(tool) for tool, source in _PACKAGES.items()}
    has = {
        "root": os.geteuid() == 0,
        **needs,
        f"{tcp} in net.ipv4.{_AVAILABLE_TCP.name}": tcp in _AVAILABLE_TCP.read_text().split(),
        "libtorrent (pip install -e '.[lab]')": not libtorrent or find_spec("libtorrent"),
    }
    return [need for need, is_met in has.items() if not is_met]


def check_machine(scenario: Scenario, *, libtorrent: bool) -> None:
    if needs := missing(tcp=scenario.tcp, libtorrent=libtorrent):
        raise Unavailable(f"the lab needs {', '.join(needs)}")


def slowed(scenario: Scenario, factor: float) -> Scenario:
    def slow(line: Line) -> Line:
        return structs.replace(line, up=Rate(line.up / factor), down=Rate(line.down / factor))

    lines = tuple(map(slow, scenario.lines))
    return structs.replace(scenario, publisher=slow(scenario.publisher), lines=lines)
