"""probe.py IP: pings a host of the lab ten times a second, and prints each round trip."""

import json
import os
import socket
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

EVERY_S = 0.1
ECHO = struct.Struct("!B7xd")  # the type, a header that the kernel fills in, and our clock
ECHO_REQUEST = 8


def main(ip: str) -> None:
    Path("/proc/sys/net/ipv4/ping_group_range").write_text(f"{os.getgid()} {os.getgid()}")
    with suppress(PermissionError):  # or it would measure its own wait for a core
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP) as pinger:
        while True:
            pinger.sendto(ECHO.pack(ECHO_REQUEST, sent_at := time.time()), (ip, 0))
            while (left_s := sent_at + EVERY_S - time.time()) > 0:
                pinger.settimeout(left_s)
                with suppress(TimeoutError):
                    _, then = ECHO.unpack(pinger.recv(ECHO.size))
                    event = {"event": "rtt", "time": then, "rtt_s": time.time() - then}
                    print(json.dumps(event), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
