"""Hosts a node's role, gateway or volunteer, and spreads the news of where the gateway is."""

import logging
import math
import random
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from typing import Protocol

import msgspec
import trio
from nacl.signing import SigningKey

from pulse_p2p.common.formats import decode
from pulse_p2p.errors import PulseError, describe
from pulse_p2p.net.host import Host
from pulse_p2p.net.link import Channel
from pulse_p2p.node.traffic import Traffic
from pulse_p2p.protocols.messages.notice import NOTICE_PROTOCOL, Tell
from pulse_p2p.protocols.records.signed import Notice, sign
from pulse_p2p.protocols.trust.directory import Directory
from pulse_p2p.store import state, work
from pulse_p2p.store.home import IDENTITY_KEY, Home, now_ms
from pulse_p2p.store.keys import ensure_key
from pulse_p2p.weights.precision import Precision

log = logging.getLogger(__name__)

_POLL_S = 0.25  # for a new epoch, new addresses, and a grant that another process has stored
_EXCHANGE_S = 10.0
_PAUSE_S = 0.2  # between two exchanges with one peer


class Role(Protocol):
    """A gateway or a volunteer. It runs on the node's loop, for as long as the node does."""

    max_inbound: int | None  # links, if it needs more than usual

    async def run(self, node: "NodeContext") -> None: ...


class NodeContext:
    """All that a role may use of its node. It reads `home`, but only the node refreshes it."""

    def __init__(
        self,
        host: Host,
        home: Home,
        traffic: Traffic,
        addresses: Callable[[], Sequence[str]],
        keep_link: Callable[[str, bool], None],
    ) -> None:
        self.host, self.home, self.traffic, self.keep_link = host, home, traffic, keep_link
        self.identity = SigningKey(ensure_key(home.path / IDENTITY_KEY))
        self.directory = Directory()
        self.changed = trio.Event()  # set and replaced when the gateway may have become reachable
        self._addresses = addresses
        self._stored: list[bytes] = []
        self._stored_notice: bytes | None = None
        self._has_news_for: dict[str, bool] = {}  # has an entry while an exchange is under way
        self._queue, self._queued = trio.open_memory_channel[str](math.inf)
        host.serve(NOTICE_PROTOCOL, self._swap_notices)  # a link may come before `run` is called
        host.on_admitted(self._linked)

    async def run(self, role: Role | None) -> None:
        async with trio.open_nursery() as nursery:
            self.read_home()
            if role:
                nursery.start_soon(role.run, self)
            nursery.start_soon(self._exchange_forever)
            while True:
                await trio.sleep(_POLL_S)
                with suppress(PulseError):  # a full disk; the node says so
                    self.read_home()
                    if (grant := self.directory.known.grant) and grant not in self._stored:
                        await trio.to_thread.run_sync(self.home.index.set, work.HEARD_GRANT(grant))
                    if (notice := self.directory.known.notice) and notice != self._stored_notice:
                        await trio.to_thread.run_sync(
                            self.home.index.set, work.HEARD_NOTICE(notice)
                        )
                        self._stored_notice = notice

    def read_home(self) -> None:
        if (epoch := self.home.ledger.epoch) and epoch != self.directory.epoch:
            self._stored = []
            if self.directory.begin_epoch(epoch):
                self._spread()
        if (stored := work.stored_grants(self.home)) != self._stored:
            self._stored = stored
            for grant in stored:
                self._hear(Tell(grant))

    def give_notice(self, precision: Precision, named_only: bool) -> None:
        """If this node is the gateway, tell the swarm where it is and whose work it takes."""
        grant, last = self.directory.grant, self.directory.notice
        if grant and self.directory.gateway == self.host.peer_id:
            news = (addresses := tuple(self._addresses())), precision, named_only
            if not last or (last.addresses, last.precision, last.named_only) != news:
                notice = Notice(
                    run=grant.run,
                    epoch=grant.epoch,
                    time_ms=max(now_ms(), last.time_ms + 1 if last else 0),
                    addresses=addresses,
                    precision=precision,
                    named_only=named_only,
                )
                self._hear(Tell(grant.raw, sign(notice, self.identity).raw))

    def ask_a_peer(self) -> None:
        """For a volunteer that cannot find the gateway, in case it has missed some news."""
        if peers := self.host.admitted_peers():
            self._queue_exchange(random.choice(peers))

    def addresses_of(self, gateway: str) -> dict[str, str | None]:
        """The gateway's addresses, each with the IP that told us of it, or None for the invite."""
        notice, ip = self.directory.notice, self.directory.told_by_ip
        found = dict.fromkeys(notice.addresses if notice and ip else (), ip)
        found |= dict.fromkeys(self.home.index.get(state.BOOTSTRAP))
        return {at: ip for at, ip in found.items() if at.endswith(f"/p2p/{gateway}")}

    def _linked(self, peer: str) -> None:
        if self.directory.has_news_for_newcomers:
            self._queue_exchange(peer)
        if peer == self.directory.gateway:
            self._signal_change()

    def _hear(self, told: Tell, ip: str | None = None) -> None:
        if self.directory.hear(told, ip):
            self._spread()

    def _spread(self) -> None:
        self._signal_change()
        for peer in self.host.admitted_peers():
            self._queue_exchange(peer)

    def _queue_exchange(self, peer: str) -> None:
        if peer not in self._has_news_for:
            self._queue.send_nowait(peer)
        self._has_news_for[peer] = True

    def _signal_change(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    async def _exchange_forever(self) -> None:
        async with trio.open_nursery() as nursery:
            async for peer in self._queued:
                nursery.start_soon(self._exchange_with, peer)

    async def _exchange_with(self, peer: str) -> None:
        while self._has_news_for[peer]:
            self._has_news_for[peer] = False
            with suppress(PulseError):  # the peer has gone
                async with aclosing(await self.host.open_channel(peer, NOTICE_PROTOCOL)) as to:
                    await self._swap_notices(to)
            await trio.sleep(_PAUSE_S)
        del self._has_news_for[peer]

    async def _swap_notices(self, channel: Channel) -> None:
        try:
            with trio.move_on_after(_EXCHANGE_S):
                await channel.send(msgspec.msgpack.encode(self.directory.known))
                told = decode(await channel.receive(), Tell, "a notice")
                self._hear(told, channel.ip)
        except PulseError as error:
            log.debug("%s", describe(error))
