"""What the batch asks of a back end: to turn tokens into logits, and to cache what it has read.

A back end knows nothing of requests, sampling or versions. Its weights may change between any two
calls, and its cache then stays as it is. Only the model's thread calls it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray

SPARE_ROWS = 2  # a back end also holds a prompt that is being scored, and a prefix that is new


class Read(NamedTuple):
    row: Hashable  # names one sequence of tokens
    tokens: list[int]  # these follow the tokens that are held for the row
    logit_count: int  # logits are wanted after this many of the last tokens


class Runner(Protocol):
    room: int  # how many tokens the cache can hold
    slice_tokens: int | None  # how much of a prompt to read in one step; None for all of it
    can_cut: bool  # whether a fork may take fewer tokens than its source holds
    most_rows: int  # how many it can hold at once, kept prefixes and `SPARE_ROWS` included
    mixes_prompts: bool  # whether rows with different prompts share a pass, or take turns
    # Of a mixture: the experts that read this many of a row's last tokens, in the shape of
    # `Experts.rows`. It is asked right after the row's logits. None if it cannot tell.
    experts: Callable[[Hashable, int], NDArray[Any]] | None

    @property
    def free(self) -> int:
        """How many more tokens the cache can hold. The caller never reads more than that."""

    def held(self, row: Hashable) -> int:
        """How many of a row's tokens are cached. It stays 0 for a model that has no cache."""

    def read(self, reads: Sequence[Read], *, is_exact: bool = False) -> torch.Tensor:
        """The wanted logits, in order. If this raises, the caller drops these rows.

        Once a row has been given logits, it reads its next token in every step until it is dropped.
        `is_exact` gives up any speed that would change the rounding from that of `generate`,
        in the back ends that run transformers' own code.
        """

    def fork(self, source: Hashable, row: Hashable, length: int) -> None:
        """Let a new row share the first tokens of another. `held` tells whether that worked.

        With `slice_tokens`, it works for all of the source's tokens, or with `can_cut` for any
        number of them, and the new row may then lie unread.
        """

    def drop(self, row: Hashable) -> None:
        """Forget a row, if anything is held for it."""
