"""Which tokens an honest volunteer's top-k, top-p and min-p surely kept, and which they may have.

Its logits differ a little from ours, so a token near the edge may be in or out. That leaves no use
for an exact order, and top-p is found from a histogram of the scores, without sorting them.
Few tokens come near the edge, so the likely ones are listed first, and the rest only weighed.
"""

import math
from typing import NamedTuple

import torch

from pulse_p2p.api.requests import Generation
from pulse_p2p.rollouts.checks.scores import Best, Scores, weights_of

_BINS, _BINS_PER_UNIT = 1024, 32  # the last bin takes every score that is further from the best
_FLOORS = -10.5, -13.0, -16.0, -math.inf  # of the listed scores; each is tried in turn
_SUM_ERROR = 1e-4  # of an FP32 sum over a vocabulary, as a share of the total


class Cutoffs(NamedTuple):
    """A column of scores each."""

    surely: torch.Tensor  # a token with at least this score was kept
    maybe: torch.Tensor  # a token below this was not


def truncated(
    scores: Scores, request: Generation, edges: torch.Tensor
) -> tuple[Cutoffs, Best, Best]:
    """The cutoffs, the tokens that were surely kept, and those that may have been.

    `edges` has, for each row, how far the volunteer's difference of two scores can be from ours.
    """
    highest = scores.values.amax(0)
    for floor in _FLOORS:
        ids = (highest >= floor).nonzero()[:, 0]
        listed = scores.values.index_select(1, ids)
        surely, maybe = _cutoffs(listed, scores.total, request, edges)
        if maybe.min() >= floor:
            break
    surely = surely.maximum(floor + edges)  # or one that is not listed might be its rival
    return Cutoffs(surely, maybe), Best(scores, ids, surely), Best(scores, ids, maybe)


def _cutoffs(
    scores: torch.Tensor, total: torch.Tensor, request: Generation, edges: torch.Tensor
) -> Cutoffs:
    """`scores` are those that are listed, and `total` is the weight of all."""
    surely = maybe = torch.full_like(edges, math.log(request.min_p) if request.min_p else -math.inf)
    if 0 < request.top_k < scores.shape[1]:
        best = scores.topk(request.top_k + 1, sorted=False).values
        first_out, last_in = best.topk(2, largest=False).values.T[:, :, None]
        surely, maybe = surely.maximum(first_out), maybe.maximum(last_in)
    surely, maybe = surely + edges, maybe - edges
    if request.top_p == 1:
        return Cutoffs(surely, maybe)
    nucleus = _nucleus(scores, total, request.top_p, edges, surely)
    return Cutoffs(surely.maximum(nucleus.surely), maybe.maximum(nucleus.maybe))


def _nucleus(
    scores: torch.Tensor,
    total: torch.Tensor,
    top_p: float,
    edges: torch.Tensor,
    surely_left: torch.Tensor,
) -> Cutoffs:
    """Top-p keeps a token if those that are better weigh less than its share of the total."""
    weights = weights_of(scores)
    bins = (scores * -_BINS_PER_UNIT).clamp_(max=_BINS - 1).long()
    above = weights.new_zeros(len(scores), _BINS).scatter_add_(1, bins, weights).cumsum(1)
    above[:, -1:] = total
    numbers = torch.arange(_BINS, device=scores.device)
    floors = (numbers + 1) / -_BINS_PER_UNIT
    floors[-1] = -math.inf
    # Some engines take the share of what the other truncations leave, and some of the whole.
    odds, left = math.log(top_p / (1 - top_p)), above.where(floors >= surely_left, 0.0)
    least = ((odds - edges).sigmoid() - _SUM_ERROR) * left.amax(1, keepdim=True)
    most = ((odds + edges).sigmoid() + _SUM_ERROR) * total
    reach = (numbers + (edges * _BINS_PER_UNIT).ceil().long()).clamp(max=_BINS - 1)
    rivals = above.gather(1, reach) - floors.exp()  # all that may be better than a token in a bin
    surely = (rivals < least).sum(1, keepdim=True) / -_BINS_PER_UNIT
    surely = surely.where(surely < 0, math.inf)  # even the best token may have lost its place
    return Cutoffs(surely, floors[(above[:, :-1] < most).sum(1, keepdim=True)] - edges)
