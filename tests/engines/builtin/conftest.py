from contextlib import ExitStack

import pytest
import torch

from tests.engines.builtin.served import Server
from tests.model.models import tiny


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda **options: Server(tmp_path, stack, **options)


@pytest.fixture(scope="module")
def start_shared(tmp_path_factory):
    with ExitStack() as stack:
        yield lambda model: Server(tmp_path_factory.mktemp("server"), stack, model)


@pytest.fixture(scope="module")
def server(start_shared):
    """At version 0, and never updated. In float32, where batching changes little."""
    made = start_shared(tiny(dtype=torch.float32))
    made.manifest = made.advance(step=5)
    return made
