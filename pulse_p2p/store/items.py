"""Items on disk: numbered chunks, verified on the way in and again on the way out.

A partial download is the same file with chunks missing. We keep no list of them, but find them by
hashing, so a crash or a flipped bit needs no other recovery.
"""

import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from pulse_p2p.codec.envelope import pack, unpack
from pulse_p2p.common.disk import Handle, sync
from pulse_p2p.common.formats import DIGEST_BYTES, Format, digest_at, digest_of
from pulse_p2p.errors import Damaged, NewerFormat
from pulse_p2p.protocols.messages.link import MAX_ENVELOPE_BYTES
from pulse_p2p.protocols.records.metainfo import ITEM_ID_BYTES
from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.table import Block, BlockRef, Layout, Table

_ENVELOPE_OVERHEAD_BYTES = 2


class ItemFile:
    """A file that its first write makes, and that no late write brings back once it is retired."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._opening, self._is_retired = threading.Lock(), False

    def for_writing(self) -> Handle:
        with self._opening:
            if self._is_retired:
                raise FileNotFoundError(f"{self.path} was discarded")
            return Handle(self.path, write=True)

    def retire(self) -> None:
        with self._opening:
            self._is_retired = True


class Item(ABC):
    """Usable from any thread. It keeps no file open between calls, as a node shares hundreds."""

    def __init__(self, item_id: bytes, path: Path, digests: bytes) -> None:
        self.id = item_id
        self.path, self.file = path, ItemFile(path)
        self.chunk_count = len(digests) // DIGEST_BYTES
        self._digests = digests

    @abstractmethod
    def size_bytes(self, number: int) -> int:
        """The size of a chunk before it is put in its envelope."""

    @abstractmethod
    def _load(self, number: int) -> bytes: ...

    @abstractmethod
    def save(self, envelopes: dict[int, bytes]) -> None:
        """Write chunks that `open` has accepted."""

    def _check(self, number: int, envelope: bytes) -> None:
        self.open(number, envelope)

    def read(self, number: int) -> bytes:
        """A verified chunk in its envelope. Raises `Damaged` if it is missing or wrong."""
        try:
            envelope = self._load(number)
            self._check(number, envelope)
        except (FileNotFoundError, NewerFormat):  # we only store envelopes that we could open
            raise Damaged(f"chunk {number} of {self.path} is missing") from None
        return envelope

    def write(self, number: int, envelope: bytes) -> None:
        """Store a chunk from a stranger. Raises `Damaged`, and stores nothing, if it is wrong."""
        self.open(number, envelope)
        self.save({number: envelope})

    def open(self, number: int, envelope: bytes) -> Block:
        raw = unpack(envelope, self.size_bytes(number))
        if len(envelope) > raw.size + _ENVELOPE_OVERHEAD_BYTES:  # we would keep and send padding
            raise Damaged(f"chunk {number} of {self.path} is padded")
        if not self.matches(number, raw):
            raise Damaged(f"chunk {number} of {self.path} does not match its hash")
        return raw

    def matches(self, number: int, raw: Block) -> bool:
        return digest_of(raw.data) == digest_at(self._digests, number)

    def has(self, number: int) -> bool:
        try:
            self.read(number)
        except Damaged:
            return False
        return True

    def scan(self) -> Iterator[int]:
        """The chunks that are intact."""
        return filter(self.has, range(self.chunk_count if self.path.exists() else 0))

    def sync(self) -> None:
        self.file.for_writing()  # creates the file of a base that has no blocks
        sync(self.path)
        sync(self.path.parent)


class Blob(Item):
    """A patch, a base's info or a list of hashes, as a plain file."""

    def __init__(
        self,
        item_id: bytes,
        path: Path,
        digests: bytes,
        size_bytes: int,
        chunk_bytes: int,
        *,
        compress: bool = False,
    ) -> None:
        super().__init__(item_id, path, digests)
        self._size_bytes, self._chunk_bytes = size_bytes, chunk_bytes
        self._dtype = DTYPES["U8"] if compress else None

    def size_bytes(self, number: int) -> int:
        return min(self._chunk_bytes, self._size_bytes - self._offset(number))

    def content(self) -> bytes:
        """The whole blob, verified."""
        chunks = [self._raw(number) for number in range(self.chunk_count)]
        if not all(map(self.matches, range(self.chunk_count), chunks)):
            raise Damaged(f"{self.path} does not match its hashes")
        return b"".join(chunk.data for chunk in chunks)

    def _offset(self, number: int) -> int:
        return number * self._chunk_bytes

    def _raw(self, number: int) -> Block:
        return Handle(self.path).read_array(self._offset(number), self.size_bytes(number))

    def _load(self, number: int) -> bytes:
        return pack(self._raw(number), self._dtype)

    def save(self, envelopes: dict[int, bytes]) -> None:
        file = self.file.for_writing()
        for number, envelope in envelopes.items():
            raw = unpack(envelope, self.size_bytes(number))
            file.write(self._offset(number), raw.data)


class PackFile(ItemFile):
    """A base's blocks: an (offset, length) slot for each, then their envelopes in any order.

    They share one file so that one sync is enough. A repair appends the block again
    and rewrites its slot.
    """

    _HEADER = Format("block pack", b"PULSEPAK", bytes).header
    _SLOT = struct.Struct("<QI")

    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(path)
        self._layout = layout
        self._appending = threading.Lock()

    def envelope(self, file: Handle, number: int) -> bytes:
        offset, length = self._SLOT.unpack(file.read(self._slot(number), self._SLOT.size))
        if not 0 < length <= MAX_ENVELOPE_BYTES or offset > file.size_bytes:
            raise Damaged(f"block {number} of {self.path} is missing")
        return file.read(offset, length)

    def append(self, number: int, envelope: bytes) -> None:
        file = self.for_writing()
        with self._appending:
            if not (size_bytes := file.size_bytes):
                file.write(0, self._HEADER)
            offset = max(size_bytes, self._slot(self._layout.block_count))
            file.write(offset, envelope)
        file.write(self._slot(number), self._SLOT.pack(offset, len(envelope)))

    def add(self, block: BlockRef, raw: Block) -> None:
        self.append(self._layout.position(block), pack(raw, block.dtype))

    def _slot(self, number: int) -> int:
        return len(self._HEADER) + number * self._SLOT.size


class Blocks(Item):
    """A base's blocks. Each is one chunk, whose hash is in the block table."""

    def __init__(self, path: Path, table: Table) -> None:
        item_id = table.weights_id[:ITEM_ID_BYTES]
        super().__init__(item_id, path, table.digests)
        self.table = table
        self.pack = self.file = PackFile(path, table.layout)
        self._sound: dict[int, bytes] = {}  # the hash of each envelope that has been verified

    def size_bytes(self, number: int) -> int:
        return self.table.layout.blocks[number].size_bytes

    def _load(self, number: int) -> bytes:
        return self.pack.envelope(Handle(self.path), number)

    def save(self, envelopes: dict[int, bytes]) -> None:
        for number, envelope in envelopes.items():
            self.pack.append(number, envelope)
            self._sound[number] = digest_of(envelope)

    def _check(self, number: int, envelope: bytes) -> None:
        """Decompress a block only once. After that, hashing its envelope is enough, and faster."""
        if self._sound.get(number) != (digest := digest_of(envelope)):
            self.open(number, envelope)
            self._sound[number] = digest
