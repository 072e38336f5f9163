"""The shape of every stored or signed structure: 8 bytes of magic, a version byte, then msgpack."""

from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

import msgspec
from blake3 import blake3

from pulse_p2p.errors import BadInput, Damaged, NewerFormat

T = TypeVar("T")

DIGEST_BYTES = 32
Digest = Annotated[bytes, msgspec.Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


def digest_of(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


def digest_at(digests: bytes, index: int) -> bytes:
    """One of several digests that were joined end to end."""
    return digests[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]


def decode(data: bytes | memoryview, kind: type[T], what: str) -> T:
    """Untrusted msgpack as a `kind`."""
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Damaged(f"{what} is malformed: {error}") from None


@dataclass(frozen=True)
class Format(Generic[T]):
    what: str
    magic: bytes
    kind: type[T]
    version: int = 1
    alias: int = 0  # a higher number that some stored files have, for the very same layout

    @property
    def header(self) -> bytes:
        return self.magic + bytes([self.version])

    def check(self, data: bytes, source: str = "the data") -> None:
        """Refuse `data` unless it starts with this format's header."""
        if len(data) <= len(self.magic) or not data.startswith(self.magic):
            raise BadInput(f"{source} is not a pulse-p2p {self.what}")
        if (version := data[len(self.magic)]) > max(self.version, self.alias):
            raise NewerFormat(f"the {self.what}", version)
        if version == 0:
            raise Damaged(f"{source} is damaged: there is no {self.what} format {version}")

    def dump(self, value: T) -> bytes:
        return self.header + msgspec.msgpack.encode(value)

    def load(self, data: bytes) -> T:
        self.check(data)
        return decode(memoryview(data)[len(self.header) :], self.kind, f"a {self.what}")
