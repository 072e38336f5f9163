"""A simulated volunteer. It speaks the real work protocol, and makes tokens at a steady pace."""

import random
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass

import simpy
from nacl.signing import SigningKey

from pulse_p2p.api.backend import Capacity, Piece, Start, Token
from pulse_p2p.protocols.records.addresses import peer_id_from_key
from pulse_p2p.protocols.records.signed import Epoch
from pulse_p2p.rollouts.core.messages import Assign, Barred, Done, Made, Message, Ready, Recall
from pulse_p2p.rollouts.core.transcript import Limits, Transcript, read_job

Process = Generator[simpy.Event, object, None]

RUN = bytes(32)
_EPOCH = Epoch(run=RUN, epoch=0, time_ms=0, publishing_key=RUN)
_REPORT_S = 2.0  # coarser than a real volunteer's reports, which changes no decision
_TOKEN = [Token(1, logprob=-1.0)]


def weights_id(version: int) -> bytes:
    return version.to_bytes(32)


@dataclass(frozen=True)
class Machine:
    tokens_per_s: float  # for each choice
    slots: int
    load_s: float = 0.0  # from a version's publication until it serves that version
    delay_s: float = 0.01  # one way, to the gateway
    first_token_s: float = 0.0
    cheats: bool = False  # every check of its replies fails


@dataclass(eq=False)
class SimJob:
    id: int
    transcript: Transcript
    begins_at: float
    version: int | None = None  # that its reply last named
    busy_s: float = 0.0  # of slots, within the measured time


@dataclass(eq=False)
class _Row:
    job: SimJob
    choice: int
    left: int


class SimVolunteer:
    """A choice has from an eighth of `max_tokens` to all of them, unless `ignore_eos` is set."""

    def __init__(
        self,
        env: simpy.Environment,
        machine: Machine,
        version: int,
        rng: random.Random,
        tell: Callable[["SimVolunteer", Message], None],
    ) -> None:
        self.machine, self.version = machine, version
        self._key = SigningKey(rng.randbytes(32))
        self.id = peer_id_from_key(bytes(self._key.verify_key))
        self.jobs: dict[int, SimJob] = {}
        self.is_online, self.is_barred = True, False
        self.on_busy: Callable[[SimJob, float], None] = lambda job, duration_s: None
        self._env, self._tell = env, tell
        self._rows, self._arriving = deque[_Row](), bytearray()
        self._is_working = False
        self.serve(version)

    def serve(self, version: int) -> None:
        self.version = max(self.version, version)
        self._send(Ready((self.version, weights_id(self.version)), Capacity(self.machine.slots)))

    def receive(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if isinstance(message, Assign):
                self._arriving += message.data
                if message.last:
                    self._begin(message.job, bytes(self._arriving))
                    self._arriving.clear()
            elif isinstance(message, Recall):
                self.jobs.pop(message.job, None)
                self._rows = deque(row for row in self._rows if row.job.id != message.job)
                self.serve(self.version)
            elif isinstance(message, Barred):
                self.is_barred = message.reason is not None

    def _begin(self, number: int, data: bytes) -> None:
        asked = read_job(data)
        begins_at = self._env.now + self.machine.first_token_s
        job = self.jobs[number] = SimJob(number, Transcript(asked, data, Limits()), begins_at)
        rng, most = random.Random(asked.seed), asked.max_tokens or 1
        for choice in range(asked.n):
            length = most if asked.ignore_eos else rng.randint(max(most // 8, 1), most)
            self._rows.append(_Row(job, choice, length))
        if not self._is_working:
            self._is_working = True
            self._env.process(self._work())

    def _work(self) -> Process:
        reports = int(1 / self.machine.tokens_per_s // _REPORT_S) + 1  # in the time of one token
        step_s = 1 / self.machine.tokens_per_s
        while self._rows and self.is_online:
            rows = [row for row, _ in zip(self._rows, range(self.machine.slots), strict=False)]
            began_at = self._env.now
            for _ in range(reports):
                yield self._env.timeout(step_s / reports)
                self.serve(self.version)
            made: dict[SimJob, list[Piece]] = {}
            for row in rows:
                if row.job.id in self.jobs:
                    self.on_busy(row.job, step_s)
                    if row.job.begins_at <= began_at:
                        row.left -= 1
                        piece = Piece(row.choice, "", _TOKEN, None if row.left else "stop")
                        made.setdefault(row.job, []).append(piece)
            self._rows = deque(row for row in self._rows if row.left)
            for job, pieces in made.items():
                self._report(job, pieces)
        self._is_working = False

    def _report(self, job: SimJob, pieces: list[Piece]) -> None:
        transcript, data = job.transcript, b""
        if job.version != self.version:
            job.version, prompts = self.version, transcript.asked.prompt_ids or []
            data = transcript.write(Start(self.version, None, weights_id(self.version), prompts))
        self._send(Made(job.id, data + transcript.write(pieces)))
        if not transcript.open:
            self._send(Done(job.id, transcript.sign(self._key, _EPOCH, 0).raw))
            del self.jobs[job.id]

    def _send(self, message: Message) -> None:
        if self.is_online:
            self._tell(self, message)
