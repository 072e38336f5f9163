"""What nodes say to each other on a link: one msgpack array a frame, led by its tag.

A tag that we do not know is skipped, and so are extra fields at the end, so later releases can
add both.
"""

from contextlib import suppress
from typing import Annotated, get_args

import msgspec

from pulse_p2p.common.formats import Count, Digest, decode
from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.messages.transfer import TransferMessage
from pulse_p2p.protocols.records.invite import Addresses
from pulse_p2p.protocols.records.signed import Software

WIRE_VERSION = 2
MAX_RECORDS = 32  # of up to 48 KiB each, which fits a frame
MAX_SPANS, MAX_SPAN_BYTES = 256, 1024
MAX_CONTACTS = 32
MAX_REPORT_BYTES = 640
MAX_HOPS = 32
MAX_ENVELOPE_BYTES = (1 << 20) + 1024  # a chunk as it is sent: at most a block, and a header

_Claim = Annotated[bytes, msgspec.Meta(max_length=512)]
_Span = Annotated[bytes, msgspec.Meta(max_length=MAX_SPAN_BYTES)]
SpanRecords = Annotated[list[_Span], msgspec.Meta(max_length=MAX_SPANS)]


class _Message(msgspec.Struct, frozen=True, array_like=True):
    pass


class Hello(_Message, frozen=True, tag=0):
    """The first message each way. It may go to a stranger, so it must not name the run."""

    wire_version: int
    proof: Digest | None  # that the sender has the invite; None if it follows no run
    swarm: bool  # versions and chunks flow only if both ends say so
    bootstrap: bool  # introduces and relays for any run
    addresses: Addresses  # from the dialler; the other end sends `Here` once it has seen the proof
    links: Count = 0  # in the swarm, so far
    claims: Annotated[list[_Claim], msgspec.Meta(max_length=2)] = []  # in a private run
    spare: Count = 0  # unused; a Hello's fields keep their places, so any release can read it
    software: Software = ""


class Here(_Message, frozen=True, tag=1):
    """My addresses, sent when they change and as a keep-alive."""

    addresses: Addresses


class GetPeers(_Message, frozen=True, tag=2):
    meeting: Digest | None = None  # for a bootstrap node that cannot check our proof


class Peers(_Message, frozen=True, tag=3):
    contacts: Annotated[list[Addresses], msgspec.Meta(max_length=MAX_CONTACTS)]


class DialBack(_Message, frozen=True, tag=4):
    """Try this port at the IP that you see me at."""

    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]


class DialedBack(_Message, frozen=True, tag=5):
    ip: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f:.]{1,45}\Z")]
    reached: bool


class Listed(_Message, frozen=True, tag=6):
    """The newest guest list, and the epoch whose key signed it."""

    epoch: bytes
    guests: bytes


class Spanned(_Message, frozen=True, tag=7):
    """Signed records of spans. Those that end at one version come together."""

    records: SpanRecords


class Head(_Message, frozen=True, tag=8):
    """Where I stand. A peer that is ahead answers with its records."""

    epoch: Count | None
    version: Count | None
    digest: Digest | None
    forked: bool
    held: Count | None
    links: Count = 0


class GetManifests(_Message, frozen=True, tag=9):
    """Send this manifest and those before it, newest first."""

    digest: Digest
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_RECORDS)]


class Records(_Message, frozen=True, tag=10):
    """Signed records, to be judged in this order. Gossip carries this message too."""

    records: Annotated[list[bytes], msgspec.Meta(max_length=MAX_RECORDS)]


class Fork(_Message, frozen=True, tag=11):
    first: bytes
    second: bytes


class Reported(_Message, frozen=True, tag=12):
    """A node's signed report, on its way to the publisher."""

    report: Annotated[bytes, msgspec.Meta(max_length=MAX_REPORT_BYTES)]
    hops: Annotated[int, msgspec.Meta(ge=0, le=MAX_HOPS)]
    is_lost: bool = False  # the link that this report left its node by has closed


class Claimed(_Message, frozen=True, tag=13):
    """A claim to an unused invite, on its way to the publisher."""

    claim: _Claim


class AskSpan(_Message, frozen=True, tag=14):
    """Please make the span whose record has this hash. The answer is an offer, or `NoSpan`."""

    span: Digest


class NoSpan(_Message, frozen=True, tag=32):
    span: Digest


class Part(_Message, frozen=True, tag=15):
    """Some bytes of a chunk's envelope. Parts that travel on lanes may come in any order."""

    item: bytes
    index: Count
    last: bool
    data: bytes
    offset: Count = 0  # of `data` in the envelope
    serial: Count = 0  # the same in all parts of one sending, so that two copies are never mixed


class Ping(_Message, frozen=True, tag=33):
    number: Count


class Pong(_Message, frozen=True, tag=34):
    number: Count
    clock_us: int  # when the ping came, on any steady clock


class WantLanes(_Message, frozen=True, tag=35):
    """Loss slows what I send you. You dialled this link, so please give it this many lanes."""

    count: Count


DiscoveryMessage = Here | GetPeers | Peers | DialBack | DialedBack
SyncMessage = Head | GetManifests | Records | Fork
Message = (Hello | DiscoveryMessage | SyncMessage | Listed | Claimed | Reported) | (
    Spanned | AskSpan | NoSpan | Part | Ping | Pong | WantLanes | TransferMessage
)


class _Tagged(msgspec.Struct, array_like=True):
    tag: int


class _AnyHello(_Message, frozen=True, tag=0):
    """How a Hello starts in every version of the protocol."""

    wire_version: int


_TAGS = {kind.__struct_config__.tag for kind in get_args(Message)}
_decoder = msgspec.msgpack.Decoder(Message)

encode_message = msgspec.msgpack.Encoder().encode


def decode_message(frame: bytes) -> Message | None:
    """None for a message from a later release. Raises `BadInput` for a malformed one."""
    try:
        message: Message = _decoder.decode(frame)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        with suppress(BadInput):
            if (version := decode(frame, _AnyHello, "a hello").wire_version) != WIRE_VERSION:
                return Hello(version, None, False, False, ())
        if decode(frame, _Tagged, "a message").tag in _TAGS:
            raise BadInput(f"a message is malformed: {error}") from None
        return None
    return message
