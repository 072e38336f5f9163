import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.rollouts.volunteers import volunteer

SCRIPTS = Path(__file__).parents[3] / "scripts"


@pytest.fixture
def script(monkeypatch):
    """A script's names. Running it here saves one import of torch."""
    monkeypatch.syspath_prepend(SCRIPTS)
    threads = torch.get_num_threads()
    yield lambda name: runpy.run_path(str(SCRIPTS / name))
    torch.set_num_threads(threads)


@pytest.mark.slow
def test_training_through_the_swarm_is_bit_identical_to_copying(script, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["bench", "--model", "tiny", "--steps", "3", "--workers", "1"])
    main = script("bench/closed_loop.py")["main"]
    # A worker in this process saves an import of torch. The demo's test starts real ones.
    main.__globals__["workers"] = lambda _, folder, invite: volunteer(folder / "worker", invite)
    main()
    shown = capfd.readouterr().out
    assert shown.count("  equal\n") == 3
    assert "changed 0.00%" not in shown
    assert shown.endswith("bit-identical\n")


@pytest.mark.parametrize("old_words", [[], ["http://127.0.0.1:1", "--model", "tiny"]])
def test_a_worker_is_a_volunteer_with_or_without_the_old_arguments(script, monkeypatch, old_words):
    started = []
    monkeypatch.setattr(os, "execv", lambda _, command: started.append(" ".join(command)))
    script("closed_loop.py")["app"](
        ["work", *old_words, "INVITE", "--home", "w"], standalone_mode=False
    )
    assert "pulse_p2p serve --work" in started[0]
    assert "--join INVITE --home w " in started[0]


def test_patches_do_not_drift_where_added_deltas_do(script, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["bench", "--steps", "10"])
    script("bench/drift.py")["main"]()
    step, patched, _, by_versions, _, by_masters, _ = capfd.readouterr().out.split("\n")[-2].split()
    assert (step, patched) == ("10", "0")
    assert int(by_versions.replace(",", "")) < int(by_masters.replace(",", ""))
