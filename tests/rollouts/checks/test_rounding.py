"""Replies from 8-bit weights, checked on the one copy of the model."""

import pytest
import torch

from pulse_p2p.model.coded import Coded
from pulse_p2p.rollouts.core.verdicts import Reply, Verdict
from pulse_p2p.tools.demo.cheat import quantised
from pulse_p2p.weights.precision import Precision
from tests.model.models import tiny
from tests.rollouts.checks.architectures import ARCHITECTURES
from tests.rollouts.checks.replies import Run, Volunteer, request_of

SWITCHES = {0: 0, 10: 1, 20: 2}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt-oss"])
def test_the_checker_has_each_precisions_very_weights_in_any_order(tmp_path, kind):
    run = Run(tmp_path, ARCHITECTURES[kind]())
    volunteers = {p: Volunteer(run.training.home, precision=p) for p in Precision}
    run.verifier.follow()
    for version, precision in (2, "8bit"), (2, "full"), (0, "8bit"), (1, "8bit"), (2, "full"):
        manifest, theirs = run.volunteer.home.ledger.line[version], volunteers[precision].live
        theirs.move_to(manifest)
        ours = run.verifier._readers[0].move_to(manifest, precision).model.state_dict()
        for name, held in theirs.model.state_dict(keep_vars=True).items():
            assert torch.equal(ours[name], held.decoded() if isinstance(held, Coded) else held)


def test_both_precisions_pass_in_one_batch_and_4_bits_do_not_pass_for_8(tmp_path):
    run, request = Run(tmp_path, tiny(intermediate_size=64)), request_of(n=8, max_tokens=40)
    small, cheat = (Volunteer(run.training.home, precision=p) for p in ("8bit", "full"))
    for weight in (w for w in cheat.live.model.parameters() if w.dim() > 1 and len(w) != 257):
        weight.data.copy_(quantised(weight.data, 4))
    cheat.precision = Precision.EIGHT_BIT
    made = small.answer(request, SWITCHES), run.answer(request, SWITCHES)
    replies = enumerate([*made, cheat.answer(request, {0: 2})])
    *honest, caught = run.verifier.check([Reply(str(n), request, e, True) for n, e in replies])
    assert honest == [Verdict()] * 2 and "logprobs" in caught.fault
    noises = run.verifier.judge.noises
    assert noises["full"].level < noises["8bit"].level < 3 * noises["full"].level
