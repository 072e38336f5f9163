"""The signed records of a run. The owner's key signs epochs; an epoch's key signs the rest.

    magic | format version | msgpack map | Ed25519 signature of everything before

The magic keeps one kind of record from passing for another. Readers ignore unknown fields.
"""

from functools import cached_property
from typing import Annotated, Any, TypeVar, cast

import msgspec
from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey, VerifyKey

from pulse_p2p.codec.patch import MAX_HUNK_BYTES
from pulse_p2p.common.formats import DIGEST_BYTES, Count, Digest, Format, digest_of
from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.metainfo import (
    ITEM_ID_BYTES,
    MAX_CHUNKS,
    MAX_INLINE_CHUNKS,
    Brief,
    ChunkBytes,
    Metainfo,
)
from pulse_p2p.protocols.records.origin import Origin
from pulse_p2p.weights.precision import Precision

MAX_RECORD_BYTES = 48 << 10
MAX_BASE_INDEX_BYTES = 640 << 20  # the most files, tensors and block hashes together
MAX_STEP = 2**62
MAX_TIME_MS = 10**14 - 1
MAX_NAME_CHARS = 64
MAX_INVITEES, MAX_INVITEE_NAME_BYTES = 400, 32  # so that the list fits a record
MAX_SEGMENT_BLOCKS = 4096  # so that their sizes fit a record, beside 512 hashes
_SIGNATURE_BYTES = 64

PublicKey = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Software = Annotated[str, msgspec.Meta(pattern=r"^[!-~]{0,32}\Z")]  # a version of pulse-p2p


class Record(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, dict=True):
    run: PublicKey
    epoch: Count
    time_ms: Annotated[int, msgspec.Meta(ge=0, le=MAX_TIME_MS)]  # by the signer's clock
    raw: bytes = b""  # the signed bytes that this was read from; never itself encoded

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self.raw)


class Epoch(Record, frozen=True, kw_only=True):
    """Names the publishing key, and revokes whatever earlier keys signed after `previous`."""

    publishing_key: PublicKey
    first_version: Count = 0
    previous: Digest | None = None
    ends_run: bool = False  # no version follows `previous`, so the key signs only heartbeats
    mirrors: tuple[str, ...] = ()  # URLs, which mirror_urls.py judges

    def __post_init__(self) -> None:
        if (self.previous is None) != (self.first_version == 0):
            raise ValueError("an epoch must name the manifest before its first, if there is one")

    @property
    def last_version(self) -> int | None:
        """The version of `previous`."""
        return self.first_version - 1 if self.previous else None


class Manifest(Record, frozen=True, kw_only=True):
    version: Count
    step: Count | None = None
    previous: Digest | None = None
    old_weights_id: Digest | None = None
    weights_id: Digest
    files_id: Digest
    model_bytes: Count
    patch: Metainfo | None = None
    base_version: Count  # the newest base, this version included: where a joiner starts
    base_bytes: Count  # that base's blocks on the wire
    chain_bytes: Count  # the patches since that base
    base_index: Metainfo | None = None  # a base's block table and files
    restores: Count | None = None  # in a rollback, the earlier version whose weights these are
    origin: Origin | None = None  # a second way to a base

    def __post_init__(self) -> None:
        if self.is_base != (self.base_version == self.version) or self.base_version > self.version:
            raise ValueError("a manifest misplaces its base")
        if self.patch is None and not self.is_base:
            raise ValueError("a manifest has neither a patch nor a base")
        if (self.previous is None) != (self.version == 0):
            raise ValueError("a manifest must name the previous one, unless it is version 0")
        if self.base_index and self.base_index.size_bytes > MAX_BASE_INDEX_BYTES:
            raise ValueError(f"a base's index is over {MAX_BASE_INDEX_BYTES >> 20} MiB")

    @property
    def is_base(self) -> bool:
        return self.base_index is not None

    @property
    def start(self) -> int:
        """The version that the patch applies to."""
        return self.version - 1

    @property
    def blocks_item(self) -> bytes:
        """The item that carries a base's blocks."""
        return self.weights_id[:ITEM_ID_BYTES]

    @cached_property
    def patch_items(self) -> list[bytes]:
        return [layer.item for layer in self.patch.layers()] if self.patch else []

    @cached_property
    def base_items(self) -> list[bytes]:
        layers = self.base_index.layers() if self.base_index else []
        return [*(layer.item for layer in layers), self.blocks_item] if layers else []

    @cached_property
    def origin_items(self) -> list[bytes]:
        origin = self.origin if self.is_base else None
        return [layer.item for layer in origin.patch.layers()] if origin else []

    @property
    def items(self) -> list[bytes]:
        return self.patch_items + self.base_items + self.origin_items


class Segment(Record, frozen=True, kw_only=True):
    """The next part of a patch that is still being encoded. It promises no version.

    All the segments of one draft have the `time_ms` at which it was begun.
    """

    previous: Digest  # the manifest of the version that the patch applies to
    first_block: Count
    offset: Count  # of that block's hunk in the patch file
    hunk_sizes: Annotated[
        tuple[Annotated[int, msgspec.Meta(ge=0, le=MAX_HUNK_BYTES)], ...],
        msgspec.Meta(max_length=MAX_SEGMENT_BLOCKS),
    ]
    chunk_bytes: ChunkBytes
    first_chunk: Annotated[int, msgspec.Meta(ge=0, le=MAX_CHUNKS)]
    digests: Annotated[bytes, msgspec.Meta(max_length=MAX_INLINE_CHUNKS * DIGEST_BYTES)]

    def __post_init__(self) -> None:
        if len(self.digests) % DIGEST_BYTES:
            raise ValueError("a segment has a part of a hash")

    @cached_property
    def item(self) -> bytes:
        """The id of its draft."""
        return digest_of(self.previous + self.time_ms.to_bytes(8, "little"))[:ITEM_ID_BYTES]

    @cached_property
    def chunks(self) -> range:
        """The chunks of the patch file that `digests` vouches for."""
        return range(self.first_chunk, self.first_chunk + len(self.digests) // DIGEST_BYTES)


class Span(Record, frozen=True, kw_only=True):
    """One patch across several versions. Its fields mean what a manifest's do."""

    start: Count
    version: Count
    previous: Digest  # the manifest of `start`
    manifest: Digest  # the manifest of `version`
    old_weights_id: Digest
    weights_id: Digest
    patch: Brief

    def __post_init__(self) -> None:
        if self.start >= self.version:
            raise ValueError("a span must end after it starts")

    @classmethod
    def between(
        cls, start: Manifest, end: Manifest, patch: Brief, epoch: Epoch, time_ms: int
    ) -> "Span":
        return cls(
            run=epoch.run,
            epoch=epoch.epoch,
            time_ms=time_ms,
            start=start.version,
            version=end.version,
            previous=start.digest,
            manifest=end.digest,
            old_weights_id=start.weights_id,
            weights_id=end.weights_id,
            patch=patch,
        )

    @cached_property
    def patch_items(self) -> list[bytes]:
        return [layer.item for layer in self.patch.layers()]


Step = Manifest | Span
"""A way from one version to a later one: a manifest's own patch, or a span."""


class Heartbeat(Record, frozen=True, kw_only=True):
    """The publisher is alive, and `head` is its newest manifest. Gossiped, never stored."""

    head: Digest | None = None
    version: Count | None = None
    report_every_s: Annotated[int, msgspec.Meta(ge=1, le=86400)] = 60


class Report(Record, frozen=True, kw_only=True):
    """What a node says of itself, signed with its own identity. Nobody checks that it is true."""

    node: PublicKey
    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)] = ""
    held: Count | None = None
    served: Count | None = None
    held_for_ms: Count | None = None
    reason: Annotated[str, msgspec.Meta(max_length=16)] = ""  # a code for what holds it up
    software: Software = ""


class Grant(Record, frozen=True, kw_only=True):
    """The publishing key names the one node that may give volunteers work, or none."""

    gateway: PublicKey | None = None


class Notice(Record, frozen=True, kw_only=True):
    """Where to reach the gateway and whose work it takes, signed with its identity."""

    addresses: Annotated[
        tuple[Annotated[str, msgspec.Meta(max_length=512)], ...], msgspec.Meta(max_length=16)
    ]
    precision: Precision = Precision.FULL  # the lowest at which it takes work
    named_only: bool = False  # whether it gives work only to nodes with a named invite


class Receipt(Record, frozen=True, kw_only=True):
    """A volunteer vouches for a reply, with its identity. protocols/work.md defines the digests."""

    worker: PublicKey
    version: Count
    weights_id: Digest
    job: Digest
    reply: Digest
    tokens: Digest


class Invitee(msgspec.Struct, frozen=True, array_like=True):
    name: Annotated[str, msgspec.Meta(max_length=MAX_INVITEE_NAME_BYTES)]
    ticket: PublicKey
    node: PublicKey | None = None  # the first to claim the ticket
    expires_ms: Count | None = None  # after this, no node can claim it
    revoked: bool = False


class GuestList(Record, frozen=True, kw_only=True):
    """The publishing key lists the run's named invites. trust/guestlist.py has the rules."""

    publisher: PublicKey  # the node of the home that signed this
    common: PublicKey | None = None  # the ticket in a private run's plain invites
    invitees: tuple[Invitee, ...] = ()

    @cached_property
    def by_ticket(self) -> dict[bytes, Invitee]:
        return {invitee.ticket: invitee for invitee in self.invitees}

    @cached_property
    def named(self) -> set[bytes]:
        return {each.node for each in self.invitees if each.node and not each.revoked}

    @cached_property
    def revoked(self) -> set[bytes]:
        return {each.node for each in self.invitees if each.node and each.revoked}


class Claim(Record, frozen=True, kw_only=True):
    """The holder of an invite names their node, signing with the invite's ticket."""

    ticket: PublicKey
    node: PublicKey


R = TypeVar("R", bound=Record)

_FORMATS: dict[type[Record], Format[Any]] = {
    Epoch: Format("epoch record", b"PULSEEPO", Epoch),
    Manifest: Format("manifest", b"PULSEMAN", Manifest),
    Segment: Format("segment", b"PULSESEG", Segment),
    Span: Format("span", b"PULSESPA", Span),
    Heartbeat: Format("heartbeat", b"PULSEHBT", Heartbeat),
    Report: Format("report", b"PULSEREP", Report),
    Grant: Format("grant", b"PULSEGRA", Grant),
    Notice: Format("notice", b"PULSENOT", Notice),
    Receipt: Format("receipt", b"PULSERCT", Receipt),
    GuestList: Format("guest list", b"PULSEGUE", GuestList),
    Claim: Format("claim", b"PULSECLA", Claim),
}


def sign(record: R, key: SigningKey) -> R:
    body = _FORMATS[type(record)].dump(msgspec.structs.replace(record, raw=b""))
    return cast(R, parse(body + key.sign(body).signature))  # never what a reader would refuse


def parse(raw: bytes) -> Record:
    """A record of any kind, well formed but not yet to be believed."""
    if len(raw) > MAX_RECORD_BYTES:
        raise BadInput(f"a signed record is over {MAX_RECORD_BYTES >> 10} KiB")
    for kind in _FORMATS.values():
        if raw.startswith(kind.magic):
            record: Record = kind.load(raw[:-_SIGNATURE_BYTES])
            return msgspec.structs.replace(record, raw=raw)
    raise BadInput("the data is not a signed record")


def check_signature(record: Record, key: bytes) -> None:
    try:
        VerifyKey(key).verify(record.raw[:-_SIGNATURE_BYTES], record.raw[-_SIGNATURE_BYTES:])
    except BadSignatureError:
        raise BadInput(f"the {_FORMATS[type(record)].what} has a bad signature") from None
