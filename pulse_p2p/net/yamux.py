"""Yamux, which carries many streams on one connection. It is wire-compatible with libp2p's.

py-libp2p's takes several locks for each frame, fails a write that has waited five seconds, and
buffers whatever a peer sends past its window. This one parses and writes without yielding, and
keeps three invariants:

- A peer has at most MAX_INBOUND_STREAMS open. Each holds at most EARLY_BYTES until its handler
  calls `make_room`, and at most its window after that.
- Streams take turns to write one slice, and only while the pipe has no backlog. So bulk data on
  one stream delays another by one slice at most.
- Every frame enters the pipe whole, so a cancellation can't leave half of one.
"""

import struct
from collections import deque
from collections.abc import Callable
from operator import attrgetter

import trio
from trio.lowlevel import ParkingLot

from pulse_p2p.net.pipe import Closed, Pipe
from pulse_p2p.net.unread import Unread

PROTOCOL = "/yamux/1.0.0"
INITIAL_WINDOW_BYTES = 256 * 1024  # fixed by the specification
EARLY_BYTES = 8 * 1024  # what an inbound stream may hold before a handler makes room
SLICE_BYTES = 96 * 1024  # a 64 KiB chunk and its headers leave in one system call
BACKGROUND_SLICE_BYTES = 4 * 1024  # delays the next frame of a link by 3 ms at 10 Mb/s
MAX_INBOUND_STREAMS = 64  # a link, gossip and a peer's share of relayed circuits, with room over
MAX_BACKLOG_BYTES = 256 * 1024  # past this, the peer is not reading our replies, so we hang up
PING_INTERVAL_S = 10.0

HEADER = struct.Struct("!BBHII")  # version, type, flags, stream id, length
DATA, WINDOW_UPDATE, PING, GO_AWAY = range(4)
SYN, ACK, FIN, RST = 1, 2, 4, 8

_IS_BACKGROUND = attrgetter("background")


class Stream:
    """A Pipe. An inbound one counts towards MAX_INBOUND_STREAMS until we close it."""

    def __init__(self, muxer: "Muxer", stream_id: int, *, inbound: bool) -> None:
        self.id = stream_id
        self.background = False  # if set, it sends only while no other stream has data to send
        self.slice_bytes = SLICE_BYTES
        self._inbound = inbound
        self._room_bytes = EARLY_BYTES if inbound else INITIAL_WINDOW_BYTES
        self._muxer = muxer
        self._received = Unread()
        self._wanted_bytes = 0  # the reader sleeps until this much has been received
        self._reader = ParkingLot()
        self._watcher: Callable[[Unread], bool] | None = None
        self._window_bytes = INITIAL_WINDOW_BYTES
        self._granted_bytes = INITIAL_WINDOW_BYTES  # what the peer may still send
        self._consumed_bytes = 0  # read, but not yet granted again
        self._ended = False  # nothing more will be received
        self._unsent: deque[bytes | memoryview] = deque()
        self._credit_bytes = INITIAL_WINDOW_BYTES  # what we may still send
        self._pushed_bytes = 0
        self._sent_bytes = 0
        self._writers = ParkingLot()
        self._broken = False  # nothing more can be sent

    @property
    def backlog_bytes(self) -> int:
        return self._pushed_bytes - self._sent_bytes

    def make_room(self, window_bytes: int = INITIAL_WINDOW_BYTES) -> None:
        """Lets the stream hold a whole window. The caller limits how many streams get this."""
        self._grant(window_bytes - self._window_bytes)
        self._room_bytes = self._window_bytes = window_bytes

    def push(self, data: bytes) -> None:
        if self._broken or not data:
            return
        self._pushed_bytes += len(data)
        self._unsent.append(data)
        self._muxer._offer(self)

    async def flush(self) -> None:
        target = self._pushed_bytes
        while self._sent_bytes < target and not self._broken:
            await self._writers.park()
        if self._broken:
            raise Closed("the stream was closed")

    async def pull(self, at_most: int = INITIAL_WINDOW_BYTES, *, needed: int = 1) -> bytes:
        await self.wait_for(1)
        return self.take(min(len(self._received), at_most))

    async def read(self, size: int) -> bytes:
        await self.wait_for(size)
        return self.take(size)

    async def wait_for(self, size: int) -> Unread:
        """Returns the unread bytes, in place, once there are `size`: at most 3/4 of the window."""
        while len(self._received) < size:
            if self._ended:
                raise Closed("the stream was closed")
            self._wanted_bytes = size
            await self._reader.park()
        return self._received

    async def watch(self, on_data: Callable[[Unread], bool]) -> None:
        """Shows `on_data` the unread bytes as they come, until it returns True or they end."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if not (on_data(self._received) or self._ended):
            self._watcher = on_data
            try:
                await self._reader.park()
            finally:
                self._watcher = None

    def take(self, size: int, skip: int = 0) -> bytes:
        """Consumes `size` unread bytes, and returns all but the first `skip` of them."""
        data = self._received.take(size, skip)
        self._consumed_bytes += size
        if self._consumed_bytes >= self._window_bytes // 4:
            self._grant(self._consumed_bytes)
            self._consumed_bytes = 0
        return data

    def close(self) -> None:
        """Ends both directions: cleanly if all was sent, else with a reset."""
        if not self._broken:
            self._muxer._control(WINDOW_UPDATE, RST if self._unsent else FIN, self.id, 0)
        self._break()
        self._received.clear()
        self._muxer._forget(self)

    def _grant(self, size: int) -> None:
        if size and not self._ended:
            self._granted_bytes += size
            self._muxer._control(WINDOW_UPDATE, 0, self.id, size)

    def _next_frame(self) -> bytes:
        room = size = min(
            self._credit_bytes, BACKGROUND_SLICE_BYTES if self.background else self.slice_bytes
        )
        parts: list[bytes | memoryview] = [b""]
        while self._unsent and room:
            part = self._unsent.popleft()
            if len(part) > room:
                view = memoryview(part)
                part = view[:room]
                self._unsent.appendleft(view[room:])
            parts.append(part)
            room -= len(part)
        self._credit_bytes -= size - room
        parts[0] = HEADER.pack(0, DATA, 0, self.id, size - room)
        return b"".join(parts)

    def _on_sent(self, size: int) -> None:
        self._sent_bytes += size
        if self._writers:
            self._writers.unpark_all()

    def _on_data(self, data: memoryview) -> None:
        if self._received.size_bytes + len(data) > self._room_bytes:
            self._received.clear()
            self._end()
        elif not self._ended:
            self._received.add(data)
            if self._reader and (
                self._watcher(self._received)
                if self._watcher
                else len(self._received) >= self._wanted_bytes
            ):
                self._reader.unpark_all()

    def _end(self) -> None:
        self._ended = True
        self._reader.unpark_all()

    def _break(self) -> None:
        """What was received stays readable."""
        self._end()
        self._broken = True
        self._unsent.clear()
        self._writers.unpark_all()


class Muxer:
    def __init__(self, pipe: Pipe, *, dialled: bool) -> None:
        self.measured = trio.Event()  # `rtt_s` is known
        self._pipe = pipe
        self._closed = False
        self._streams: dict[int, Stream] = {}
        self._next_id = 1 if dialled else 2
        self._inbound_streams = 0
        self._turns: dict[Stream, None] = {}  # streams with data and credit, oldest first
        self._in_pipe: tuple[Stream, int] | None = None  # the slice that the pipe still holds
        self._flusher = ParkingLot()
        self._ping_id = 0
        self._ping_sent_at: float | None = None
        self._next_ping_at = 0.0
        self._rtts_s: deque[float] = deque(maxlen=6)

    @property
    def rtt_s(self) -> float:
        """The least of the last few pings, since queues only ever add to it."""
        return min(self._rtts_s, default=0.0)

    def open_stream(self) -> Stream:
        if self._closed:
            raise Closed("the connection was closed")
        stream = self._streams[self._next_id] = Stream(self, self._next_id, inbound=False)
        self._next_id += 2
        self._control(WINDOW_UPDATE, SYN, stream.id, 0)
        return stream

    def close(self) -> None:
        self._closed = True
        self._pipe.close()
        for stream in self._streams.values():
            stream._break()

    async def write_forever(self) -> None:
        """Finishes the writes that the kernel would not take at once."""
        while True:
            while self._pipe.backlog_bytes:
                await self._pipe.flush()
            self._pump()
            if not self._pipe.backlog_bytes:
                await self._flusher.park()

    async def read_forever(self, on_stream: Callable[[Stream], None]) -> None:
        """Raises Closed when the connection ends. `on_stream` must close its stream."""
        self._ping()
        partial_header = b""
        stream, flags, body_bytes = None, 0, 0
        while True:
            data = memoryview(partial_header + await self._pipe.pull())
            offset, end = 0, len(data)
            while offset < end:
                if not body_bytes:
                    if end - offset < HEADER.size:
                        break
                    version, kind, flags, stream_id, length = HEADER.unpack_from(data, offset)
                    offset += HEADER.size
                    if version != 0:
                        raise Closed("it sent an unknown yamux version")
                    stream = self._on_header(kind, flags, stream_id, length, on_stream)
                    body_bytes = length if kind == DATA else 0
                if body_bytes:
                    body = data[offset : offset + body_bytes]
                    offset += len(body)
                    body_bytes -= len(body)
                    if stream:
                        stream._on_data(body)
                if flags and stream and not body_bytes:
                    if flags & RST:
                        stream._break()
                    elif flags & FIN:
                        stream._end()
            partial_header = bytes(data[offset:])
            if trio.current_time() >= self._next_ping_at:  # so an idle connection has no timer
                self._ping()

    def _on_header(
        self,
        kind: int,
        flags: int,
        stream_id: int,
        length: int,
        on_stream: Callable[[Stream], None],
    ) -> Stream | None:
        if kind == PING:
            self._on_ping(flags, length)
            return None
        if kind >= GO_AWAY:
            raise Closed("the connection was closed")
        if flags & SYN and (accepted := self._accept(stream_id)):
            on_stream(accepted)
        stream = self._streams.get(stream_id)
        if stream is None:  # frames may still be on their way to a stream that we closed
            return None
        if kind == DATA:
            stream._granted_bytes -= length
            if stream._granted_bytes < 0:
                raise Closed("it overran a stream's window")
        else:
            stream._credit_bytes += length
            self._offer(stream)
        return stream

    def _accept(self, stream_id: int) -> Stream | None:
        if stream_id % 2 == self._next_id % 2 or stream_id == 0 or stream_id in self._streams:
            raise Closed("it opened a stream under a wrong id")
        if self._inbound_streams >= MAX_INBOUND_STREAMS:
            self._control(WINDOW_UPDATE, RST, stream_id, 0)
            return None
        self._inbound_streams += 1
        stream = self._streams[stream_id] = Stream(self, stream_id, inbound=True)
        self._control(WINDOW_UPDATE, ACK, stream_id, 0)
        return stream

    def _forget(self, stream: Stream) -> None:
        if self._streams.pop(stream.id, None) and stream._inbound:
            self._inbound_streams -= 1

    def _ping(self) -> None:
        self._ping_id = (self._ping_id + 1) % 2**32
        self._ping_sent_at = trio.current_time()
        self._next_ping_at = self._ping_sent_at + PING_INTERVAL_S
        self._control(PING, SYN, 0, self._ping_id)

    def _on_ping(self, flags: int, ping_id: int) -> None:
        if flags & SYN:
            self._control(PING, ACK, 0, ping_id)
        elif ping_id == self._ping_id and self._ping_sent_at is not None:
            self._rtts_s.append(trio.current_time() - self._ping_sent_at)
            self._ping_sent_at = None
            self.measured.set()

    def _control(self, kind: int, flags: int, stream_id: int, length: int) -> None:
        slice_bytes = self._in_pipe[1] if self._in_pipe else 0
        if self._pipe.backlog_bytes - slice_bytes > MAX_BACKLOG_BYTES:
            self.close()
        if not self._closed:
            self._pipe.push(HEADER.pack(0, kind, flags, stream_id, length))
            if self._pipe.backlog_bytes:
                self._flusher.unpark_all()

    def _offer(self, stream: Stream) -> None:
        if stream._unsent and stream._credit_bytes:
            self._turns[stream] = None
            self._pump()

    def _pump(self) -> None:
        while not self._pipe.backlog_bytes:
            if self._in_pipe:
                stream, size = self._in_pipe
                self._in_pipe = None
                stream._on_sent(size)
            if not self._turns:
                return
            stream = min(self._turns, key=_IS_BACKGROUND)  # the oldest, among equals
            del self._turns[stream]
            if stream._unsent:
                frame = stream._next_frame()
                self._pipe.push(frame)
                self._in_pipe = (stream, len(frame) - HEADER.size)
                if stream._unsent and stream._credit_bytes:
                    self._turns[stream] = None
        self._flusher.unpark_all()
