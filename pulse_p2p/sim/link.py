"""Links, and TCP over them.

Each node has one first-in, first-out queue up and one down, shared by all its connections. A flow
sends its byte stream in *bursts* of packets, as far as its congestion window allows. A burst waits
in the sender's queue, travels, waits in the receiver's, and is delivered in order. A lost packet
holds up its burst, and all behind it, for as long as TCP takes to notice and resend it.

This code runs for every burst, so it compares where a call of `min` or `max` would read better.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappush
from typing import Any

import simpy
from simpy.events import NORMAL

MSS_BYTES = 1448
HEADER_BYTES = 66  # Ethernet, IP and TCP; also the size of an ACK, sent for every other packet
FIRST_WINDOW_BYTES = 10 * MSS_BYTES
MAX_WINDOW_BYTES = 3_000_000  # what Linux's 4 MiB send buffer lets fly
MIN_RTO_S = 0.2
MIN_RTT_S = 0.0005
UNSENT_BYTES = 16 * 1024  # the kernel takes more only when less than this waits
BURST_S = 0.02  # a burst may fill the uplink for this long: more is cheaper, and coarser


class _Call:
    """All that SimPy's loop reads of an event. A real one is far slower to make."""

    __slots__ = ("callbacks", "value")
    _ok = True

    def __init__(self, function: Callable[[Any], None], value: object) -> None:
        self.callbacks, self.value = [function], value


class Clock(simpy.Environment):
    def call_at(self, time: float, function: Callable[[Any], None], value: object = None) -> None:
        """Call `function` with an event that carries `value`: far cheaper than a process."""
        call: Any = _Call(function, value)
        time = time if time > self._now else self._now
        heappush(self._queue, (time, NORMAL, next(self._eid), call))


@dataclass(slots=True)
class Port:
    """A node's two queues, each known by the time at which it will be empty."""

    up_bytes_per_s: float
    down_bytes_per_s: float
    up_free_at: float = 0.0
    down_free_at: float = 0.0
    sent_bytes: float = 0.0
    received_bytes: float = 0.0

    @property
    def burst_bytes(self) -> int:
        return min(max(int(self.up_bytes_per_s * BURST_S), 17 * 1024), 256 * 1024)

    def download(self, size_bytes: int, now: float) -> float:
        """Queue bytes from a server that is faster than we are. Returns when they are through."""
        packets = -(-size_bytes // MSS_BYTES)
        wire_s = (size_bytes + packets * HEADER_BYTES) / self.down_bytes_per_s
        acks_s = (packets + 1) // 2 * HEADER_BYTES / self.up_bytes_per_s
        self.up_free_at = max(self.up_free_at, now) + acks_s
        self.down_free_at = max(self.down_free_at, now) + wire_s
        return max(self.down_free_at, now + acks_s)


@dataclass(frozen=True, slots=True)
class Path:
    rtt_s: float
    jitter_s: float
    loss: float
    buffer_s: float  # a queue longer than this tells TCP to slow down
    reno: bool


class Flow:
    """One direction of a TCP connection. It carries objects, each with a size."""

    def __init__(
        self,
        clock: Clock,
        rng: random.Random,
        path: Path,
        ports: tuple[Port, Port],
        deliver: Callable[[Any], None],
        refill: Callable[[], None],
    ) -> None:
        self._clock, self._rng, self._path = clock, rng, path
        self._source, self._sink = ports
        self._deliver, self._refill = deliver, refill
        self._rtt_s = max(path.rtt_s, MIN_RTT_S)
        self._burst_bytes = self._source.burst_bytes
        self._written = 0  # offsets in the stream
        self._sent = 0
        self._ends: list[tuple[int, object]] = []
        self._acks: list[tuple[float, int, bool, bool]] = []  # when, bytes, lost, queue overflowed
        self._flying_bytes = 0
        self._window_bytes = float(FIRST_WINDOW_BYTES)
        self._threshold_bytes = math.inf
        self._recovering_until = 0.0
        self._sent_at = self._arrives_at = self._delivers_at = 0.0
        self._waking = self._sending = False
        self.stopped = False
        rate = min(self._source.up_bytes_per_s, self._sink.down_bytes_per_s)
        bbr_bytes = max(2 * rate * self._rtt_s, FIRST_WINDOW_BYTES)
        self._max_window_bytes = min(math.inf if path.reno else bbr_bytes, MAX_WINDOW_BYTES)

    @property
    def writable(self) -> bool:
        return self._written - self._sent < UNSENT_BYTES

    def write(self, payload: object, size_bytes: int) -> None:
        self._written += size_bytes
        self._ends.append((self._written, payload))

    def flush(self) -> None:
        """Send what the window allows, asking for more whenever the kernel would take it."""
        if self._sending or self.stopped:
            return
        self._sending = True
        now = self._clock.now
        self._take_acks(now)
        while True:
            if self._written - self._sent < UNSENT_BYTES:
                self._refill()
            if not (ready := self._written - self._sent):
                break
            size_bytes = ready if ready < self._burst_bytes else self._burst_bytes
            if (room := int(self._window_bytes) - self._flying_bytes) < size_bytes:
                if room < self._window_bytes // 2:
                    break
                size_bytes = room
            self._send(size_bytes, now)
        self._sending = False
        if ready:
            self._await_ack()

    def _await_ack(self) -> None:
        if self._acks and not self._waking:
            self._waking = True
            self._clock.call_at(self._acks[0][0], self._wake)

    def _wake(self, _: object) -> None:
        self._waking = False
        self.flush()

    def _take_acks(self, now: float) -> None:
        acks = self._acks
        while acks and acks[0][0] <= now + 1e-9:
            at, size_bytes, lost, overflowed = acks.pop(0)
            if overflowed or (lost and self._path.reno):
                self._slow_down(at)
            elif 2 * self._flying_bytes >= self._window_bytes or self._written > self._sent:
                self._speed_up(size_bytes)
            self._flying_bytes -= size_bytes
        if not self._path.reno or self._flying_bytes:
            return
        if (idle_rtos := (now - self._sent_at) / (MIN_RTO_S + self._rtt_s)) > 1:
            restart_bytes = min(self._window_bytes, FIRST_WINDOW_BYTES)
            self._window_bytes = max(restart_bytes, self._window_bytes * 0.5**idle_rtos)
            self._sent_at = now

    def _speed_up(self, acked_bytes: int) -> None:
        slow_start = self._window_bytes < self._threshold_bytes
        growth = acked_bytes if slow_start else MSS_BYTES * acked_bytes / self._window_bytes
        self._window_bytes = min(self._window_bytes + growth, self._max_window_bytes)

    def _slow_down(self, at: float) -> None:
        """At most once a round trip. BBR ignores random loss, and soon probes upwards again."""
        if at >= self._recovering_until:
            self._recovering_until = at + self._rtt_s
            if self._path.reno:
                self._window_bytes = max(self._window_bytes / 2, 2 * MSS_BYTES)
                self._threshold_bytes = self._window_bytes
            else:
                self._window_bytes = max(self._window_bytes * 0.7, 4 * MSS_BYTES)

    def _send(self, size_bytes: int, now: float) -> None:
        source, path = self._source, self._path
        self._sent += size_bytes
        self._flying_bytes += size_bytes
        self._sent_at = now
        payloads = []
        while self._ends and self._ends[0][0] <= self._sent:
            payloads.append(self._ends.pop(0)[1])
        packets = -(-size_bytes // MSS_BYTES)
        wire_bytes = (size_bytes + packets * HEADER_BYTES) / (1 - path.loss)
        starts_at = source.up_free_at if source.up_free_at > now else now
        overflowed = starts_at - now > path.buffer_s
        source.up_free_at = starts_at + wire_bytes / source.up_bytes_per_s
        source.sent_bytes += wire_bytes
        arrives_at = source.up_free_at + self._rtt_s / 2 + path.jitter_s * self._rng.random()
        self._arrives_at = arrives_at if arrives_at > self._arrives_at else self._arrives_at + 1e-9
        burst = (size_bytes, packets, wire_bytes, overflowed, payloads)
        self._clock.call_at(self._arrives_at, self._arrive, burst)

    def _arrive(self, event: simpy.Event) -> None:
        burst: Any = event.value
        size_bytes, packets, wire_bytes, overflowed, payloads = burst
        sink, now = self._sink, self._clock.now
        # A burst's packets cross the downlink while later ones still leave the sender.
        started_at = now - wire_bytes / self._source.up_bytes_per_s
        started_at = started_at if started_at > sink.down_free_at else sink.down_free_at
        through_at = sink.down_free_at = started_at + wire_bytes / sink.down_bytes_per_s
        overflowed = overflowed or started_at - now > self._path.buffer_s
        ack_bytes = (packets + 1) // 2 * HEADER_BYTES
        sink.received_bytes += wire_bytes
        sink.sent_bytes += ack_bytes
        self._source.received_bytes += ack_bytes
        acks_start_at = sink.up_free_at if sink.up_free_at > now else now
        sink.up_free_at = acks_start_at + ack_bytes / sink.up_bytes_per_s
        through_at = through_at if through_at > now else now
        repair_s = self._repair_s(packets, size_bytes) if self._path.loss else 0.0
        acked_at = through_at if through_at > sink.up_free_at else sink.up_free_at
        acked_at += self._rtt_s / 2
        if repair_s > self._rtt_s:  # the sender waited for a timer
            acked_at += repair_s - self._rtt_s
        self._acks.append((acked_at, size_bytes, repair_s > 0, overflowed))
        if self._written > self._sent:
            self._await_ack()
        in_order = self._delivers_at < now
        whole_at, earliest = through_at + repair_s, self._delivers_at + 1e-9
        self._delivers_at = whole_at if whole_at > earliest else earliest
        if in_order and self._delivers_at <= now:
            self._deliver(payloads)
        elif payloads:
            self._clock.call_at(self._delivers_at, self._delivered, payloads)

    def _delivered(self, event: simpy.Event) -> None:
        self._deliver(event.value)

    def _repair_s(self, packets: int, size_bytes: int) -> float:
        """How much longer a burst takes because packets of it were lost."""
        loss, rng = self._path.loss, self._rng
        chance = 1 - (1 - loss) ** packets
        if rng.random() >= chance:
            return 0.0
        rto_s = MIN_RTO_S + self._rtt_s
        is_tail = self._flying_bytes == size_bytes and rng.random() < loss / chance
        repair_s = max(2 * self._rtt_s, rto_s if packets == 1 else 0) if is_tail else self._rtt_s
        while rng.random() < loss:
            repair_s, rto_s = repair_s + rto_s, 2 * rto_s
        return repair_s


def steady_bytes_per_s(path: Path) -> float:
    """A long flow's rate on an unlimited link: the send buffer's limit, and Mathis's for Reno."""
    window_bytes = float(MAX_WINDOW_BYTES)
    if path.reno and path.loss:
        window_bytes = min(window_bytes, MSS_BYTES * math.sqrt(1.5 / path.loss))
    return window_bytes / max(path.rtt_s, MIN_RTT_S)
