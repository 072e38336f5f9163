"""A snapshot with patches on top. Every version is rebuilt through this class.

All the patches apply to a block while it is in cache, so the model is read once however long the
chain is, and no version in between ever exists whole.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pulse_p2p.codec.block import NOWHERE, apply_hunk, is_dense
from pulse_p2p.codec.patch import Patch
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import Damaged
from pulse_p2p.weights.files import Files
from pulse_p2p.weights.snapshot import Snapshot
from pulse_p2p.weights.table import Block, BlockRef, Positions


class Chain(Snapshot):
    def __init__(self, start: Snapshot, patches: Sequence[Patch]) -> None:
        self.start = start
        self.patches = patches
        self.layout = patches[-1].layout if patches else start.layout

    @cached_property
    def files(self) -> Files:  # type: ignore[override]
        if not self.patches:
            return self.start.files
        contents = {digest_of(content): content for content in self.start.files.values()}
        for patch in self.patches:
            contents |= patch.contents
        return self.patches[-1].files(contents)

    def read(self, block: BlockRef) -> Block:
        return self.trace(block)[0]

    def trace(self, block: BlockRef) -> tuple[Block, Positions | None]:
        """The block, and where it may differ from `start`, unless finding that takes more work."""
        data, first = self._origin(block)
        changed: Positions | None = NOWHERE
        for patch in self.patches[first:]:
            if hunk := patch.hunk(block):
                old, data = data, data if data.flags.writeable else np.empty_like(data)
                listed = apply_hunk(data, hunk, block.dtype, old)
                changed = listed if changed is NOWHERE else None
        return data, changed

    def check_unchanged(self) -> None:
        self.start.check_unchanged()

    def _origin(self, block: BlockRef) -> tuple[Block, int]:
        """The block to start from, and the number of the first patch to apply to it."""
        for number in reversed(range(len(self.patches))):
            before = self.patches[number - 1] if number else self.start
            if block.tensor not in before.layout:
                if not is_dense(self.patches[number].hunk(block)):
                    raise Damaged(f"a patch changes {block.tensor.name!r}, which its parent lacks")
                return np.empty(block.size_bytes, np.uint8), number
        return self.start.read(block), 0
