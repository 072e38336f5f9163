"""The gateway's backend: it carries out the dispatcher's decisions, on the node's loop."""

import itertools
import logging
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import assert_never

import trio

from pulse_p2p.api.backend import Event, Json, Overloaded, Start
from pulse_p2p.api.requests import Generation, Question
from pulse_p2p.errors import BadInput, PulseError, Unavailable, describe, printable
from pulse_p2p.net.link import Channel, LinkClosed
from pulse_p2p.net.rate import Throttle
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.node.roles import NodeContext
from pulse_p2p.protocols.records.addresses import key_of_peer
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.protocols.trust.guestlist import why_no_work
from pulse_p2p.rollouts.core import events, messages
from pulse_p2p.rollouts.core.dispatcher import TICK_S, Dispatcher
from pulse_p2p.rollouts.core.policy import Policy
from pulse_p2p.rollouts.core.verdicts import Verdict
from pulse_p2p.rollouts.gateway.calls import Attempt, Call
from pulse_p2p.rollouts.gateway.evidence import Case, Evidence
from pulse_p2p.rollouts.gateway.tally import Tally
from pulse_p2p.rollouts.gateway.versions import Versions

log = logging.getLogger(__name__)

_NAMING_S = 10.0  # for the publisher to accept a newcomer's named invite
_SEND_S = 60.0  # a volunteer that reads nothing for this long has gone
_IDLE_BYTES_PER_S, _IDLE_BURST_BYTES = 32_000, 4 << 20  # of frames that do nothing for a reply
_FRAME_BYTES = 256  # what a frame costs, beside its size
_LONG_FRAME_BYTES = 1024
_REFUSALS: dict[int, type[PulseError]] = {400: BadInput, 429: Overloaded, 503: Unavailable}


Check = Callable[[str, Generation, Sequence[Event], Sequence[Manifest], bool], Verdict]
"""Takes the worker, the job as it was sent, the reply's events, the manifest of each `Start`, and
whether the worker's sampler is the seeded one. It blocks, and raises if it cannot tell."""


class _Session:
    def __init__(self) -> None:
        self.outbox, self.unsent = trio.open_memory_channel[Sequence[messages.Message]](math.inf)
        self.scope = trio.CancelScope()


class Relay:
    def __init__(
        self,
        node: NodeContext,
        policy: Policy,
        check: Check | None,
        nursery: trio.Nursery,
        *,
        named_only: bool = False,
    ) -> None:
        self.versions, self._evidence = Versions(node.home.path), Evidence(node.home.path)
        self.dispatcher = Dispatcher(policy, random.SystemRandom(), self._evidence.workers)
        self.counts, self.tally = Counter[str](), Tally(node.home.path)
        self._node, self._check, self._nursery = node, check, nursery
        self._wait_s = policy.wait_s
        self._named_only, self._guests = named_only, self.versions.home.guests
        self._numbers = itertools.count()
        self._calls: dict[int, Call] = {}
        self._attempts: dict[int, Attempt] = {}
        self._sessions: dict[str, _Session] = {}
        self._checker, self._writer = trio.CapacityLimiter(1), trio.CapacityLimiter(1)

    # Towards clients

    def card(self) -> Json:
        self._look_at_run()
        return self.versions.card()

    async def ask(self, question: Question) -> Json:
        self._look_at_run()
        return await self.versions.answer(question)

    async def run(self, job: Generation, send: Callable[[Event], None]) -> None:
        self._look_at_run()  # so that the lag counts from a version published just now
        if ending := self.versions.home.ledger.ending:
            raise Unavailable(ending)
        number, call = next(self._numbers), Call(job, send, needs_logprobs=bool(self._check))
        self._calls[number] = call
        try:
            self._handle(call.submitted(number))
            await call.ended.wait()
        finally:
            del self._calls[number]
            self._handle(events.Withdrawn(number))
        if call.error:
            raise call.error

    @property
    def obstacle(self) -> str | None:
        """Why no volunteer can come, if that is so."""
        me = self._node.host.peer_id
        if self._node.directory.gateway == me:
            return None
        return self._node.home.ledger.ending or (
            f"the run has not named this gateway; its publisher must run `pulse-p2p delegate {me}`"
        )

    # The dispatcher

    def tick(self) -> None:
        self._look_at_run()
        self._handle(events.Tick())

    def _look_at_run(self) -> None:
        if (weights_ids := self.versions.news()) is not None:
            self._handle(events.LineChanged(weights_ids))
        if self.versions.home.guests is not self._guests:
            self._guests = self.versions.home.guests
            for worker in list(filter(self._why_no_work, self._sessions)):
                self._part(worker)  # it is told why when it comes back

    def _why_no_work(self, worker: str) -> str | None:
        try:
            return why_no_work(self._guests, key_of_peer(worker), named_only=self._named_only)
        except BadInput as error:
            return describe(error)

    def _handle(self, event: events.Event) -> None:
        for action in self.dispatcher.handle(event, trio.current_time()):
            match action:
                case events.Start():
                    self._start(action)
                case events.Stop():
                    (attempt := self._attempts[action.job]).is_running = False
                    self._send(attempt.worker, [messages.Recall(action.job)])
                case events.Check():
                    self._nursery.start_soon(self._judge, action.job)
                case events.Release():
                    self._release(action)
                case events.Discard():
                    del self._attempts[action.job]
                case events.Refuse():
                    self.counts["refused"] += 1
                    reason = (action.status == 503 and self.obstacle) or action.reason
                    self._calls[action.request].end(_REFUSALS[action.status](reason))
                case events.Drop():
                    reason = action.reason[: messages.MAX_REASON_CHARS]
                    self._send(action.worker, [messages.Dropped(reason)])
                case _:
                    assert_never(action)

    def _start(self, start: events.Start) -> None:
        call = self._calls[start.request]
        attempt = Attempt(call, start.worker, start.min_version, is_held=start.is_held)
        self._attempts[start.job] = attempt
        self.counts["jobs"] += 1
        if len(data := attempt.transcript.data) > messages.MAX_JOB_BYTES:
            call.end(BadInput("the request is too large to send to a volunteer"))
        else:
            self._send(start.worker, messages.assignment(start.job, data, start.gather_ms))

    def _release(self, release: events.Release) -> None:
        attempt = self._attempts.pop(release.job)
        attempt.pass_on(is_checked=release.is_checked)
        tokens, is_whole = attempt.transcript.token_count, release.is_whole
        self.tally.count(attempt.worker, tokens, is_whole=is_whole, is_checked=release.is_checked)
        if release.is_whole:
            self.counts.update(replies=1, checked=release.is_checked)
            attempt.call.end()

    async def _judge(self, number: int) -> None:
        with trio.move_on_after(self._wait_s):  # the volunteer may have had the version before us
            while (attempt := self._attempts.get(number)) and self.versions.lack(attempt.manifests):
                await trio.sleep(TICK_S)
        async with self._checker:
            if not (self._check and (attempt := self._attempts.get(number))):
                return None
            reply = attempt.transcript.job, attempt.events, attempt.manifests, attempt.is_seeded
            try:
                verdict = await trio.to_thread.run_sync(self._check, attempt.worker, *reply)
            except Exception as error:  # such as for lack of memory, which is nobody's offence
                log.warning("a reply could not be checked: %s", describe(error))
                return self._handle(events.Unchecked(number, describe(error)))
        if verdict.fault:
            return self._drop(attempt.case(verdict.fault))
        if verdict.doubt:
            self.tally[attempt.worker].doubted += 1
            return self._handle(events.Unchecked(number, verdict.doubt, is_doubt=True))
        return self._handle(events.Passed(number, verdict.has_record))

    def _drop(self, case: Case) -> None:
        log.warning("dropped the volunteer %s: %s", case.worker, case.reason)
        self.tally[case.worker].state = "dropped"
        self._handle(events.Lied(case.worker, case.reason))
        self._nursery.start_soon(self._keep, case)

    async def _keep(self, case: Case) -> None:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self._evidence.keep, case, limiter=self._writer)

    # Towards volunteers

    async def attend(self, channel: Channel) -> None:
        """One volunteer's session. It ends any that the same volunteer had before."""
        worker, session = channel.peer, _Session()
        with trio.move_on_after(_NAMING_S):
            while self._why_no_work(worker):
                await trio.sleep(_NAMING_S / 100)
        if reason := self._why_no_work(worker):
            with trio.move_on_after(_SEND_S):
                await channel.send(messages.encode_message(messages.Dropped(reason)))
            return
        self._part(worker)
        self._sessions[worker] = session
        self._node.keep_link(worker, True)
        try:
            with session.scope, suppress(trio.TooSlowError):
                async with background_tasks() as nursery:
                    nursery.start_soon(self._listen, channel)
                    await self._deliver(channel, session)
        finally:
            if self._sessions.get(worker) is session:
                self._part(worker)

    def _part(self, worker: str) -> None:
        if session := self._sessions.pop(worker, None):
            session.scope.cancel()
            self._node.keep_link(worker, False)
            self._handle(events.Left(worker))

    def _send(self, worker: str, outgoing: Sequence[messages.Message]) -> None:
        if session := self._sessions.get(worker):
            session.outbox.send_nowait(outgoing)

    async def _deliver(self, channel: Channel, session: _Session) -> None:
        async for outgoing in session.unsent:
            frames = list(map(messages.encode_message, outgoing))
            with trio.fail_after(_SEND_S):
                await channel.send(*frames)
            if isinstance(outgoing[0], messages.Dropped):
                return

    async def _listen(self, channel: Channel) -> None:
        worker, idle = channel.peer, Throttle(_IDLE_BYTES_PER_S, _IDLE_BURST_BYTES)
        while True:
            frame, attempt = await channel.receive(), None
            tokens = self.counts["tokens"]
            try:
                message = messages.decode_message(frame)
                if isinstance(message, messages.Ready):
                    self._look_at_run()
                    self._handle(events.Offered(worker, message.served, message.slots))
                elif isinstance(message, messages.Made | messages.Done | messages.Declined):
                    named = self._attempts.get(message.job)
                    if named and named.is_running and named.worker == worker:
                        self._heard(attempt := named, message)
            except PulseError as error:
                if not isinstance(error, BadInput):  # it is of a later release
                    raise LinkClosed(describe(error)) from None
                reason = describe(error)
                self._drop(
                    attempt.case(reason) if attempt else Case(1, worker, reason, time.time())
                )
                return
            # A reply's size has its own limit. Its prompts and their scores bring no token.
            is_reply = attempt and (attempt.receipt or len(frame) >= _LONG_FRAME_BYTES)
            if tokens == self.counts["tokens"] and not is_reply:
                await idle.spend(len(frame) + _FRAME_BYTES)

    def _heard(
        self, attempt: Attempt, message: messages.Made | messages.Done | messages.Declined
    ) -> None:
        number, transcript = message.job, attempt.transcript
        if isinstance(message, messages.Declined):
            attempt.is_running = False
            return self._handle(events.GaveUp(number, printable(message.reason), message.is_bad))
        if isinstance(message, messages.Done):
            attempt.is_running, attempt.receipt = False, message.receipt
            transcript.check_receipt(message.receipt, self.versions.home.run, attempt.worker)
            return self._handle(events.Finished(number))
        count, open_count = transcript.token_count, transcript.open_count
        attempt.received += message.data
        for event in transcript.read(message.data):
            if not isinstance(event, Start):
                attempt.events.append(event)
            elif not self._begin(number, attempt, event):
                return None
        self.counts["tokens"] += (tokens := transcript.token_count - count)
        self._handle(events.Progressed(number, tokens, open_count - transcript.open_count))
        return None if attempt.is_held else attempt.pass_on()

    def _begin(self, number: int, attempt: Attempt, start: Start) -> bool:
        """Returns whether the job goes on."""
        self._look_at_run()
        guests, served = self._guests, (start.version, start.weights_id)
        is_named = guests is not None and key_of_peer(attempt.worker) in guests.named
        self._handle(events.Began(number, served, not attempt.is_seeded, is_named))
        if attempt.is_running:
            attempt.begin(start, manifest := self.versions.home.ledger.line[start.version])
            attempt.transcript.hold_to(self.versions.limits(manifest))
        return attempt.is_running
