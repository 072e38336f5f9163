"""delay_line.py JITTER_S LANE=DELAY_S...: TUN devices that give each packet back after a delay.

It wakes once a millisecond, not once a packet, and leaves checksums and bundles of packets as they
are, so a packet costs two system calls. Jitter never reorders the packets between two hosts.
"""

import fcntl
import os
import random
import struct
import sys
import time
from collections import defaultdict
from contextlib import suppress

TICK_S = 0.001

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2
HEADER_BYTES = 10  # struct virtio_net_hdr, before the IP packet
ADDRESSES = slice(HEADER_BYTES + 12, HEADER_BYTES + 20)


class Lane:
    def __init__(self, name: str, delay_s: float, jitter_s: float) -> None:
        self._device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR
        fcntl.ioctl(self._device, TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
        fcntl.ioctl(self._device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
        self._delay_ticks = int(delay_s / TICK_S)  # down, since a packet also waits to be read
        self._jitter_ticks = jitter_s / TICK_S
        self._due: defaultdict[int, list[bytes]] = defaultdict(list)
        self._last_due: defaultdict[bytes, int] = defaultdict(int)

    def take(self, tick: int) -> None:
        with suppress(BlockingIOError):
            while True:
                packet = os.read(self._device, HEADER_BYTES + 0xFFFF)
                due = tick + self._delay_ticks
                if self._jitter_ticks:
                    due += round(self._jitter_ticks * random.random())
                    hosts = packet[ADDRESSES]
                    due = self._last_due[hosts] = max(due, self._last_due[hosts])
                self._due[due].append(packet)

    def give(self, ticks: range) -> None:
        for tick in ticks:
            for packet in self._due.pop(tick, ()):
                os.write(self._device, packet)


def main(jitter_s: str, *delays: str) -> None:
    named = (delay.split("=") for delay in delays)
    lanes = [Lane(name, float(delay_s), float(jitter_s)) for name, delay_s in named]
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
