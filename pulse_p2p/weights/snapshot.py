"""One version of a model, wherever it is: in a folder, in memory, or at the end of a chain."""

from collections.abc import Callable, Mapping

from pulse_p2p.common.formats import digest_of
from pulse_p2p.weights.files import Files
from pulse_p2p.weights.parallel import map_blocks
from pulse_p2p.weights.table import Block, BlockRef, Layout, Table, Tensor


class Snapshot:
    """Tensors that can be read block by block from any thread, and the files around them.

    Reading does not verify. Whoever streams a snapshot hashes it, and checks the weights id.
    """

    layout: Layout
    files: Files

    def read(self, block: BlockRef) -> Block:
        """The block's bytes. The caller may change them if the array is writable."""
        raise NotImplementedError

    def check_unchanged(self) -> None:
        """Raise if someone else changed the source while it was being read."""


class InMemory(Snapshot):
    """Each tensor as one flat array of bytes, which may be file-backed."""

    def __init__(self, arrays: Mapping[Tensor, Block], files: Files) -> None:
        self.arrays = arrays
        self.layout = Layout(arrays)
        self.files = files

    def view(self, block: BlockRef) -> Block:
        """A writable view of the block, for changing the weights in place."""
        return self.arrays[block.tensor][block.offset : block.offset + block.size_bytes]

    def read(self, block: BlockRef) -> Block:
        view = self.view(block)
        view.flags.writeable = False
        return view


class Tapped(Snapshot):
    """Passes each block that is read to `tap` too, so that one pass can serve several ends."""

    def __init__(self, source: Snapshot, tap: Callable[[BlockRef, Block], None]) -> None:
        self.layout, self.files = source.layout, source.files
        self._source, self._tap = source, tap

    def read(self, block: BlockRef) -> Block:
        data = self._source.read(block)
        self._tap(block, data)
        return data

    def check_unchanged(self) -> None:
        self._source.check_unchanged()


def hash_blocks(snapshot: Snapshot, label: str = "hashing") -> Table:
    """Read every block once, and return the table of their hashes."""
    layout = snapshot.layout
    digests = b"".join(map_blocks(lambda b: digest_of(snapshot.read(b).data), layout.blocks, label))
    snapshot.check_unchanged()
    return Table(layout, digests)
