"""A node's line at work: one first-in, first-out queue up and one down, for all its connections."""

import math
from dataclasses import dataclass

from pulse_p2p.sim.patterns import Profile, Spells

MSS_BYTES = 1448
HEADER_BYTES = 66  # Ethernet, IP and TCP; also the size of an ACK, sent for every other packet
BURST_S = 0.02  # a burst may fill the uplink for this long: more is cheaper, and coarser


class Queue:
    """It is known by the time at which it will be empty, so waiting in it costs no event."""

    __slots__ = ("bytes_per_s", "free_at", "limit_bytes")

    def __init__(self, bytes_per_s: float, buffer_s: float) -> None:
        self.bytes_per_s, self.limit_bytes = bytes_per_s, bytes_per_s * buffer_s
        self.free_at = 0.0

    def add(self, size_bytes: float, now: float) -> float:
        """Returns when these bytes are through."""
        self.free_at = (self.free_at if self.free_at > now else now) + size_bytes / self.bytes_per_s
        return self.free_at

    def wait_s(self, now: float) -> float:
        return self.free_at - now if self.free_at > now else 0.0

    def queued_bytes(self, now: float) -> float:
        return (self.free_at - now) * self.bytes_per_s if self.free_at > now else 0.0


class VaryingQueue(Queue):
    """Its rate follows a profile, from the point `offset_s` in it."""

    __slots__ = ("_offset_s", "_profile")

    def __init__(self, mean: float, buffer_s: float, profile: Profile, offset_s: float) -> None:
        super().__init__(mean, buffer_s)
        self._profile, self._offset_s = profile, offset_s

    def add(self, size_bytes: float, now: float) -> float:
        starts_at = max(self.free_at, now)
        carried_s = self._carried_s(starts_at) + size_bytes / self.bytes_per_s
        self.free_at = max(self._profile.time_of(carried_s) - self._offset_s, starts_at)
        return self.free_at

    def queued_bytes(self, now: float) -> float:
        if self.free_at <= now:
            return 0.0
        return (self._carried_s(self.free_at) - self._carried_s(now)) * self.bytes_per_s

    def _carried_s(self, time: float) -> float:
        return self._profile.carried_s(time + self._offset_s)


@dataclass(slots=True)
class Port:
    up: Queue
    down: Queue
    loss_bursts: Spells | None = None
    offset_s: float = 0.0  # in the loss bursts
    sent_bytes: float = 0.0
    received_bytes: float = 0.0

    @property
    def burst_bytes(self) -> int:
        return min(max(int(self.up.bytes_per_s * BURST_S), 17 * 1024), 256 * 1024)

    def next_drop(self, time: float) -> tuple[float, float]:
        """The start and the end of the burst of loss that is under way, or else of the next."""
        if not self.loss_bursts:
            return math.inf, math.inf
        starts_at, ends_at = self.loss_bursts.first_after(time + self.offset_s)
        return starts_at - self.offset_s, ends_at - self.offset_s

    def download(self, size_bytes: int, now: float) -> float:
        """Queue bytes from a server that is faster than we are. Returns when they are through."""
        packets = -(-size_bytes // MSS_BYTES)
        ack_bytes = (packets + 1) // 2 * HEADER_BYTES
        self.up.add(ack_bytes, now)
        through_at = self.down.add(size_bytes + packets * HEADER_BYTES, now)
        return max(through_at, now + ack_bytes / self.up.bytes_per_s)
