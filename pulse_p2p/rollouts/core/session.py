"""A volunteer's side of one session with the gateway: which jobs to take, and when to send.

A job's first and last tokens go at once. Others are gathered for a moment, so that a frame carries
many. While weights are moving, work gets a small share of the link. The volunteer then paces its
replies, and offers no slots while they pile up or while its jobs have used more than their share.
"""

import math
from typing import assert_never

from msgspec import Struct
from msgspec.structs import replace

from pulse_p2p.api.backend import Capacity
from pulse_p2p.errors import BadInput
from pulse_p2p.rollouts.core import messages
from pulse_p2p.rollouts.core.messages import Assign, Declined, Done, Made, Ready, Recall, Served
from pulse_p2p.rollouts.core.share import IDLE, Load, Share

SPEAK_EVERY_S = 1.0  # while it has jobs, so that the gateway can tell slow from gone
_AHEAD_S = 0.25  # how far jobs may run ahead of their share, so that small ones never pause us
_CHOKED_BYTES = 256 << 10
_MAX_UNSENT_BYTES = 64 << 20


class Conditions(Struct, frozen=True):
    """How the node stands."""

    served: Served | None
    capacity: Capacity
    up: Load = IDLE
    down: Load = IDLE
    budget_is_spent: bool = False
    is_paused: bool = False

    def refusal(self, job: int) -> Declined | None:
        """How it gives a job back, for as long as it may do no work."""
        if self.is_paused:
            return Declined(job, "its owner has paused it", "pause")
        return Declined(job, "its monthly data is spent") if self.budget_is_spent else None


class Sent(Struct, frozen=True):
    """The last `Send` has left, so there may be another."""


class Tick(Struct, frozen=True):
    pass


class Run(Struct, frozen=True):
    job: int
    data: bytes


class Stop(Struct, frozen=True):
    job: int


class Send(Struct, frozen=True):
    messages: list[messages.Message]


Event = Assign | Recall | Made | Done | Declined | Conditions | Sent | Tick
"""`Assign` and `Recall` come from the gateway; `Made`, `Done` and `Declined` from our own jobs."""
Action = Run | Stop | Send


class Session:
    def __init__(self) -> None:
        self._conditions = Conditions(None, Capacity(0))
        self._said: Ready | None = None
        self._arriving = bytearray()
        self._running: set[int] = set()
        self._unheard: set[int] = set()  # running, with nothing sent yet
        self._due: dict[int, None] = {}  # jobs whose unsent bytes may go now, in turn
        self._unsent: dict[int, bytearray] = {}
        self._unsent_bytes = 0
        self._endings: dict[int, Done | Declined] = {}
        self._is_sending = False
        self._gather_s = 0.0
        self._up, self._down = Share(), Share()
        self._gather_until = self._speak_at = -math.inf

    @property
    def running_count(self) -> int:
        return len(self._running)

    @property
    def _has_jobs(self) -> bool:
        """A large job may take many seconds to arrive, and the gateway counts them."""
        return bool(self._running or self._arriving)

    @property
    def deadline(self) -> float:
        """When the next `Tick` is due."""
        if self._is_sending:
            return math.inf
        return min(self._replies_at(), self._speak_at if self._has_jobs else math.inf)

    def handle(self, event: Event, now: float) -> list[Action]:
        """Raises `BadInput` if the gateway breaks the protocol."""
        actions: list[Action] = []
        match event:
            case Made():
                if event.job in self._running:
                    self._unsent.setdefault(event.job, bytearray()).extend(event.data)
                    self._unsent_bytes += len(event.data)
                    if event.job in self._unheard:
                        self._unheard.remove(event.job)
                        self._due[event.job] = None
                    if self._unsent_bytes > _MAX_UNSENT_BYTES:
                        too_slow = Declined(event.job, "its uplink is too slow for its replies")
                        actions += self._stop(event.job, too_slow)
            case Done() | Declined():
                if event.job in self._running:
                    self._running.remove(event.job)
                    self._unheard.discard(event.job)
                    self._endings[event.job] = event
                    if event.job in self._unsent:
                        self._due[event.job] = None
            case Assign():
                if not self._has_jobs:
                    self._speak_at = now + SPEAK_EVERY_S
                self._down.spend(len(event.data), now)
                actions += self._assigned(event)
            case Recall():
                self._said = None  # the gateway may have taken us for gone
                actions += self._stop(event.job)
            case Conditions():
                self._conditions = event
                self._up.observe(event.up, now)
                self._down.observe(event.down, now)
                for refusal in list(filter(None, map(event.refusal, self._running))):
                    actions += self._stop(refusal.job, refusal)
            case Sent():
                self._is_sending = False
            case Tick():
                pass
            case _:
                assert_never(event)
        if not self._is_sending and (outgoing := self._outgoing(now)):
            self._is_sending, self._speak_at = True, now + SPEAK_EVERY_S
            actions.append(Send(outgoing))
        return actions

    def _assigned(self, part: Assign) -> list[Action]:
        self._arriving += part.data
        if len(self._arriving) > messages.MAX_JOB_BYTES:
            raise BadInput("the gateway sent a job that is too large")
        if part.job in self._running or len(self._endings) > 2 * messages.MAX_SLOTS:
            raise BadInput("the gateway sent a job out of turn")
        if not part.last:
            return []
        data, self._arriving = bytes(self._arriving), bytearray()
        self._gather_s = part.gather_ms / 1000
        refusal = self._conditions.refusal(part.job)
        if refusal or len(self._running) >= self._conditions.capacity.slots:
            self._endings[part.job] = refusal or Declined(part.job, "it has no free slot")
            return []
        self._running.add(part.job)
        self._unheard.add(part.job)
        return [Run(part.job, data)]

    def _stop(self, job: int, refusal: Declined | None = None) -> list[Action]:
        self._unsent_bytes -= len(self._unsent.pop(job, b""))
        self._endings.pop(job, None)
        self._due.pop(job, None)
        if refusal:
            self._endings[job] = refusal
        if job not in self._running:
            return []
        self._running.remove(job)
        self._unheard.discard(job)
        return [Stop(job)]

    def _replies_at(self) -> float:
        if self._due or self._endings:
            return self._up.free_at
        return max(self._up.free_at, self._gather_until) if self._unsent else math.inf

    def _outgoing(self, now: float) -> list[messages.Message]:
        outgoing = self._take_replies(now) if now >= self._replies_at() else []
        is_choked = self._unsent_bytes >= _CHOKED_BYTES or now < self._down.free_at - _AHEAD_S
        has_room = not (is_choked or self._conditions.budget_is_spent or self._conditions.is_paused)
        capacity = self._conditions.capacity
        slots = min(capacity.slots, messages.MAX_SLOTS) if has_room else 0
        ready = Ready(self._conditions.served, replace(capacity, slots=slots))
        if ready != self._said or (self._has_jobs and now >= self._speak_at):
            self._said = ready
            outgoing.insert(0, ready)
        return outgoing

    def _take_replies(self, now: float) -> list[messages.Message]:
        """One part's worth, as a send cannot be called back. Jobs take turns, so none stalls."""
        if now >= self._gather_until:
            self._due |= dict.fromkeys(self._unsent)
            self._gather_until = now + self._gather_s
        taken: list[messages.Message] = []
        room = messages.PART_BYTES
        while self._due and room:
            del self._due[job := next(iter(self._due))]
            taken.append(Made(job, data := bytes(self._unsent[job][:room])))
            del self._unsent[job][:room]
            room -= len(data)
            if self._unsent[job]:
                self._due[job] = None
            else:
                del self._unsent[job]
        taken += [self._endings.pop(job) for job in list(self._endings) if job not in self._unsent]
        self._unsent_bytes -= messages.PART_BYTES - room
        self._up.spend(messages.PART_BYTES - room, now)
        return taken
