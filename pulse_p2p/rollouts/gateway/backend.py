"""Takes the API's requests, and carries out the dispatcher's actions on the node's loop."""

import logging
import random
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import assert_never

import trio

from pulse_p2p.api.backend import Event, Json
from pulse_p2p.api.requests import Chat, Generation, Question
from pulse_p2p.errors import PulseError, Unavailable
from pulse_p2p.node.roles import NodeContext
from pulse_p2p.rollouts.core import events
from pulse_p2p.rollouts.core.dispatcher import Dispatcher
from pulse_p2p.rollouts.core.policy import Policy
from pulse_p2p.rollouts.gateway.checking import Checker, Checking
from pulse_p2p.rollouts.gateway.sessions import Sessions
from pulse_p2p.rollouts.gateway.tally import Tally
from pulse_p2p.rollouts.gateway.versions import Versions

log = logging.getLogger(__name__)


@dataclass
class _Client:
    send: Callable[[Event], None]
    ended: trio.Event = field(default_factory=trio.Event)
    error: PulseError | None = None


class GatewayBackend:
    def __init__(
        self, node: NodeContext, policy: Policy, checker: Checker | None, tally: Tally
    ) -> None:
        self.versions, self.tally = Versions(node.home.path), tally
        self.dispatcher = Dispatcher(policy, random.SystemRandom(), tally.dropped, tally.proven)
        self.sessions = Sessions(node, self.dispatcher, self.handle, self.look_at_run)
        self.checking = checker and Checking(checker, self.versions, self.handle, policy.wait_s)
        self._node = node
        self._clients: dict[str, _Client] = {}

    def card(self) -> Json:
        self.look_at_run()
        return self.versions.card()

    async def ask(self, question: Question) -> Json:
        self.look_at_run()
        return await self.versions.answer(question)

    async def run(self, request: Generation, send: Callable[[Event], None]) -> None:
        self.look_at_run()  # so that the lag counts from a version published just now
        if self.versions.must_read_for(request):
            await self.versions.read_limits()
            request = await self.versions.tokenized(request)
            self.look_at_run()
        if self.checking and self.checking.trouble:
            raise Unavailable(self.checking.trouble)
        id_ = f"{'chatcmpl' if isinstance(request, Chat) else 'cmpl'}-{uuid.uuid4().hex}"
        self._clients[id_] = client = _Client(send)
        try:
            self.handle(events.Submitted(id_, request))
            await client.ended.wait()
        finally:
            del self._clients[id_]
            self.handle(events.Withdrawn(id_))
        if type(client.error) is Unavailable and self.obstacle:
            raise Unavailable(self.obstacle)
        if client.error:
            raise client.error

    @property
    def obstacle(self) -> str | None:
        """Why no volunteer can come, if that is so."""
        me = self._node.host.peer_id
        if self._node.directory.gateway == me:
            return None
        return self._node.home.ledger.ending or (
            f"the run has not named this gateway; its publisher must run `pulse-p2p delegate {me}`"
        )

    def look_at_run(self) -> None:
        if run := self.versions.news():
            self.handle(events.RunChanged(run))

    def handle(self, event: events.Event) -> None:
        for action in self.dispatcher.handle(event, trio.current_time()):
            match action:
                case events.Deliver():
                    for delivered in action.events:
                        self._clients[action.request].send(delivered)
                case events.Send():
                    self.sessions.send(action.volunteer, action.messages)
                case events.End():
                    self._clients[action.request].error = action.error
                    self._clients[action.request].ended.set()
                case events.Check():
                    assert self.checking
                    self.checking.add(action.job)
                case events.Credit() | events.Trust() | events.Drop() | events.Pardon():
                    self.tally.record(action, self.dispatcher.run)
                case _:
                    assert_never(action)
