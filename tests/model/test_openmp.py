import os
import subprocess
import sys

import psutil
import pytest
import torch

from pulse_p2p.model import openmp
from tests.processes import eventually


def threads():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.skipif(not openmp.function("GOMP_parallel"), reason="needs GNU's OpenMP")
def test_a_dismissed_team_ends_and_later_work_starts_another(request):
    usual = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(usual))
    torch.set_num_threads(2)
    openmp.dismiss_team()
    for _ in range(2):
        before = threads()
        assert torch.ones(1 << 20).sum() == 1 << 20
        team = threads() - before
        assert team
        openmp.dismiss_team()
        eventually(lambda team=team: team.isdisjoint(threads()))


@pytest.mark.slow
def test_importing_the_server_starts_no_team_that_a_fork_would_lose():
    source = """
import psutil, torch
before = psutil.Process().num_threads()
import pulse_p2p.engines.builtin.server, pulse_p2p.model.subscriber
assert psutil.Process().num_threads() == before
"""
    subprocess.run(
        [sys.executable, "-c", source], env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True
    )
