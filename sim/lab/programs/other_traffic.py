"""other_traffic.py [IP up|down SHARE LASTS_S OFFSET_S]: the other transfers in a home.

Without arguments it is their server. With them, it opens one connection for each spell.
"""

import socket
import struct
import sys
import threading
import time
from contextlib import suppress

PORT = 5202
DISCARD_ON_CLOSE = struct.pack("ii", 1, 0)  # so that a transfer ends on time
BLOCK = bytes(1 << 16)


def transfer(sock: socket.socket, sends: bool, for_s: float) -> None:
    ends_at = time.monotonic() + for_s
    with sock, suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, DISCARD_ON_CLOSE)
        while (left_s := ends_at - time.monotonic()) > 0:
            sock.settimeout(left_s)
            if not (sock.send(BLOCK) if sends else sock.recv(1 << 20)):
                return


def serve() -> None:
    def answer(sock: socket.socket) -> None:
        with sock, suppress(OSError):
            transfer(sock, sock.recv(1) == b"d", 86_400)

    with socket.create_server(("", PORT)) as listener:
        print('{"event": "ready"}', flush=True)
        while True:
            threading.Thread(target=answer, args=listener.accept()[:1]).start()


def ask(ip: str, direction: str, share: str, lasts_s: str, offset_s: str) -> None:
    from pulse_p2p.sim.patterns import spells

    pattern, zero = spells(float(share), float(lasts_s)), time.monotonic() - float(offset_s)
    while True:
        starts_at, ends_at = (zero + at for at in pattern.first_after(time.monotonic() - zero))
        time.sleep(max(starts_at - time.monotonic(), 0))
        with suppress(OSError), socket.create_connection((ip, PORT)) as sock:
            sock.sendall(direction[:1].encode())
            transfer(sock, direction == "up", ends_at - time.monotonic())
        time.sleep(max(ends_at - time.monotonic(), 0) + 0.001)


if __name__ == "__main__":
    ask(*sys.argv[1:]) if sys.argv[1:] else serve()
