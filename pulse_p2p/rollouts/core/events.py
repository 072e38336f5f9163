"""What goes into the dispatcher, and what comes out. A request is known by the id of its reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from pulse_p2p.api import backend
from pulse_p2p.api.requests import Generation
from pulse_p2p.errors import PulseError
from pulse_p2p.rollouts.core.job import Job
from pulse_p2p.rollouts.core.messages import Message
from pulse_p2p.rollouts.core.policy import Run
from pulse_p2p.rollouts.core.verdicts import Verdict


@dataclass(frozen=True, slots=True)
class RunChanged:
    run: Run


@dataclass(frozen=True, slots=True)
class Submitted:
    request: str
    asked: Generation


@dataclass(frozen=True, slots=True)
class Withdrawn:
    """The client has gone."""

    request: str


@dataclass(frozen=True, slots=True)
class Heard:
    """A volunteer sent a message, or a frame that is none."""

    volunteer: str
    message: Message | PulseError


@dataclass(frozen=True, slots=True)
class Left:
    volunteer: str


@dataclass(frozen=True, slots=True)
class Checked:
    """The answer to a `Check`, or why it could not be made."""

    job: int
    result: Verdict | PulseError


@dataclass(frozen=True, slots=True)
class Rewarded:
    """The mean reward of a reply's choices."""

    request: str
    reward: float


@dataclass(frozen=True, slots=True)
class Pardoned:
    volunteer: str


@dataclass(frozen=True, slots=True)
class Tick:
    pass


@dataclass(frozen=True, slots=True)
class Send:
    volunteer: str
    messages: Sequence[Message]


@dataclass(frozen=True, slots=True)
class Check:
    job: Job


@dataclass(frozen=True, slots=True)
class Deliver:
    request: str
    events: list[backend.Event]


@dataclass(frozen=True, slots=True)
class End:
    """The client has its whole reply, or gets this error."""

    request: str
    error: PulseError | None = None


@dataclass(frozen=True, slots=True)
class Credit:
    """A client got these tokens of a volunteer's. Part of a stream is not `is_whole`."""

    request: str
    volunteer: str
    tokens: int
    is_whole: bool
    is_checked: bool


@dataclass(frozen=True, slots=True)
class Trust:
    """A volunteer's checks have proved it, or it is back on probation, perhaps for a doubt."""

    volunteer: str
    is_proven: bool
    is_doubt: bool = False


@dataclass(frozen=True, slots=True)
class Drop:
    """Keep the evidence. Its replies since `suspect_since`, or else its last pass, are suspect."""

    volunteer: str
    reason: str
    job: Job | None = None
    suspect_since: float | None = None


@dataclass(frozen=True, slots=True)
class Pardon:
    """Undo a `Drop` in the records."""

    volunteer: str


Event = RunChanged | Submitted | Withdrawn | Heard | Left | Checked | Rewarded | Pardoned | Tick
Action = Send | Check | Deliver | End | Credit | Trust | Drop | Pardon
