"""Decodes the next version's blocks while the rest of its patch is on its way.

The results are guesses until the signed weights id confirms them: the publisher may abandon a
draft, or change the tensors. A wrong guess costs only the time that it took.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from pulse_p2p.codec.chain import Chain
from pulse_p2p.errors import PulseError
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.arrivals import ArrivingPatch
from pulse_p2p.store.drafts import DraftFolder
from pulse_p2p.store.home import Home
from pulse_p2p.weights.parallel import map_blocks
from pulse_p2p.weights.snapshot import Snapshot
from pulse_p2p.weights.table import BlockRef


class Sized(Protocol):
    @property
    def size_bytes(self) -> int: ...


T = TypeVar("T", bound=Sized)

_BLOCKS_AT_ONCE = 256  # about 0.1 s, for which the caller cannot attend to anything else


class HeadStart(Generic[T]):
    def __init__(
        self,
        home: Home,
        parent: Manifest,
        weights: Snapshot,
        decoder_for: Callable[[Chain], Callable[[BlockRef], T]],
        room_bytes: float = math.inf,
    ) -> None:
        """`weights` are those of `parent`, and must not change while this is in use.

        Once its results take `room_bytes`, it leaves the other blocks for the finished patch.
        """
        self._room_bytes, self._size_bytes = room_bytes, 0
        self.decoded: dict[BlockRef, T] = {}
        self._folder, self._parent = DraftFolder(home), parent
        self._weights, self._decoder_for = weights, decoder_for
        self._patch: ArrivingPatch | None = None

    def advance(self) -> bool:
        """Decode some of the blocks that have arrived. Returns whether there were any."""
        with suppress(PulseError, OSError):  # the finished patch will show what is wrong
            if (patch := self._newest_draft()) and patch.ready and self._has_room():
                count = min(len(patch.ready), _BLOCKS_AT_ONCE)
                blocks = [patch.ready.popleft() for _ in range(count)]
                decode = self._decoder_for(Chain(self._weights, [patch]))
                results = map_blocks(decode, blocks, "preparing")
                for block, result in zip(blocks, results, strict=True):
                    self.decoded[block] = result
                    self._size_bytes += result.size_bytes
                    if not self._has_room():
                        break
                return True
        return False

    def _has_room(self) -> bool:
        return self._size_bytes < self._room_bytes

    def _newest_draft(self) -> ArrivingPatch | None:
        for segment in self._folder.news():
            if segment.previous != self._parent.digest:
                continue
            if not self._patch or segment.time_ms > self._patch.began_ms:
                self._patch = ArrivingPatch(self._folder, segment, self._weights.layout)
                self.decoded, self._size_bytes = {}, 0
            if segment.time_ms == self._patch.began_ms:
                self._patch.add(segment)
        if self._patch:
            self._patch.look()
        return self._patch
