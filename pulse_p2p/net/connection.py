"""One authenticated, multiplexed connection, and the tasks that end when it does.

In py-libp2p, an exception in any stream's handler stops the host. Here it ends only that stream.

This is also the one gate against strangers. Until the core has admitted the peer, no stream goes
past its negotiation, in either direction, unless its protocol is among the few in FOR_STRANGERS.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass

import trio

from pulse_p2p.net import yamux
from pulse_p2p.net.negotiation import (
    NEGOTIATION_BYTES,
    BoundedWire,
    M,
    PipelinedWire,
    agree,
    propose,
    read_message,
    write_message,
)
from pulse_p2p.net.pipe import Closed, Pipe, closing_on_error, peer_boundary
from pulse_p2p.net.security import Identity
from pulse_p2p.net.tcp import TcpPipe
from pulse_p2p.net.yamux import Muxer, Stream
from pulse_p2p.protocols.records.addresses import Address

STEP_TIMEOUT_S = 15.0  # for any one exchange: a few round trips, on a lossy and queued link
UNLINKED_TIMEOUT_S = 2 * STEP_TIMEOUT_S  # an unused connection with no link ends after this

# The link carries the proof of an invite, and a lane is accepted only beside an admitted link. The
# rest are identify, ping, relays and hole punching.
FOR_STRANGERS = ("/pulse-p2p/link/", "/ipfs/", "/libp2p/")

Handler = Callable[["Connection", Stream], Awaitable[None]]


@dataclass(frozen=True)
class Endpoint:
    """The far end of a connection, and the relay that it passes through, if any."""

    ip: str
    port: int
    relay: "Connection | None" = None
    is_scant: bool = False  # the relay carries too little for a link, so we only punch a hole
    is_punched: bool = False  # nobody listens at this port any more

    @property
    def address(self) -> Address:
        return Address.of_ip(self.ip, self.port)


class Connection:
    def __init__(
        self, muxer: Muxer, peer: str, remote: Endpoint, *, dialled: bool, own_key: bytes = b""
    ) -> None:
        self.muxer = muxer
        self.peer = peer
        self.remote = remote
        self.dialled = dialled
        self.own_key = own_key  # the public key that we proved in the handshake
        self.socket: TcpPipe | None = None  # unless it is relayed
        self.free_slot: Callable[[], None] = lambda: None  # stops counting it as inbound
        self.linked = trio.Event()  # set once it carries the peer's link, or a lane of it
        self.is_admitted = False
        self._decided = trio.Event()  # set once the peer is admitted, or can no longer be
        self.opened_at = trio.current_time()
        self.linked_at = math.inf
        self._link_stream: Stream | None = None
        self.closed = trio.Event()
        self._scope = trio.CancelScope(deadline=self.opened_at + UNLINKED_TIMEOUT_S)
        self._nursery: trio.Nursery | None = None
        self._user_count = 0

    @classmethod
    async def upgrade(
        cls, identity: Identity, raw: Pipe, remote: Endpoint, dialled_peer: str | None
    ) -> "Connection":
        """Agrees on Noise and yamux, as the dialler if `dialled_peer` is given."""
        pipe, peer = await identity.secure(raw, dialled_peer)
        wire = BoundedWire(pipe, NEGOTIATION_BYTES)
        if dialled_peer is None:
            await agree(wire, [yamux.PROTOCOL])
        else:
            await propose(wire, yamux.PROTOCOL)
        dialled = dialled_peer is not None
        own_key = identity.keys.public_key.serialize()
        made = cls(Muxer(pipe, dialled=dialled), peer, remote, dialled=dialled, own_key=own_key)
        made.socket = raw if isinstance(raw, TcpPipe) else None
        return made

    async def run(self, handlers: Mapping[str, Handler], on_start: Callable[[], None]) -> None:
        """Serves the peer's streams until the connection ends."""
        with closing(self), self._scope:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._run_or_close, self.muxer.write_forever)
                on_start()
                await self._run_or_close(
                    lambda: self.muxer.read_forever(
                        lambda stream: self.spawn(lambda: self._serve(stream, handlers))
                    )
                )

    def mark_linked(self, link_stream: Stream) -> None:
        self.linked_at = trio.current_time()
        self._link_stream = link_stream
        self._scope.deadline = math.inf
        self.linked.set()

    def mark_admitted(self) -> None:
        self.is_admitted = True
        self._decided.set()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the connection open during the body, even if it has no link."""
        self._user_count += 1
        self._scope.deadline = math.inf
        try:
            yield
        finally:
            self._user_count -= 1
            if not self._user_count and not self.linked.is_set():
                self._scope.deadline = trio.current_time() + UNLINKED_TIMEOUT_S

    def may_carry(self, protocol: str) -> bool:
        return self.is_admitted or protocol.startswith(FOR_STRANGERS)

    def spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs `work` in a task that is cancelled when the connection ends."""

        async def guarded() -> None:
            with peer_boundary(f"a stream of {self.peer}"):
                await work()

        if not self.closed.is_set():
            assert self._nursery is not None
            self._nursery.start_soon(guarded)

    async def open(self, protocol: str) -> Stream:
        """The caller closes the stream."""
        await self._pass_gate(protocol)
        stream = self.muxer.open_stream()
        with closing_on_error(stream):
            await propose(BoundedWire(stream, NEGOTIATION_BYTES), protocol)
        return stream

    @asynccontextmanager
    async def exchange(self, protocol: str) -> AsyncIterator[Stream]:
        """Opens a stream for a few messages, with one deadline for them all."""
        with trio.fail_after(STEP_TIMEOUT_S), closing(await self.open(protocol)) as stream:
            yield stream

    async def ask(self, protocol: str, request: M) -> tuple[Stream, M]:
        """One request and its reply, on a stream that the caller goes on to use, and closes."""
        with trio.fail_after(STEP_TIMEOUT_S):
            stream = await self.open(protocol)
            with closing_on_error(stream):
                await write_message(stream, request)
                return stream, await read_message(stream, type(request))

    def close(self) -> None:
        self.closed.set()
        self._decided.set()
        self.muxer.close()
        self._scope.cancel()

    async def _pass_gate(self, protocol: str) -> None:
        """It yields only if it must wait, so that a handler can make room before data comes."""
        if not self.may_carry(protocol):
            await self._decided.wait()
            if not self.is_admitted:
                raise Closed("it did not show that it has the invite")

    async def _run_or_close(self, work: Callable[[], Awaitable[None]]) -> None:
        with closing(self), peer_boundary(f"the connection to {self.peer}"):
            await work()

    async def _serve(self, stream: Stream, handlers: Mapping[str, Handler]) -> None:
        try:
            with trio.fail_after(STEP_TIMEOUT_S):
                protocol = await agree(PipelinedWire(stream, NEGOTIATION_BYTES), handlers)
                await self._pass_gate(protocol)
            await handlers[protocol](self, stream)
        finally:
            if stream is not self._link_stream:
                stream.close()
