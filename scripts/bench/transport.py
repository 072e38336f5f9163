"""Measures the transport on loopback, beside plain trio TCP and an unmodified py-libp2p host.

    python -m scripts.bench.transport [--seconds S] [--only TEXT]

Each transfer runs between two processes, on a core each. The swarm runs in one process.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from multiprocessing.connection import Connection

import trio
from libp2p import new_host
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.security.noise.transport import PROTOCOL_ID as NOISE
from libp2p.security.noise.transport import Transport
from multiaddr import Multiaddr

from pulse_p2p.net.host import open_host

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
SWARM = 17

Tell = Callable[[str], None]
Ends = tuple[Callable[[bytes], Awaitable[None]], Callable[[], Awaitable[bytes]]]


# Each stack listens and tells its address, or dials the one given; then yields send and receive.
@asynccontextmanager
async def plain(address: str | None, tell: Tell) -> AsyncIterator[Ends]:
    if address:
        stream = await trio.open_tcp_stream("127.0.0.1", int(address))
    else:
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        tell(str(listener.socket.getsockname()[1]))
        stream = await listener.accept()
    yield stream.send_all, stream.receive_some


@asynccontextmanager
async def stock(address: str | None, tell: Tell) -> AsyncIterator[Ends]:
    keys, protocol = ed25519.create_new_key_pair(), TProtocol("/bench")
    host = new_host(keys, sec_opt={NOISE: Transport(keys, x25519.X25519PrivateKey.new())})
    accepted, streams = trio.open_memory_channel(1)
    host.set_stream_handler(protocol, accepted.send)
    async with host.run([Multiaddr(LOOPBACK)]):
        if address:
            peer = info_from_p2p_addr(Multiaddr(address))
            await host.connect(peer)
            stream = await host.new_stream(peer.peer_id, [protocol])
        else:
            tell(str(host.get_addrs()[0]))
            stream = await streams.receive()
        yield stream.write, partial(stream.read, 1 << 20)


@asynccontextmanager
async def ours(address: str | None, tell: Tell, secret: bytes | None = None) -> AsyncIterator[Ends]:
    async with open_host(os.urandom(32), [LOOPBACK], secret=secret) as host:
        if address:
            await host.dial(address)
        else:
            tell(host.addresses[0])
        link = await host.links.receive()
        yield link.send, link.receive


STACKS = {
    "trio TCP": plain,
    "stock libp2p": stock,
    "link": ours,
    "link, private": partial(ours, secret=bytes(32)),
}


async def run_end(
    stack: str, address: str | None, size: int, echo: bool, seconds: float, parent: Connection
) -> None:
    """The dialler sends. Each end reports the bytes that it moved and the CPU that it took."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[0 if address else -1]])  # or the kernel keeps both on one
    frame, moved = os.urandom(size), 0
    async with STACKS[stack](address, parent.send) as (send, receive):
        cpu_s = time.process_time()
        with trio.move_on_after(seconds):
            while True:
                if address or (echo and moved):
                    await send(frame)
                moved += len(await receive()) if echo or not address else size
        parent.send((moved, time.process_time() - cpu_s))
        await trio.sleep_forever()


def transfer(stack: str, size: int, echo: bool, seconds: float) -> str:
    ends = []

    def start(address: str | None) -> Connection:
        near, far = multiprocessing.Pipe()
        args = (run_end, stack, address, size, echo, seconds, far)
        ends.append(multiprocessing.Process(target=trio.run, args=args))
        ends[-1].start()
        far.close()
        return near

    try:
        receiver = start(None)
        sender = start(receiver.recv())
        (sent, send_s), (received, receive_s) = sender.recv(), receiver.recv()
    finally:
        for end in ends:
            end.kill()
    send_us, receive_us = 1e6 * send_s * size / sent, 1e6 * receive_s * size / received
    return f"{received / seconds / 1e6:.4g} | {send_us:.1f} | {receive_us:.1f}"


async def swarm(seconds: float) -> None:
    messages, heard = 200, 0

    def accept(forwarder: str, data: bytes) -> bool:
        nonlocal heard
        heard += 1
        return True

    async with AsyncExitStack() as stack:
        opened = (open_host(os.urandom(32), [LOOPBACK]) for _ in range(SWARM))
        hosts = [await stack.enter_async_context(host) for host in opened]
        cpu_s = time.process_time()
        for index, host in enumerate(hosts):
            await host.subscribe("bench", accept)
            for earlier in hosts[:index]:
                await host.dial(earlier.addresses[0])
                host.admit(earlier.peer_id)
                earlier.admit(host.peer_id)
        links = SWARM * (SWARM - 1) // 2
        print(f"a new link, both ends: {(time.process_time() - cpu_s) / links * 1e3:.1f} ms of CPU")
        await trio.sleep(2)
        cpu_s = time.process_time()
        await trio.sleep(seconds)
        idle = (time.process_time() - cpu_s) / seconds / SWARM
        print(f"an idle host with {SWARM - 1} links: {idle:.3%} of a core")
        cpu_s = time.process_time()
        for index in range(messages):
            await hosts[index % SWARM].gossip("bench", os.urandom(1024))
            while heard < (index + 1) * (SWARM - 1):
                await trio.sleep(0.005)
        await trio.sleep(2)
        each_ms = (time.process_time() - cpu_s) / messages / SWARM * 1e3
        print(f"a gossiped KiB among {SWARM} hosts: {each_ms:.2f} ms of CPU per host")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--only", default="", help="run the rows that contain this, or 'swarm'")
    args = parser.parse_args()
    print("| Stack | Frames | MB/s | Sender, CPU µs a frame | Receiver |\n|---|---|---|---|---|")
    for size, echo in ((65536, False), (16384, False), (64, False), (64, True)):
        for stack in STACKS:
            row = f"| {stack} | {size} B{', echoed' if echo else ''} |"
            if args.only in row:
                print(row, transfer(stack, size, echo, args.seconds), "|", flush=True)
    if args.only in "swarm":
        trio.run(swarm, args.seconds)


if __name__ == "__main__":
    main()
