"""Sends tokens to the experts that a volunteer reports, and notes how near the top those were.

Rounding flips a router's near ties, and one flip moves every later number. So our model is made to
choose as the volunteer did. Routers differ in all but their last step, a top-k of some scores, and
that step is the one that we replace.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from pulse_p2p.engines.builtin.experts import routed_layers
from pulse_p2p.errors import Unavailable
from pulse_p2p.rollouts.checks.tracks import Routes, Track

_UNKNOWN = -1  # the experts of a token for which none were reported


@contextmanager
def replayed(model: Any, tracks: Sequence[Track], start: int, end: int) -> Iterator[None]:
    """Around a pass in which each track reads the positions from `start` to `end`."""
    routes = [track.routes for track in tracks]
    if not (known := next(filter(None, routes), None)):
        yield
        return
    claimed = np.stack([_between(each or known, start, end, bool(each)) for each in routes])
    replay = _Replay(torch.from_numpy(claimed).flatten(0, 1).to(model.device), known.expert_count)
    with ExitStack() as hooks:
        for number, block, experts in routed_layers(model):
            hooks.enter_context(block.register_forward_pre_hook(partial(replay.begin, number)))
            hooks.enter_context(experts.register_forward_pre_hook(replay.end))
        with replay:
            yield
    for each, found in zip(routes, replay.shortfalls().view(len(tracks), -1).numpy(), strict=True):
        if each:  # a dithered pass may come closer to the volunteer's rounding than the first did
            own = each.shortfalls[start:end]
            np.fmin(own, found[: len(own)], out=own)


def _between(routes: Routes, start: int, end: int, is_own: bool) -> Any:
    rows = np.full((end - start, *routes.ids.shape[1:]), _UNKNOWN, np.int64)
    first = max(start, routes.first)
    if is_own and first < end:
        own = routes.ids[first - routes.first : end - routes.first]
        rows[first - start :][: len(own)] = own
    return rows


class _Replay(TorchFunctionMode):
    """`claimed` is an array of the pass's tokens by layers by experts."""

    def __init__(self, claimed: torch.Tensor, expert_count: int) -> None:
        self._claimed, self._expert_count = claimed, expert_count
        self._is_known = claimed[:, 0, 0] != _UNKNOWN
        self._worst = torch.zeros(len(claimed), device=claimed.device)
        self._layer: int | None = None  # whose router is running
        self._replayed: set[int] = set()

    def begin(self, layer: int, *_: object) -> None:
        self._layer = layer

    def end(self, *_: object) -> None:
        if self._layer not in self._replayed:
            raise Unavailable("the experts of this kind of mixture cannot be checked")
        self._layer = None

    def shortfalls(self) -> torch.Tensor:
        """For each token, the most by which an expert fell short of being chosen."""
        dense = [n for n in range(self._claimed.shape[1]) if n not in self._replayed]
        ids = self._claimed[:, sorted(self._replayed)].sort(2).values
        is_impossible = (ids.diff(dim=2) == 0).flatten(1).any(1)
        is_impossible |= (self._claimed[:, dense] != 0).flatten(1).any(1)
        return self._worst.masked_fill(is_impossible, math.inf).where(self._is_known, 0.0).cpu()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if self._layer is None or func not in (torch.topk, torch.Tensor.topk):
            return result
        scores = args[0]
        if scores.shape[:-1] != self._worst.shape or self._expert_count % scores.shape[1]:
            return result
        return torch.return_types.topk(self._choose(scores, result, self._layer))

    def _choose(
        self, scores: torch.Tensor, ours: Any, layer: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Some routers first choose among groups of experts. Then the claimed ones' groups win."""
        group_size, count = self._expert_count // scores.shape[1], ours.indices.shape[1]
        wanted = self._claimed[:, layer].clamp(min=0) // group_size
        ids = scores.scatter(1, wanted, math.inf).topk(count).indices
        ids = ids.where(self._is_known[:, None], ours.indices)
        self._worst = self._worst.maximum(_shortfall(scores.float(), ours.indices, ids))
        if group_size == 1:
            self._replayed.add(layer)
        return scores.gather(1, ids), ids


def _shortfall(scores: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """How far the worst of their choices is below the worst of ours, in standard deviations."""
    if (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.01).all():
        scores = scores.clamp(min=1e-30).log()  # noise is even among logits, not probabilities
    finite = scores.where(scores.isfinite(), math.nan)
    spread = (finite - finite.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
    gap = scores.gather(1, ours).amin(1) - scores.gather(1, theirs).amin(1)
    return (gap / spread).nan_to_num(0.0, math.inf)
