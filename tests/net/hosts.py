"""Hosts on loopback, and a bare peer that can send them anything."""

import os
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import trio
from libp2p import new_host
from multiaddr import Multiaddr

from pulse_p2p.net import identify, link, tcp, yamux
from pulse_p2p.net.host import open_host
from pulse_p2p.net.link import LinkClosed
from pulse_p2p.net.meter import Meters
from pulse_p2p.net.negotiation import BoundedWire, propose
from pulse_p2p.net.pipe import Closed
from pulse_p2p.net.security import Identity
from pulse_p2p.net.switch import Switch
from pulse_p2p.protocols.records.addresses import parse_address

LOOPBACK = ["/ip4/127.0.0.1/tcp/0"]
PATIENCE_S = 60


def admit_everyone(owner):
    """In place of a node's core, which admits a peer once it has shown its invite."""
    switch, adopt = owner._switch, owner._switch._adopt

    def adopt_and_admit(connection, stream):
        adopt(connection, stream)
        owner.admit(connection.peer)

    switch._adopt = adopt_and_admit


@asynccontextmanager
async def host(listen=LOOPBACK, seed=None, *, admits=True, **options):
    async with open_host(seed or os.urandom(32), listen, **options) as opened:
        if admits:
            admit_everyone(opened)
        yield opened


@asynccontextmanager
async def hosts(count, **options):
    async with AsyncExitStack() as stack:
        started = [await stack.enter_async_context(host(**options)) for _ in range(count)]
        with trio.fail_after(PATIENCE_S):
            yield started


async def linked(dialler, listener, address=None):
    await dialler.dial(address or listener.addresses[0])
    return await link_to(dialler, listener.peer_id), await link_to(listener, dialler.peer_id)


async def link_to(owner, peer):
    with trio.fail_after(PATIENCE_S):
        while (found := await owner.links.receive()).peer != peer:
            pass
    return found


async def observed_ip(owner, peer):
    """The IP at which a linked peer says that it sees `owner`."""
    return (await identify.observed_by(owner._switch.linked(peer))).host


async def until(condition):
    with trio.fail_after(PATIENCE_S):
        while not condition():
            await trio.sleep(0.01)


async def inbox(owner, topic="t", verdict=True):
    """The list to which `owner` appends what is gossiped to it."""
    heard = []
    await owner.subscribe(topic, lambda forwarder, data: heard.append(data) or verdict)
    return heard


async def assert_carries(one, other):
    await one.send(b"there")
    assert await other.receive() == b"there"
    await other.send(b"back")
    assert await one.receive() == b"back"


async def assert_serves(server, **options):
    """A newcomer can still link to `server` and gossip with it."""
    heard = await inbox(server, "health")
    async with host([], **options) as newcomer:
        await assert_carries(*await linked(newcomer, server))
        await newcomer.gossip("health", b"well")
        await until(lambda: heard == [b"well"])


async def drain(source):
    """All that a pipe or link yields until the other end closes it."""
    received = b""
    with trio.fail_after(PATIENCE_S), suppress(Closed, LinkClosed):
        while True:
            received += await (source.pull() if hasattr(source, "pull") else source.receive())
    return received


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@asynccontextmanager
async def raw_pipe(target):
    pipe = await tcp.connect(parse_address(target.addresses[0]), None, Meters())
    try:
        yield pipe
    finally:
        pipe.close()


@asynccontextmanager
async def noise_pipe(target):
    """A connection to `target` that is ready for its first yamux frame."""
    async with raw_pipe(target) as raw:
        pipe, _ = await Identity(os.urandom(32), None).secure(raw, target.peer_id)
        await propose(BoundedWire(pipe, 1024), yamux.PROTOCOL)
        yield pipe


@asynccontextmanager
async def bare_switch(seed=None):
    """A peer that speaks no protocol above yamux unless the test does."""
    async with trio.open_nursery() as nursery:
        with trio.fail_after(PATIENCE_S):
            yield Switch(Identity(seed or os.urandom(32), None), nursery, 8, Meters())
        nursery.cancel_scope.cancel()


async def bare_link(switch, target):
    """A connection that `target` has linked, and the link's stream."""
    connection = await switch.connect(parse_address(target.addresses[0]), None)
    stream = await connection.open(link.PROTOCOL)
    assert await stream.read(1) == b"\x01"
    connection.mark_linked(stream)
    connection.mark_admitted()
    return connection, stream


@asynccontextmanager
async def stock_host(handler, secret=None, listen=LOOPBACK[0], **options):
    """An unmodified py-libp2p host, and its address."""
    stock = new_host(psk=secret and secret.hex(), **options)
    stock.get_network().auto_connector.maybe_connect = trio.lowlevel.checkpoint
    stock.set_stream_handler(link.PROTOCOL, handler)
    async with stock.run([Multiaddr(listen)]):
        try:
            with trio.fail_after(PATIENCE_S):
                yield stock, "".join(map(str, stock.get_addrs()[:1]))
        finally:
            await stock.close()


async def accept_link(stream):
    await stream.write(b"\x01")
