"""One volunteer's attempt at a request: its transcript, its pace, and what the client has of it."""

import base64
import math
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec.structs import replace

from pulse_p2p.api.backend import Event, Json, Piece, Start
from pulse_p2p.rollouts.core.policy import Run, Version
from pulse_p2p.rollouts.core.request import Request
from pulse_p2p.rollouts.core.roster import Volunteer
from pulse_p2p.rollouts.core.transcript import Limits, Transcript, split_events

_LEAST_PERIOD_S = 2.0  # a volunteer sends its tokens at least once a second
_PERIOD_SHARE = 0.25  # of the job's time so far
_OLDEST_CACHE = 32  # versions before a volunteer's, since a check must go back to them
_MOST_AHEAD = 16  # versions that a volunteer may have before the gateway has heard of them


class Job(Transcript):
    def __init__(
        self, id_: int, request: Request, volunteer: Volunteer, run: Run, now: float
    ) -> None:
        self.id, self.request, self.volunteer = id_, request, volunteer
        self._first_version = run.head if volunteer.version is None else volunteer.version
        allowed = request.versions(run)
        oldest = max(allowed.start, run.oldest, self._first_version - _OLDEST_CACHE)
        self.versions, asked = range(oldest, allowed.stop), request.rest(oldest)
        super().__init__(asked, msgspec.json.encode(asked), run.limits(volunteer.version))
        self._first_limits = self.limits
        self.slots = len(self.open)  # that it still uses
        self.unread_tokens = request.prompt_tokens
        self.is_running = True
        self.receipt: bytes | None = None
        self.failure: str | None = None  # why a stream broke off, while its tokens await a check
        self._kept_count: int | None = None  # of that stream's events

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
        return bool(self.failure) or len(self._known) == len(self.named)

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
        if self.asked.version is None:
            self.limits = self._limits_in(run)
        for version, known in list(self._known.items()):
            if version >= run.oldest and not run.has((version, known.weights_id)):
                self._known = {v: each for v, each in self._known.items() if v < version}
                return f"version {version} was revoked"
        for version, weights_id in self.named.items():
            if version in self.versions and run.has((version, weights_id)):
                self._known[version] = run.line[version]
            elif not self._may_be_true(version, run):
                return f"{self.volunteer.id} answered from another version"
        return None

    def _may_be_true(self, version: int, run: Run) -> bool:
        """A version that is not on the line may have been pruned, or be news to us."""
        if known := self._known.get(version):
            return known.weights_id == self.named[version]
        return version in self.versions and run.head < version <= run.head + _MOST_AHEAD

    def _limits_in(self, run: Run) -> Limits:
        """The volunteer may go on with any later version, which may be a model of another size."""
        later = range(self._first_version + 1, run.head + 1)
        sizes = {self._first_limits, *map(run.limits, later)}
        return Limits(max(each.vocab_size for each in sizes)) if len(sizes) > 1 else sizes.pop()

    def break_off(self, reason: str) -> bool:
        """Keep the reply up to the first version that the run lacks. Returns if any token is left.

        That is as much as the client would have had by now, if the stream had flowed.
        """
        count, has_tokens, named = 0, False, {}
        for event in self.events():
            if isinstance(event, list):
                has_tokens |= any(piece.tokens for piece in event)
            elif (known := self._known.get(event.version)) and known.weights_id == event.weights_id:
                named[event.version], self.version = event.weights_id, event.version
            else:
                break
            count += 1
        self.failure, self._kept_count, self.named = reason, count, named
        self._undelivered = []  # they may be of a version that the run lacks
        return has_tokens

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
        return [event for event, _ in islice(split_events(self.received), self._kept_count)]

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

        Of a volunteer's `Start`, the client gets the prompts, the precision, and a version that the
        run has.
        """
        pieces: list[Piece] = []
        for event in (*events, None):
            if isinstance(event, list):
                pieces += event
                continue
            if pieces and (start := self._next_start):
                if not self._is_announced:
                    known = self._known[start.version]
                    yield replace(
                        start, step=known.step, weights_id=known.weights_id, fields=fields
                    )
                self._is_announced = True
                self.delivered_tokens += sum(len(p.tokens) for p in pieces if not p.is_prompt)
                if self.request.is_streamed:
                    self.request.streamed(pieces)
                yield pieces
                pieces = []
            if event:
                self._next_start, self._is_announced = event, False
