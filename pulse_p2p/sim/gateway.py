"""The gateway's real dispatcher, driven by SimPy. The CPUs of gateway and checker take no time."""

import itertools
import random
from collections import Counter
from collections.abc import Callable
from typing import Any, assert_never

import simpy

from pulse_p2p.api.requests import Completion
from pulse_p2p.rollouts.core import events
from pulse_p2p.rollouts.core.dispatcher import TICK_S, Dispatcher
from pulse_p2p.rollouts.core.job import Job
from pulse_p2p.rollouts.core.messages import Message
from pulse_p2p.rollouts.core.policy import Policy, Run, Version
from pulse_p2p.rollouts.core.verdicts import RECORD_TOKENS, Verdict
from pulse_p2p.sim.volunteers import RUN, Machine, Process, SimVolunteer, weights_id


class SimGateway:
    """One simulated token stands for `grain` real ones, which makes long replies cheap."""

    def __init__(self, policy: Policy, seed: int, *, check_s: float = 0.5, grain: int = 1) -> None:
        self.env, self.rng = simpy.Environment(), random.Random(seed)
        self.dispatcher = Dispatcher(policy, random.Random(seed))
        self.volunteers: dict[str, SimVolunteer] = {}
        self.head = -1
        self.on_credit: Callable[[events.Credit], None] = lambda credit: None
        self._check_s, self._grain = check_s, grain
        self._checked_tokens = Counter[str]()
        self._ends: dict[str, simpy.Event] = {}
        self._names = map(str, itertools.count())
        self.publish()
        self.env.process(self._keep_time())

    def publish(self) -> int:
        self.head += 1
        line = {version: Version(weights_id(version)) for version in range(self.head + 1)}
        self._handle(events.RunChanged(Run(RUN, line)))
        for volunteer in self.volunteers.values():
            self._after(volunteer.machine.load_s, volunteer.serve, self.head)
        return self.head

    def join(self, machine: Machine) -> SimVolunteer:
        volunteer = SimVolunteer(self.env, machine, self.head, self.rng, self._tell)
        self.volunteers[volunteer.id] = volunteer
        return volunteer

    def leave(self, volunteer: SimVolunteer, noticed_after_s: float) -> None:
        volunteer.is_online = False
        del self.volunteers[volunteer.id]
        self._after(noticed_after_s, self._handle, events.Left(volunteer.id))

    def ask(self, **fields: Any) -> simpy.Event:
        """Takes a completion's fields. The event's value is the request's `End`."""
        self._ends[name := next(self._names)] = ended = self.env.event()
        self._handle(events.Submitted(name, Completion(prompt=[0], prompt_ids=[[0]], **fields)))
        return ended

    def _after(self, delay_s: float, call: Callable[..., None], *arguments: object) -> None:
        self.env.timeout(delay_s).callbacks.append(lambda _: call(*arguments))

    def _tell(self, volunteer: SimVolunteer, message: Message) -> None:
        self._after(volunteer.machine.delay_s, self._handle, events.Heard(volunteer.id, message))

    def _keep_time(self) -> Process:
        while True:
            self._handle(events.Tick())
            yield self.env.timeout(TICK_S)

    def _handle(self, event: events.Event) -> None:
        for action in self.dispatcher.handle(event, self.env.now):
            match action:
                case events.Send():
                    if volunteer := self.volunteers.get(action.volunteer):
                        self._after(volunteer.machine.delay_s, volunteer.receive, action.messages)
                case events.Check():
                    self._check(action.job)
                case events.End():
                    self._ends.pop(action.request).succeed(action)
                case events.Credit():
                    self.on_credit(action)
                case events.Deliver() | events.Trust() | events.Drop() | events.Pardon():
                    pass
                case _:
                    assert_never(action)

    def _check(self, job: Job) -> None:
        volunteer = self.volunteers.get(id_ := job.volunteer.id)
        self._checked_tokens[id_] += job.token_count * self._grain
        verdict = Verdict(has_record=self._checked_tokens[id_] >= RECORD_TOKENS)
        if volunteer and volunteer.machine.cheats:
            verdict = Verdict("it cheats")
        self._after(self._check_s, self._handle, events.Checked(job.id, verdict))
