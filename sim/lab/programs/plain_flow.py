"""plain_flow.py [IP]: one ordinary TCP flow, as fast as it will go.

Without IP it receives, and says `got` with the bytes of each tenth of a second. With IP it sends,
for each order on stdin: {"after_s": ..., "for_s": ...}.
"""

import json
import socket
import struct
import sys
import time
from contextlib import suppress

PORT = 5201
REPORT_S = 0.1
DISCARD_ON_CLOSE = struct.pack("ii", 1, 0)  # so that the flow ends on time


def receive() -> None:
    with socket.create_server(("", PORT)) as listener:
        print('{"event": "ready"}', flush=True)
        while True:
            size_bytes, said_at = 0, time.time()
            with listener.accept()[0] as sock, suppress(ConnectionError):
                while data := sock.recv(1 << 20):
                    size_bytes += len(data)
                    if (now := time.time()) > said_at + REPORT_S:
                        event = {"event": "got", "time": now, "bytes": size_bytes}
                        print(json.dumps(event), flush=True)
                        size_bytes, said_at = 0, now


def send(ip: str) -> None:
    for order in map(json.loads, sys.stdin):
        time.sleep(order["after_s"])
        ends_at = time.monotonic() + order["for_s"]
        with socket.create_connection((ip, PORT)) as sock, suppress(TimeoutError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, DISCARD_ON_CLOSE)
            while (left_s := ends_at - time.monotonic()) > 0:
                sock.settimeout(left_s)
                sock.send(bytes(1 << 16))


if __name__ == "__main__":
    send(sys.argv[1]) if sys.argv[1:] else receive()
