import pytest
import torch

from pulse_p2p.api.sampling import truncate
from pulse_p2p.rollouts.checks.truncation import cutoffs
from tests.rollouts.checks.replies import request_of

EDGE = 0.1


@pytest.mark.parametrize("spread", [0.01, 2.0, 8.0])
@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0.01},
        {"top_p": 0.8},
        {"top_p": 0.999999},
        {"top_k": 1},
        {"min_p": 1.0},
        {"top_p": 0.95, "top_k": 20, "min_p": 0.02},
    ],
)
def test_what_the_sampler_keeps_of_noisy_logits_lies_between_the_cutoffs(spread, fields):
    random, request = torch.Generator().manual_seed(0), request_of(**fields)
    ours = (torch.randn(200, 500, generator=random) * spread).bfloat16().float()  # with ties
    ours -= ours.amax(1, keepdim=True)
    theirs = ours + (torch.rand(ours.shape, generator=random) - 0.5) * EDGE
    kept = truncate(theirs.clone(), request).isfinite()
    surely, maybe = cutoffs(ours, ours.exp(), request, torch.full((len(ours), 1), EDGE))
    assert kept[ours >= surely].all() and not kept[ours < maybe].any()


def test_the_cutoffs_of_top_p_are_close_together():
    ours = torch.randn(200, 5000, generator=torch.Generator().manual_seed(0)) * 3
    ours -= ours.amax(1, keepdim=True)
    surely, maybe = cutoffs(ours, ours.exp(), request_of(top_p=0.9), torch.full((200, 1), EDGE))
    unsure = ours.softmax(1).where((ours < surely) & (ours >= maybe), 0.0).sum(1)
    assert unsure.mean() < 0.04
