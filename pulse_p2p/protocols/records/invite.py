"""The one string that is enough to join a run: `pulse:`, then base32 of a payload and checksum."""

import base64
import binascii
import re
from typing import Annotated

import msgspec

from pulse_p2p.common.formats import Count, Digest, decode, digest_of
from pulse_p2p.errors import BadInput, NewerFormat
from pulse_p2p.protocols.records.signed import PublicKey

PREFIX = "pulse:"
MAX_ADDRESSES = 16
MAX_INVITE_CHARS = 16_384
_VERSION = 1
_CHECKSUM_BYTES = 5
_PASTE_DEBRIS = re.compile("[\\s\"'`<>\u2018\u2019\u201c\u201d\u200b\ufeff]")

Address = Annotated[str, msgspec.Meta(max_length=512, pattern=r"^/[!-~]+\Z")]
Addresses = Annotated[tuple[Address, ...], msgspec.Meta(max_length=MAX_ADDRESSES)]


class Invite(msgspec.Struct, frozen=True, array_like=True):
    run: PublicKey
    lowest_epoch: Count
    addresses: Addresses
    secret: Digest | None = None  # a private run's
    common: Digest | None = None  # the seed of the ticket in a private run's plain invites
    ticket: Digest | None = None  # the seed of a named invite's own
    mirrors: tuple[str, ...] = ()  # those of the epoch `lowest_epoch`

    def __repr__(self) -> str:
        return f"Invite(run={self.run.hex()[:12]})"  # the whole id would let a log's reader join

    def encode(self) -> str:
        fields = msgspec.structs.astuple(self)
        body = fields[: 7 if self.mirrors else 6 if self.common or self.ticket else 4]
        return _spell(bytes([_VERSION]) + msgspec.msgpack.encode(body))

    @classmethod
    def decode(cls, text: str) -> "Invite":
        """Accepts what chat programs and terminals do to a pasted string."""
        text = _PASTE_DEBRIS.sub("", text[:MAX_INVITE_CHARS]).lower()
        letters = text.removeprefix(PREFIX)
        try:
            data = base64.b32decode(letters + "=" * (-len(letters) % 8), casefold=True)
        except (binascii.Error, ValueError):
            data = b""
        payload = data[:-_CHECKSUM_BYTES]
        if not payload or _spell(payload) != text:
            raise BadInput(f"the invite is mistyped or cut short; copy all of it, from {PREFIX!r}")
        if payload[0] != _VERSION:
            raise NewerFormat("the invite", payload[0])
        return decode(payload[1:], cls, "the invite")


def _spell(payload: bytes) -> str:
    data = payload + digest_of(payload)[:_CHECKSUM_BYTES]
    return PREFIX + base64.b32encode(data).decode().rstrip("=").lower()
