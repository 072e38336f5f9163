"""What volunteers and gateways say to each other.

A frame is one msgpack array, led by its tag. As on a link, unknown tags and extra fields are
skipped, so that a later release can add both.
"""

from typing import Annotated, get_args

import msgspec

from pulse_p2p.common.formats import Count, Digest, decode
from pulse_p2p.errors import BadInput

WORK_PROTOCOL = "/pulse-p2p/work/1.0.0"

MAX_SLOTS = 1024
MAX_DATA_BYTES = 1 << 20  # of one `Assign` or `Made`; longer data is split over several
PART_BYTES = 16 << 10  # what we put in one, which takes an eighth of a second at 1 Mb/s
MAX_JOB_BYTES = 8 << 20  # the largest request, and the tokens to carry on from
MAX_REASON_CHARS = 500
GATHER_MS, MAX_GATHER_MS = 200, 1000

_Signed = Annotated[bytes, msgspec.Meta(max_length=10_000)]
Reason = Annotated[str, msgspec.Meta(max_length=MAX_REASON_CHARS)]


class _Message(msgspec.Struct, frozen=True, array_like=True):
    pass


class Ready(_Message, frozen=True, tag=1):
    """The volunteer serves this version, and can generate `slots` sequences at once."""

    served: tuple[Count, Digest] | None
    slots: Annotated[int, msgspec.Meta(ge=0, le=MAX_SLOTS)]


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
    receipt: _Signed


class Declined(_Message, frozen=True, tag=6):
    """The volunteer gives a job up. If it `is_bad`, no volunteer could do it."""

    job: Count
    reason: Reason
    is_bad: bool = False


class Dropped(_Message, frozen=True, tag=7):
    """The gateway gives this identity no more work."""

    reason: Reason


Message = Ready | Assign | Recall | Made | Done | Declined | Dropped

_TAGS = {kind.__struct_config__.tag for kind in get_args(Message)}
_decoder = msgspec.msgpack.Decoder(Message)

encode_message = msgspec.msgpack.Encoder().encode


class _Tagged(msgspec.Struct, array_like=True):
    tag: int


def decode_message(frame: bytes) -> Message | None:
    """None for a message from a later release. Raises `BadInput` for a malformed one."""
    try:
        message: Message = _decoder.decode(frame)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        if decode(frame, _Tagged, "a message").tag in _TAGS:
            raise BadInput(f"a message is malformed: {error}") from None
        return None
    return message


def assignment(job: int, data: bytes, gather_ms: int = GATHER_MS) -> list[Assign]:
    parts = [data[at : at + PART_BYTES] for at in range(0, len(data), PART_BYTES)]
    return [Assign(job, part, n == len(parts), gather_ms) for n, part in enumerate(parts, 1)]
