"""TCP between two nodes' ports.

A flow sends its byte stream in *bursts* of packets, as far as its congestion window allows. A burst
waits in the sender's queue, travels, waits in the receiver's, and is delivered in order. Packets
are lost at random, at a full queue, or while a line drops everything. A lost packet holds up its
burst, and all behind it, for as long as TCP takes to notice and resend it.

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

from pulse_p2p.sim.congestion import Algorithm, new_window, steady_packets
from pulse_p2p.sim.port import HEADER_BYTES, MSS_BYTES, Port, Queue

MIN_RTO_S = 0.2
MIN_RTT_S = 0.0005
UNSENT_BYTES = 16 * 1024  # the kernel takes more only when less than this waits
_PACKET_BYTES = MSS_BYTES + HEADER_BYTES
_FEW_PACKETS = 4  # in a window so small that no later packet reveals the loss of a resent one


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


@dataclass(frozen=True, slots=True)
class Path:
    rtt_s: float
    jitter_s: float
    loss: float
    tcp: Algorithm

    @property
    def steady_bytes_per_s(self) -> float:
        """A long flow's rate, if the lines at both ends were unlimited."""
        rtt_s = max(self.rtt_s, MIN_RTT_S)
        return steady_packets(self.tcp, rtt_s, self.loss) * MSS_BYTES / rtt_s


@dataclass(slots=True)
class _Burst:
    size_bytes: int
    packets: int
    payloads: list[object]
    sent_at: float
    rtt_s: float  # of its first packet, with the queues that it has met so far
    wire_bytes: float
    waited_s: float  # in the sender's queue
    leaving_s: float = 0.0  # from its first packet's leaving the sender's queue until its last's
    overflow_bytes: float = 0.0  # that full queues dropped
    lost_packets: int = 0
    timed_out: bool = False
    acked_at: float = 0.0


class Flow:
    """One direction of a TCP connection. It carries objects, each with a size.

    Its public figures are those that a kernel reports. Call `take_acks` to bring them up to date.
    """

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
        self.rtt_s = self.min_rtt_s = max(path.rtt_s, MIN_RTT_S)  # the first is smoothed
        rate = min(self._source.up.bytes_per_s, self._sink.down.bytes_per_s)
        self.window = new_window(path.tcp, rate * self.min_rtt_s / MSS_BYTES)
        self.sent_packets = self.lost_packets = self.flying_bytes = 0
        self.stopped, self.unsent_limit_bytes = False, UNSENT_BYTES
        self._burst_bytes = self._source.burst_bytes
        self._written = self._sent = 0  # offsets in the stream
        self._ends: list[tuple[int, object]] = []
        self._arrived: list[_Burst] = []  # whose ACKs are on their way
        self._full_at = self._round_at = self._slowed_at = -math.inf
        self._used_at, self._used_bytes = clock.now, 0  # the most in flight since that time
        self._peak_bytes = self._peak_ends = 0  # likewise, until that offset is acknowledged
        self._arrives_at = self._delivers_at = 0.0
        self._waking = self._sending = False

    @property
    def unsent_bytes(self) -> int:
        return self._written - self._sent

    @property
    def acked_bytes(self) -> int:
        return self._sent - self.flying_bytes

    @property
    def window_bytes(self) -> int:
        return int(self.window.packets) * MSS_BYTES

    @property
    def writable(self) -> bool:
        return self._written - self._sent < self.unsent_limit_bytes

    def write(self, payload: object, size_bytes: int) -> None:
        self._written += size_bytes
        self._ends.append((self._written, payload))

    def flush(self) -> None:
        """Send what the window allows, asking for more whenever the kernel would take it."""
        if self._sending or self.stopped:
            return
        self._sending = True
        now = self._clock.now
        self.take_acks()
        if (timeouts := (now - self._used_at) / (MIN_RTO_S + self.rtt_s)) > 1:
            self.window.rest(timeouts, self._used_bytes / MSS_BYTES)
            self._used_at, self._used_bytes = now, 0
        window_bytes = self.window_bytes
        while True:
            if self._written - self._sent < self.unsent_limit_bytes:
                self._refill()
            if not (ready := self._written - self._sent):
                break
            size_bytes = ready if ready < self._burst_bytes else self._burst_bytes
            room = window_bytes - self.flying_bytes
            if room < size_bytes and 4 * room < window_bytes:
                break
            if room < 1.5 * size_bytes:  # a sliver of the window is not worth a burst of its own
                size_bytes = room if room < ready else ready
            self._send(size_bytes, now)
        self._sending = False
        if ready:
            self._full_at = now
            self._await_ack()

    def take_acks(self) -> None:
        arrived, window, now = self._arrived, self.window, self._clock.now
        while arrived and arrived[0].acked_at <= now + 1e-9:
            burst = arrived.pop(0)
            at, is_starting = burst.acked_at, window.packets < window.threshold
            was_full = burst.sent_at <= self._full_at or (
                is_starting and 2 * self._peak_bytes > window.packets * MSS_BYTES
            )
            self.rtt_s += (burst.rtt_s - self.rtt_s) * (1 - 0.875 ** ((burst.packets + 1) // 2))
            self.lost_packets += burst.lost_packets
            if was_full:
                self._used_at, self._used_bytes = at, 0
            if burst.timed_out and window.heeds_random_loss:
                window.time_out()
                self._slowed_at = at
            elif burst.sent_at < self._slowed_at:  # it slows down once for each window with losses
                pass
            elif burst.overflow_bytes or (burst.lost_packets and window.heeds_random_loss):
                window.lose()
                self._slowed_at = at
            elif was_full:
                window.grow(burst.size_bytes / MSS_BYTES, at, self.rtt_s)
            if is_starting:
                if is_new := burst.sent_at >= self._round_at:
                    self._round_at = at
                window.watch(burst.packets, burst.rtt_s, self.min_rtt_s, begins_round=is_new)
            self.flying_bytes -= burst.size_bytes

    def _await_ack(self) -> None:
        if self._arrived and not self._waking:
            self._waking = True
            self._clock.call_at(self._arrived[0].acked_at, self._wake)

    def _wake(self, _: object) -> None:
        self._waking = False
        self.flush()

    def _send(self, size_bytes: int, now: float) -> None:
        up, path = self._source.up, self._path
        self._sent += size_bytes
        self.flying_bytes += size_bytes
        if self.flying_bytes > self._peak_bytes or self.acked_bytes >= self._peak_ends:
            self._peak_bytes, self._peak_ends = self.flying_bytes, self._sent
        if self.flying_bytes > self._used_bytes:
            self._used_bytes = self.flying_bytes
        payloads = []
        while self._ends and self._ends[0][0] <= self._sent:
            payloads.append(self._ends.pop(0)[1])
        packets = -(-size_bytes // MSS_BYTES)
        self.sent_packets += packets
        wire_bytes = (size_bytes + packets * HEADER_BYTES) / (1 - path.loss)
        self._source.sent_bytes += wire_bytes
        wait_s, jitter_s = up.wait_s(now), path.jitter_s * self._rng.random()
        rtt_s = self.min_rtt_s + wait_s + jitter_s
        burst = _Burst(size_bytes, packets, payloads, now, rtt_s, wire_bytes, wait_s)
        left_at = up.add(wire_bytes - (_overflow(up, burst, now) if wait_s else 0), now)
        burst.leaving_s = left_at - now - wait_s
        arrives_at = left_at + self.min_rtt_s / 2 + jitter_s
        self._arrives_at = arrives_at if arrives_at > self._arrives_at else self._arrives_at + 1e-9
        self._clock.call_at(self._arrives_at, self._arrive, burst)

    def _arrive(self, event: simpy.Event) -> None:
        burst: Any = event.value
        source, sink, now = self._source, self._sink, self._clock.now
        # A burst's packets cross the downlink while later ones still leave the sender.
        first_at = now - burst.leaving_s
        if wait_s := sink.down.wait_s(first_at):
            _overflow(sink.down, burst, now)
        through_at = sink.down.add(burst.wire_bytes - burst.overflow_bytes, first_at)
        through_at = through_at if through_at > now else now
        ack_bytes = (burst.packets + 1) // 2 * HEADER_BYTES
        sink.received_bytes += burst.wire_bytes
        sink.sent_bytes += ack_bytes
        source.received_bytes += ack_bytes
        # The first ACKs release the next burst. They wait behind the receiver's own uploads, and
        # then behind the sender's downloads.
        burst.rtt_s += wait_s + sink.up.wait_s(now) + source.down.wait_s(now)
        sink.up.add(ack_bytes, now)
        acked_at = burst.sent_at + burst.rtt_s
        repair_s = 0.0
        if self._path.loss or burst.overflow_bytes or source.loss_bursts or sink.loss_bursts:
            repair_s, stall_s = self._repair(burst, now)
            acked_at += stall_s
        burst.acked_at = self._heard_at(acked_at) if source.loss_bursts else acked_at
        self._arrived.append(burst)
        if self._written > self._sent:
            self._await_ack()
        in_order = self._delivers_at < now
        whole_at, earliest = through_at + repair_s, self._delivers_at + 1e-9
        self._delivers_at = whole_at if whole_at > earliest else earliest
        if in_order and self._delivers_at <= now:
            self._deliver(burst.payloads)
        elif burst.payloads:
            self._clock.call_at(self._delivers_at, self._delivered, burst.payloads)

    def _delivered(self, event: simpy.Event) -> None:
        self._deliver(event.value)

    def _repair(self, burst: _Burst, now: float) -> tuple[float, float]:
        """How much later its losses make a burst whole, and for how much of that no ACK comes.

        The ACKs of later packets reveal a loss in one round trip. Without any, the sender probes
        after two, and if that fails too, it waits for a timeout that doubles each time.
        """
        loss, rng, rtt_s, first_at = self._path.loss, self._rng, burst.rtt_s, now - burst.leaving_s
        chance = 1 - (1 - loss) ** burst.packets
        is_unlucky = rng.random() < chance
        lost = loss * burst.packets / chance if is_unlucky else 0.0  # the mean, given any
        # A full window sends only as ACKs come. When the sender's own line drops those too, it
        # loses little more than what was already in its queue.
        is_clocked = burst.sent_at <= self._full_at and self.acked_bytes
        queue_s = burst.waited_s + burst.leaving_s / burst.packets if is_clocked else math.inf
        drops_from, drops_until = self._next_drop(first_at, queue_s)
        if drops_from < now and drops_until > first_at:
            dropping_s = min(drops_until, now) - max(drops_from, first_at)
            lost += burst.packets * dropping_s / max(burst.leaving_s, 1e-9)
        else:
            drops_until = 0.0
        lost += math.ceil(burst.overflow_bytes / _PACKET_BYTES)
        burst.lost_packets = min(int(lost + rng.random()), burst.packets) if lost else 0
        if not burst.lost_packets:
            return 0.0, 0.0
        if burst.overflow_bytes:
            self._clock.call_at(now + self.min_rtt_s / 2, self._resend, burst.overflow_bytes)
        is_last = self.flying_bytes == burst.size_bytes and self._written == self._sent
        is_unseen = is_last and (drops_until > now or (is_unlucky and rng.random() < loss / chance))
        is_unseen = is_unseen or drops_until > first_at + rtt_s
        rto_s = MIN_RTO_S + rtt_s
        repair_s = max(2 * rtt_s, rto_s if burst.packets == 1 else 0) if is_unseen else rtt_s
        stall_s = repair_s - rtt_s
        while rng.random() < loss or self._next_drop(now + repair_s)[0] < now + repair_s:
            if is_last or is_unseen or self.window.packets < _FEW_PACKETS:
                repair_s, stall_s, rto_s = repair_s + rto_s, stall_s + rto_s, 2 * rto_s
                burst.timed_out = True
            else:
                repair_s += rtt_s
        return repair_s, stall_s

    def _heard_at(self, acked_at: float) -> float:
        """A later ACK stands for a lost one. If all are lost, a probe must find the end."""
        starts_at, ends_at = self._source.next_drop(acked_at)
        if starts_at > acked_at:
            return acked_at
        lasts_s = ends_at - starts_at
        return ends_at + (self.rtt_s + lasts_s / 2 if lasts_s > self.rtt_s else 0)

    def _next_drop(self, time: float, source_s: float = math.inf) -> tuple[float, float]:
        """The next burst of loss on either line. Times are of arrival at the receiver's.

        One on the sender's line counts for `source_s` at most.
        """
        way_s = self.min_rtt_s / 2
        starts_at, ends_at = self._source.next_drop(time - way_s)
        ends_at = min(ends_at, starts_at + source_s)
        return min((starts_at + way_s, ends_at + way_s), self._sink.next_drop(time))

    def _resend(self, event: simpy.Event) -> None:
        size_bytes: Any = event.value
        self._source.up.add(size_bytes, self._clock.now)
        self._sink.down.add(size_bytes, self._clock.now)


def _overflow(queue: Queue, burst: _Burst, now: float) -> float:
    """A queue that is over its limit drops that much of a burst. Returns all that it has lost.

    Real packets come one by one, so even the shortest queue has room for a burst ahead of this one.
    """
    limit_bytes = max(queue.limit_bytes, 1.5 * burst.wire_bytes)
    if (excess_bytes := queue.queued_bytes(now) - limit_bytes) > 0:
        burst.overflow_bytes = min(burst.overflow_bytes + excess_bytes, burst.wire_bytes)
    return burst.overflow_bytes
