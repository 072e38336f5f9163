"""Requests, the queue that they wait in, and when a job has taken too long."""

import math
from collections import OrderedDict
from dataclasses import dataclass

from pulse_p2p.rollouts.core.events import Served, Submitted
from pulse_p2p.rollouts.core.roster import Volunteer

SILENT_S = 4.0  # without a word from a volunteer, which speaks every second while it has jobs
STALL_S = 10.0  # without a token; three times this for the first, as the prompt must be read
LONE_STALL_S = 120.0  # when there is no other volunteer to turn to
SLOW_AFTER_S = 4.0  # no job is moved sooner
SLOW_FACTOR = 3.0  # it moves if an idle volunteer would finish this many times sooner


@dataclass(eq=False, slots=True)
class Request:
    asked: Submitted
    queued_at: float
    hopeful_at: float  # when a suitable volunteer was last seen, however busy
    job: "Job | None" = None
    failures: int = 0
    refusal: tuple[Volunteer, str] | None = None  # who called it bad, and why

    @property
    def patience(self) -> int:
        """Grows with each move, so that a hard request does finish somewhere."""
        return 1 + self.failures


@dataclass(eq=False, slots=True)
class Job:
    id: int
    request: Request
    volunteer: Volunteer
    versions: range
    is_checked: bool
    began_at: float
    heard_at: float
    slots: int  # that it still uses
    served: Served | None = None  # what its latest tokens come from
    tokens: int = 0
    is_running: bool = True
    failure: str | None = None  # why it ended early, while its tokens wait for a check

    def pace(self, now: float) -> float:
        """The tokens a second of each of its sequences so far, counting at least one."""
        return max(self.tokens / self.request.asked.sequences, 1.0) / max(now - self.began_at, 1e-3)

    def is_unanswered(self, now: float) -> bool:
        return now - self.volunteer.heard_at >= self.request.patience * SILENT_S

    def has_stalled(self, now: float) -> bool:
        return now - self.heard_at >= self.request.patience * STALL_S * (1 if self.tokens else 3)

    def is_outpaced_by(self, rival: Volunteer, now: float) -> bool:
        """A stream would carry on at the rival. Any other request would start again."""
        asked = self.request.asked
        if now - self.began_at < SLOW_AFTER_S**self.request.patience:
            return False
        made = self.tokens / asked.sequences
        left = min(asked.max_tokens or math.inf, 2 * made + 1) - made  # we guess it is half done
        rivals_s = (left if asked.is_streamed else made + left) / rival.promise(asked.sequences)
        return left / self.pace(now) > SLOW_FACTOR * max(rivals_s, 1 / SLOW_FACTOR)


class Backlog:
    """Requests without a job. Those that need the same versions share a queue.

    A request that waits for a new version therefore holds up none that could run now.
    """

    def __init__(self) -> None:
        self.retries: dict[int, Request] = {}  # these go first
        self._queues: dict[tuple[int | None, int | None], OrderedDict[int, Request]] = {}

    @property
    def queues(self) -> list[OrderedDict[int, Request]]:
        return list(self._queues.values())

    def add(self, request: Request) -> None:
        asked = request.asked
        queue = self._queues.setdefault((asked.min_version, asked.version), OrderedDict())
        queue[asked.request] = request

    def remove(self, request: Request) -> None:
        asked, need = request.asked, (request.asked.min_version, request.asked.version)
        self.retries.pop(asked.request, None)
        if (queue := self._queues.get(need)) and queue.pop(asked.request, None) and not queue:
            del self._queues[need]
