"""The gateway's connections to volunteers. Each volunteer opens one, and frames go both ways."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import trio

from pulse_p2p.errors import BadInput
from pulse_p2p.net.link import Channel
from pulse_p2p.net.rate import Throttle
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.node.roles import NodeContext
from pulse_p2p.protocols.records.addresses import key_of_peer
from pulse_p2p.rollouts.core import events, messages
from pulse_p2p.rollouts.core.dispatcher import Dispatcher

_SEND_S = 60.0  # a volunteer that reads nothing for this long has gone
_IDLE_BYTES_PER_S, _IDLE_BURST_BYTES = 32_000, 4 << 20  # of frames that do nothing for a reply
_FRAME_BYTES = 256  # what a frame costs, beside its size
_LONG_FRAME_BYTES = 1024


def _is_node(peer: str) -> bool:
    """libp2p has other kinds of key too, which cannot sign a receipt."""
    with suppress(BadInput):
        return bool(key_of_peer(peer))
    return False


class _Session:
    def __init__(self) -> None:
        self.outbox, self.unsent = trio.open_memory_channel[Sequence[messages.Message]](math.inf)
        self.scope = trio.CancelScope()


class Sessions:
    def __init__(
        self,
        node: NodeContext,
        dispatcher: Dispatcher,
        handle: Callable[[events.Event], None],
        look_at_run: Callable[[], None],
    ) -> None:
        self._node, self._dispatcher = node, dispatcher
        self._handle, self._look_at_run = handle, look_at_run
        self._sessions: dict[str, _Session] = {}

    async def attend(self, channel: Channel) -> None:
        """One volunteer's session. It ends any that the same volunteer had before."""
        if not _is_node(channel.peer):
            return
        self._part(channel.peer)
        self._sessions[channel.peer] = session = _Session()
        try:
            with session.scope, suppress(trio.TooSlowError):
                async with background_tasks() as nursery:
                    nursery.start_soon(self._listen, channel)
                    async for outgoing in session.unsent:
                        with trio.fail_after(_SEND_S):
                            await channel.send(*map(messages.encode_message, outgoing))
        finally:
            if self._sessions.get(channel.peer) is session:
                self._part(channel.peer)

    def send(self, volunteer: str, outgoing: Sequence[messages.Message]) -> None:
        """Only a link that carries work is kept when the node has too many."""
        if session := self._sessions.get(volunteer):
            session.outbox.send_nowait(outgoing)
            if isinstance(outgoing[0], messages.Barred):
                self._node.keep_link(volunteer, not outgoing[0].reason)

    def _part(self, volunteer: str) -> None:
        if session := self._sessions.pop(volunteer, None):
            session.scope.cancel()
            self._node.keep_link(volunteer, False)
            self._handle(events.Left(volunteer))

    async def _listen(self, channel: Channel) -> None:
        volunteer, idle = channel.peer, Throttle(_IDLE_BYTES_PER_S, _IDLE_BURST_BYTES)
        counts, jobs = self._dispatcher.counts, self._dispatcher.board.jobs
        self._node.keep_link(volunteer, True)
        while True:
            frame, tokens = await channel.receive(), counts["tokens"]
            await trio.lowlevel.checkpoint_if_cancelled()  # a new session has replaced this one
            try:
                message: messages.Message | BadInput = messages.decode_message(frame)
            except BadInput as error:
                message = error
            is_reply = False
            if isinstance(message, messages.Ready):
                self._look_at_run()
            elif isinstance(message, messages.Made | messages.Done):
                # A reply's size has its own limit. Its prompts and their scores bring no token.
                job, is_long = jobs.get(message.job), len(frame) >= _LONG_FRAME_BYTES
                if job and job.is_running and job.volunteer.id == volunteer:
                    is_reply = is_long or isinstance(message, messages.Done)
                    if not job.start:
                        self._look_at_run()
            self._handle(events.Heard(volunteer, message))
            if tokens == counts["tokens"] and not is_reply:
                await idle.spend(len(frame) + _FRAME_BYTES)
