"""Counts a node's traffic at its sockets, caps its rates, and enforces its data budget.

Every connection passes through here, so chunks, gossip, relayed circuits and work all count.
The counts include an estimate of packet headers and acknowledgements, as a provider's do.
"""

import enum
import math
import socket
from collections import deque
from collections.abc import Callable

import trio

from pulse_p2p.net.tasks import Bell
from pulse_p2p.protocols.policy.bucket import TokenBucket

PAYLOAD_BYTES, HEADER_BYTES = 1448, 66  # of a full TCP packet, over IPv4 and Ethernet
TURN_S = 0.02  # under a rate cap, each connection moves this much of it at a time
# Small messages, such as a handshake's, may run this far (or a second) ahead of a cap.
SMALL_BYTES, SMALL_CREDIT_BYTES = 1024, 64 << 10
RATE_WINDOW_S = 5.0
# The kernel receives megabytes for each connection before we read and count them. Near the end of
# a budget, we let it hold only a little.
LOW_BUDGET_BYTES, LOW_BUFFER_BYTES = 128 << 20, 64 << 10
# The end of a budget is kept for manifests and reports, so that a paused node can say how far
# behind it is, and why. It is never more than half of the budget.
RESERVE_SHARE, MIN_RESERVE_BYTES, MAX_RESERVE_BYTES = 0.05, 10**6, 10**9
# Data that was in flight at the pause can use up the reserve. The node still gets this much, which
# is enough to link to its peers again and send a report.
LAST_REPORT_BYTES = 200_000

SPENT = "this month's data budget is spent"


class Budget(enum.IntEnum):
    """How much of the data budget is left."""

    AMPLE = 0
    LOW = 1  # receive buffers are kept small
    SPENT = 2  # only the reserve is left: no chunks, relaying or work
    EXHAUSTED = 3  # no connections at all


class Meter:
    """The traffic in one direction."""

    def __init__(self, max_bytes_per_s: float | None = None) -> None:
        self.total_bytes = 0
        self.cap = cap = max_bytes_per_s
        self.turn_bytes = max(int(cap * TURN_S), PAYLOAD_BYTES) if cap else 1 << 30
        self._bucket = TokenBucket(cap, burst=cap * 0.1) if cap else None
        self._samples: deque[tuple[float, int]] = deque()

    def count(self, size_bytes: int) -> float:
        """Counts bytes that have moved. Returns when their connection may go on, or 0."""
        self.total_bytes += size_bytes
        if not (self._bucket and self.cap):
            return 0.0
        self._bucket.owe(size_bytes, trio.current_time())
        credit_s = max(SMALL_CREDIT_BYTES / self.cap, 1) if size_bytes < SMALL_BYTES else 0
        return self._bucket.ready_at - credit_s

    def sample(self) -> float:
        """Bytes a second, over the last few seconds of samples."""
        now = trio.current_time()
        self._samples.append((now, self.total_bytes))
        while len(self._samples) > 2 and self._samples[0][0] < now - RATE_WINDOW_S:
            self._samples.popleft()
        then, before_bytes = self._samples[0]
        return (self.total_bytes - before_bytes) / (now - then) if now > then else 0.0


class Meters:
    """Both directions, and the budget that they share."""

    def __init__(self, max_up: float | None = None, max_down: float | None = None) -> None:
        self.up, self.down = Meter(max_up), Meter(max_down)
        self.from_links = Meter()  # the part of `down` that is the swarm's own frames
        self.budget = Budget.AMPLE
        self.changed = Bell()  # rung when `budget` changes
        self.closers: set[Callable[[], None]] = set()  # one for each open connection
        self._end_bytes = math.inf  # the total at which the budget is exhausted
        self._reserve_bytes = 0.0
        self._low_at_bytes = math.inf

    @property
    def total_bytes(self) -> int:
        return self.up.total_bytes + self.down.total_bytes

    @property
    def is_spent(self) -> bool:
        return self.budget >= Budget.SPENT

    def set_budget(self, budget_bytes: int, used_bytes: int) -> None:
        self._end_bytes = self.total_bytes - used_bytes + budget_bytes
        share_bytes = max(budget_bytes * RESERVE_SHARE, MIN_RESERVE_BYTES)
        self._reserve_bytes = min(share_bytes, MAX_RESERVE_BYTES, budget_bytes / 2)
        self._low_at_bytes = self._end_bytes - self._reserve_bytes - LOW_BUDGET_BYTES
        self._review()

    def sent(self, size_bytes: int) -> float:
        """Counts what a socket took. Returns the time before which it must send no more."""
        return self._count(size_bytes, self.up, self.down)

    def received(self, size_bytes: int) -> float:
        """Counts what a socket gave. Returns the time before which it must be read no more."""
        return self._count(size_bytes, self.down, self.up)

    def limit_buffer(self, sock: socket.socket) -> None:
        if self.budget:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, LOW_BUFFER_BYTES)

    def _count(self, size_bytes: int, meter: Meter, reverse: Meter) -> float:
        packets = math.ceil(size_bytes / PAYLOAD_BYTES)
        # The kernel acknowledges every other packet. No rate cap can hold that back.
        reverse.total_bytes += math.ceil(packets / 2) * HEADER_BYTES
        ready_at = meter.count(size_bytes + packets * HEADER_BYTES)
        if meter.total_bytes + reverse.total_bytes >= self._low_at_bytes:
            if not self.is_spent and self._end_bytes - self.total_bytes <= self._reserve_bytes:
                self._pause()
            self._review()
        return ready_at

    def _pause(self) -> None:
        self.budget = Budget.SPENT
        low_at_bytes, self._low_at_bytes = self._low_at_bytes, math.inf  # no review while we close
        self._close_all()
        self._low_at_bytes = low_at_bytes
        report_bytes = min(LAST_REPORT_BYTES, self._reserve_bytes)
        self._end_bytes = max(self._end_bytes, self.total_bytes + report_bytes)
        self.changed.ring()

    def _close_all(self) -> None:
        """Only closing a connection stops what was already requested, or restores its buffer."""
        while self.closers:
            self.closers.pop()()

    def _review(self) -> None:
        left_bytes = self._end_bytes - self.total_bytes
        if self.total_bytes < self._low_at_bytes:
            budget = Budget.AMPLE
        elif left_bytes > self._reserve_bytes:
            budget = Budget.LOW
        else:
            budget = Budget.SPENT if left_bytes > 0 else Budget.EXHAUSTED
        if budget is self.budget:
            return
        before, self.budget = self.budget, budget
        if (before, budget) != (Budget.AMPLE, Budget.LOW):
            self._close_all()
        self.changed.ring()
