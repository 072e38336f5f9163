"""A simulated volunteer. It speaks the real work protocol, and makes tokens at a steady pace.

It knows when each choice will end, so it wakes only then, and to report a job's new tokens. Reports
are as rare as the dispatcher allows without taking a job for slow or stalled.
"""

import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from nacl.signing import SigningKey

from pulse_p2p.api.backend import Capacity, Piece, Start, Token
from pulse_p2p.api.requests import Generation
from pulse_p2p.protocols.records.addresses import peer_id_from_key
from pulse_p2p.rollouts.core.messages import Assign, Barred, Done, Made, Message, Ready, Recall
from pulse_p2p.rollouts.core.routing import STALL_S
from pulse_p2p.rollouts.core.transcript import framed, read_job
from pulse_p2p.sim.link import Clock

_TOKEN = Token(1, logprob=-1.0)


def weights_id(version: int) -> bytes:
    return version.to_bytes(32)


@dataclass(frozen=True)
class Machine:
    tokens_per_s: float  # for each choice
    slots: int
    load_s: float = 0.0  # from having a version until it serves that version
    first_token_s: float = 0.0
    cheats: bool = False  # every check of its replies fails


class World(Protocol):
    """What a volunteer needs of the simulated gateway."""

    env: Clock
    rng: random.Random
    head: int
    lengths: Callable[[Generation], Sequence[int]]

    def tell(self, volunteer: "SimVolunteer", message: Message, tokens: int = 0) -> None: ...


@dataclass(eq=False, slots=True)
class _Choice:
    number: int
    length: int
    begins_at: float = math.inf
    reported: int = 0


@dataclass(eq=False, slots=True)
class _Job:
    id: int
    asked: Generation
    began_at: float
    choices: list[_Choice] = field(default_factory=list)  # that have not ended
    version: int | None = None  # that its reply last named
    report_at: float = math.inf


class SimVolunteer:
    def __init__(self, world: World, machine: Machine) -> None:
        self.machine, self.version = machine, world.head
        self.key = SigningKey(world.rng.randbytes(32))
        self.id = peer_id_from_key(bytes(self.key.verify_key))
        self.jobs: dict[int, _Job] = {}
        self.used_slots, self.is_barred = 0, False
        self._world, self._clock = world, world.env
        self._waiting, self._arriving = deque[tuple[_Job, _Choice]](), bytearray()

    def serve(self, version: int) -> None:
        if version > self.version:
            self._report_all()
            self.version = version
        served = self.version, weights_id(self.version)
        self._world.tell(self, Ready(served, Capacity(self.machine.slots)))

    def stop(self) -> None:
        self._report_all()
        self.jobs.clear()

    def receive(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if isinstance(message, Assign):
                self._arriving += message.data
                if message.last:
                    self._begin(message.job, read_job(bytes(self._arriving)))
                    self._arriving.clear()
            elif isinstance(message, Recall):
                if job := self.jobs.pop(message.job, None):
                    self.used_slots -= sum(choice.begins_at < math.inf for choice in job.choices)
                    self._fill_slots()
                self.serve(self.version)
            elif isinstance(message, Barred):
                self.is_barred = message.reason is not None

    def _begin(self, number: int, asked: Generation) -> None:
        job = self.jobs[number] = _Job(number, asked, self._clock.now)
        job.choices = [_Choice(*each) for each in enumerate(self._world.lengths(asked))]
        self._waiting += ((job, choice) for choice in job.choices)
        self._fill_slots()

    def _fill_slots(self) -> None:
        while self._waiting and self.used_slots < self.machine.slots:
            job, choice = self._waiting.popleft()
            if job.id in self.jobs:
                self.used_slots += 1
                choice.begins_at = max(self._clock.now, job.began_at + self.machine.first_token_s)
                self._report_by(job, self._time_of(choice, 1))

    def _time_of(self, choice: _Choice, token: int) -> float:
        return choice.begins_at + token / self.machine.tokens_per_s

    def _report_by(self, job: _Job, time: float) -> None:
        def wake(_: object) -> None:
            if job.report_at == time and job.id in self.jobs:
                self._report(job)

        if time < job.report_at:
            job.report_at = time
            self._clock.call_at(time, wake)

    def _report_all(self) -> None:
        for job in list(self.jobs.values()):
            self._report(job)

    def _report(self, job: _Job) -> None:
        now, pieces, job.report_at = self._clock.now, [], math.inf
        for choice in job.choices:
            made = min((now - choice.begins_at) * self.machine.tokens_per_s + 1e-6, choice.length)
            if made >= choice.reported + 1:
                tokens, choice.reported = [_TOKEN] * (int(made) - choice.reported), int(made)
                has_ended = choice.reported == choice.length
                pieces.append(Piece(choice.number, "", tokens, "stop" if has_ended else None))
                self.used_slots -= has_ended
        job.choices = [choice for choice in job.choices if choice.reported < choice.length]
        if pieces:
            self._send(job, pieces)
        if job.choices:
            age_s = now - job.began_at
            due = now + min(max(age_s / 8, 1.5), STALL_S / 2 + age_s / 12)
            next_token_at = min(self._time_of(each, each.reported + 1) for each in job.choices)
            first_end_at = min(self._time_of(each, each.length) for each in job.choices)
            self._report_by(job, min(max(due, next_token_at), first_end_at))
        else:
            del self.jobs[job.id]
            self._world.tell(self, Done(job.id, b""))
        self._fill_slots()

    def _send(self, job: _Job, pieces: list[Piece]) -> None:
        data = framed(pieces)
        if job.version != self.version:
            job.version, prompts = self.version, job.asked.prompt_ids or []
            data = framed(Start(self.version, None, weights_id(self.version), prompts)) + data
        self._world.tell(self, Made(job.id, data), sum(len(piece.tokens) for piece in pieces))
