"""Decides which rows are at the model, and what each one reads in a step.

A row that is generating reads its newest token in every step. Prompts are read beside those, a
slice at a time, and each prompt once for all the rows that begin with it. When the cache is full,
the prefixes of finished rows go first. Then the row that joined last leaves, and is read again when
there is room for it.
"""

from collections.abc import Generator

import torch

from pulse_p2p.engines.builtin.prefixes import Prefixes
from pulse_p2p.engines.builtin.rows import Row, extended
from pulse_p2p.engines.builtin.runner import SPARE_ROWS, Read, Runner

_HEADROOM_TOKENS = 256  # a row joins only if all can then grow this much, or it would soon leave
_PREFIXES_PER_ROW = 8  # for the episodes that wait for a tool while others run


class Batch:
    """A step is `make_room`, any number of `admit`, then `schedule` and `run`."""

    def __init__(self, runner: Runner, max_rows: int) -> None:
        usable = runner.most_rows - SPARE_ROWS
        self.runner, self.max_rows = runner, min(max_rows, usable)
        self.rows: dict[Row, None] = {}  # in the order in which they joined
        self.prefixes = Prefixes(runner, min(_PREFIXES_PER_ROW * max_rows, usable - self.max_rows))
        self._version = 0
        self._spare = 0  # free cells that no row here has a claim to

    def make_room(self, version: int) -> None:
        """Begin a step of this version. The rows that stay can all be read to their end."""
        self._version = version
        self.drop_done()
        while (spare := self.runner.free - sum(map(self._need, self.rows))) < 0:
            if not self.prefixes.shed():
                self.evict(next(reversed(self.rows)))
        self._spare = spare - sum(map(_headroom, self.rows))

    def admit(self, row: Row) -> bool:
        """The row must be no longer than the runner's room."""
        if len(self.rows) >= self.max_rows:
            return False
        if not self._loan(row):
            self.prefixes.lend(row, self._version)
        claim, free = self._need(row) + _headroom(row), self.runner.free
        while claim > self._spare + self.runner.free - free and self.prefixes.shed():
            pass
        self._spare += self.runner.free - free
        if claim > self._spare and self.rows:
            self.prefixes.keep(row)  # which holds only the prefix that it was lent
            self.runner.drop(row)
            return False
        self.rows[row], self._spare = None, self._spare - claim
        return True

    def evict(self, row: Row) -> None:
        del self.rows[row]
        self.runner.drop(row)
        if row.is_generating:
            row.is_generating, row.told = False, None

    def close(self) -> None:
        """Its rows can then join another batch, which reads them again."""
        for row in list(self.rows):
            self.evict(row)

    def drop_done(self) -> None:
        for row in [row for row in self.rows if row.is_done]:
            if row.has_finished:
                self.prefixes.keep(row)
            self.evict(row)

    def schedule(self) -> dict[Row, Read]:
        runner, reads, begun = self.runner, {}, set()
        budget = runner.slice_tokens or 1  # or one whole prompt
        is_sliced = runner.slice_tokens and not self._is_exact
        for row in self.rows:
            if not row.is_generating and (budget <= 0 or id(row.prompt) in begun):
                continue
            if not runner.held(row):
                row.history = ()
                if not row.is_generating and (loan := self._loan(row)):
                    runner.fork(loan[0], row, loan[1])
            start, end = runner.held(row), len(row)
            if not row.is_generating:
                end = min(end, start + budget) if is_sliced else end
                budget -= end - start
                begun.add(id(row.prompt))
            reads[row] = Read(row, row.tokens(start, end), int(end == len(row)))
            row.history = extended(row.history, self._version, end)
        return reads

    def run(self, reads: dict[Row, Read]) -> dict[Row, torch.Tensor]:
        """The FP32 logits of the rows that were read to their end. Each must then get a token."""
        logits = self.runner.read(list(reads.values()), is_exact=self._is_exact).float()
        ready = dict(zip((row for row in reads if reads[row].logit_count), logits, strict=True))
        for row in [row for row in ready if not row.is_generating]:
            for twin in [other for other in self.rows if _are_twins(row, other)]:
                self.runner.drop(twin)
                self.runner.fork(row, twin, len(row))
                twin.history, twin.is_generating, ready[twin] = row.history, True, ready[row]
            row.is_generating = True
        return ready

    def logits_of(self, prompt: list[int]) -> Generator[torch.Tensor]:
        """The logits after each token of an admitted prompt but its last, a slice at a time."""
        scored, size = object(), self.runner.slice_tokens or len(prompt)
        try:
            for at in range(0, len(prompt) - 1, size):
                tokens = prompt[at : at + size]
                yield self.runner.read([Read(scored, tokens, len(tokens))])[: len(prompt) - 1 - at]
        finally:
            self.runner.drop(scored)

    @property
    def _is_exact(self) -> bool:
        return len(self.rows) == 1 and next(iter(self.rows)).is_exact

    def _need(self, row: Row) -> int:
        """How many more cells it takes to read a row to its end."""
        if held := self.runner.held(row):
            return len(row) - held
        return len(row) - (loan[1] if (loan := self._loan(row)) else 0)

    def _loan(self, row: Row) -> tuple[Row, int] | None:
        """An earlier row from which this unread one can be forked, and how many tokens that saves.

        A twin gives all its tokens, once it has read them. Another choice gives the prompt, unless
        an older version read that: a choice that starts now should see the newest weights.
        """
        for other in self.rows:
            if other is row:
                break
            if _are_twins(other, row) and not other.is_generating:
                return other, len(row)
            is_current = not other.history or other.history[0][0] == self._version
            if other.prompt is row.prompt and is_current and self.runner.can_cut:
                return other, len(row.prompt) - 1
        return None


def _are_twins(row: Row, other: Row) -> bool:
    """Whether `other` is still waiting to be read, and has the same tokens."""
    is_sibling = other.prompt is row.prompt and other is not row
    return is_sibling and not other.is_generating and other.made == row.made


def _headroom(row: Row) -> int:
    return min(row.limit - len(row.made), _HEADROOM_TOKENS)
