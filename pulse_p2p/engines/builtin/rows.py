"""One sequence of tokens at the model, and which versions have read it.

The weights may change between any two steps. The cache is kept, so each row notes which version
read which of its tokens. A checker needs that to compute the same logits.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

# Each version that has read some of a row, with the position at which its reading ends.
History = tuple[tuple[int, int], ...]


def extended(history: History, version: int, end: int) -> History:
    earlier = history[:-1] if history and history[-1][0] == version else history
    return (*earlier, (version, end))


class Reuse(NamedTuple):
    """Which of the prefixes that other requests have left a row may build on."""

    scope: Hashable  # only those of rows with the same scope
    min_version: int | None  # the oldest that may have read them; None for the version in use


@dataclass(eq=False)
class Row:
    """One sequence of tokens. Rows with the same `prompt` object can share its keys and values."""

    prompt: list[int]
    made: list[int]
    limit: int  # the most tokens that `made` may have
    is_exact: bool = False  # when it runs alone, it must round as transformers' `generate` does
    reuse: Reuse | None = None  # None if it neither takes a prefix nor leaves one
    is_done: bool = False
    has_finished: bool = False  # it is done because it reached its end, so its cache is sound
    is_generating: bool = False  # it has been given logits since it last joined the batch
    history: History = ()
    told: History | None = ()  # what the reply implies of `history`

    def __len__(self) -> int:
        return len(self.prompt) + len(self.made)

    def tokens(self, start: int, end: int) -> list[int]:
        offset = len(self.prompt)
        return self.prompt[start:end] + self.made[max(start - offset, 0) : max(end - offset, 0)]

    def tell(self) -> list[tuple[int, int]] | None:
        """The `read_by` of the piece that is drawn from this step's logits."""
        told, self.told = self.told, self.history
        if told is not None and extended(told, *self.history[-1]) == self.history:
            return None
        runs = pairwise([(0, 0), *self.history[:-1]])
        return [(version, end - start) for (_, start), (version, end) in runs]
