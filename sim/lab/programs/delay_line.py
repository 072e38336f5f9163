"""delay_line.py FILE: TUN devices that give each packet back after a delay, or lose it in a burst.

FILE is JSON, with `jitter_s`, the one-way delay of each of the `lanes`, and the `lines` by subnet.
It wakes once a millisecond, not once a packet, and leaves checksums and bundles of packets as they
are, so a packet costs two system calls. Jitter never reorders the packets between two hosts.
"""

import fcntl
import json
import os
import random
import struct
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from pulse_p2p.sim.patterns import spells

TICK_S = 0.001

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2
HEADER_BYTES = 10  # struct virtio_net_hdr, before the IP packet
ADDRESSES = slice(HEADER_BYTES + 12, HEADER_BYTES + 20)
SOURCE_SUBNET, SINK_SUBNET = slice(0, 3), slice(4, 7)  # of those


class Line:
    def __init__(
        self, latency_s: float = 0, share: float = 0, lasts_s: float = 0, offset_s: float = 0
    ) -> None:
        self.delay_s = latency_s / 2
        self._bursts = spells(share, lasts_s) if share else None
        self._offset_s = offset_s - time.monotonic()
        self._starts_at = self._ends_at = 0.0

    def drops(self, tick: int) -> bool:
        if not self._bursts:
            return False
        if (now := tick * TICK_S + self._offset_s) > self._ends_at:
            self._starts_at, self._ends_at = self._bursts.first_after(now)
        return now >= self._starts_at


class Route:
    """From one host to another."""

    def __init__(self, source: Line, sink: Line, lane_s: float) -> None:
        self.source, self.sink, self.last_due = source, sink, 0
        # It is rounded down, since a packet also waits to be read.
        self.delay_ticks = int((source.delay_s + lane_s + sink.delay_s) / TICK_S + 1e-6)


class Lane:
    def __init__(
        self, name: str, delay_s: float, jitter_s: float, lines: dict[bytes, Line]
    ) -> None:
        self._device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR
        fcntl.ioctl(self._device, TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
        fcntl.ioctl(self._device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
        self._delay_s, self._jitter_ticks, self._lines = delay_s, jitter_s / TICK_S, lines
        self._due: defaultdict[int, list[tuple[bytes, Line]]] = defaultdict(list)
        self._routes: dict[bytes, Route] = {}

    def take(self, tick: int) -> None:
        with suppress(BlockingIOError):
            while True:
                packet = os.read(self._device, HEADER_BYTES + 0xFFFF)
                route = self._routes.get(hosts := packet[ADDRESSES]) or self._new_route(hosts)
                due = tick + route.delay_ticks
                if self._jitter_ticks:
                    due += round(self._jitter_ticks * random.random())
                    due = route.last_due = max(due, route.last_due)
                if not route.source.drops(tick):
                    self._due[due].append((packet, route.sink))

    def give(self, ticks: range) -> None:
        for tick in ticks:
            for packet, sink in self._due.pop(tick, ()):
                if not sink.drops(tick):
                    os.write(self._device, packet)

    def _new_route(self, hosts: bytes) -> Route:
        source, sink = (self._lines.get(hosts[at]) or Line() for at in (SOURCE_SUBNET, SINK_SUBNET))
        return self._routes.setdefault(hosts, Route(source, sink, self._delay_s))


def main(file: str) -> None:
    given = json.loads(Path(file).read_text())
    lines = {bytes(map(int, net.split("."))): Line(*line) for net, line in given["lines"].items()}
    lanes = [Lane(name, s, given["jitter_s"], lines) for name, s in given["lanes"].items()]
    with suppress(PermissionError):  # a wire does not wait for the hosts' CPU
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    print('{"event": "ready"}', flush=True)
    tick = int(time.monotonic() / TICK_S)
    while True:
        time.sleep(TICK_S - time.monotonic() % TICK_S)
        before, tick = tick, int(time.monotonic() / TICK_S)
        for lane in lanes:
            lane.take(tick)
            lane.give(range(before, tick + 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
