"""Makes the HTTP requests that policy/mirrors.py decides on, and hands over what they bring.

What a mirror sends is verified like anything from a peer, and then offered to the swarm.
"""

import logging
import math
import random
import secrets
import zlib
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

import httpx
import trio

from pulse_p2p.errors import BadInput, Damaged, PulseError, Unavailable, describe
from pulse_p2p.net.meter import SPENT, Meter
from pulse_p2p.net.tasks import Bell
from pulse_p2p.net.web import ANYWHERE, Reply, Web, is_http
from pulse_p2p.node.driver import TrioDriver
from pulse_p2p.node.status import Live
from pulse_p2p.node.storage import Storage
from pulse_p2p.node.traffic import Traffic
from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.policy.mirrors import (
    NOWHERE,
    Failure,
    Get,
    MirrorPicker,
    Needs,
    Wanted,
    record_path,
)
from pulse_p2p.protocols.policy.pace import RECENT_VERSIONS, needed_bytes_per_s
from pulse_p2p.protocols.records.addresses import Scope
from pulse_p2p.protocols.records.signed import MAX_RECORD_BYTES, Manifest, parse
from pulse_p2p.protocols.trust import mirror_urls
from pulse_p2p.store import state
from pulse_p2p.store.mirror import BUNDLE, HEAD, MAX_BUNDLE_BYTES, MAX_HEAD_BYTES, MirrorHead

log = logging.getLogger(__name__)

_RECORD_S, _BUNDLE_S = 60.0, 600.0  # for a whole reply
_SHARERS = 32  # under our own rate cap, a reply may have to share it with this many connections
_IDLE_S = 0.5  # between looks at whether the run has named a mirror
_MAX_BYTES = {"head": MAX_HEAD_BYTES, "bundle": MAX_BUNDLE_BYTES}


@dataclass
class _Refused(Exception):
    failure: Failure


class Mirrors:
    def __init__(
        self, urls: Sequence[str], driver: TrioDriver, storage: Storage, traffic: Traffic
    ) -> None:
        """`urls` are the user's. The run may name more."""
        self._given = [_parse_url(url) for url in urls]
        self._invited = storage.home.index.get(state.INVITED_MIRRORS)
        names = [str(url.copy_with(userinfo=b"")) for url in self._given]
        self._picker = MirrorPicker(names, random.Random(), trio.current_time())
        self._driver, self._storage, self._traffic = driver, storage, traffic
        self._ledger, self._meters = storage.home.ledger, traffic.meters
        self._web, self._meter, self._replied = Web(traffic.meters), Meter(), Bell()

    def fill_in(self, live: Live) -> None:
        live.mirror_bytes = self._meter.total_bytes
        live.mirror_failure = "; ".join(self._picker.failures) or None
        live.mirror_gives_news = self._picker.gives_news
        live.mirror_is_frozen = self._picker.is_frozen

    async def run(self) -> None:
        while not (self._given or mirror_urls.of_run(self._ledger, self._invited)):
            await trio.sleep(_IDLE_S)
        async with aclosing(self._web), trio.open_nursery() as nursery:
            while True:
                for get in self._picker.requests(self._needs(), trio.current_time()):
                    nursery.start_soon(self._carry_out, get, self._picker.url_of(get))
                with trio.move_on_at(self._picker.deadline):
                    await self._replied.wait()

    def _needs(self) -> Needs:
        core, ledger = self._driver.core, self._ledger
        return Needs(
            named=mirror_urls.of_run(ledger, self._invited),
            wanted=[
                Wanted(t.item, t.wish.priority, t.missing, item.chunk_count, item.size_bytes)
                for t in core.transfers.fetching()
                for item in [self._storage.items[t.item]]
            ],
            newest=ledger.head.digest if ledger.head else None,
            gap=ledger.gap.digest if ledger.gap else None,
            has_peers=bool(core.peers.members),
            heard_at=core.heads.heartbeat_at,
            expects_news=not (core.conditions.publishing_key or ledger.has_ended),
            peer_bytes_per_s=self._meters.from_links.sample(),
            needed_bytes_per_s=needed_bytes_per_s(
                ledger.ancestry(ledger.head, RECENT_VERSIONS)[::-1]
            ),
            max_bytes_per_s=self._traffic.down.cap,
            budget_is_spent=self._traffic.budget_is_spent,
        )

    async def _carry_out(self, get: Get, url: str) -> None:
        try:
            is_given = get.server < len(self._given)
            folder = self._given[get.server] if is_given else _parse_url(url)
            reach = ANYWHERE if is_given else Scope.PUBLIC
            content, age_s = await self._download(get, folder, reach)
            self._picker.succeeded(get, await self._deliver(get, content), age_s)
        except (_Refused, PulseError) as error:
            failure = error.failure if isinstance(error, _Refused) else Failure(describe(error))
            if warning := self._picker.failed(get, failure, trio.current_time()):
                log.warning("mirror: %s", warning)
        self._replied.ring()

    async def _deliver(self, get: Get, content: bytes) -> tuple[int, int]:
        """Returns the newest epoch and version that `content` shows. Raises `BadInput` on a lie."""
        driver, storage = self._driver, self._storage
        if get.kind == "bundle":
            if len(envelopes := BUNDLE.load(content)) != len(get.chunks):
                raise Damaged("the bundle has the wrong number of chunks")
            for index, envelope in zip(get.chunks, envelopes, strict=True):
                if get.item in storage.items and index in driver.core.transfers.missing(get.item):
                    await storage.write(None, get.item, index, envelope)
            return NOWHERE
        head = HEAD.load(content) if get.kind == "head" else MirrorHead([content])
        try:
            driver.tell(events.Mirrored(head.records, head.fork, head.spans))
        finally:
            driver.tick()  # to act on the true records that came before a forged one
        if (gap := self._ledger.gap) and get.path == record_path(gap.digest):
            raise Damaged("it is not the manifest that was asked for")
        records = list(map(parse, head.records))
        epoch = max((each.epoch for each in records), default=-1)
        return epoch, max((r.version for r in records if isinstance(r, Manifest)), default=-1)

    async def _download(self, get: Get, folder: httpx.URL, reach: Scope) -> tuple[bytes, float]:
        """The file, and for how long a cache says that it has kept it."""
        # Many caches ignore a request's Cache-Control, but take a new query for a new file.
        query = f"?fresh={secrets.token_hex(6)}" if get.uncached else ""
        headers = {"Accept-Encoding": "identity"}
        headers |= {"Cache-Control": "no-cache"} if get.uncached else {}
        content, most_bytes = bytearray(), _MAX_BYTES.get(get.kind, MAX_RECORD_BYTES)
        with trio.move_on_after(_BUNDLE_S if get.kind == "bundle" else _RECORD_S) as limit:
            async with self._web.get(folder.join(get.path + query), headers, reach) as reply:
                _check_status(reply)
                async for piece in reply.body:
                    self._meter.count(len(piece))
                    limit.deadline += _SHARERS * len(piece) / (self._traffic.down.cap or math.inf)
                    if self._meters.is_spent:
                        raise Unavailable(SPENT)
                    content += piece
                    if len(content) > most_bytes:
                        raise Damaged("the reply is too long")
        if limit.cancelled_caught:
            raise Unavailable("the reply is too slow")
        encoding = reply.headers.get("Content-Encoding", "").lower()
        return _decode(bytes(content), encoding, most_bytes), _seconds(reply, "Age")


def _check_status(reply: Reply) -> None:
    said = f"HTTP {reply.status}"
    if reply.status in (403, 404):  # S3 says either of a file that is not there yet
        raise _Refused(Failure(said, "missing"))
    if reply.status in (429, 503):  # nginx's rate limiter says 503
        raise _Refused(Failure(said, "busy", _seconds(reply, "Retry-After")))
    if reply.status != 200:
        raise _Refused(Failure(said, "broken", _seconds(reply, "Retry-After")))


def _decode(content: bytes, encoding: str, most_bytes: int) -> bytes:
    """A bucket sends an object as it was stored, whatever we accept. httpx would set no limit."""
    if encoding in ("", "identity", "aws-chunked"):  # S3 may keep the label of how it was uploaded
        return content
    if "gzip" not in encoding:
        raise BadInput(f"its Content-Encoding is {encoding[:20]!r}; store it plain or gzipped")
    try:
        content = zlib.decompressobj(wbits=31).decompress(content, most_bytes + 1)
    except zlib.error:
        raise Damaged("the reply is not the gzip that it claims to be") from None
    if len(content) > most_bytes:
        raise Damaged("the reply is too long")
    return content


def _seconds(reply: Reply, header: str) -> float:
    return int(text) if (text := reply.headers.get(header, "")[:9]).isdecimal() else 0


def _parse_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        if is_http(url := httpx.URL(text.strip().rstrip("/") + "/")) and url.host and not url.query:
            return url
    raise BadInput(f"the mirror {text[:200]!r} is not the http:// or https:// URL of a folder")
