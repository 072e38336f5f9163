"""The gateway's real dispatcher, driven by SimPy. The gateway's own CPU takes no time.

Three things make it cheap, and none changes what the dispatcher decides. One simulated token stands
for `grain` real ones. The message by which a busy volunteer shows that it is alive is not sent, but
repeated at the gateway. And a receipt is made from the gateway's copy of the reply.
"""

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, assert_never

import simpy

from pulse_p2p.api import backend
from pulse_p2p.api.requests import Completion, Generation
from pulse_p2p.errors import PulseError
from pulse_p2p.protocols.records.signed import Epoch
from pulse_p2p.rollouts.core import events
from pulse_p2p.rollouts.core.dispatcher import Dispatcher
from pulse_p2p.rollouts.core.job import Job
from pulse_p2p.rollouts.core.messages import Assign, Done, Message, Ready
from pulse_p2p.rollouts.core.policy import Policy, Run, Version
from pulse_p2p.rollouts.core.routing import SILENT_S
from pulse_p2p.rollouts.core.verdicts import RECORD_TOKENS, Verdict
from pulse_p2p.sim.link import Clock
from pulse_p2p.sim.volunteers import Machine, SimVolunteer, weights_id

Process = Generator[simpy.Event, object, None]

_RUN = bytes(32)
_EPOCH = Epoch(run=_RUN, epoch=0, time_ms=0, publishing_key=_RUN)
_TICK_S = 0.45 * SILENT_S  # with rarer ticks, the dispatcher would think that it had been stalled
_KEPT_VERSIONS = 1000


class Way:
    """Between a volunteer and the publisher's machine. This one has a fixed, short delay."""

    def to_gateway(self, tokens: int, now: float) -> float:
        """When a message that brings this many real tokens arrives."""
        return now + 0.01

    def from_gateway(self, tokens: int, now: float) -> float:
        return now + 0.01

    def has_at(self, version: int, now: float) -> float:
        """When the volunteer has a version that is published now."""
        return now


class Reply(NamedTuple):
    request: str
    events: list[backend.Event]
    error: PulseError | None


def any_lengths(request: Generation) -> list[int]:
    """From an eighth of `max_tokens` to all of them, unless `ignore_eos` is set."""
    rng, most = random.Random(request.seed), request.max_tokens or 1
    least = most if request.ignore_eos else max(most // 8, 1)
    return [rng.randint(least, most) for _ in range(request.n)]


class SimGateway:
    """A check takes `check_s`, after its turn at a checker that reads the prompt and the reply."""

    def __init__(
        self,
        policy: Policy,
        seed: int,
        *,
        grain: int = 1,
        lengths: Callable[[Generation], Sequence[int]] = any_lengths,
        prompt_tokens: int = 0,
        check_s: float = 0.5,
        checker_tokens_per_s: float = math.inf,
    ) -> None:
        self.env, self.rng, self.lengths = Clock(), random.Random(seed), lengths
        self.dispatcher = Dispatcher(policy, random.Random(seed))
        self.volunteers: dict[str, SimVolunteer] = {}
        self.head = -1
        self.on_credit: Callable[[events.Credit], None] = lambda credit: None
        self.read_tokens = 0  # real ones, that the checker has been given
        self._grain, self._prompt_tokens = grain, prompt_tokens
        self._check_s, self._checker_tokens_per_s = check_s, checker_tokens_per_s
        self._checker_free_at = 0.0
        self._checked_tokens = Counter[str]()
        self._ways: dict[str, Way] = {}
        self._signs_of_life: dict[str, events.Heard] = {}
        self._ends: dict[str, simpy.Event] = {}
        self._delivered = defaultdict[str, list[backend.Event]](list)
        self._names = map(str, itertools.count())
        self.publish()
        self.env.process(self._keep_time())

    def publish(self) -> int:
        self.head += 1
        kept = range(max(self.head - _KEPT_VERSIONS, 0), self.head + 1)
        self._handle(events.RunChanged(Run(_RUN, {v: Version(weights_id(v)) for v in kept})))
        for volunteer in self.volunteers.values():
            has_at = self._ways[volunteer.id].has_at(self.head, self.env.now)
            self._at(has_at + volunteer.machine.load_s, volunteer.serve, self.head)
        return self.head

    def join(self, machine: Machine, way: Way | None = None) -> SimVolunteer:
        volunteer = SimVolunteer(self, machine)
        self.volunteers[volunteer.id], self._ways[volunteer.id] = volunteer, way or Way()
        volunteer.serve(self.head)
        return volunteer

    def leave(self, volunteer: SimVolunteer, noticed_after_s: float) -> None:
        volunteer.stop()
        last_at = self._ways.pop(volunteer.id).to_gateway(0, self.env.now)
        del self.volunteers[volunteer.id]
        self._at(last_at + noticed_after_s, self._handle, events.Left(volunteer.id))

    def ask(self, **fields: Any) -> simpy.Event:
        """Takes a completion's fields. The event's value is the `Reply`."""
        self._ends[name := next(self._names)] = ended = self.env.event()
        self._handle(events.Submitted(name, Completion(prompt=[0], prompt_ids=[[0]], **fields)))
        return ended

    def tell(self, volunteer: SimVolunteer, message: Message, tokens: int = 0) -> None:
        if way := self._ways.get(volunteer.id):
            arrives_at = way.to_gateway(tokens * self._grain, self.env.now)
            self._at(arrives_at, self._hear, volunteer, message)

    def _at(self, time: float, call: Callable[..., None], *arguments: object) -> None:
        self.env.call_at(time, lambda _: call(*arguments))

    def _hear(self, volunteer: SimVolunteer, message: Message) -> None:
        if isinstance(message, Done) and (job := self.dispatcher.board.jobs.get(message.job)):
            message = Done(job.id, job.sign(volunteer.key, _EPOCH, 0).raw)
        self._handle(heard := events.Heard(volunteer.id, message))
        if isinstance(message, Ready):
            self._signs_of_life[volunteer.id] = heard

    def _keep_time(self) -> Process:
        for tick in itertools.count():
            for volunteer in self.volunteers.values() if tick % 2 else ():
                if volunteer.jobs:
                    self._handle(self._signs_of_life[volunteer.id])
            self._handle(events.Tick())
            yield self.env.timeout(_TICK_S)

    def _handle(self, event: events.Event) -> None:
        for action in self.dispatcher.handle(event, self.env.now):
            match action:
                case events.Send():
                    self._send(action)
                case events.Check():
                    self._check(action.job)
                case events.Deliver():
                    self._delivered[action.request] += action.events
                case events.End():
                    delivered = self._delivered.pop(name := action.request, [])
                    self._ends.pop(name).succeed(Reply(name, delivered, action.error))
                case events.Credit():
                    self.on_credit(action)
                case events.Trust() | events.Drop() | events.Pardon():
                    pass
                case _:
                    assert_never(action)

    def _send(self, action: events.Send) -> None:
        if volunteer := self.volunteers.get(action.volunteer):
            tokens = self._prompt_tokens * isinstance(action.messages[0], Assign)
            arrives_at = self._ways[volunteer.id].from_gateway(tokens, self.env.now)
            self._at(arrives_at, volunteer.receive, action.messages)

    def _check(self, job: Job) -> None:
        volunteer, tokens = self.volunteers.get(id_ := job.volunteer.id), job.token_count
        self._checked_tokens[id_] += tokens * self._grain
        verdict = Verdict(has_record=self._checked_tokens[id_] >= RECORD_TOKENS)
        if volunteer and volunteer.machine.cheats:
            verdict = Verdict("it cheats")
        self.read_tokens += (read := self._prompt_tokens + tokens * self._grain)
        begins_at = max(self._checker_free_at, self.env.now)
        self._checker_free_at = begins_at + read / self._checker_tokens_per_s
        checked = events.Checked(job.id, verdict)
        self._at(self._checker_free_at + self._check_s, self._handle, checked)
