"""How a simulated node sends its chunks: in parts, on a link or its lanes, at the governor's pace.

It does for modelled flows what node/sender.py does for sockets.
"""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from pulse_p2p.protocols.core import Driver, events
from pulse_p2p.protocols.messages.link import Part
from pulse_p2p.protocols.policy.chunking import next_part_bytes
from pulse_p2p.protocols.policy.flows import FlowState, lane_part_bytes
from pulse_p2p.sim.link import Clock, Flow
from pulse_p2p.sim.port import MSS_BYTES

FRAME_BYTES = 34  # a length, and the headers of yamux and Noise
PART_HEADER_BYTES = 40

Peer = TypeVar("Peer")


class End(Generic[Peer]):
    """One node's end of a link."""

    def __init__(self, peer: Peer, dialled: bool) -> None:
        self.peer, self.dialled = peer, dialled
        self.flow: Flow
        self.lanes: list[Flow] = []  # the least recently used first
        self.is_admitted = False  # gossip passes only once the core has admitted the peer
        self.uploads: list[tuple[events.Upload, int]] = []  # each with its size
        self.offset = 0  # in the first of them
        self.serial = 0
        self.is_busy = False  # being filled, or in line for the governor

    def set_stopped(self, stopped: bool) -> None:
        for flow in (self.flow, *self.lanes):
            flow.stopped = stopped
            flow.flush()

    def clear_flow(self) -> Flow | None:
        """The flow for the next part, if there is one and it has room."""
        if not self.uploads or self.flow.stopped:
            return None
        if self.lanes and not self.uploads[0][0].is_pushed:
            return next((lane for lane in self.lanes if lane.writable), None)
        return self.flow if self.flow.writable else None


class Sender(Generic[Peer]):
    def __init__(
        self,
        driver: Driver,
        clock: Clock,
        part_bytes: int,
        data: Callable[[events.Upload, int], bytes],
    ) -> None:
        """`data` gives the bytes for a part of this size."""
        self._driver, self._clock, self._part_bytes, self._data = driver, clock, part_bytes, data
        self._uplink, self._governor = driver.core.uplink, driver.core.uplink.governor
        self._line: deque[End[Peer]] = deque()
        self._has_timer = False

    def fill(self, end: End[Peer]) -> None:
        """Write parts for as long as the kernel takes them, and the governor allows."""
        if end.is_busy:
            return
        end.is_busy = True
        while flow := end.clear_flow():
            must_wait = self._line or self._governor.ready_at > self._clock.now
            if must_wait and self._uplink.governs(end.uploads[0][0].peer):
                self._line.append(end)
                self._wait_for_turn()
                return
            self._send_part(end, flow)
        end.is_busy = False

    def _wait_for_turn(self) -> None:
        if self._line and not self._has_timer:
            self._has_timer = True
            self._clock.call_at(self._governor.ready_at, self._take_turns)

    def _take_turns(self, _: object) -> None:
        while self._line and self._governor.ready_at <= self._clock.now:
            end = self._line.popleft()
            if flow := end.clear_flow():
                self._send_part(end, flow)
            end.is_busy = False
            self.fill(end)
        self._has_timer = False
        self._wait_for_turn()

    def _send_part(self, end: End[Peer], flow: Flow) -> None:
        upload, chunk_bytes = end.uploads[0]
        is_on_lane, usual_bytes = flow is not end.flow, self._part_bytes
        if is_on_lane:
            end.lanes.remove(flow)
            end.lanes.append(flow)
            usual_bytes = lane_part_bytes(_state(flow))
        usual_bytes = min(usual_bytes, self._governor.part_bytes)
        size_bytes = next_part_bytes(chunk_bytes - end.offset, usual_bytes)
        data, is_last = self._data(upload, size_bytes), end.offset + size_bytes == chunk_bytes
        part = Part(upload.item, upload.index, is_last, data, end.offset, end.serial)
        end.offset += size_bytes
        flow.write(part, size_bytes + PART_HEADER_BYTES + FRAME_BYTES)
        flow.flush()
        if self._uplink.governs(upload.peer):
            sent_bytes = size_bytes + PART_HEADER_BYTES
            self._driver.tell(events.PartSent(upload.peer, sent_bytes, is_on_lane, _state(flow)))
        if is_last:
            end.offset, end.serial = 0, end.serial + 1
            end.uploads.pop(0)
            self._driver.tell(events.Uploaded(upload.peer, upload.item, upload.index, chunk_bytes))


def _state(flow: Flow) -> FlowState:
    """A flow that is in the middle of its `flush` has yet to send what its window allows."""
    flow.take_acks()
    window = flow.window
    unsent_bytes = max(flow.unsent_bytes - max(flow.window_bytes - flow.flying_bytes, 0), 0)
    window_bytes = max(window.packets, window.threshold) * MSS_BYTES
    return FlowState(flow.rtt_s, window_bytes, unsent_bytes, flow.lost_packets, flow.min_rtt_s)
