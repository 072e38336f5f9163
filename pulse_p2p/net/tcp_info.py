"""Asks the kernel how a TCP connection fares. Any user may, on Linux and on macOS."""

import socket
import struct
import sys

from pulse_p2p.net.meter import PAYLOAD_BYTES
from pulse_p2p.protocols.policy.flows import FlowState

# From `struct tcp_info` in linux/tcp.h: snd_mss, rtt, snd_ssthresh, snd_cwnd, total_retrans,
# notsent_bytes, min_rtt and dsack_dups. Times are in microseconds, and windows in packets.
_LINUX = struct.Struct("=16x I 48x I 4x II 16x I 40x II 64x I")
# From `struct tcp_connection_info` in netinet/tcp.h: snd_ssthresh, snd_cwnd, snd_sbbytes, srtt and
# txretransmitbytes. Times are in milliseconds, and windows in bytes.
_MACOS = struct.Struct("=20x II 4x I 8x I 24x Q")


def flow_state(sock: socket.socket) -> FlowState | None:
    """None if the system does not say. The link then gets no lanes for what we send."""
    try:
        if sys.platform == "darwin":
            option = socket.TCP_CONNECTION_INFO
            return from_macos(sock.getsockopt(socket.IPPROTO_TCP, option, _MACOS.size))
        return from_linux(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LINUX.size))
    except (AttributeError, OSError, struct.error):
        return None


def congestion_of(sock: socket.socket) -> str | None:
    """The name of its congestion control. None if the system does not say, as on macOS."""
    try:
        name = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
    except (AttributeError, OSError):
        return None
    return name.partition(b"\0")[0].decode("ascii", "replace") or None


def from_linux(info: bytes) -> FlowState:
    size_bytes, rtt_us, threshold, window, resent, unsent_bytes, min_rtt_us, needless = (
        _LINUX.unpack(info)
    )
    window_bytes, lost = max(threshold, window) * size_bytes, max(resent - needless, 0)
    return FlowState(rtt_us / 1e6, window_bytes, unsent_bytes, lost, min_rtt_us / 1e6)


def from_macos(info: bytes) -> FlowState:
    threshold_bytes, window_bytes, buffered_bytes, rtt_ms, resent_bytes = _MACOS.unpack(info)
    unsent_bytes = max(buffered_bytes - window_bytes, 0)  # the buffer also holds what is in flight
    window_bytes, resent = max(threshold_bytes, window_bytes), -(-resent_bytes // PAYLOAD_BYTES)
    return FlowState(rtt_ms / 1e3, window_bytes, unsent_bytes, resent, min_rtt_s=rtt_ms / 1e3)
