import os
import signal
from contextlib import closing
from unittest import mock

import pytest
import torch

from pulse_p2p.errors import PulseError
from pulse_p2p.rollouts.checks import process
from pulse_p2p.rollouts.checks.process import VerifierProcess
from pulse_p2p.rollouts.core.verdicts import Reply, Verdict
from tests.model.models import tiny
from tests.processes import PATIENCE_S
from tests.rollouts.checks.replies import Run, request_of


def test_it_checks_without_touching_our_torch_and_outlives_its_process(tmp_path, monkeypatch):
    run, request = Run(tmp_path, tiny()), request_of(logit_bias={5: 1.0})
    honest, other = run.answer(request, {0: 0, 5: 2}), run.answer(request_of(seed=8), {0: 2})
    replies = [Reply("ann", request, honest, True), Reply("eve", request, other, True)]
    monkeypatch.setattr(torch, "set_default_dtype", pytest.fail)
    with closing(VerifierProcess(run.training.home, [], max_lag=2)) as verifier:
        verifier._process.kill()
        with pytest.raises(PulseError, match="process has ended"):
            verifier.check(replies)
        with pytest.raises(PulseError, match="--check 0"):
            verifier.fit(10**15)
        verifier.follow()
        ann, eve = verifier.check(replies)
    assert ann == Verdict() and "sampler" in eve.fault
    assert verifier._process.poll() is not None
    with pytest.raises(PulseError, match="closed"):
        verifier.check(replies)
    assert verifier._process.poll() is not None


def test_it_ends_in_mid_call_if_the_gateways_process_is_gone(tmp_path):
    with closing(VerifierProcess(tmp_path, [], max_lag=2)) as verifier:
        os.write(verifier._pipe.fileno(), b"\0\0\1\0")  # a call that never ends
        verifier._process.stdin.close()  # as the system does when its parent is killed
        verifier._process.wait(PATIENCE_S)


@pytest.mark.slow
def test_a_hung_checker_is_replaced_and_one_that_makes_progress_is_waited_for(tmp_path):
    run, request = Run(tmp_path, tiny()), request_of()
    replies = [Reply("ann", request, run.answer(request, {0: 0, 4: 1, 8: 2}), True)]
    with closing(VerifierProcess(run.training.home, [], max_lag=2)) as verifier:
        (hung := verifier._process).send_signal(signal.SIGSTOP)
        verifier._patience_s = 0.2
        with pytest.raises(PulseError, match="did nothing for"):
            verifier.check(replies * 1000)  # which is more than the pipe holds
        assert hung.poll() is not None
        verifier._patience_s = PATIENCE_S
        with mock.patch.object(process, "_receive", wraps=process._receive) as receive:
            assert verifier.check(replies) == [Verdict()]
        assert receive.call_count > 6  # each version's move and slices, and the answer
