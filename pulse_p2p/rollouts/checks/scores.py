"""Rows of scores over a vocabulary, and the sums that the checks take over them."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import torch

from pulse_p2p.api.sampling import check_finite
from pulse_p2p.api.seeded import GROUP_SIZE

_LOG2_E = math.log2(math.e)
_CACHED_VALUES = 1 << 17  # these and their weights stay in the cache of a CPU's core


def weights_of(scores: torch.Tensor, power: float = 1.0) -> torch.Tensor:
    return (scores * (power * _LOG2_E)).exp2_()  # exp is slow on minus infinity


class Scores:
    """FP32 rows whose best is 0, filled up with minus infinity to whole groups."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values

    @classmethod
    def of(cls, logits: torch.Tensor, temperature: float = 1.0) -> Self:
        rows, count = logits.shape
        values = logits.new_empty(rows, count + -count % GROUP_SIZE, dtype=torch.float32)
        values[:, :count], values[:, count:] = logits, -math.inf
        check_finite(best := values.amax(1, keepdim=True))
        values -= best
        return cls(values if temperature == 1 else values.div_(temperature))

    @cached_property
    def groups(self) -> torch.Tensor:
        """The weight of each of the sampler's groups. A token's weight is e to its score."""
        return torch.cat([torch.unflatten(w, 1, (-1, GROUP_SIZE)).sum(2) for w in self._powers(1)])

    @cached_property
    def total(self) -> torch.Tensor:
        return self.groups.sum(1, keepdim=True)

    def total_to(self, power: float) -> torch.Tensor:
        """The total if each weight is raised to this power."""
        return torch.cat([weights.sum(1, keepdim=True) for weights in self._powers(power)])

    def at(self, ids: torch.Tensor) -> torch.Tensor:
        """`ids` has a row of token ids for each row."""
        return self.values.gather(1, ids)

    def members(self, ids: torch.Tensor) -> torch.Tensor:
        """The scores in the group of each row's token."""
        starts = ids[:, None] // GROUP_SIZE * GROUP_SIZE
        return self.at(starts + torch.arange(GROUP_SIZE, device=ids.device))

    def _powers(self, power: float) -> Iterator[torch.Tensor]:
        rows = _CACHED_VALUES // self.values.shape[1] if self.values.is_cpu else len(self.values)
        return (weights_of(part, power) for part in torch.split(self.values, max(rows, 1)))


class Best(Scores):
    """The scores that reach each row's `least`. Those are few, and are all in the columns `ids`.

    `values` has only those columns, so a sum costs far less than one over the vocabulary.
    """

    def __init__(self, whole: Scores, ids: torch.Tensor, least: torch.Tensor) -> None:
        self._whole, self._ids, self._least = whole, ids, least
        super().__init__(self._cut(whole.values.index_select(1, ids)))

    @cached_property
    def groups(self) -> torch.Tensor:
        sums = torch.zeros_like(self._whole.groups)
        return sums.index_add_(1, self._ids // GROUP_SIZE, weights_of(self.values))

    def at(self, ids: torch.Tensor) -> torch.Tensor:
        return self._cut(self._whole.at(ids))

    def _cut(self, values: torch.Tensor) -> torch.Tensor:
        return values.masked_fill_(values < self._least, -math.inf)
