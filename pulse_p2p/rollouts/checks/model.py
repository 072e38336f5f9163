"""Our copy of the model, in FP32, which moves between the run's recent versions.

Replies come from a few versions at once, and a patch only leads forwards. So each move keeps the
values that it overwrote, and moving back is one more sparse update.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pulse_p2p.api.tokenizer import Texts
from pulse_p2p.model.binding import Binding
from pulse_p2p.model.differences import CONFIG, changed_file
from pulse_p2p.model.host_copy import Change, Changes, HostCopy, elements
from pulse_p2p.model.loading import build, explained
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.weights.table import Tensor


class OwnModel:
    """It can go back `kept` versions at once. Older ones are rebuilt from the store's base."""

    def __init__(self, home: Path, device: torch.device, kept: int) -> None:
        self._path, self._device, self._kept = home, device, kept
        self._forget()

    @cached_property
    def _home(self) -> Home:
        return Home(self._path)

    def _forget(self) -> None:
        self._host = HostCopy()
        self._loaded: tuple[Changes, Binding, Texts] | None = None
        # The moves that lead to the versions behind this one and ahead of it, the nearest last.
        self._behind: list[Changes] = []
        self._ahead: list[Changes] = []

    def at(self, target: Manifest) -> tuple[Any, Texts]:
        """The model and its tokenizer. The next call changes that model in place."""
        while any(move.manifest == target for move in self._behind):
            self._move(self._behind.pop(), self._ahead)
        while self._ahead and self._host.manifest != target:
            self._move(self._ahead.pop(), self._behind)
        if self._host.manifest != target:
            for step in self._steps_to(target):
                self._move(self._host.changes_to(self._home, step), self._behind)
                del self._behind[: -self._kept]
        assert self._loaded
        return self._loaded[1].model, self._loaded[2]

    def _steps_to(self, target: Manifest) -> list[Manifest]:
        """We stop at each of the last few versions, as a reply may yet come from one of them."""
        self._home.refresh()
        here = self._host.manifest
        recent = self._home.ledger.ancestry(target, 1 + self._kept)[::-1]
        if not here or here.version >= target.version:
            return [target]
        return [m for m in recent[:-1] if m.version > here.version and self._home.holds(m)] + [
            target
        ]

    def _move(self, changes: Changes, ways_back: list[Changes]) -> None:
        try:
            with explained():
                self._update(changes, ways_back)
            self._host.apply(changes)
        except BaseException:
            self._forget()
            raise

    def _update(self, changes: Changes, ways_back: list[Changes]) -> None:
        if self._loaded:
            old, binding, texts = self._loaded
            if changes.keeps_tensors and old.files.get(CONFIG) == changes.files.get(CONFIG):
                ways_back.append(replace(old, old=changes.old, changed=_overwritten(changes)))
                binding.commit(binding.prepare(changes))
                texts = Texts(changes.files) if changed_file(old.files, changes.files) else texts
                self._loaded = changes, binding, texts
                return
            binding.model.cpu()  # to make room for its successor
        texts = Texts(changes.files)
        binding = build(texts.config, changes, "float32", self._device)
        binding.model.to(self._device)
        self._loaded, self._behind, self._ahead = (changes, binding, texts), [], []


def _overwritten(changes: Changes) -> dict[Tensor, Change]:
    values = {tensor: elements(changes.old[tensor], tensor) for tensor in changes.changed}
    return {
        tensor: Change(where, values[tensor].copy() if where is None else values[tensor][where])
        for tensor, (where, _) in changes.changed.items()
    }
