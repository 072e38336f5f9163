"""What volunteers and gateways say to each other. A frame is one msgpack array, led by its tag."""

from typing import Annotated, Literal

import msgspec

from pulse_p2p.api.backend import Capacity
from pulse_p2p.common.formats import Count, Digest
from pulse_p2p.errors import BadInput

WORK_PROTOCOL = "/pulse-p2p/work/2.0.0"

MAX_SLOTS = 1024
PART_BYTES = 16 << 10  # of one `Assign` or `Made`, which takes an eighth of a second at 1 Mb/s
MAX_JOB_BYTES = 8 << 20  # the largest request, and the tokens to carry on from
MAX_REASON_CHARS = 500
GATHER_MS, MAX_GATHER_MS = 200, 1000
_MAX_LACKS_CHARS = 1000

Served = tuple[Count, Digest]  # a version, and its weights id
Cause = Literal["volunteer", "request", "length", "logits", "pause"]  # what a volunteer blames
Reason = Annotated[str, msgspec.Meta(max_length=MAX_REASON_CHARS)]


class _Message(msgspec.Struct, frozen=True, array_like=True):
    pass


class Ready(_Message, frozen=True, tag=1):
    """The volunteer serves this version, and takes the jobs that fit its capacity."""

    served: Served | None
    capacity: Capacity

    def __post_init__(self) -> None:
        if not 0 <= self.capacity.slots <= MAX_SLOTS:
            raise ValueError(f"a volunteer may offer from 0 to {MAX_SLOTS} slots")
        if len(" ".join(self.capacity.lacks)) > _MAX_LACKS_CHARS:
            raise ValueError("the list of what it lacks is too long")


class Assign(_Message, frozen=True, tag=2):
    """The next bytes of a job, which starts when its last ones arrive.

    From now on, the volunteer gathers every job's tokens for `gather_ms` before it sends them.
    """

    job: Count
    data: bytes
    last: bool = True
    gather_ms: Annotated[int, msgspec.Meta(ge=0, le=MAX_GATHER_MS)] = GATHER_MS


class Recall(_Message, frozen=True, tag=3):
    job: Count


class Made(_Message, frozen=True, tag=4):
    """The next bytes of a job's reply, which may end in the middle of an event."""

    job: Count
    data: bytes


class Done(_Message, frozen=True, tag=5):
    job: Count
    receipt: Annotated[bytes, msgspec.Meta(max_length=10_000)]


class Declined(_Message, frozen=True, tag=6):
    """The volunteer gives a job up. Its `cause` is only its word, and never blames the client."""

    job: Count
    reason: Reason
    cause: Cause = "volunteer"


class Barred(_Message, frozen=True, tag=7):
    """Why the gateway gives this volunteer no work. None lifts the bar."""

    reason: Reason | None


Message = Ready | Assign | Recall | Made | Done | Declined | Barred

_decoder = msgspec.msgpack.Decoder(Message)

encode_message = msgspec.msgpack.Encoder().encode


def decode_message(frame: bytes) -> Message:
    try:
        message: Message = _decoder.decode(frame)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"a message is malformed: {error}") from None
    return message


def assignment(job: int, data: bytes, gather_ms: int = GATHER_MS) -> list[Assign]:
    parts = [data[at : at + PART_BYTES] for at in range(0, len(data), PART_BYTES)]
    return [Assign(job, part, n == len(parts), gather_ms) for n, part in enumerate(parts, 1)]
