import pytest
import torch

from pulse_p2p.api.backend import Token
from pulse_p2p.rollouts.checks.readings import Findings
from pulse_p2p.rollouts.checks.tracks import Stretch, Track
from pulse_p2p.rollouts.core.verdicts import Suspicion
from tests.rollouts.checks.replies import request_of

NOISE, COUNT = 0.05, 10_000


def verdict_on(temperature, size):
    """Close contests, as a volunteer sees them whose errors are `size` times the run's noise."""
    random = torch.Generator().manual_seed(0)
    ours = torch.rand(COUNT, 2, generator=random)
    theirs = ours + size * NOISE * torch.randn(COUNT, 2, generator=random)
    logprobs = (theirs / temperature).log_softmax(1)
    ids = logprobs.exp().multinomial(1, generator=random)
    drawn = zip(ids[:, 0].tolist(), logprobs.gather(1, ids)[:, 0].tolist(), strict=True)
    tokens = [Token(id_, logprob=logprob) for id_, logprob in drawn]
    track = Track(0, [0, *ids[:, 0].tolist()], 1, [Stretch(0, COUNT)], False, tokens)
    request = request_of(temperature=temperature, logprobs_mode="processed_logprobs")
    findings = Findings(track, request, [], None, is_seeded=False)
    findings.read(1, ours)
    return Suspicion().add([findings.sample(is_routed=False)], NOISE)


@pytest.mark.parametrize("temperature", [0.01, 0.03, 0.05, 0.1, 1.0])
def test_rounding_passes_at_a_low_temperature_too_and_a_larger_error_does_not(temperature):
    assert verdict_on(temperature, size=1.7).has_record
    assert verdict_on(temperature, size=8).fault
