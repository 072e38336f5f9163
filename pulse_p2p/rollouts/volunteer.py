"""Takes jobs from the run's gateway, has a backend do them, and signs the replies.

The volunteer opens the session, so it needs no open port, and it opens one only to the peer that
the publishing key has named. core/session.py decides what to take and when to send.
"""

import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import assert_never

import msgspec
import trio

from pulse_p2p.api.backend import (
    NO_MODEL,
    Capacity,
    Event,
    LogitsNotFinite,
    Start,
    VolunteerBackend,
)
from pulse_p2p.api.requests import PromptTooLong
from pulse_p2p.errors import BadInput, PulseError, Unavailable, describe, printable
from pulse_p2p.net.link import Channel
from pulse_p2p.net.meter import HEADER_BYTES, PAYLOAD_BYTES, Meter
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.node import status
from pulse_p2p.node.roles import NodeContext
from pulse_p2p.rollouts.core import messages, session
from pulse_p2p.rollouts.core.messages import Assign, Barred, Declined, Done, Made, Recall, Served
from pulse_p2p.rollouts.core.share import Load
from pulse_p2p.rollouts.core.transcript import Limits, Transcript, read_job
from pulse_p2p.store.home import now_ms
from pulse_p2p.store.pause import Pause, current_pause
from pulse_p2p.store.work import CONTRIBUTED, Contribution

log = logging.getLogger(__name__)

_LOOK_S = 0.05  # at the backend's version, for which requests may be waiting
_RATE_WINDOW_S = 1.0
_FRAMING_BYTES = 100  # that yamux and Noise add to one send
_SAVE_S = 10.0
_FIRST_RETRY_S, _MAX_RETRY_S = 0.25, 8.0
_NO_GATEWAY = "waiting for the run to name a gateway"


class Volunteer:
    """`backend` gives None until there is one."""

    max_inbound: int | None = None

    def __init__(self, backend: Callable[[], VolunteerBackend | None]) -> None:
        self.backend = backend
        self.contributed = Contribution()
        self.node: NodeContext | None = None  # once it runs
        self._connection: _Connection | None = None
        self._state, self._is_barred = _NO_GATEWAY, False

    async def run(self, node: NodeContext) -> None:
        self.contributed = msgspec.structs.replace(node.home.index.get(CONTRIBUTED))
        self.node = node
        async with background_tasks() as nursery:
            nursery.start_soon(status.keep_reporting, node.home.path, "work", self._section)
            nursery.start_soon(self._keep_saving, node)
            try:
                await self._keep_working(node)
            finally:
                if self.contributed.replies:
                    log.info("%s in all. Thank you", self.contributed.text)

    def pause(self) -> Pause | None:
        with suppress(PulseError):  # the node reports an index that cannot be read
            return current_pause(self.node.home.index) if self.node else None
        return None

    def hear_bar(self, gateway: str, reason: str | None) -> None:
        if reason:
            self._say(f"the gateway gives this volunteer no work: {printable(reason)}", is_bar=True)
        else:
            self._say(f"working for the gateway {gateway}")

    async def _keep_working(self, node: NodeContext) -> None:
        retry_s = _FIRST_RETRY_S
        while True:
            changed, began_at = node.changed, trio.current_time()
            if not (gateway := node.directory.gateway):
                self._say(node.home.ledger.ending or _NO_GATEWAY)
                with trio.move_on_after(_MAX_RETRY_S):
                    await changed.wait()
                node.ask_a_peer()
                continue
            node.keep_link(gateway, True)
            try:
                await self._work_for(gateway, node)
            except PulseError as error:
                self._say(f"waiting for the gateway: {describe(error)}")
                node.ask_a_peer()
            finally:
                self._connection = None
                node.keep_link(gateway, False)
            if trio.current_time() - began_at > _MAX_RETRY_S:
                retry_s = _FIRST_RETRY_S
            with trio.move_on_after(retry_s):
                await trio.sleep(_FIRST_RETRY_S)
                await changed.wait()
            retry_s = min(2 * retry_s, _MAX_RETRY_S)

    async def _work_for(self, gateway: str, node: NodeContext) -> None:
        if gateway not in node.host.linked_peers():
            await node.host.dial_any(node.addresses_of(gateway))
        async with aclosing(await node.host.open_channel(gateway, messages.WORK_PROTOCOL)) as to:
            self.hear_bar(gateway, None)
            self._connection = _Connection(self, node, to)
            await self._connection.run()

    def _say(self, state: str, *, is_bar: bool = False) -> None:
        if state != self._state:
            log.log(logging.WARNING if is_bar else logging.INFO, "%s", state)
        self._state, self._is_barred = state, is_bar

    def _section(self) -> status.Section:
        given, connection, backend = self.contributed, self._connection, self.backend()
        running = connection.machine.running_count if connection else 0
        pause = self.pause()
        text = f"{given.text}; {pause.text if pause else self._state}"
        figures = [
            status.Figure("replies_total", given.replies, "Replies made for the gateway."),
            status.Figure("tokens_total", given.tokens, "Tokens in those replies."),
            status.Figure("running", running, "The gateway's jobs that are running here."),
        ]
        trouble = f"{self._state}." if self._is_barred else None
        is_waiting = bool(pause) or not (connection and backend and backend.capacity().slots)
        return status.Section(text, figures, trouble, self._is_barred, is_waiting)

    async def _keep_saving(self, node: NodeContext) -> None:
        saved = msgspec.structs.replace(self.contributed)
        while True:
            try:
                await trio.sleep(_SAVE_S)
            finally:
                if saved != self.contributed:
                    saved = msgspec.structs.replace(self.contributed)
                    with trio.CancelScope(shield=True), suppress(PulseError):  # a full disk
                        await trio.to_thread.run_sync(node.home.index.set, CONTRIBUTED(saved))


class _Gauge:
    """Measures the traffic other than work in one direction."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._work_bytes = meter, 0
        self._samples = deque[tuple[float, int]]()

    def count(self, size_bytes: int, reverse: "_Gauge") -> None:
        """Count work as the meter does, with its headers and the acknowledgements of it."""
        headers_bytes = math.ceil(size_bytes / PAYLOAD_BYTES) * HEADER_BYTES
        self._work_bytes += size_bytes + headers_bytes + _FRAMING_BYTES
        reverse._work_bytes += (headers_bytes + HEADER_BYTES) // 2

    def load(self) -> Load:
        now, other_bytes = trio.current_time(), self._meter.total_bytes - self._work_bytes
        self._samples.append((now, other_bytes))
        while len(self._samples) > 1 and self._samples[1][0] <= now - _RATE_WINDOW_S:
            self._samples.popleft()
        then, before_bytes = self._samples[0]
        return Load((other_bytes - before_bytes) / max(now - then, _RATE_WINDOW_S), self._meter.cap)


class _Connection:
    def __init__(self, volunteer: Volunteer, node: NodeContext, channel: Channel) -> None:
        self.machine = session.Session()
        self._volunteer, self._node, self._channel = volunteer, node, channel
        self._jobs: dict[int, trio.CancelScope] = {}
        self._alarm = trio.CancelScope()
        self._up, self._down = _Gauge(node.traffic.up), _Gauge(node.traffic.down)

    async def run(self) -> None:
        """Returns once the run has named another gateway, and raises if the session breaks."""
        async with background_tasks() as self._nursery:
            self._nursery.start_soon(self._listen)
            self._nursery.start_soon(self._keep_time)
            while self._node.directory.gateway == self._channel.peer:
                self._tell_conditions()
                await trio.sleep(_LOOK_S)

    def _tell_conditions(self) -> None:
        loads = self._up.load(), self._down.load()
        stops = self._node.traffic.budget_is_spent, bool(self._volunteer.pause())
        self._handle(session.Conditions(*self._offer(), *loads, *stops))

    def _offer(self) -> tuple[Served | None, Capacity]:
        with suppress(Unavailable):
            if backend := self._volunteer.backend():
                card = backend.card()
                served = card["version"], bytes.fromhex(card["system_fingerprint"])
                return served, backend.capacity()
        return None, Capacity(0)

    def _handle(self, event: session.Event) -> None:
        for action in self.machine.handle(event, trio.current_time()):
            match action:
                case session.Send():
                    self._nursery.start_soon(self._send, action.messages)
                case session.Run():
                    self._jobs[action.job] = scope = trio.CancelScope()
                    self._nursery.start_soon(self._run_job, action.job, action.data, scope)
                case session.Stop():
                    self._jobs.pop(action.job).cancel()
                case _:
                    assert_never(action)
        if self.machine.deadline < self._alarm.deadline:
            self._alarm.deadline = self.machine.deadline

    async def _keep_time(self) -> None:
        while True:
            with self._alarm:
                await trio.sleep(math.inf)
            self._alarm = trio.CancelScope()
            self._handle(session.Tick())

    async def _listen(self) -> None:
        while True:
            frame = await self._channel.receive()
            self._down.count(len(frame), self._up)
            match message := messages.decode_message(frame):
                case Assign() | Recall():
                    self._handle(message)
                case Barred():
                    self._volunteer.hear_bar(self._channel.peer, message.reason)

    async def _send(self, outgoing: list[messages.Message]) -> None:
        frames = list(map(messages.encode_message, outgoing))
        await self._channel.send(*frames)
        self._up.count(sum(map(len, frames)), self._down)
        self._handle(session.Sent())

    async def _run_job(self, number: int, data: bytes, scope: trio.CancelScope) -> None:
        with scope:
            ending: Done | Declined
            try:
                ending = Done(number, await self._generate(number, data))
            except Exception as error:  # whatever the model did, the session goes on
                reason = describe(error)[: messages.MAX_REASON_CHARS]
                ending = Declined(number, reason, _cause_of(error))
                self._tell_conditions()  # if a pause ended the job, this hands it back as such
            self._jobs.pop(number, None)
            self._handle(ending)

    async def _generate(self, number: int, data: bytes) -> bytes:
        transcript, unsent = Transcript(read_job(data), data, Limits()), bytearray()

        def send(event: Event) -> None:
            try:
                unsent.extend(transcript.write(event))
            except BadInput as error:
                raise Unavailable(describe(error)) from None  # it is not the request's fault
            if not isinstance(event, Start):  # which travels with the first tokens
                self._handle(Made(number, bytes(unsent)))
                unsent.clear()

        if not (backend := self._volunteer.backend()) or not (epoch := self._node.directory.epoch):
            raise Unavailable(NO_MODEL)
        await backend.run(transcript.asked, send)
        if transcript.open:
            raise Unavailable("its model stopped early")
        self._volunteer.contributed.replies += 1
        self._volunteer.contributed.tokens += transcript.token_count
        return transcript.sign(self._node.identity, epoch, now_ms()).raw


def _cause_of(error: Exception) -> messages.Cause:
    if isinstance(error, LogitsNotFinite):
        return "logits"
    if isinstance(error, PromptTooLong):
        return "length"
    return "request" if isinstance(error, BadInput) else "volunteer"
