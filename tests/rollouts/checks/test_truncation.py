import pytest
import torch

from pulse_p2p.api.sampling import truncate
from pulse_p2p.rollouts.checks.scores import Scores
from pulse_p2p.rollouts.checks.truncation import truncated
from tests.rollouts.checks.replies import request_of

EDGE = 0.1


def cutoffs(scores, request):
    return truncated(Scores.of(scores), request, torch.full((len(scores), 1), EDGE))[0]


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
    surely, maybe = map(
        torch.cat, zip(*(cutoffs(few, request) for few in ours.split(4)), strict=True)
    )
    assert kept[ours >= surely].all() and not kept[ours < maybe].any()


def test_the_cutoffs_of_top_p_are_close_together():
    ours = torch.randn(200, 5000, generator=torch.Generator().manual_seed(0)) * 3
    ours -= ours.amax(1, keepdim=True)
    surely, maybe = cutoffs(ours, request_of(top_p=0.9))
    unsure = ours.softmax(1).where((ours < surely) & (ours >= maybe), 0.0).sum(1)
    assert unsure.mean() < 0.04


@pytest.mark.parametrize("fields", [{"top_p": 0.9}, {"top_k": 20}, {"top_p": 0.9999}])
def test_sums_over_the_listed_tokens_are_those_over_the_vocabulary(fields):
    scores = Scores.of(torch.randn(4, 50_000, generator=torch.Generator().manual_seed(0)) * 5)
    found, *bests = truncated(scores, request_of(**fields), torch.full((4, 1), EDGE))
    for least, best in zip(found, bests, strict=True):
        whole = Scores(scores.values.masked_fill(scores.values < least, -torch.inf))
        assert torch.allclose(best.groups, whole.groups, atol=1e-9)
        assert torch.equal(best.members(ids := scores.values.argmax(1)), whole.members(ids))
        assert best.values.shape[1] < 5000 or fields == {"top_p": 0.9999}
