"""The other contestant: tuned libtorrent, with the same patches on the same links.

It is given every address, so that it pays nothing for a tracker or a DHT. A *cold* round is timed
from its first dial, as each new torrent would be. In a *warm* one the connections stand, and the
seed's pieces are known to all, before the clock starts.
"""

import hashlib
import random
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import combinations, count
from pathlib import Path
from typing import Any

from pulse_p2p.cli.output import note
from pulse_p2p.errors import Damaged
from pulse_p2p.protocols.scheduler.limits import TARGET_PEERS

from .namespaces import Event, program, wait_until
from .network import Network
from .setup import Host, Setup
from .stopwatch import Delivery, Stopwatch
from .trainer import digest_of_file

PIECE_BYTES = 64 << 10
_PORT = 6881


def can_deliver(setup: Setup) -> bool:
    """Over TCP it cannot punch holes, and it has no switch that stops uploads."""
    return all(h.member.uploads for h in setup.nodes) and any(h.is_reachable for h in setup.swarm)


def deliver(
    setup: Setup, network: Network, patches: Sequence[Path]
) -> tuple[list[Delivery], list[Delivery]]:
    """The cold rounds, and the warm ones."""
    note("starting libtorrent")
    with ExitStack() as cleanup:
        swarm = _Swarm(setup, network, cleanup)
        cold, warm = (
            [swarm.deliver(version, patch, warm=warm) for version, patch in enumerate(patches, 1)]
            for warm in (False, True)
        )
    return cold, warm


def deliver_cold(
    setup: Setup, network: Network, files: Sequence[Path], on_start: Callable[[int], None]
) -> list[Delivery]:
    note("starting libtorrent")
    with ExitStack() as cleanup:
        swarm = _Swarm(setup, network, cleanup)
        return [swarm.deliver(n, file, on_start=on_start) for n, file in enumerate(files, 1)]


def write_torrent(source: Path, target: Path, piece_bytes: int, name: str) -> None:
    """Describes one file, in version 1 of the format."""
    import libtorrent

    with source.open("rb") as file:
        pieces = [
            hashlib.sha1(piece).digest() for piece in iter(lambda: file.read(piece_bytes), b"")
        ]
    info: Any = {
        "name": name,
        "length": source.stat().st_size,
        "piece length": piece_bytes,
        "pieces": b"".join(pieces),
    }
    target.write_bytes(libtorrent.bencode({"info": info}))


class _Swarm:
    def __init__(self, setup: Setup, network: Network, cleanup: ExitStack) -> None:
        self._setup, self._network = setup, network
        self._round, self._turns = 0, count()
        command = [*program("torrent_peer"), f"0.0.0.0:{_PORT}"]
        self._peers = {
            host: network[host].start(cleanup, setup.folder / f"torrent-{host.name}", command)
            for host in setup.swarm
        }
        self._all("ready")

    def deliver(
        self,
        version: int,
        patch: Path,
        *,
        warm: bool = False,
        on_start: Callable[[int], None] = lambda _: None,
    ) -> Delivery:
        setup = self._setup
        folder, dials = setup.folder / "torrent", self._choose_dials()
        copies = self._add(patch, folder, hold=warm)
        time.sleep(setup.rest_s)
        if warm:
            self._dial(dials)
            links = 2 * sum(map(len, dials.values()))
            wait_until(
                lambda: self._count_links() >= links, setup.patience_s(), "libtorrent's mesh"
            )
            time.sleep(setup.rest_s)
        stopwatch, started_at = Stopwatch(self._network, self._peers.values()), time.time()
        if warm:
            self._order_all("release")
        else:
            self._dial(dials)
        on_start(version)
        held = self._all("held", version)
        if not warm:
            first_dials = (peer.find("dialled", round=self._round) for peer in self._peers.values())
            started_at = min(event["time"] for event in first_dials if event)
        delivery = stopwatch.stop(started_at, [held[node]["time"] for node in setup.nodes])
        note(f"version {version}, {'warm' if warm else 'cold'}: {max(delivery.held_s):.2f} s")
        self._order_all("flush")
        self._all("flushed")
        digest = digest_of_file(patch)
        for copy in copies:
            if digest_of_file(copy) != digest:
                raise Damaged(f"libtorrent's copy {copy} is not what was published")
        self._order_all("remove")
        shutil.rmtree(folder)
        return delivery

    def _add(self, patch: Path, folder: Path, *, hold: bool) -> list[Path]:
        self._round += 1
        name, seed = f"round-{self._round}", self._setup.publisher
        (folder / seed.name).mkdir(parents=True)
        shutil.copy(patch, folder / seed.name / name)
        write_torrent(patch, folder / "torrent", PIECE_BYTES, name)
        for host, peer in self._peers.items():
            paths = {"torrent": str(folder / "torrent"), "folder": str(folder / host.name)}
            peer.order(do="add", hold=hold and host != seed, **paths)
        self._all("added")
        return [folder / node.name / name for node in self._setup.nodes]

    def _choose_dials(self) -> dict[Host, list[Host]]:
        """As many links as our nodes keep, each dialled from one end."""
        swarm = self._setup.swarm
        dials: dict[Host, list[Host]] = {host: [] for host in swarm}
        links = dict.fromkeys(swarm, 0)
        pairs = list(combinations(swarm, 2))
        for pair in random.sample(pairs, len(pairs)):
            called, caller = sorted(pair, key=lambda host: not host.is_reachable)
            if called.is_reachable and min(links[called], links[caller]) < TARGET_PEERS:
                dials[caller].append(called)
                links[caller] += 1
                links[called] += 1
        return dials

    def _dial(self, dials: dict[Host, list[Host]]) -> None:
        for caller, called in dials.items():
            self._peers[caller].order(do="dial", peers=[(h.ip, _PORT) for h in called])

    def _count_links(self) -> int:
        self._order_all("count", turn=(turn := next(self._turns)))
        return sum(event["links"] for event in self._all("counted", turn=turn).values())

    def _order_all(self, do: str, **details: object) -> None:
        for peer in self._peers.values():
            peer.order(do=do, **details)

    def _all(self, event: str, version: int | None = None, **facts: object) -> dict[Host, Event]:
        patience_s = self._setup.patience_s(version)
        return {
            host: peer.wait_for(event, patience_s, round=self._round, **facts)
            for host, peer in self._peers.items()
        }
