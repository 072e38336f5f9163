import gc
import os
import signal

import pytest

from tests.devices import GPU
from tests.processes import NodeProcess

# A shell starts a background job with Ctrl-C ignored, and our subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tests send traffic only to loopback, and TRL would report each trainer to the Hugging Face Hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import lives for good, and each full collection would walk all of it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and GPU.startswith("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("it needs a CUDA device")


@pytest.fixture
def start_process(tmp_path):
    """Starts `pulse-p2p node` and its kin on a home in tmp_path, and ends them after the test."""
    started = []

    def start(name, *arguments, **options):
        started.append(NodeProcess(tmp_path / name, *arguments, **options))
        return started[-1]

    yield start
    for node in started:
        node.kill()
