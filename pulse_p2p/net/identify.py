"""Identify, from which we learn how our address looks from outside, and ping, for operators.

py-libp2p's identify stores every address that a peer names, so that the host may dial it later.
Ours asks only when told to, and stores nothing.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from libp2p.identity.identify.pb.identify_pb2 import Identify
from multiaddr import Multiaddr

from pulse_p2p.errors import BadInput
from pulse_p2p.net.connection import Connection
from pulse_p2p.net.negotiation import read_message, write_message
from pulse_p2p.net.pipe import Closed
from pulse_p2p.net.switch import Switch
from pulse_p2p.net.yamux import Stream
from pulse_p2p.protocols.records.addresses import Address, may_dial, parse_address

PROTOCOL = "/ipfs/id/1.0.0"
PING, PING_BYTES = "/ipfs/ping/1.0.0", 32
MAX_PACKED_BYTES = 64  # an IPv6 address, a port and a peer id


def pack(address: Address) -> bytes:
    return bytes(Multiaddr(f"/{address.kind}/{address.host}/tcp/{address.port}").to_bytes())


def unpack(packed: bytes) -> Address | None:
    """The IP and TCP port in a binary multiaddr from a peer, if that is what it holds."""
    text = ""
    with suppress(Exception):  # multiaddr's codecs raise errors of many kinds
        text = str(Multiaddr(packed)) if len(packed) <= MAX_PACKED_BYTES else ""
    with suppress(BadInput):
        address = parse_address(text)
        if not address.is_name and not address.relay:
            return Address.of_ip(address.host, address.port)
    return None


def usable_by(connection: Connection, ours: Sequence[Address]) -> list[Address]:
    """Those of our addresses that are IPs, and no further inside our network than the peer is."""
    return [at for at in ours if not at.is_name and may_dial(at.host, connection.remote.ip)]


def serve_identify(switch: Switch, listening: Callable[[], Sequence[Address]]) -> None:
    async def answer(connection: Connection, stream: Stream) -> None:
        remote = connection.remote
        reply = Identify(
            agent_version="pulse-p2p",
            public_key=connection.own_key,
            listen_addrs=map(pack, usable_by(connection, listening())),
            protocols=filter(connection.may_carry, switch.handlers),
            observed_addr=None if remote.relay else pack(remote.address),
        )
        await write_message(stream, reply)

    switch.handlers[PROTOCOL] = answer
    switch.handlers[PING] = _echo_pings


async def _echo_pings(_: Connection, stream: Stream) -> None:
    while True:
        stream.push(await stream.read(PING_BYTES))
        await stream.flush()


async def observed_by(connection: Connection) -> Address:
    """Where the peer says that this connection comes from."""
    async with connection.exchange(PROTOCOL) as stream:
        observed = unpack((await read_message(stream, Identify)).observed_addr)
    if observed is None:
        raise Closed("it does not say where it sees us")
    return observed
