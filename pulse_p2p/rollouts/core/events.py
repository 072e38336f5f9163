"""What goes into the dispatcher, and what comes out.

A *request* is what a client asked for. A *job* is one volunteer's attempt at it, so a request that
is moved has several jobs, one after another. A *slot* holds one sequence while it is generated.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Served = tuple[int, bytes]  # a version, and its weights id


@dataclass(frozen=True, slots=True)
class Submitted:
    """A request for `sequences` choices of up to `max_tokens` each, from one of these versions."""

    request: int
    sequences: int = 1
    max_tokens: int | None = None
    is_streamed: bool = False
    min_version: int | None = None
    version: int | None = None


@dataclass(frozen=True, slots=True)
class Withdrawn:
    """The client has gone."""

    request: int


@dataclass(frozen=True, slots=True)
class LineChanged:
    """The run's versions, each with its weights id."""

    weights_ids: Mapping[int, bytes]


@dataclass(frozen=True, slots=True)
class Offered:
    """A volunteer has joined, has another version or number of slots, or is still there."""

    worker: str
    served: Served | None
    slots: int


@dataclass(frozen=True, slots=True)
class Left:
    worker: str


@dataclass(frozen=True, slots=True)
class Began:
    """A job's next tokens come from this version.

    The volunteer says whether it `is_engine`, and the run's guest list whether it `is_named`.
    """

    job: int
    served: Served
    is_engine: bool = False
    is_named: bool = False


@dataclass(frozen=True, slots=True)
class Progressed:
    """More tokens have come, and with them `ended` more of the job's sequences have ended."""

    job: int
    tokens: int
    ended: int = 0


@dataclass(frozen=True, slots=True)
class Finished:
    """A job's reply is whole, well formed and signed."""

    job: int


@dataclass(frozen=True, slots=True)
class GaveUp:
    """The volunteer declined a job. If it `is_bad`, the volunteer blames the request."""

    job: int
    reason: str
    is_bad: bool = False


@dataclass(frozen=True, slots=True)
class Lied:
    """A volunteer sent what no honest one would, or failed a `Check`."""

    worker: str
    reason: str


@dataclass(frozen=True, slots=True)
class Passed:
    """A `Check` found no fault. With `has_record`, so much has passed that a sample will do."""

    job: int
    has_record: bool


@dataclass(frozen=True, slots=True)
class Unchecked:
    """A `Check` could not be made or, if it `is_doubt`, found too little to drop the volunteer."""

    job: int
    reason: str
    is_doubt: bool = False


@dataclass(frozen=True, slots=True)
class Tick:
    pass


@dataclass(frozen=True, slots=True)
class Start:
    """Send the request to a volunteer, less what the client already has of it.

    If the job `is_held`, the client gets none of its tokens before a `Release`.
    """

    job: int
    request: int
    worker: str
    min_version: int
    is_held: bool
    gather_ms: int


@dataclass(frozen=True, slots=True)
class Stop:
    """Tell the volunteer to stop, and ignore whatever more it sends for this job."""

    job: int


@dataclass(frozen=True, slots=True)
class Check:
    job: int


@dataclass(frozen=True, slots=True)
class Release:
    """Give the client the job's tokens. If it `is_whole`, that ends the request."""

    job: int
    is_whole: bool
    is_checked: bool


@dataclass(frozen=True, slots=True)
class Discard:
    """Forget a job, and those of its tokens that the client has not seen."""

    job: int


@dataclass(frozen=True, slots=True)
class Refuse:
    request: int
    status: Literal[400, 429, 503]
    reason: str


@dataclass(frozen=True, slots=True)
class Drop:
    """Send a volunteer away, and tell it why."""

    worker: str
    reason: str


Event = (
    Submitted
    | Withdrawn
    | LineChanged
    | Offered
    | Left
    | Began
    | Progressed
    | Finished
    | GaveUp
    | Lied
    | Passed
    | Unchecked
    | Tick
)
Action = Start | Stop | Check | Release | Discard | Refuse | Drop
