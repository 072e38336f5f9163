"""Sampling that a verifier can repeat: the Gumbel-max trick, with noise made from a seed.

The token with the highest score plus Gumbel noise is a fair sample of softmax(scores). Noise for a
whole vocabulary would cost milliseconds a token, so the trick is played twice: once to pick a group
of 256 consecutive ids by its total probability, and once to pick a token in that group.

The noise is part of the work protocol. It comes from Philox, whose output numpy keeps stable, and
depends only on the `Draw` and the token id, so it is the same on every device and in every batch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

GROUP_SIZE = 256


class Draw(NamedTuple):
    seed: int
    choice: int
    position: int  # how many tokens come before this one, the prompt's included


def pick(scores: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """One token id for each row of FP32 `scores`, which are logits after every processor."""
    # A chance that FP32 rounds to 0 is too small for any noise to make it win.
    totals = _grouped(scores.softmax(1), 0).sum(2).log_()
    noise = _gumbel(draws, GROUP_SIZE + totals.shape[1]).to(scores.device)
    group = (totals + noise[:, GROUP_SIZE:]).argmax(1)
    members = _grouped(scores, -math.inf)[torch.arange(len(draws), device=scores.device), group]
    return group * GROUP_SIZE + (members + noise[:, :GROUP_SIZE]).argmax(1)


def margins(
    members: torch.Tensor,
    rival_members: torch.Tensor,
    rival_groups: torch.Tensor,
    ids: torch.Tensor,
    draws: Sequence[Draw],
) -> torch.Tensor:
    """By how much each row's token in `ids` lost its draw, or 0 if `pick` would give it.

    `members` are the scores in the token's group. Its rivals are valued by `rival_members` within
    that group, and by `rival_groups`, the log of each group's total, between groups. Those leave
    out the tokens of which we cannot be sure that the volunteer's truncation kept them.
    """
    noise = _gumbel(draws, GROUP_SIZE + rival_groups.shape[1]).to(members.device)
    of_members, of_groups = noise[:, :GROUP_SIZE], noise[:, GROUP_SIZE:]
    rows = torch.arange(len(ids), device=ids.device)
    own_group = members.logsumexp(1) + of_groups[rows, ids // GROUP_SIZE]
    own = (members + of_members)[rows, ids % GROUP_SIZE]
    between = (rival_groups + of_groups).amax(1) - own_group
    within = (rival_members + of_members).amax(1) - own
    return torch.maximum(between, within).clamp(min=0)


def _grouped(values: torch.Tensor, filler: float) -> torch.Tensor:
    if lacking := -values.shape[1] % GROUP_SIZE:
        values = torch.nn.functional.pad(values, (0, lacking), value=filler)
    return torch.unflatten(values, 1, (-1, GROUP_SIZE))


def _gumbel(draws: Sequence[Draw], count: int) -> torch.Tensor:
    bits = [
        np.random.Philox(key=seed % 2**64 | choice << 64, counter=position << 64).random_raw(count)
        for seed, choice, position in draws
    ]
    uniform = ((np.stack(bits) >> 12) + 0.5) / 2**52  # never 0 or 1
    return torch.from_numpy(-np.log(-np.log(uniform))).float()
