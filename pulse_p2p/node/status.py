"""What a running node says of itself, as files in its home. No socket is opened for it.

The home is private to its user, so nobody else can read these, or steer the node. A node rewrites
its report twice a second. One that is much older means that the node is stuck or cannot write, so
readers never take it for current.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

import msgspec
import trio

from pulse_p2p.common.disk import is_locked, locked
from pulse_p2p.node.threads import TaskStatus, TrioThread
from pulse_p2p.protocols.core.spread import Spread
from pulse_p2p.protocols.policy.pace import Skipping
from pulse_p2p.store.index import ALIVE_LOCK

T = TypeVar("T")

_CLAIM = "node.lock"
LIVE, FLEET, SPREAD, VOLUNTEERS = "status.json", "fleet.json", "spread.json", "workers.json"
LASTING = FLEET, SPREAD, VOLUNTEERS  # these outlast the node, and go with the run
MAX_SPREADS = 1000
_SECTION = "status-{}.json"
STALE_S = 10.0
_SECTION_EVERY_S = 1.0


class FleetEntry(msgspec.Struct):
    peer_id: str
    name: str
    held: int | None
    served: int | None
    heard_at: float  # Unix seconds, by our clock
    reason: str = ""
    software: str = ""
    is_lost: bool = False  # its link has closed, and it has not been heard of since


class Neighbour(msgspec.Struct):
    peer_id: str
    ip: str
    relayed: bool
    held: int | None
    inbound: bool = False  # it dialled us
    software: str = ""
    silent_s: float = 0  # since its last message
    lanes: int = 0

    def entry(self, reported: FleetEntry | None, now: float) -> FleetEntry:
        """What a neighbour says on our link is newer than any report."""
        entry = reported or FleetEntry(self.peer_id, "", None, None, 0)
        return msgspec.structs.replace(
            entry,
            held=entry.held if self.held is None else self.held,
            heard_at=now - self.silent_s,
            software=self.software or entry.software,
            is_lost=False,
        )


class VolunteerEntry(msgspec.Struct, omit_defaults=True):
    """A volunteer's work, as the gateway counted it."""

    peer_id: str
    state: str = "away"
    replies: int = 0
    tokens: int = 0
    passed: int = 0  # checks
    doubted: int = 0  # checks that withheld a reply, without proving a lie
    fault: str = ""  # why it was dropped


class Live(msgspec.Struct, kw_only=True):
    """What only the running node knows. The rest of a status comes from the store."""

    peer_id: str
    addresses: list[str]
    port: int | None
    reachable: bool | None
    seen_at_ip: str | None
    neighbours: list[Neighbour]
    dial_failure: str | None  # the latest
    up_bytes_per_s: float
    down_bytes_per_s: float
    given_bytes: int
    taken_bytes: int
    month_bytes: int
    monthly_budget_bytes: int | None
    max_down_bytes_per_s: float | None
    uploads: bool
    is_bootstrap: bool = False
    relayed_bytes: int = 0  # carried for other peers since the start
    congestion: str | None = None  # TCP's algorithm, if the system says
    pace_bytes_per_s: float | None = None  # the governor's rate, once it has met a queue
    mirror_bytes: int = 0
    mirror_failure: str | None = None
    mirror_gives_news: bool = False
    mirror_is_frozen: bool = False
    missing_bytes: int = 0  # all that is needed to hold the version that it wants
    sources: int = 0  # peers that offer some of that
    deriving: bool = False
    origin: str | None = None  # the run's origin, while it is being downloaded
    skipping: Skipping | None = None  # if it follows only every Nth version
    obstacle: str | None = None  # why it cannot keep up, such as a full disk, with the remedy
    needs_upgrade: str | None = None
    is_publisher: bool = False
    heartbeat_age_s: float | None = None
    heartbeat_version: int | None = None
    report_every_s: int = 0


class Figure(msgspec.Struct):
    name: str  # in Prometheus's style, with its unit; a counter's ends in `_total`
    value: float
    meaning: str


class Section(msgspec.Struct):
    """What a service beside the node, such as the server, adds to `status` and the metrics."""

    text: str  # its row in `status`
    figures: list[Figure] = []
    trouble: str | None = None  # a sentence, for as long as the service cannot do its work
    is_dropped: bool = False  # the trouble is that the gateway has dropped this volunteer
    is_waiting: bool = False  # nothing is wrong here, but the service cannot work yet


@contextmanager
def claim(home: Path, *, wait: bool = False) -> Iterator[None]:
    """Be the one node of a home. Onlookers probe a second lock, so they never cause a refusal."""
    busy = None if wait else f"{home} is in use by another node; name another --home"
    with locked(home / _CLAIM, busy):
        (home / LIVE).unlink(missing_ok=True)
        with locked(home / ALIVE_LOCK):
            yield


def is_running(home: Path) -> bool:
    return is_locked(home / ALIVE_LOCK)


async def save(path: Path, value: object) -> None:
    """Replace a status file, in a thread, even if the task is cancelled.

    It is never synced, and a full disk only leaves it stale.
    """
    with trio.CancelScope(shield=True):
        await trio.to_thread.run_sync(_replace, path, msgspec.json.encode(value))


def _replace(path: Path, data: bytes) -> None:
    new, now = path.with_suffix(".new"), time.time()
    with suppress(OSError):
        new.write_bytes(data)
        os.utime(new, (now, now))  # a file server's clock may differ from ours
        new.replace(path)


def age_s(path: Path) -> float | None:
    with suppress(FileNotFoundError):
        return abs(time.time() - path.stat().st_mtime)
    return None


def read(path: Path, kind: type[T]) -> T | None:
    """None unless a node is running on the home, has written this file, and still reports."""
    is_current = _is_fresh(path.parent / LIVE) and is_running(path.parent)
    return _load(path, kind) if is_current else None


def fleet(home: Path) -> list[FleetEntry]:
    """Every node that the publisher on this home has heard of lately, as it last wrote them."""
    return _load(home / FLEET, list[FleetEntry]) or []


def known_peers(home: Path) -> list[FleetEntry]:
    """A running node's neighbours and, on the publisher, the rest of the fleet."""
    if not (live := read(home / LIVE, Live)):
        return []
    peers = {entry.peer_id: entry for entry in fleet(home)}
    for neighbour in live.neighbours:
        peers[neighbour.peer_id] = neighbour.entry(peers.get(neighbour.peer_id), time.time())
    return list(peers.values())


def spreads(home: Path) -> dict[str, Spread]:
    """How fast each recent version spread, by the hash of its manifest in hex."""
    return _load(home / SPREAD, dict[str, Spread]) or {}


def volunteers(home: Path) -> list[VolunteerEntry]:
    """Each volunteer's totals, as a gateway on this home last wrote them."""
    return _load(home / VOLUNTEERS, list[VolunteerEntry]) or []


async def keep_reporting(
    home: Path,
    name: str,
    section: Callable[[], Section],
    task_status: TaskStatus = trio.TASK_STATUS_IGNORED,
) -> NoReturn:
    """Show a section until this task is cancelled. `section` is called once a second."""
    path = home / _SECTION.format(name)
    try:
        await save(path, section())
        task_status.started()
        while True:
            await trio.sleep(_SECTION_EVERY_S)
            await save(path, section())
    finally:
        with trio.CancelScope(shield=True), suppress(OSError):
            await trio.to_thread.run_sync(path.unlink)


def reporting(home: Path, name: str, section: Callable[[], Section]) -> closing[TrioThread]:
    """`keep_reporting` as a `with` block, outside trio. `section` is called on another thread."""
    return closing(TrioThread(partial(keep_reporting, home, name, section), name))


def sections(home: Path) -> dict[str, Section]:
    """The sections that are still being reported, by name."""
    paths = filter(_is_fresh, sorted(home.glob(_SECTION.format("*"))))
    found = {path.stem.partition("-")[2]: _load(path, Section) for path in paths}
    return {name: section for name, section in found.items() if section}


def _is_fresh(path: Path) -> bool:
    return (age := age_s(path)) is not None and age < STALE_S


def _load(path: Path, kind: type[T]) -> T | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    return None
