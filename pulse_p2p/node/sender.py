"""Sends one link's chunks in parts, so that a message never waits long behind one.

Each part waits for a connection that has room, and then for its turn at the governor.
"""

from typing import cast

import trio

from pulse_p2p.net.bundle import Bundle
from pulse_p2p.net.link import Link
from pulse_p2p.node.driver import TrioDriver
from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.messages.link import Part, encode_message
from pulse_p2p.protocols.policy.chunking import MAX_PART_BYTES, PartSizes, next_part_bytes
from pulse_p2p.protocols.policy.flows import lane_part_bytes


class Sender:
    def __init__(
        self, driver: TrioDriver, link: Link, bundle: Bundle, turn: trio.StrictFIFOLock
    ) -> None:
        self._driver, self._link, self._bundle, self._turn = driver, link, bundle, turn
        self._uplink = driver.core.uplink
        self._sizes = PartSizes()
        self._lane_part_bytes = lane_part_bytes(None)
        self._serial = 0

    async def send(self, upload: events.Upload, envelope: bytes) -> None:
        self._serial += 1
        link, view, offset = self._link, memoryview(envelope), 0
        is_governed = self._uplink.governs(link.peer)
        while left_bytes := len(envelope) - offset:
            lane = None if upload.is_pushed else await self._bundle.next_clear()
            blocked_s = late_s = 0.0
            if is_governed:
                blocked_s = 0.0 if lane else await self._wait_for_room()
                late_s = await self._take_turn()
            most_bytes = self._uplink.governor.part_bytes if is_governed else MAX_PART_BYTES
            if lane and lane.is_retired:
                continue
            if lane:
                size_bytes = next_part_bytes(left_bytes, min(self._lane_part_bytes, most_bytes))
            else:
                size_bytes = self._sizes.next_bytes(left_bytes, most_bytes)
            data = cast(bytes, view[offset : offset + size_bytes])  # msgspec takes a view
            is_last = size_bytes == left_bytes
            frame = encode_message(
                Part(upload.item, upload.index, is_last, data, offset, self._serial)
            )
            offset += size_bytes
            began = trio.current_time()
            self._bundle.post(lane, frame) if lane else link.post(frame)
            if is_governed:
                flow = (lane or link).flow
                self._driver.tell(events.PartSent(link.peer, len(frame), bool(lane), flow, late_s))
                if lane:
                    self._lane_part_bytes = lane_part_bytes(flow)
            if not lane:
                await link.send()
                self._sizes.part_sent(blocked_s + trio.current_time() - began)
        self._sizes.chunk_sent(len(envelope))

    async def _wait_for_room(self) -> float:
        """Returns how long that took. A part that waited after its turn would escape the pace."""
        began = trio.current_time()
        await self._link.until_clear()
        return trio.current_time() - began

    async def _take_turn(self) -> float:
        """Returns by how much we overslept. The part must be sent before any further `await`."""
        governor, late_s = self._uplink.governor, 0.0
        if not self._turn.locked() and governor.ready_at <= trio.current_time():
            return late_s
        async with self._turn:
            while (ready_at := governor.ready_at) > trio.current_time():
                await trio.sleep_until(ready_at)
                late_s = trio.current_time() - ready_at
        return late_s
