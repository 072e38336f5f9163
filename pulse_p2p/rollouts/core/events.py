"""What goes into the dispatcher, and what comes out. A request is known by the id of its reply."""

from collections.abc import Sequence

from msgspec import Struct

from pulse_p2p.api import backend
from pulse_p2p.api.requests import Generation
from pulse_p2p.errors import PulseError
from pulse_p2p.rollouts.core.job import Job
from pulse_p2p.rollouts.core.messages import Message
from pulse_p2p.rollouts.core.policy import Run
from pulse_p2p.rollouts.core.verdicts import Verdict


class RunChanged(Struct, frozen=True):
    run: Run


class Submitted(Struct, frozen=True):
    request: str
    asked: Generation


class Withdrawn(Struct, frozen=True):
    """The client has gone."""

    request: str


class Heard(Struct, frozen=True):
    """A volunteer sent a message, or a frame that is none."""

    volunteer: str
    message: Message | PulseError


class Left(Struct, frozen=True):
    volunteer: str


class Checked(Struct, frozen=True):
    """The answer to a `Check`, or why it could not be made."""

    job: int
    result: Verdict | PulseError


class Rewarded(Struct, frozen=True):
    """The mean reward of a reply's choices."""

    request: str
    reward: float


class Pardoned(Struct, frozen=True):
    volunteer: str


class Tick(Struct, frozen=True):
    pass


class Send(Struct, frozen=True):
    volunteer: str
    messages: Sequence[Message]


class Check(Struct, frozen=True):
    job: Job


class Deliver(Struct, frozen=True):
    request: str
    events: list[backend.Event]


class End(Struct, frozen=True):
    """The client has its whole reply, or gets this error."""

    request: str
    error: PulseError | None = None


class Credit(Struct, frozen=True):
    """A client got these tokens of a volunteer's. Part of a stream is not `is_whole`."""

    request: str
    volunteer: str
    tokens: int
    is_whole: bool
    is_checked: bool


class Trust(Struct, frozen=True):
    """A volunteer's checks have proved it, or it is back on probation, perhaps for a doubt."""

    volunteer: str
    is_proven: bool
    is_doubt: bool = False


class Drop(Struct, frozen=True):
    """Keep the evidence. Its replies since `suspect_since`, or else its last pass, are suspect."""

    volunteer: str
    reason: str
    job: Job | None = None
    suspect_since: float | None = None


class Pardon(Struct, frozen=True):
    """Undo a `Drop` in the records."""

    volunteer: str


Event = RunChanged | Submitted | Withdrawn | Heard | Left | Checked | Rewarded | Pardoned | Tick
Action = Send | Check | Deliver | End | Credit | Trust | Drop | Pardon
