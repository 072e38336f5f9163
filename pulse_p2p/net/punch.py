"""Hole punching (DCUtR): two relayed peers dial each other at the same moment, through their NATs.

py-libp2p's version assumes that the NAT keeps the listening port, so it needs a listener. Here each
round binds a new port and asks the relay, from that port, how it looks from outside. That also
works for nodes that don't listen, and behind any NAT that maps a port alike for all destinations.
"""

import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from weakref import WeakKeyDictionary

import trio
from libp2p.relay.circuit_v2.pb.dcutr_pb2 import HolePunch

from pulse_p2p.net import tcp
from pulse_p2p.net.connection import STEP_TIMEOUT_S, Connection, Endpoint
from pulse_p2p.net.identify import observed_by, pack, unpack, usable_by
from pulse_p2p.net.meter import Meters
from pulse_p2p.net.negotiation import read_message, write_message
from pulse_p2p.net.pipe import Closed, peer_boundary
from pulse_p2p.net.switch import Switch
from pulse_p2p.net.tasks import staggered
from pulse_p2p.net.yamux import Stream
from pulse_p2p.protocols.policy.relaying import PUNCH_ROUND_S
from pulse_p2p.protocols.records.addresses import Address

PROTOCOL = "/libp2p/dcutr"
ROUNDS = 3  # for each relayed link, which bounds the dials that a peer can cause
ROUND_S = PUNCH_ROUND_S
MAX_ADDRESSES = 6
MAX_OFFERED = 32  # that we look through for those: a stock host also offers other transports
ATTEMPTS = 4  # to connect, and to accept, in one round
RETRY_S = 0.25  # after a NAT answers a SYN with a reset


@dataclass(frozen=True)
class _Hole:
    listener: socket.socket
    outside: Address


class Puncher:
    def __init__(self, switch: Switch, listening: Callable[[], Sequence[Address]]) -> None:
        self._switch = switch
        self._listening = listening
        self._rounds_answered: WeakKeyDictionary[Connection, int] = WeakKeyDictionary()
        switch.handlers[PROTOCOL] = self._answer
        switch.on_connected.append(self._on_connected)

    def _on_connected(self, relayed: Connection) -> None:
        if relayed.remote.relay and not relayed.dialled:
            relayed.spawn(partial(self._lead, relayed))

    async def _lead(self, relayed: Connection) -> None:
        """Success closes the relayed connection, which cancels this."""
        for _ in range(ROUNDS):
            with peer_boundary("a hole punch"), ExitStack() as held:
                async with relayed.exchange(PROTOCOL) as stream:
                    hole = await self._open_hole(relayed, held)
                    await write_message(stream, self._offer(relayed, hole))
                    theirs = await _expect(stream, HolePunch.CONNECT)
                    await write_message(stream, HolePunch(type=HolePunch.SYNC))
                await trio.sleep(min(relayed.muxer.rtt_s / 2, ROUND_S))
                self._detach(partial(self._meet, relayed, hole, theirs, held.pop_all()))
            await trio.sleep(ROUND_S)

    async def _answer(self, relayed: Connection, stream: Stream) -> None:
        if not relayed.remote.is_scant:
            await relayed.linked.wait()
        rounds = self._rounds_answered[relayed] = self._rounds_answered.get(relayed, 0) + 1
        if not relayed.remote.relay or not relayed.dialled or rounds > ROUNDS:
            raise Closed("it asked for a hole punch out of turn")
        with trio.fail_after(STEP_TIMEOUT_S), ExitStack() as held:
            hole = await self._open_hole(relayed, held)
            theirs = await _expect(stream, HolePunch.CONNECT)
            await write_message(stream, self._offer(relayed, hole))
            await _expect(stream, HolePunch.SYNC)
            self._detach(partial(self._meet, relayed, hole, theirs, held.pop_all()))

    async def _open_hole(self, relayed: Connection, held: ExitStack) -> _Hole:
        relay = relayed.remote.relay
        assert relay is not None
        listener = listen_anywhere(relay.remote.ip, held)
        port = listener.getsockname()[1]
        if relay.dialled:
            with suppress(Closed):
                at = relay.remote.address
                pipe = await tcp.connect(at, relay.remote.ip, self._switch.meters, from_port=port)
                # Under our own id, a stock relay could send our next caller down this connection.
                identity = self._switch.identity.disposable()
                remote = Endpoint(pipe.ip, pipe.port)
                witness = await self._switch.upgrade(pipe, remote, relay.peer, identity)
                held.enter_context(closing(witness))  # some NATs free a port with its last flow
                return _Hole(listener, await observed_by(witness))
        return _Hole(listener, replace(await observed_by(relay), port=port))

    def _offer(self, relayed: Connection, hole: _Hole) -> HolePunch:
        """The new port's outside address, then our listeners, which a peer on our LAN can use."""
        offered = [hole.outside, *usable_by(relayed, self._listening())][:MAX_ADDRESSES]
        return HolePunch(type=HolePunch.CONNECT, ObsAddrs=map(pack, offered))

    def _detach(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs `work` in the host's nursery, since the relayed link may end before it does."""

        async def guarded() -> None:
            with peer_boundary("a hole punch"):
                await work()

        self._switch.nursery.start_soon(guarded)

    async def _meet(
        self, relayed: Connection, hole: _Hole, theirs: HolePunch, held: ExitStack
    ) -> None:
        # In a simultaneous open both ends have dialled, so the relayed link's roles decide.
        role = relayed.peer if relayed.dialled else None
        meters = self._switch.meters

        async def dial_from_hole(address: Address) -> None:
            if pipe := await _dial_from(hole.listener, address, relayed.remote.ip, meters):
                self._take(pipe, role)

        async def accept_at_hole() -> None:
            for _ in range(ATTEMPTS):
                pipe = await tcp.accept(hole.listener, meters)
                self._take(pipe, role)

        async def call(address: Address) -> None:
            with suppress(Closed):
                pipe = await tcp.connect(address, relayed.remote.ip, meters)
                self._take(pipe, relayed.peer, is_punched=False)

        with held, trio.move_on_after(ROUND_S):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(accept_at_hole)
                usable = filter(None, map(unpack, theirs.ObsAddrs[:MAX_OFFERED]))
                for index, address in enumerate(islice(usable, MAX_ADDRESSES)):
                    nursery.start_soon(call if index else dial_from_hole, address)
                await self._switch.until_bypassed(relayed)
                relayed.close()
                nursery.cancel_scope.cancel()

    def _take(
        self, pipe: tcp.TcpPipe, dialled_peer: str | None, *, is_punched: bool = True
    ) -> None:
        remote = Endpoint(pipe.ip, pipe.port, is_punched=is_punched)

        async def request_link() -> None:
            with trio.fail_after(STEP_TIMEOUT_S):
                connection = await self._switch.upgrade(pipe, remote, dialled_peer)
                await self._switch.request_link(connection)

        self._detach(request_link if dialled_peer else partial(self._switch.accept, pipe, remote))


def listen_anywhere(towards_ip: str, held: ExitStack) -> socket.socket:
    """A listener on a fresh port, from which we can dial too."""
    anywhere = Address.of_ip("::" if ":" in towards_ip else "0.0.0.0", 0)
    return tcp.listen(anywhere, held, share_port=True)


async def meet(listener: socket.socket, theirs: Address, meters: Meters) -> tcp.TcpPipe:
    """The connection between two fresh ports, whichever end's first packet gets through."""

    async def attempt(dials: bool) -> tcp.TcpPipe:
        if not dials:
            return await tcp.accept(listener, meters)
        if pipe := await _dial_from(listener, theirs, theirs.host, meters):
            return pipe
        raise Closed("the hole punch failed")

    return await staggered(attempt, (True, False), Closed, tcp.TcpPipe.close)


async def _dial_from(
    listener: socket.socket, address: Address, told_by_ip: str, meters: Meters
) -> tcp.TcpPipe | None:
    port = listener.getsockname()[1]
    for _ in range(ATTEMPTS):
        with suppress(Closed):
            return await tcp.connect(address, told_by_ip, meters, from_port=port)
        await trio.sleep(RETRY_S)
    return None


async def _expect(stream: Stream, kind: int) -> HolePunch:
    message = await read_message(stream, HolePunch)
    if message.type != kind:
        raise Closed("it broke the hole-punch protocol")
    return message
