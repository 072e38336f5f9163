"""Publishing a small model in segments, and stopping in the middle."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from pulse_p2p.protocols.policy import segments
from pulse_p2p.weights import parallel
from tests.processes import PATIENCE_S

# Three blocks, of which the first two have hunks of several chunks each.
MODEL = {"weights": 600_000, "lr": 1e-4}


@pytest.fixture
def small_segments(monkeypatch):
    """A segment for each large block."""
    monkeypatch.setattr(segments, "MIN_WEIGHT_BYTES", 1)
    monkeypatch.setattr(parallel, "_BATCH_BLOCKS", 1)


@contextmanager
def halfway(publish, error=None):
    """Hold `publish` after its first block while the body runs. It then goes on, or raises."""
    is_held, may_go = threading.Event(), threading.Event()

    def hold(*_):
        is_held.set()
        assert may_go.wait(PATIENCE_S)
        if error:
            raise error

    with ThreadPoolExecutor(1, initializer=parallel.progress.set, initargs=[hold]) as pool:
        job = pool.submit(publish)
        try:
            assert is_held.wait(PATIENCE_S)
            yield job
        finally:
            may_go.set()
