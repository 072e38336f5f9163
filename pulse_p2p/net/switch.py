"""Dials and accepts connections, and keeps one of them for each peer to carry its link.

This replaces py-libp2p's swarm, which tries only a peer's first address, refuses to redial for a
minute after a failure, and keeps using a dead connection after the peer has restarted. The rules:

- A peer asks for a link only when it has none, or to replace a relayed link with a direct one.
  So a new request replaces whatever link we thought we had.
- If both peers ask at once, the one with the lower peer id refuses the other's request.
- A libp2p host that doesn't know the link protocol is a stock host. It may be a relay, so we keep
  its connection while that is in use.
"""

import socket
from collections.abc import Callable
from contextlib import closing
from weakref import WeakValueDictionary

import trio

from pulse_p2p.net import link, proxy, tcp
from pulse_p2p.net.admission import MIN_HOLD_S, Admission
from pulse_p2p.net.connection import STEP_TIMEOUT_S, Connection, Endpoint, Handler
from pulse_p2p.net.link import Link
from pulse_p2p.net.meter import Meters
from pulse_p2p.net.negotiation import NotSpoken
from pulse_p2p.net.pipe import Closed, Pipe, closing_on_error, peer_boundary
from pulse_p2p.net.security import Identity
from pulse_p2p.net.yamux import Stream
from pulse_p2p.protocols.records.addresses import Address

MAX_UNCLAIMED_LINKS = 1024  # more than can be live at once
ACCEPTED, CROSSED = b"\x01", b"\x00"
NOT_A_NODE = "it speaks libp2p but is not a pulse-p2p node, so it can serve only as a relay"


class Switch:
    def __init__(
        self, identity: Identity, nursery: trio.Nursery, max_inbound: int, meters: Meters
    ) -> None:
        self.meters = meters
        self.identity = identity
        self.nursery = nursery
        self.handlers: dict[str, Handler] = {link.PROTOCOL: self._on_link_request}
        self.on_connected: list[Callable[[Connection], None]] = []
        self.on_admitted: list[Callable[[Connection], None]] = []
        self._new_links, self.links = trio.open_memory_channel[Link](MAX_UNCLAIMED_LINKS)
        self._admission = Admission(max_inbound)
        self._linked: dict[str, Connection] = {}
        self._stock: dict[str, Connection] = {}
        self._asking: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self._link_made = trio.lowlevel.ParkingLot()

    def linked(self, peer: str) -> Connection | None:
        connection = self._linked.get(peer)
        return connection if connection and not connection.closed.is_set() else None

    def stock(self, peer: str) -> Connection | None:
        connection = self._stock.get(peer)
        return connection if connection and not connection.closed.is_set() else None

    def connections(self) -> list[Connection]:
        """Those that carry a link."""
        return [each for each in self._linked.values() if not each.closed.is_set()]

    def admit(self, peer: str) -> None:
        if (connection := self.linked(peer)) and not connection.is_admitted:
            connection.mark_admitted()
            for notify in self.on_admitted:
                notify(connection)

    async def until_linked(self, peer: str) -> Connection:
        while (connection := self.linked(peer)) is None:
            await self._link_made.park()
        return connection

    async def until_bypassed(self, relayed: Connection) -> None:
        """Waits for a new, direct link to its peer. An older one may be dead."""
        while True:
            found = await self.until_linked(relayed.peer)
            if not found.remote.relay and found.linked_at >= relayed.opened_at:
                return
            await self._link_made.park()

    async def listen_forever(self, listener: socket.socket) -> None:
        while True:
            pipe = await tcp.accept(listener, self.meters)
            self.nursery.start_soon(self.accept, pipe, Endpoint(pipe.ip, pipe.port))

    async def accept(self, raw: Pipe, remote: Endpoint) -> None:
        """Serves an inbound pipe until it ends, if there is a slot for it."""
        with closing(raw), peer_boundary(remote.ip), self._admission.slot(remote.ip) as free_slot:
            held_until = trio.current_time() + MIN_HOLD_S
            with closing(raw), peer_boundary(remote.ip):
                with trio.fail_after(STEP_TIMEOUT_S):
                    connection = await Connection.upgrade(self.identity, raw, remote, None)
                connection.free_slot = free_slot
                await self._run(connection)
            await trio.sleep_until(held_until)

    async def upgrade(
        self, raw: Pipe, remote: Endpoint, peer: str | None, identity: Identity | None = None
    ) -> Connection:
        """Secures and starts an outbound connection. It needs no slot, and has no link yet."""
        with closing_on_error(raw):
            connection = await Connection.upgrade(identity or self.identity, raw, remote, peer)
        self.nursery.start_soon(self._run, connection)
        return connection

    async def connect(self, address: Address, told_by_ip: str | None) -> Connection:
        pipe = await proxy.dial(address, told_by_ip, self.meters)
        return await self.upgrade(pipe, Endpoint(pipe.ip, pipe.port), address.peer)

    async def request_link(self, connection: Connection) -> None:
        """Asks for a link on `connection`, and closes it if another connection wins."""
        peer = connection.peer
        try:
            async with self._asking.setdefault(peer, trio.Lock()):
                current = self.linked(peer)
                if current and not _is_better(connection, current):
                    return
                stream = await connection.open(link.PROTOCOL)
                if await stream.read(1) == ACCEPTED:
                    await connection.muxer.measured.wait()
                    self._adopt(connection, stream)
        except NotSpoken:
            if not (connection.remote.relay or connection.closed.is_set() or self.stock(peer)):
                self._stock[peer] = connection
            raise NotSpoken(NOT_A_NODE) from None
        finally:
            if not connection.linked.is_set() and self.stock(peer) is not connection:
                connection.close()

    def close(self) -> None:
        self._new_links.close()

    async def _run(self, connection: Connection) -> None:
        def on_start() -> None:
            for notify in self.on_connected:
                notify(connection)

        try:
            await connection.run(self.handlers, on_start)
        finally:
            for table in (self._linked, self._stock):
                if table.get(connection.peer) is connection:
                    del table[connection.peer]

    async def _on_link_request(self, connection: Connection, stream: Stream) -> None:
        await connection.muxer.measured.wait()
        if connection.dialled or connection.linked.is_set():
            raise Closed("it asked for a link that it may not ask for")
        if self.identity.peer_id <= connection.peer and self._crosses_ours(connection):
            stream.push(CROSSED)
        else:
            stream.push(ACCEPTED)
            self._adopt(connection, stream)

    def _crosses_ours(self, theirs: Connection) -> bool:
        """Whether we have a request pending too, or had one accepted after they connected."""
        asking, ours = self._asking.get(theirs.peer), self.linked(theirs.peer)
        if asking and asking.locked():
            return True
        if ours is None or not ours.dialled or _is_better(theirs, ours):
            return False
        return ours.linked_at > theirs.opened_at

    def _adopt(self, connection: Connection, stream: Stream) -> None:
        if connection.closed.is_set():
            raise Closed("the connection was closed")
        try:
            self._new_links.send_nowait(Link(connection, stream, self.meters.from_links))
        except (trio.WouldBlock, trio.BrokenResourceError):
            connection.close()
            raise Closed("nobody is taking new links") from None
        if replaced := self._linked.get(connection.peer):
            replaced.close()
        self._linked[connection.peer] = connection
        connection.mark_linked(stream)
        self._link_made.unpark_all()


def _is_better(new: Connection, old: Connection) -> bool:
    return new.remote.relay is None and old.remote.relay is not None
