"""The host: dial peers, exchange frames with them, and gossip, all in plain bytes and strings.

protocols/transport.md says what goes on the wire.
"""

import math
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import trio

from pulse_p2p.common.sockets import allow_many_sockets
from pulse_p2p.errors import BadInput, PulseError, Unavailable
from pulse_p2p.net import tcp
from pulse_p2p.net.admission import MAX_INBOUND, MAX_INBOUND_OF_RELAY
from pulse_p2p.net.bundle import Bundle
from pulse_p2p.net.circuits import Circuits
from pulse_p2p.net.connection import STEP_TIMEOUT_S, Connection
from pulse_p2p.net.gossip import Gossip
from pulse_p2p.net.identify import serve_identify
from pulse_p2p.net.lanes import Lanes
from pulse_p2p.net.link import Channel, Link, LinkClosed
from pulse_p2p.net.meter import SPENT, Meters
from pulse_p2p.net.negotiation import NotSpoken
from pulse_p2p.net.pipe import Closed, log_bug
from pulse_p2p.net.punch import Puncher
from pulse_p2p.net.relay import Relay, RelayLimits
from pulse_p2p.net.security import Identity
from pulse_p2p.net.switch import NOT_A_NODE, Switch
from pulse_p2p.net.tasks import background_tasks, staggered
from pulse_p2p.net.yamux import Stream
from pulse_p2p.protocols.records.addresses import Address, parse_address

RELIST_S = 5.0  # interfaces seldom change, and listing them costs more than a chunk does
PUNCH_WAIT_S = 13.0  # the start of the third round, and still within a dial's time


class Host:
    """Made by `open_host`.

    A method that takes an address also takes `told_by_ip`, the IP of the peer that gave it to us.
    Without that, the address counts as the user's, and is not checked.
    """

    def __init__(
        self, switch: Switch, listeners: Sequence[socket.socket], announced: Sequence[Address]
    ) -> None:
        self.peer_id = switch.identity.peer_id
        self.links = switch.links  # every new link; it ends any earlier one to the same peer
        self._switch = switch
        self._listeners = listeners
        self._listening: list[Address] = []
        self._relist_at = -math.inf
        self._announced = announced
        self._gossip = Gossip(switch)
        self._circuits = Circuits(switch)
        self._lanes = Lanes(switch)
        self._relay: Relay | None = None
        serve_identify(switch, self._direct_addresses)

    @property
    def addresses(self) -> list[str]:
        """Where others can dial us: announced, then listening, then relayed."""
        found = [*self._direct_addresses(), *self._circuits.addresses]
        return list(dict.fromkeys(str(replace(at, peer=self.peer_id)) for at in found))

    async def dial(
        self,
        address: str,
        *,
        told_by_ip: str | None = None,
        timeout_s: float = STEP_TIMEOUT_S,
    ) -> None:
        """Returns once the peer is linked. A circuit address links the relay too, if it can."""
        target = parse_address(address, need_peer=True)
        await trio.lowlevel.checkpoint()
        with _attempt(f"cannot reach {target}", timeout_s):
            await self._link(target, told_by_ip)

    async def dial_any(self, addresses: Mapping[str, str | None]) -> str:
        """Links a peer, and returns the address that worked. Raises Unavailable if none does.

        Each address maps to the IP that told us of it. Direct addresses are tried together, a
        little apart, and relays only if all of those fail. A malformed one counts as failed.
        """

        async def attempt(address: str) -> str:
            await self.dial(address, told_by_ip=addresses[address])
            return address

        failure = "no address is known"
        for relayed in (False, True):
            if group := [text for text in addresses if ("/p2p-circuit/" in text) == relayed]:
                try:
                    return await staggered(attempt, group, PulseError)
                except PulseError as error:
                    failure = str(error)
        raise Unavailable(failure)

    @property
    def relayed_bytes(self) -> int:
        """What we have carried for others, as their relay, since we started."""
        return self._relay.carried_bytes if self._relay else 0

    @property
    def congestion(self) -> str | None:
        """The congestion control that our connections got, or would get if we had any."""
        sockets = (each.socket for each in self._switch.connections() if each.socket)
        return next((pipe.congestion for pipe in sockets), None) or tcp.offered_congestion()

    def linked_peers(self) -> list[str]:
        return [connection.peer for connection in self._switch.connections()]

    def admit(self, peer: str) -> None:
        """Lets gossip and channels pass beside the peer's present link. Until then, none do."""
        self._switch.admit(peer)

    def bundle(self, link: Link) -> Bundle:
        """Makes the holder of a link's lanes. The link can have some while that is served."""
        return self._lanes.bundle(link)

    async def set_lanes(self, peer: str, count: int) -> None:
        """Opens or retires lanes of a link that we dialled. Fewer than `count` may result."""
        with _attempt(f"cannot open lanes to {peer}", 2 * STEP_TIMEOUT_S):
            await self._lanes.set_count(peer, count)

    def admitted_peers(self) -> list[str]:
        return [each.peer for each in self._switch.connections() if each.is_admitted]

    def stock_ip(self, peer: str) -> str | None:
        """The peer's IP, if a recent dial found it to be a libp2p host that takes no link."""
        connection = self._switch.stock(peer)
        return connection.remote.ip if connection else None

    def on_admitted(self, callback: Callable[[str], None]) -> None:
        """Calls `callback(peer)` whenever a peer is admitted on a new link."""
        self._switch.on_admitted.append(lambda connection: callback(connection.peer))

    async def open_channel(self, peer: str, protocol: str) -> Channel:
        """Waits until `peer` is admitted, and opens a channel to it. The caller closes it."""
        with _attempt(f"cannot open a channel to {peer}", STEP_TIMEOUT_S):
            if self._switch.meters.is_spent:
                raise Closed(SPENT)
            connection = self._connection_to(peer)
            return Channel(connection, await connection.open(protocol))

    def serve(
        self, protocol: str, handler: Callable[[Channel], Awaitable[None]], *, max_per_peer: int = 4
    ) -> None:
        """Runs `handler` for each channel that an admitted peer opens, and then closes it.

        A channel can hold 4 MiB unread, so a peer may have only a few open at once.
        """
        open_counts: WeakKeyDictionary[Connection, int] = WeakKeyDictionary()

        async def on_stream(connection: Connection, stream: Stream) -> None:
            if self._switch.meters.is_spent:
                raise Closed(SPENT)
            if open_counts.setdefault(connection, 0) >= max_per_peer:
                raise Closed("it opened too many channels")
            open_counts[connection] += 1
            try:
                with suppress(LinkClosed):
                    await handler(Channel(connection, stream))
            finally:
                open_counts[connection] -= 1

        self._switch.handlers[protocol] = on_stream

    async def reserve(self, relay_address: str, *, told_by_ip: str | None = None) -> None:
        """Makes us reachable through a relay, for as long as our connection to it lasts."""
        at = parse_address(relay_address, need_peer=True)
        if at.relay:
            raise BadInput(f"{at} is itself relayed; give the relay's own address")
        with _attempt(f"cannot reserve at {at}", 2 * STEP_TIMEOUT_S):
            relay = await self._reach_relay(at, told_by_ip)
            await self._circuits.reserve(relay, at)

    async def probe(
        self,
        address: str,
        *,
        told_by_ip: str | None = None,
        timeout_s: float = 5.0,
    ) -> bool:
        """Whether a fresh, direct TCP connection reaches the peer. It touches no link."""
        target = parse_address(address, need_peer=True)
        if not target.relay:
            with suppress(Unavailable), _attempt(f"cannot reach {target}", timeout_s):
                (await self._switch.connect(target, told_by_ip)).close()
                return True
        return False

    async def subscribe(self, topic: str, accept: Callable[[str, bytes], bool]) -> None:
        """Calls `accept(forwarder, data)` once per message of others. True forwards it."""
        await self._gossip.subscribe(topic, accept)

    async def gossip(self, topic: str, data: bytes) -> None:
        await trio.lowlevel.checkpoint()
        self._gossip.publish(topic, data)

    def _connection_to(self, peer: str) -> Connection:
        if (connection := self._switch.linked(peer)) is None:
            raise Closed("we have no link to it")
        return connection

    def _direct_addresses(self) -> list[Address]:
        if (now := time.monotonic()) >= self._relist_at:
            self._relist_at = now + RELIST_S
            self._listening = [at for each in self._listeners for at in tcp.reachable_at(each)]
        return [*self._announced, *self._listening]

    async def _link(self, target: Address, told_by_ip: str | None) -> Connection:
        assert target.peer is not None
        if target.peer == self.peer_id:
            raise Closed("that is this node's own peer id")
        if self._switch.linked(target.peer) is None:
            if self._switch.stock(target.peer):
                raise NotSpoken(NOT_A_NODE)
            if target.relay:
                relay = await self._reach_relay(target.first_hop, told_by_ip)
                connection = await self._circuits.connect(relay, target.peer)
            else:
                connection = await self._switch.connect(target, told_by_ip)
            if connection.remote.is_scant:
                with trio.move_on_after(PUNCH_WAIT_S):
                    return await self._switch.until_linked(target.peer)
                raise Closed("the relay carries too little for a link, and hole punching failed")
            await self._switch.request_link(connection)
        return await self._switch.until_linked(target.peer)

    async def _reach_relay(self, at: Address, told_by_ip: str | None) -> Connection:
        assert at.peer is not None
        try:
            return await self._link(at, told_by_ip)
        except NotSpoken:
            if stock := self._switch.stock(at.peer):
                return stock
            raise


def _parse_announced(text: str) -> Address:
    address = parse_address(text)
    if address.port == 0 or address.host in ("0.0.0.0", "::"):
        raise BadInput(f"cannot announce {address}: give the host and port that others must dial")
    return address


@contextmanager
def _attempt(failure: str, timeout_s: float) -> Iterator[None]:
    """Gives work with a peer a deadline, and turns whatever goes wrong into one line."""
    try:
        with trio.fail_after(timeout_s):
            yield
    except trio.TooSlowError:
        raise Unavailable(f"{failure}: no answer in {timeout_s:g} s") from None
    except Closed as error:
        raise Unavailable(f"{failure}: {error}") from error
    except Exception as error:
        log_bug("a request to a peer", error)
        raise Unavailable(f"{failure}: a bug in pulse-p2p; see the log") from error


@asynccontextmanager
async def open_host(
    identity_seed: bytes,
    listen: Sequence[str],
    *,
    secret: bytes | None = None,
    announce: Sequence[str] = (),
    relay: bool = False,
    relay_limits: RelayLimits | None = None,
    max_inbound: int | None = None,
    hole_punch: bool = True,
    meters: Meters | None = None,
) -> AsyncIterator[Host]:
    """Runs a host under an Ed25519 seed. With `secret`, it talks only to those who share it."""
    identity = Identity(identity_seed, secret)
    announced = [_parse_announced(text) for text in announce]
    tcp.check_congestion()
    allow_many_sockets()  # macOS starts a process with 256, which links and lanes could use up
    if max_inbound is None:
        max_inbound = MAX_INBOUND_OF_RELAY if relay else MAX_INBOUND
    with ExitStack() as cleanup:
        listeners = [tcp.listen(parse_address(text), cleanup) for text in listen]
        async with background_tasks() as nursery:
            switch = Switch(identity, nursery, max_inbound, meters or Meters())
            cleanup.callback(switch.close)
            host = Host(switch, listeners, announced)
            if relay:
                host._relay = Relay(switch, relay_limits or RelayLimits())
            if hole_punch:
                Puncher(switch, host._direct_addresses)
            for listener in listeners:
                nursery.start_soon(switch.listen_forever, listener)
            yield host
