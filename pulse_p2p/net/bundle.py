"""The lanes of one link: connections beside it that carry its bulk frames, in no certain order.

A frame goes to a lane whose kernel has sent all that it was given, so a lane that waits for a lost
packet holds up little. A lane is retired by an empty frame each way, which loses nothing. If one
ends in any other way after we have sent on it, frames may be missing, and the link must end too.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from pulse_p2p.net.connection import STEP_TIMEOUT_S, Connection
from pulse_p2p.net.link import Carrier, LinkClosed
from pulse_p2p.net.meter import Meter
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.net.yamux import Stream
from pulse_p2p.protocols.policy.flows import MAX_LANES

WINDOW_BYTES, MAX_FRAME_BYTES = 1024 * 1024, 512 * 1024


class Lane(Carrier):
    max_frame_bytes, window_bytes = MAX_FRAME_BYTES, WINDOW_BYTES

    def __init__(self, connection: Connection, stream: Stream, meter: Meter) -> None:
        super().__init__(connection, stream, meter)
        assert connection.socket
        self.socket = connection.socket
        self.socket.keep_nothing_unsent()
        self.is_used = self.is_retired = False
        self.filled = trio.lowlevel.ParkingLot()


class Bundle:
    """The lanes of one link, and the turns in which they are used."""

    def __init__(self) -> None:
        self.lanes: list[Lane] = []  # that are not retired
        self.open_count = 0  # with those that are
        self._clear: deque[Lane] = deque()  # whose kernel has sent all, least recently used first
        self._waiting = trio.lowlevel.ParkingLot()
        self._joined, self._to_serve = trio.open_memory_channel[Lane](math.inf)
        self._on_change: Callable[[int], None] = lambda _: None
        self._is_served = False

    @property
    def has_room(self) -> bool:
        return self._is_served and self.open_count < MAX_LANES

    async def serve(
        self,
        read: Callable[[Lane], Awaitable[None]],
        on_change: Callable[[int], None],
    ) -> None:
        """Runs `read` for each lane, which must return at an empty frame. They end with this."""
        self._on_change, self._is_served = on_change, True
        try:
            async with trio.open_nursery() as nursery:
                async for lane in self._to_serve:
                    nursery.start_soon(self._attend, lane, read)
        finally:
            self._on_change, self._is_served = lambda _: None, False  # lets go of the link
            self._clear.clear()
            while self.lanes:
                self.lanes.pop().connection.close()

    async def next_clear(self) -> Lane | None:
        """Waits for a lane that would send a frame at once. None if there is no lane."""
        while self.lanes and not self._clear:
            await self._waiting.park()
        return self._clear[0] if self._clear else None

    def post(self, lane: Lane, frame: bytes) -> None:
        """Sends on the lane that `next_clear` gave, which must not have been retired since."""
        self._clear.remove(lane)
        lane.is_used = True
        lane.post(frame)
        if not lane.backlog_bytes and lane.socket.is_clear:
            self._clear.append(lane)
        else:
            lane.filled.unpark()

    def add(self, lane: Lane) -> None:
        self.open_count += 1
        self.lanes.append(lane)
        self._joined.send_nowait(lane)
        self._on_change(len(self.lanes))

    def retire(self, lane: Lane) -> None:
        if not lane.is_retired:
            lane.is_retired = True
            lane.post(b"")
            self.lanes.remove(lane)
            with suppress(ValueError):
                self._clear.remove(lane)
            self._waiting.unpark_all()
            self._on_change(len(self.lanes))

    async def _attend(self, lane: Lane, read: Callable[[Lane], Awaitable[None]]) -> None:
        try:
            async with background_tasks() as nursery:
                nursery.start_soon(self._offer_when_clear, lane)
                await read(lane)
            self.retire(lane)
            if not lane.connection.dialled:  # the dialler hangs up once it has all that we sent
                with trio.move_on_after(STEP_TIMEOUT_S):
                    await lane.connection.closed.wait()
        except LinkClosed:
            self.retire(lane)
            if lane.is_used:
                raise
        finally:
            self.open_count -= 1
            lane.connection.close()

    async def _offer_when_clear(self, lane: Lane) -> None:
        while not lane.is_retired:
            self._clear.append(lane)
            self._waiting.unpark()
            await lane.filled.park()
            await lane.send()
            await lane.socket.until_clear()
