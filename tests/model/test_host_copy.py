import numpy as np
import pytest

from pulse_p2p.codec.chain import Chain
from pulse_p2p.common.disk import UnnamedFile
from pulse_p2p.errors import Damaged
from pulse_p2p.model.host_copy import HostCopy
from pulse_p2p.model.stored import elements
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import open_patches
from pulse_p2p.weights.files import make_shards
from pulse_p2p.weights.snapshot import InMemory
from pulse_p2p.weights.table import BLOCK_BYTES, Layout, Tensor

LARGE = Tensor("large", "BF16", (BLOCK_BYTES // 2 + 4096,))  # a whole block and a short one
SMALL = [Tensor(dtype, dtype, (4096,)) for dtype in ("F32", "F8_E4M3", "F4", "I32", "C64", "F64")]
EMPTY = Tensor("empty", "BF16", (0,))


class Run:
    """A run, and a host copy that starts at its version 0."""

    def __init__(self, path, folder=None, overflow=None):
        self.home, self.host, self._rng = (
            Home.create(path, []),
            HostCopy(folder, overflow),
            np.random.default_rng(0),
        )
        self.arrays = {
            tensor: self._rng.integers(0, 64, tensor.size_bytes, np.uint8)  # far from any NaN
            for tensor in (LARGE, EMPTY, *SMALL)
        }
        self.host.apply(self.host.changes_to(self.home, self.publish({})))

    def publish(self, moves):
        """Move each tensor's elements in a slice."""
        for tensor, where in moves.items():
            elements(self.arrays[tensor], tensor)[where] += 1
        weights = InMemory(self.arrays, make_shards(Layout(self.arrays)))
        return publish(self.home, weights, base_every=100, cache=False)

    def assert_exact(self, changes):
        """Sparse changes name just the elements that differ, and all lead to the new weights."""
        for tensor, new in self.arrays.items():
            old = self.host.weights.arrays[tensor]
            differing = np.flatnonzero(elements(old, tensor) != elements(new, tensor))
            assert (tensor in changes.changed) == bool(differing.size)
            if differing.size and (indices := changes.changed[tensor].indices) is not None:
                assert np.array_equal(indices, differing)
        self.host.apply(changes)
        assert all(np.array_equal(self.host.weights.arrays[t], a) for t, a in self.arrays.items())


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "home")


def test_one_sparse_patch_is_prepared_without_comparing_any_floats(run, monkeypatch):
    target = run.publish(dict.fromkeys([LARGE, *SMALL[:3]], np.s_[::97]))
    with monkeypatch.context() as patched:
        patched.delattr(np, "flatnonzero")
        changes = run.host.changes_to(run.home, target)
    run.assert_exact(changes)


@pytest.mark.parametrize(
    ("steps", "is_sparse"),
    [
        ([np.s_[::97]], True),
        ([np.s_[::97], np.s_[::89]], True),
        ([np.s_[-4096:]], True),  # all of the short block, but little of the tensor
        ([np.s_[:-4096:3]], False),
        ([np.s_[:]], False),
    ],
)
def test_changes_are_exact_whatever_the_hunks_and_however_many(run, steps, is_sparse):
    for where in steps:
        target = run.publish(dict.fromkeys([LARGE, *SMALL], where))
    changes = run.host.changes_to(run.home, target)
    assert (changes.changed[LARGE].indices is not None) == is_sparse
    run.assert_exact(changes)


def test_blocks_may_be_decoded_in_any_order_and_are_checked_at_the_end(run):
    target = run.publish({LARGE: np.s_[::97]})
    chain = Chain(run.host.weights, open_patches(run.home, [target]))
    preparation, blocks = run.host.begin(chain), chain.layout.blocks
    decoded = [preparation.decode(block) for block in reversed(blocks)][::-1]
    with pytest.raises(Damaged, match="do not have the id"):
        preparation.finish(target, [*decoded[:-1], decoded[0]._replace(changes=0)])
    run.assert_exact(preparation.finish(target, decoded))


def test_a_copy_on_disk_is_exact_seldom_written_and_keeps_few_changes_in_memory(
    tmp_path, monkeypatch
):
    run, written, write = Run(tmp_path / "home", tmp_path / "copy"), [], UnnamedFile.write
    monkeypatch.setattr(
        UnnamedFile, "write", lambda f, at, data: written.append(len(data)) or write(f, at, data)
    )
    sparse = [np.s_[start % 7 :: 97 + start] for start in range(12)]
    for where in *sparse, np.s_[::10], np.s_[:], np.s_[::89]:
        target = run.publish(dict.fromkeys([LARGE, *SMALL], where))
        changes = run.host.changes_to(run.home, target)
        held = [c for c in changes.changed.values() if isinstance(c.held, np.ndarray)]
        assert sum(change.size_bytes for change in held) <= changes.table.layout.size_bytes / 8
        assert all(np.array_equal(changes.new(t), array) for t, array in run.arrays.items())
        run.assert_exact(changes)
        if where == sparse[-1]:
            assert 0 < sum(written) < 3 * changes.table.layout.size_bytes
    assert not list((tmp_path / "copy").iterdir())


def test_large_changes_overflow_to_disk_and_leave_a_copy_in_memory_as_it_was(tmp_path):
    run = Run(tmp_path / "home", overflow=tmp_path / "overflow")
    for where, overflows in (np.s_[::97], False), (np.s_[::10], True), (np.s_[:], True):
        changes = run.host.changes_to(run.home, run.publish({LARGE: where}))
        assert isinstance(changes.changed[LARGE].held, np.ndarray) != overflows
        run.assert_exact(changes)
