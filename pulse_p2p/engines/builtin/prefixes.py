"""Keeps the keys and values of finished rows, so that an episode's next turn need not read them.

They stay in the runner's cache only while no running row needs the room, and the one that has been
unused for longest goes first. Each keeps its history, which the row that builds on it inherits.
"""

from collections.abc import Container, Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pulse_p2p.engines.builtin.rows import History, Row
from pulse_p2p.engines.builtin.runner import Runner

_LEAST_TOKENS = 16  # fewer are read as quickly as they are found
_OLDEST = 16  # versions behind the one in use, since a checker must load each that a reply names
_TEMPLATE_TOKENS = 16  # a chat template may spell the end of a prompt differently in the next turn


@dataclass(eq=False)
class _Prefix:
    scope: Hashable
    tokens: NDArray[np.int64]
    prompt_length: int
    history: History

    def shared_with(self, tokens: NDArray[np.int64]) -> int:
        length = min(len(self.tokens), len(tokens))
        differs = self.tokens[:length] != tokens[:length]
        return int(differs.argmax()) if differs.any() else length


class Prefixes:
    def __init__(self, runner: Runner, most: int) -> None:
        self._runner = runner
        self._most = most if runner.slice_tokens else 0  # or it cannot read on from a prefix
        self._kept: dict[_Prefix, None] = {}  # the most recently used comes last

    def keep(self, row: Row) -> None:
        """Take over what the runner holds of a row that is about to be dropped."""
        if not (self._most and row.reuse) or (length := self._runner.held(row)) < _LEAST_TOKENS:
            return
        tokens = np.array(row.tokens(0, length))
        new = _Prefix(row.reuse.scope, tokens, min(len(row.prompt), length), row.history)
        self._runner.fork(row, new, length)
        for old in [old for old in self._kept if _supersedes(new, old)]:
            self._drop(old)
        self._kept[new] = None
        if len(self._kept) > self._most:
            self.shed()

    def lend(self, row: Row, version: int) -> None:
        """Start an unread row from the longest prefix that it may use, if there is one."""
        if not (row.reuse and self._kept):
            return
        tokens = np.array(row.tokens(0, len(row) - 1))  # the last one must be read, for its logits

        def usable(prefix: _Prefix) -> int:
            length = _usable(prefix, row, tokens, version)
            return length if self._runner.can_cut or length == len(prefix.tokens) else 0

        if (length := usable(best := max(reversed(self._kept), key=usable))) >= _LEAST_TOKENS:
            self._runner.fork(best, row, length)
            self._kept[best] = self._kept.pop(best)
            whole = tuple(each for each in best.history if each[1] < length)
            row.history = (*whole, (best.history[len(whole)][0], length))

    def shed(self) -> bool:
        """Give up one prefix. Returns whether there was any."""
        if oldest := next(iter(self._kept), None):
            self._drop(oldest)
        return oldest is not None

    def keep_only(self, versions: Container[int]) -> None:
        """Give up all that any other version has read."""
        for prefix in list(self._kept):
            if not all(version in versions for version, _ in prefix.history):
                self._drop(prefix)

    def _drop(self, prefix: _Prefix) -> None:
        del self._kept[prefix]
        self._runner.drop(prefix)


def _usable(prefix: _Prefix, row: Row, tokens: NDArray[np.int64], version: int) -> int:
    """How many of a prefix's tokens a row may take.

    What an older version read is only for a later turn of the same episode. Otherwise a common
    system prompt would make every reply stale, and every check slow, for a small saving.
    """
    assert row.reuse
    first_reader, allowed = prefix.history[0][0], row.reuse.min_version
    oldest = version if allowed is None else max(allowed, version - _OLDEST)
    if prefix.scope != row.reuse.scope or first_reader < oldest:
        return 0
    shared = prefix.shared_with(tokens)
    is_later_turn = prefix.prompt_length - _TEMPLATE_TOKENS <= shared
    is_later_turn &= len(row.prompt) > prefix.prompt_length
    return shared if first_reader == version or is_later_turn else 0


def _supersedes(new: _Prefix, old: _Prefix) -> bool:
    is_as_fresh = new.history[0][0] >= old.history[0][0]
    return new.scope == old.scope and is_as_fresh and old.shared_with(new.tokens) == len(old.tokens)
