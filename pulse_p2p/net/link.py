"""Streams of length-prefixed frames: each peer has one link, and may have channels beside it.

Yielding to trio's scheduler costs more than sending a small frame. So `send` and `receive` check
for cancellation on every call, but yield only when they must wait, or after every TURN_BYTES.
"""

import struct
from collections.abc import Callable, Iterable

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from pulse_p2p.errors import Unavailable
from pulse_p2p.net.connection import Connection
from pulse_p2p.net.meter import Meter
from pulse_p2p.net.pipe import Closed
from pulse_p2p.net.unread import Unread
from pulse_p2p.net.yamux import Stream
from pulse_p2p.protocols.policy.flows import FlowState

PROTOCOL = "/pulse-p2p/link/1.0.0"
MAX_FRAME_BYTES = 2 * 1024 * 1024  # a whole block in its envelope, with room over
WINDOW_BYTES = 4 * 1024 * 1024  # 300 Mb/s at 100 ms, and the most that a link holds unread
SLICE_BYTES = 384 * 1024  # a node fits its frames to the link's speed, so they can leave whole
TURN_BYTES = 256 * 1024  # how much we move without yielding: about half a millisecond
CALL_BYTES = 4 * 1024  # each call counts as this many more bytes towards TURN_BYTES

_LENGTH = struct.Struct("!I")


class LinkClosed(Unavailable):
    """The link or channel has ended, at either end or in between."""


class Channel:
    """Frames to and from a linked peer. The link's own frames are sent first."""

    max_frame_bytes, window_bytes = MAX_FRAME_BYTES, WINDOW_BYTES

    def __init__(self, connection: Connection, stream: Stream) -> None:
        self.peer = connection.peer
        self.ip = connection.remote.ip
        self.connection = connection
        self._stream = stream
        self._turn_bytes = 0
        stream.background = True
        stream.make_room(self.window_bytes)

    async def send(self, *frames: bytes) -> None:
        """Returns once the kernel has the frames. If cancelled, it sends all of them or none."""
        data = _framed(frames)
        await (checkpoint() if self._turn_is_over(len(data)) else checkpoint_if_cancelled())
        try:
            while self._stream.backlog_bytes > MAX_FRAME_BYTES:  # left by cancelled calls
                await self._stream.flush()
            self._stream.push(data)
            await self._stream.flush()
        except Closed as error:  # the stream stays open, so that what has arrived can be read
            raise self._ended(error) from None

    async def receive(self) -> bytes:
        """For one task at a time. If cancelled, it consumes nothing."""
        await (checkpoint() if self._turn_is_over(0) else checkpoint_if_cancelled())
        try:
            size = _next_size(await self._stream.wait_for(_LENGTH.size))
            if size > self.max_frame_bytes:
                raise Closed(f"it sent a frame of {size} bytes")
            await self._stream.wait_for(_LENGTH.size + size)
        except Closed as error:
            self._close()
            raise self._ended(error) from None
        self._turn_bytes += size
        return self._stream.take(_LENGTH.size + size, skip=_LENGTH.size)

    async def aclose(self) -> None:
        self._close()
        await trio.lowlevel.checkpoint()

    def _turn_is_over(self, size: int) -> bool:
        self._turn_bytes += size + CALL_BYTES
        if self._turn_bytes < TURN_BYTES:
            return False
        self._turn_bytes = 0
        return True

    def _close(self) -> None:
        self._stream.close()

    def _ended(self, error: Closed) -> LinkClosed:
        return LinkClosed(f"the {type(self).__name__.lower()} to {self.peer} ended: {error}")


class Carrier(Channel):
    """A channel for the node's own messages, as a link or a lane. Its connection ends with it."""

    def __init__(self, connection: Connection, stream: Stream, meter: Meter) -> None:
        super().__init__(connection, stream)
        self._meter = meter
        stream.background, stream.slice_bytes = False, SLICE_BYTES

    @property
    def flow(self) -> FlowState | None:
        return self.connection.socket.flow if self.connection.socket else None

    @property
    def backlog_bytes(self) -> int:
        """How much of what was posted or sent the kernel has yet to take."""
        return self._stream.backlog_bytes

    async def until_clear(self) -> None:
        """Waits until the kernel would take a large frame at once."""
        if (socket := self.connection.socket) and not socket.is_clear:
            await socket.until_clear()

    def post(self, *frames: bytes) -> None:
        """Like `send`, but it never waits, so the caller must watch `backlog_bytes`."""
        data = _framed(frames)
        self._turn_bytes += len(data)
        self._stream.push(data)

    async def receive(self) -> bytes:
        frame = await super().receive()
        self._meter.total_bytes += len(frame)
        return frame

    async def receive_each(self, handle: Callable[[bytes], bool]) -> None:
        """Gives frames to `handle` until it returns False or raises.

        The connection's own task makes most of the calls, which saves waking ours for each frame.
        """
        stream, outcome, is_done = self._stream, list[Exception](), False

        def on_data(unread: Unread) -> bool:
            """Returns whether our task must wake."""
            nonlocal is_done
            while not is_done and unread.size_bytes >= _LENGTH.size:
                size = _next_size(unread)
                if size > self.max_frame_bytes:
                    return True
                if unread.size_bytes < _LENGTH.size + size:
                    break
                self._meter.total_bytes += size
                try:
                    is_done = not handle(stream.take(_LENGTH.size + size, skip=_LENGTH.size))
                except Exception as error:
                    outcome.append(error)
                    is_done = True
            return is_done

        await stream.watch(on_data)
        if outcome:
            raise outcome[0]
        if not is_done:
            await self.receive()  # raises the reason why no frame can come

    def _close(self) -> None:
        self.connection.close()
        self._stream.close()

    def _ended(self, error: Closed) -> LinkClosed:
        self.connection.close()
        return super()._ended(error)


class Link(Carrier):
    @property
    def dialled(self) -> bool:
        return self.connection.dialled

    @property
    def relayed(self) -> bool:
        return self.connection.remote.relay is not None

    @property
    def rtt_s(self) -> float:
        return self.connection.muxer.rtt_s


def _next_size(unread: Unread) -> int:
    return int.from_bytes(unread.peek(_LENGTH.size))


def _framed(frames: Iterable[bytes]) -> bytes:
    parts: list[bytes] = []
    for frame in frames:
        if len(frame) > MAX_FRAME_BYTES:
            raise ValueError(f"a frame of {len(frame)} bytes exceeds {MAX_FRAME_BYTES}")
        parts += (_LENGTH.pack(len(frame)), frame)
    return b"".join(parts)
