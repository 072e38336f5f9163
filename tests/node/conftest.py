from functools import partial

import pytest

from tests.node.swarms import start_member


@pytest.fixture
async def start(nursery, tmp_path):
    """`await start(name, invite, **settings)` runs a node on the home tmp_path/name."""
    return partial(start_member, nursery, tmp_path)
