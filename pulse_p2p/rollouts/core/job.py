"""One volunteer's attempt at a request: its transcript, its pace, and what the client has of it."""

import base64
import math
from collections.abc import Iterator

import msgspec

from pulse_p2p.api.backend import Event, Json, Piece, Start
from pulse_p2p.rollouts.core.policy import Run, Version
from pulse_p2p.rollouts.core.request import Request
from pulse_p2p.rollouts.core.roster import Volunteer
from pulse_p2p.rollouts.core.transcript import Limits, Transcript, split_events

_LEAST_PERIOD_S = 2.0  # a volunteer sends its tokens at least once a second
_PERIOD_SHARE = 0.25  # of the job's time so far


class Job(Transcript):
    def __init__(
        self, id_: int, request: Request, volunteer: Volunteer, run: Run, now: float
    ) -> None:
        self.id, self.request, self.volunteer = id_, request, volunteer
        self.versions = request.versions(run)
        asked = request.rest(self.versions.start)
        super().__init__(asked, msgspec.json.encode(asked), run.limits(volunteer.version))
        self.slots = len(self.open)  # that it still uses
        self.unread_tokens = request.prompt_tokens
        self.is_running = True
        self.receipt: bytes | None = None
        self.failure: str | None = None  # why a stream broke off, while its tokens await a check

        self.is_due_check = False  # decided at the start, so that a stream can be held back
        self.needs_check = False  # decided once it has stopped
        self.is_being_checked = False
        self.failed_checks = 0
        self.retry_check_at = -math.inf

        self.began_at = self.heard_at = now
        self._steps = 0.0  # tokens for each choice that was running
        self.recent_pace: float | None = None  # like `pace`, over the last whole period
        self._period: tuple[float, float] | None = None  # when it began, and the steps until then

        self.named: dict[int, bytes] = {}  # the weights id of each version that the reply names
        self._known: dict[int, Version] = {}  # those of them that were seen on the run's line
        self.delivered_tokens = 0
        self._undelivered: list[Event] = []  # kept only for a stream that flows
        self._next_start: Start | None = None  # that of the pieces that come next
        self._is_announced = False
        self.follow(run)

    @property
    def flows(self) -> bool:
        """Whether the client gets its tokens as they come."""
        return self.request.is_streamed and not self.is_due_check

    @property
    def is_confirmed(self) -> bool:
        """A gateway on another machine may hear of a version after a volunteer has loaded it."""
        return len(self._known) == len(self.named)

    def hear(self, data: bytes, now: float) -> bool:
        """Read more of the reply. Returns whether it has a `Start`."""
        before, choices, has_start = self.token_count, set[int](), False
        for event in (events := self.read(data)):
            if isinstance(event, Start):
                has_start = True
                if self.named.setdefault(event.version, event.weights_id) != event.weights_id:
                    self.named[event.version] = b""  # they cannot both be the run's
            else:
                choices.update(piece.choice for piece in event)
        if self.flows:
            self._undelivered += events
        if self.token_count > before:
            self.heard_at = now
            self._steps += (self.token_count - before) / len(choices)
            self._period = self._period or (now, self._steps)
        return has_start

    def follow(self, run: Run) -> str | None:
        """Look up the versions that the reply names. Returns why it cannot count, if so."""
        if self.asked.version is None and self.limits != run.limits():
            self.limits = Limits()  # the volunteer may go on with a model of another size
        for version, weights_id in self.named.items():
            if version not in self.versions or version > run.head + 1:
                return f"{self.volunteer.id} answered from another version"
            if run.has((version, weights_id)):
                self._known[version] = run.line[version]
            elif version in self._known and version >= run.oldest:
                return f"version {version} was revoked"
            elif version not in self._known and version <= run.head:
                return f"{self.volunteer.id} answered from another version"
        return None

    def pace(self, now: float) -> float:
        """The tokens a second of each running choice so far, counting at least one."""
        return max(self._steps, 1.0) / max(now - self.began_at, 1e-3)

    def measure(self, now: float) -> None:
        """Periods grow with the job, so that a short pause does not cost minutes of work."""
        if self._period:
            since, steps = self._period
            if now - since >= max(_LEAST_PERIOD_S, _PERIOD_SHARE * (since - self.began_at)):
                self.recent_pace = max(self._steps - steps, 1.0) / (now - since)
                self._period = now, self._steps

    def events(self) -> list[Event]:
        """All that the transcript has accepted. Another thread may call this once the job stops."""
        return [event for event, _ in split_events(self.received)]

    def deliver(self, *, is_checked: bool = False, is_whole: bool = False) -> list[Event]:
        """What the client does not have yet. The reply's end is kept back until it `is_whole`."""
        events = self._undelivered if self.flows else self.events()
        count = len(events) - (not self.open and not is_whole)
        ready, self._undelivered = events[:count], events[count:]
        fields: Json = {"id": self.request.id, "worker": self.volunteer.id, "checked": is_checked}
        if self.is_engine:
            fields["engine"] = True
        if not (is_whole and self.receipt):
            return list(self._announced(ready, fields))
        signed = fields | {"receipt": base64.b64encode(self.receipt).decode()}
        unsigned = len(ready) - 1 if self.request.is_streamed else 0
        delivery = list(self._announced(ready[:unsigned], fields))
        self._is_announced = False
        return delivery + list(self._announced(ready[unsigned:], signed))

    def _announced(self, events: list[Event], fields: Json) -> Iterator[Event]:
        """Pieces go in as few lists as they can, since each list is one write to the client.

        Of a volunteer's `Start`, the client gets only the prompts and a version that the run has.
        """
        pieces: list[Piece] = []
        for event in (*events, None):
            if isinstance(event, list):
                pieces += event
                continue
            if pieces and (start := self._next_start):
                if not self._is_announced:
                    known = self._known[start.version]
                    yield Start(start.version, known.step, known.weights_id, start.prompts, fields)
                self._is_announced = True
                self.delivered_tokens += sum(len(p.tokens) for p in pieces if not p.is_prompt)
                if self.request.is_streamed:
                    self.request.streamed(pieces)
                yield pieces
                pieces = []
            if event:
                self._next_start, self._is_announced = event, False
