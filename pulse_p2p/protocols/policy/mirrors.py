"""Decides what to ask of a node's HTTP mirrors, and when. It has no I/O and no clock.

The driver calls `requests` at the `deadline` and after each reply, makes the requests that it gets,
and reports each one to `succeeded` or `failed`.

- The mirrors are those that the user gave, and those that the run names, which can change.
- News comes from polling `head`. A cache may freeze that file, so now and then we also ask for the
  manifest that follows our newest, which has a new path at every version.
- Chunks come from a mirror only while the swarm is too slow. Bundles are taken in random order, so
  that nodes which all fall back at once still have something to trade.
- A path that fails is retried with backoff. A server that fails is rested, and one that says it is
  busy gets its requests spaced out, with polls and downloads taking turns.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

HEAD_PATH = "head"
BUNDLE_BYTES, _BUNDLE_CHUNKS = 2 << 20, 256  # few enough files for a bucket that bills by request

_TICK_S = 0.25  # how often we look at the node's needs
_DOWNLOADS = 4  # at once, from all mirrors together
_POLL_S, _POLL_WHILE_HEARING_S = 2.0, 60.0
_HEARING_S = 40.0  # since the last heartbeat; they come every 20 s, and one may be lost
_POLLS_PER_PROBE = 4
_TRIES_PER_POLL = 3  # a download gets this many tries before the next poll may go ahead of it
_GRACE_S = (5.0, 10.0)  # for the swarm to get going; random, so that a few nodes fall back first
_DIALLING_S = 2.0
_SLOW_BYTES_PER_S = 4e6 / 8
_FIRST_REST_S, _MAX_REST_S, _MAX_RETRY_AFTER_S = 0.5, 30.0, 300.0
_WARN_AGAIN_S = 600.0  # a mirror must work for this long before its next failure is news
_MAX_AGE_S = 30.0  # a `head` that is out of date for longer than this is frozen
NOWHERE = (-1, -1)  # an epoch and version before any
_FROZEN = "a cache keeps an old `head`; serve that file with `Cache-Control: no-cache`"


def record_path(digest: bytes) -> str:
    return f"records/{digest.hex()}"


def next_path(digest: bytes) -> str:
    """Where the manifest that follows the manifest `digest` appears."""
    return f"next/{digest.hex()}"


def bundle_path(item: bytes, number: int) -> str:
    return f"items/{item.hex()}/{number}"


def bundles(chunk_count: int, size_of: Callable[[int], int]) -> list[range]:
    """The chunks of each bundle. They follow from the chunks' raw sizes, so no index is needed."""
    found, start, size_bytes = [], 0, 0
    for end in range(1, chunk_count + 1):
        size_bytes += size_of(end - 1)
        if size_bytes >= BUNDLE_BYTES or end - start == _BUNDLE_CHUNKS or end == chunk_count:
            found.append(range(start, end))
            start, size_bytes = end, 0
    return found


class Wanted(NamedTuple):
    """An item that the node is fetching."""

    item: bytes
    priority: int  # the lowest goes first
    missing: Set[int]
    chunk_count: int
    size_of: Callable[[int], int]  # a chunk's raw size


class Needs(NamedTuple):
    """All that the mirrors need to know of the node."""

    named: Sequence[str] = ()  # the run's mirrors
    wanted: Sequence[Wanted] = ()
    newest: bytes | None = None  # the hash of the ledger's head
    gap: bytes | None = None  # the hash of the manifest that the ledger lacks
    has_peers: bool = False
    heard_at: float | None = None  # when the publisher's last heartbeat came
    expects_news: bool = True  # not in the publisher's own home, nor once the run has ended
    peer_bytes_per_s: float = 0.0
    needed_bytes_per_s: float | None = None  # to keep up with the run
    max_bytes_per_s: float | None = None
    budget_is_spent: bool = False


class Get(NamedTuple):
    server: int  # the user's mirrors are numbered first, in order
    kind: Literal["head", "next", "record", "bundle"]
    path: str
    uncached: bool  # ask in a way that gets past caches
    sent_at: float
    item: bytes = b""
    chunks: range = range(0)


class Failure(NamedTuple):
    reason: str
    kind: Literal["missing", "busy", "broken"] = "broken"
    retry_after_s: float = 0.0


class _Setback(NamedTuple):
    get: Get
    reason: str
    times: int
    retry_at: float


@dataclass
class _Server:
    url: str
    ready_at: float = -math.inf
    spacing_s: float = 0.0  # between requests, learnt from its refusals
    failures: int = 0  # in a row
    rested_at: float = -math.inf
    failed_at: float = -math.inf
    setbacks: dict[str, _Setback] = field(default_factory=dict)  # by path
    polling: bool = False
    polled_at: float = -math.inf
    polls: int = 0
    tries_owed: int = 0  # to downloads, since the last poll
    probed: tuple[int, int] = NOWHERE  # the epoch and version that a probe last found
    found_at: str | None = None  # the path of the last poll, if it was a probe that found one
    head: tuple[int, int] = NOWHERE  # the epoch and version that `head` last showed
    outdated_at: float | None = None  # since when that has been older than what a probe found
    is_frozen: bool = False
    is_down: bool = False  # it has no `head` to give, so it is asked for nothing else


class MirrorPicker:
    def __init__(self, urls: Sequence[str], rng: random.Random, now: float) -> None:
        """`urls` are the user's own. They end in a slash, and have no password."""
        self.deadline = now
        self._servers, self._rng = dict(enumerate(map(_Server, urls))), rng
        self._given, self._numbers = list(urls), itertools.count(len(urls))
        self._dialled_at = self._judge_at = now + _DIALLING_S
        self._downloading: set[str] = set()
        self._bundles: dict[bytes, list[tuple[int, range]]] = {}  # those left, the next one last

    @property
    def failures(self) -> list[str]:
        """One line for each mirror that has something wrong with it now."""
        found = []
        for server in self._servers.values():
            if setback := server.setbacks.get(HEAD_PATH) or min(
                server.setbacks.values(), key=lambda each: -each.times, default=None
            ):
                found.append(f"{server.url}{setback.get.path}: {setback.reason}")
            if server.is_frozen:
                found.append(f"{server.url}: {_FROZEN}")
        return found

    @property
    def is_frozen(self) -> bool:
        """Whether every mirror that answers has a frozen `head`, so that none shows new epochs."""
        answering = [server for server in self._servers.values() if not server.is_down]
        return bool(answering) and all(server.is_frozen for server in answering)

    @property
    def gives_news(self) -> bool:
        """Whether some mirror answers our polls."""
        return not all(server.is_down for server in self._servers.values())

    def url_of(self, get: Get) -> str:
        """The mirror of a request that `requests` has just returned."""
        return self._servers[get.server].url

    def requests(self, needs: Needs, now: float) -> list[Get]:
        self._follow(needs.named)
        wanted = {each.item: each for each in sorted(needs.wanted, key=lambda each: each.priority)}
        self._forget_all_but(wanted, needs.gap)
        fetching = list(wanted.values()) if self._swarm_is_slow(needs, now) else []
        gets: list[Get] = []
        while not needs.budget_is_spent and (get := self._pick(needs, fetching, now)):
            server = self._servers[get.server]
            server.ready_at = now + server.spacing_s
            if get.kind in ("head", "next"):
                server.polling, server.polled_at, server.polls = True, now, server.polls + 1
                server.tries_owed, server.found_at = _TRIES_PER_POLL, None
            else:
                self._downloading.add(get.path)
            gets.append(get)
        waking = (each.ready_at for each in self._servers.values() if each.ready_at > now)
        self.deadline = min([now + _TICK_S, *waking])
        return gets

    def succeeded(self, get: Get, shows: tuple[int, int] = NOWHERE, age_s: float = 0.0) -> None:
        """The reply `shows` an epoch and a version, and a cache had kept it for `age_s`."""
        server = self._finish(get)
        server.setbacks.pop(get.path, None)
        server.failures, server.spacing_s = 0, 0.95 * server.spacing_s
        if get.kind == "head":
            # A cache that keeps `head` for a few seconds lags too, but it moves on.
            if shows >= server.probed:
                server.outdated_at = None
            elif shows != server.head or server.outdated_at is None:
                server.outdated_at = get.sent_at
            outdated_s = 0 if server.outdated_at is None else get.sent_at - server.outdated_at
            server.head, server.is_down = shows, False
            server.is_frozen = max(outdated_s, age_s) > _MAX_AGE_S
        elif get.kind == "next":
            server.probed, server.found_at = shows, get.path
        else:
            server.tries_owed = 0

    def failed(self, get: Get, failure: Failure, now: float) -> str | None:
        """Returns a warning for the log, unless this mirror has had one lately."""
        server = self._finish(get)
        if not server.url or (get.kind == "next" and failure.kind != "busy"):
            return None  # usually there is no newer version yet
        last = server.setbacks.get(get.path)
        times = last.times + 1 if last else 1
        retry_at = now if failure.kind == "busy" else now + _backoff_s(times)
        server.setbacks[get.path] = _Setback(get, failure.reason, times, retry_at)
        if get.kind == "head":
            server.is_down = failure.kind != "busy" or times > _TRIES_PER_POLL
        # Requests that were sent together fail together, and count as one.
        if (failure.kind != "missing" or get.kind == "head") and get.sent_at > server.rested_at:
            server.failures, server.rested_at = server.failures + 1, now
            server.ready_at = max(server.ready_at, now + _backoff_s(server.failures))
            if failure.kind == "busy":
                server.spacing_s = min(max(1.5 * server.spacing_s, _TICK_S), _MAX_REST_S)
        server.ready_at = max(server.ready_at, now + min(failure.retry_after_s, _MAX_RETRY_AFTER_S))
        is_news, server.failed_at = now - server.failed_at > _WARN_AGAIN_S, now
        return f"{server.url}{get.path}: {failure.reason}" if is_news else None

    def _follow(self, named: Sequence[str]) -> None:
        urls = [*self._given, *named]
        self._servers = {n: server for n, server in self._servers.items() if server.url in urls}
        known = {server.url for server in self._servers.values()}
        self._servers |= {next(self._numbers): _Server(url) for url in named if url not in known}

    def _finish(self, get: Get) -> _Server:
        server = self._servers.get(get.server) or _Server("")  # the run may have dropped it since
        if get.kind in ("head", "next"):
            server.polling = False
        else:
            self._downloading.discard(get.path)
            server.tries_owed -= 1
        return server

    def _swarm_is_slow(self, needs: Needs, now: float) -> bool:
        """Once the swarm has had its chance, it is slow if it gives less than we need."""
        if not needs.wanted:
            self._judge_at = now + self._rng.uniform(*_GRACE_S)
        enough = max(_SLOW_BYTES_PER_S, 2 * (needs.needed_bytes_per_s or 0))
        enough = min(enough, (needs.max_bytes_per_s or math.inf) / 2)
        had_its_chance = now >= (self._judge_at if needs.has_peers else self._dialled_at)
        return had_its_chance and needs.peer_bytes_per_s < enough

    def _pick(self, needs: Needs, fetching: list[Wanted], now: float) -> Get | None:
        for number in self._rng.sample(list(self._servers), len(self._servers)):
            if now < (server := self._servers[number]).ready_at:
                continue
            poll = self._poll(number, needs, now)
            download = next(self._downloads(number, needs.gap, fetching, now), None)
            if get := (download or poll) if server.tries_owed > 0 else (poll or download):
                return get
        return None

    def _poll(self, number: int, needs: Needs, now: float) -> Get | None:
        server = self._servers[number]
        is_hearing = needs.heard_at is not None and now - needs.heard_at < _HEARING_S
        is_calm = (is_hearing and needs.has_peers) or not needs.expects_news
        every_s = _POLL_WHILE_HEARING_S if is_calm else _POLL_S
        every_s = max(every_s, min(4 * server.spacing_s, _POLL_WHILE_HEARING_S))
        probe = next_path(needs.newest) if needs.newest and not server.is_down else None
        is_catching_up = server.found_at not in (None, probe)
        if server.polling or not (is_catching_up or now >= server.polled_at + every_s):
            return None
        # Most polls ask for `head`, and a few are probes. While `head` lags, it is the reverse.
        is_odd_one = server.polls % _POLLS_PER_PROBE == _POLLS_PER_PROBE - 1
        if probe and is_odd_one != (server.is_frozen or server.outdated_at is not None):
            return Get(number, "next", probe, True, now)
        return Get(number, "head", HEAD_PATH, True, now)

    def _downloads(
        self, number: int, gap: bytes | None, fetching: list[Wanted], now: float
    ) -> Iterator[Get]:
        """What this server could be asked for now, the most urgent first."""
        server = self._servers[number]

        def if_due(get: Get) -> Iterator[Get]:
            setback = server.setbacks.get(get.path)
            if get.path not in self._downloading and not (setback and now < setback.retry_at):
                yield get._replace(uncached=setback is not None)  # a cache may keep the error

        if server.is_down:
            return
        if gap:
            yield from if_due(Get(number, "record", record_path(gap), False, now))
        for wanted in fetching if len(self._downloading) < _DOWNLOADS else ():
            for bundle, chunks in self._next_bundles(wanted):
                path = bundle_path(wanted.item, bundle)
                yield from if_due(Get(number, "bundle", path, False, now, wanted.item, chunks))

    def _next_bundles(self, wanted: Wanted) -> list[tuple[int, range]]:
        """Only a few, so that a mirror that lacks an item is not asked for each part of it."""
        if not (left := self._bundles.get(wanted.item)):  # new, or a chunk was lost since
            every = list(enumerate(bundles(wanted.chunk_count, wanted.size_of)))
            left = self._bundles[wanted.item] = self._rng.sample(every, len(every))
        found: list[tuple[int, range]] = []
        while left and len(found) < 4 * _DOWNLOADS:
            if not wanted.missing.isdisjoint((bundle := left.pop())[1]):
                found.append(bundle)
        left += reversed(found)
        return found

    def _forget_all_but(self, wanted: dict[bytes, Wanted], gap: bytes | None) -> None:
        def is_needed(get: Get) -> bool:
            if get.item in wanted:
                return not wanted[get.item].missing.isdisjoint(get.chunks)
            return get.path in (HEAD_PATH, gap and record_path(gap))

        self._bundles = {item: left for item, left in self._bundles.items() if item in wanted}
        for server in self._servers.values():
            server.setbacks = {
                p: each for p, each in server.setbacks.items() if is_needed(each.get)
            }


def _backoff_s(times: int) -> float:
    return float(min(_FIRST_REST_S * 2 ** min(times - 1, 16), _MAX_REST_S))
