"""Congestion control: how many packets a TCP flow may have in flight.

CUBIC follows RFC 9438, and Linux where the two differ, since that is what volunteers run. Linux
counts whole packets, and keeps the slower growth of the Reno-friendly region throughout.
"""

import math
from typing import Literal

Algorithm = Literal["cubic", "bbr", "reno"]

FIRST_PACKETS = 10
MAX_PACKETS = 2070  # what Linux's 4 MiB send buffer lets fly
_C, _BETA = 0.4, 0.7
_ALPHA = 3 * (1 - _BETA) / (1 + _BETA)
_HYSTART_PACKETS = 16


class Window:
    """Reno's: it doubles each round trip until a loss, halves, and then gains a packet each."""

    heeds_random_loss = True
    _kept_at_loss = 0.5

    def __init__(self) -> None:
        self.packets, self.threshold = float(FIRST_PACKETS), math.inf

    def grow(self, acked: float, now: float, rtt_s: float) -> None:
        """`acked` packets have arrived, and the window is what holds the flow back."""
        if self.packets < self.threshold:
            self.packets = min(self.packets + acked, self.threshold, MAX_PACKETS)
        else:
            self.packets = min(self._probed(acked, now, rtt_s), MAX_PACKETS)

    def _probed(self, acked: float, now: float, rtt_s: float) -> float:
        return self.packets + acked / int(self.packets)

    def watch(self, acked: int, rtt_s: float, min_rtt_s: float, *, begins_round: bool) -> None:
        """In slow start, `acked` packets have taken this round trip."""

    def lose(self) -> None:
        self.packets = self.threshold = max(int(int(self.packets) * self._kept_at_loss), 2)

    def time_out(self) -> None:
        self.lose()
        self.packets = 1

    def rest(self, timeouts: float, used: float) -> None:
        """What has gone unused is halved for each timeout's worth of time (RFC 2861)."""
        if (unused := self.packets - max(used, FIRST_PACKETS)) > 0:
            self.threshold = max(self.threshold, 0.75 * self.packets)
            self.packets -= unused * (1 - 0.5 ** int(timeouts))


class Cubic(Window):
    """After a loss it climbs back along a cubic curve, which levels off where the loss came."""

    _kept_at_loss = _BETA

    def __init__(self) -> None:
        super().__init__()
        self._plateau = 0.0  # W_max
        self._friendly = 0.0  # W_est, what Reno would have by now; 0 until the climb begins
        self._past_plateau_s = 0.0  # t - K
        self._grown_at = 0.0
        self._round_acked, self._round_rtt_s = 0, math.inf

    def _probed(self, acked: float, now: float, rtt_s: float) -> float:
        packets = self.packets
        if not self._friendly:
            self._friendly, self._plateau = packets, max(self._plateau, packets)
            self._past_plateau_s = -math.cbrt((self._plateau - packets) / _C)
        else:  # the time in which the flow had nothing to send does not count
            self._past_plateau_s += min(now - self._grown_at, rtt_s)
        self._grown_at, windows = now, acked / packets
        self._friendly += _ALPHA * windows
        target = _C * (self._past_plateau_s + rtt_s) ** 3 + self._plateau
        target = min(max(target, packets), 1.5 * packets)
        return max(packets + (target - packets) * min(windows, 1), self._friendly)

    def watch(self, acked: int, rtt_s: float, min_rtt_s: float, *, begins_round: bool) -> None:
        """HyStart ends slow start once eight ACKs of a round have all met a queue."""
        if begins_round:
            self._round_acked, self._round_rtt_s = 0, math.inf
        self._round_acked += acked
        self._round_rtt_s = min(self._round_rtt_s, rtt_s)
        rise_s = min(max(min_rtt_s / 8, 0.004), 0.016)
        if self._round_acked > _HYSTART_PACKETS and self._round_rtt_s > min_rtt_s + rise_s:
            self.threshold = min(self.threshold, self.packets)

    def lose(self) -> None:
        """A flow that is losing ground aims lower, to make room for others: fast convergence."""
        packets = int(self.packets)
        self._plateau = packets * (1 + _BETA) / 2 if packets < self._plateau else packets
        self._friendly = 0
        super().lose()

    def time_out(self) -> None:
        super().time_out()
        self._plateau = 0

    def rest(self, timeouts: float, used: float) -> None:
        super().rest(timeouts, used)
        self._friendly = min(self._friendly, self.packets)


class Bbr(Window):
    """Only BBR's outline: it ignores random loss, and stops at twice what the path holds."""

    heeds_random_loss = False

    def __init__(self, path_packets: float) -> None:
        super().__init__()
        self._most = min(max(2 * path_packets, FIRST_PACKETS), MAX_PACKETS)

    def grow(self, acked: float, now: float, rtt_s: float) -> None:
        self.packets = min(self.packets + acked, self._most)

    def lose(self) -> None:
        self.packets = max(self.packets * 0.7, 4)

    def rest(self, timeouts: float, used: float) -> None:
        pass


def new_window(algorithm: Algorithm, path_packets: float) -> Window:
    return (
        Bbr(path_packets) if algorithm == "bbr" else {"cubic": Cubic, "reno": Window}[algorithm]()
    )


def steady_packets(algorithm: Algorithm, rtt_s: float, loss: float) -> float:
    """A long flow's mean window on an unlimited link, by Mathis's formula and RFC 9438's."""
    if algorithm == "bbr" or not loss:
        return MAX_PACKETS
    cubic: float = (_C * (3 + _BETA) / 4 / (1 - _BETA)) ** 0.25 * (rtt_s / loss) ** 0.75
    return min(max(math.sqrt(1.5 / loss), cubic * (algorithm == "cubic")), MAX_PACKETS)
