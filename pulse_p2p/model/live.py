"""A model that moves between a run's versions, for the server, `Subscriber` and the checker.

A move has two phases. `prepare` decodes and verifies a version on the host while the model is in
use, and `commit` writes it while the model is not. `move_to` does both.

New values are written into the model in place. A model was built from its config, so a version
that changes a setting there needs another model. We build one, unless the model is the caller's.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from pulse_p2p.errors import BadInput, PulseError
from pulse_p2p.model.binding import Binding
from pulse_p2p.model.differences import changed_setting, read_config
from pulse_p2p.model.host_copy import Changes, HostCopy
from pulse_p2p.model.loading import Holder, Recipe, build, explained
from pulse_p2p.model.tensors import is_pretrained
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.weights.files import CONFIG, Files
from pulse_p2p.weights.precision import Precision
from pulse_p2p.weights.table import Tensor

# Further ways back are kept while they all take less than this share of the model's size. With a
# hundredth of the weights changed in each version, that is sixteen versions in BF16.
_HISTORY_SHARE = 0.5


class Move(NamedTuple):
    """A prepared version. It is void once another move has been committed."""

    changes: Changes
    binding: Holder
    update: object  # None if `binding` is a new model, which is not on its device yet

    @property
    def manifest(self) -> Manifest:
        return self.changes.manifest

    @property
    def files(self) -> Files:
        return self.changes.files

    @property
    def is_in_place(self) -> bool:
        return self.update is not None


class LiveModel:
    """`source` is the caller's own model, or says how to build a transformers model.

    A patch only leads forwards. With `kept`, each move saves the values that it overwrites, so that
    `move_to` can go back at least that many versions with sparse updates and without the store.
    Calls may come from any thread, but one at a time.
    """

    def __init__(
        self,
        home: Home,
        source: nn.Module | Recipe,
        *,
        host_copy: Path | None = None,
        overflow: Path | None = None,
        strict: bool = True,
        kept: int = 0,
    ) -> None:
        if isinstance(source, Recipe) and source.precision != Precision.FULL:
            host_copy = host_copy or home.path  # in memory it would take twice what the model does
        self._home, self._host, self._kept = home, HostCopy(host_copy, overflow), kept
        self._recipe = source if isinstance(source, Recipe) else None
        self._binding: Holder | None = None
        if not isinstance(source, Recipe):
            self._binding = Binding(source, strict=strict)
        self._last: Changes | None = None  # what was last committed, without its values
        self._unsettled: Changes | None = None  # a commit that the host copy does not have yet
        # The changes that lead to the versions behind this one and ahead of it, the nearest last.
        self._behind: list[Changes] = []
        self._ahead: list[Changes] = []

    @property
    def manifest(self) -> Manifest | None:
        """The version that the model holds. It is None after a commit that could not be undone."""
        is_whole = self._binding and self._binding.is_current
        return self._last.manifest if self._last and is_whole else None

    @property
    def remembered(self) -> dict[int, Manifest]:
        """The versions that `move_to` can reach even if the home has pruned them."""
        known = *self._behind, *self._ahead, *([self._last] if self._last else [])
        return {each.manifest.version: each.manifest for each in known}

    @property
    def files(self) -> Files:
        """The small files of the version that was last committed."""
        return self._last.files if self._last else {}

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The tensors of the version that was last committed."""
        return self._last.table.layout.tensors if self._last else ()

    @property
    def model(self) -> Any:
        """A commit that is not in place puts another model here."""
        assert self._binding, "no version has been committed"
        return self._binding.model

    def move_to(self, target: Manifest) -> None:
        """Make the model hold any version. If this raises, `manifest` says what it holds."""
        if any(way.manifest.version <= target.version for way in self._behind):
            while self._behind and self._version > target.version:
                self._retrace(self._behind, self._ahead)
        while self._ahead and self._ahead[-1].manifest.version <= target.version:
            self._retrace(self._ahead, self._behind)
        if self.manifest != target:
            for stop in self._stops_before(target):
                with suppress(PulseError):  # a bad version must not bar the way to a good one
                    self.commit(self.prepare(stop))
            self.commit(self.prepare(target))

    def prepare(self, target: Manifest) -> Move:
        """Decode and verify a held version. No value changes, so the model may be in use."""
        self.settle()
        changes = self._host.changes_to(self._home, target)
        key = self._changed_setting(changes.files)
        if self._recipe and (key or not self._binding or not changes.keeps_tensors):
            return Move(changes, (self._recipe.build or build)(changes, self._recipe), None)
        if key:
            raise BadInput(
                f"version {target.version} changes {key!r} in {CONFIG}; "
                "build the model again from `pulse-p2p checkout`, with a new Subscriber"
            )
        assert self._binding
        return Move(changes, self._binding, self._binding.prepare(changes))

    def commit(self, move: Move) -> None:
        """The model must not be in use. If this raises, `manifest` says what it holds."""
        is_patched = move.is_in_place and move.changes.keeps_tensors
        is_onward = is_patched and self._version < move.manifest.version
        way_back = [self._way_back(move.changes)] if self._kept and is_onward else []
        self._write(move)
        self._behind, self._ahead = (self._behind + way_back if way_back else []), []
        room_bytes = _HISTORY_SHARE * sum(t.size_bytes for t in move.changes.table.layout.tensors)
        while self._behind[self._kept :] and sum(w.size_bytes for w in self._behind) > room_bytes:
            del self._behind[0]

    def settle(self) -> None:
        """Bring the host copy up to the last commit. The model may be in use.

        `commit` leaves this out to keep its pause short. Any call that needs it does it first.
        """
        if self._unsettled:
            self._host.apply(self._unsettled)
            self._unsettled = None

    def decode_ahead(self) -> bool:
        """Work a little on the next version before it is held. False if there is nothing to do."""
        self.settle()
        return self._host.decode_ahead(self._home)

    def audit(self, *, repair: bool) -> list[str]:
        """Compare every bit of the model with the last commit, and name the tensors that differ."""
        assert isinstance(self._binding, Binding) and self._last
        self.settle()
        checked = self._host.changes_to(self._home, self._last.manifest)
        self._host.apply(checked)  # this repairs the host copy too
        return self._binding.audit(self._host.weights, checked.table, repair=repair)

    def refill(self) -> None:
        """Undo whatever the caller has written into the model."""
        assert isinstance(self._binding, Binding)
        self.settle()
        self._binding.refill(self._host.weights.arrays.__getitem__)

    def close(self) -> None:
        """Free the host copy. The model stays as it is."""
        self._host, self._last, self._unsettled = HostCopy(), None, None
        self._behind, self._ahead = [], []

    @property
    def _version(self) -> int:
        return self._last.manifest.version if self._last else -1

    def _changed_setting(self, files: Files) -> str | None:
        """Name a setting that differs from the model's, once defaults have been filled in."""
        old, new = self.files.get(CONFIG), files.get(CONFIG)
        if not (old and new and old != new and self._binding):
            return None
        if not (self._recipe or is_pretrained(self.model)):
            return None
        kind = None if self._recipe else type(self.model.config)  # the caller's may be its own code
        with explained():
            return changed_setting(*(read_config(f, kind).to_dict() for f in (self.files, files)))

    def _write(self, move: Move) -> None:
        if move.update:
            move.binding.commit(move.update)
        else:
            self._replace(move.binding, move.changes)
        self._last, self._unsettled = replace(move.changes, changed={}), move.changes

    def _replace(self, new: Holder, changes: Changes) -> None:
        """The device never holds both models. If the new one does not fit, the old one returns."""
        old, self._binding = self._binding, None
        self._behind, self._ahead = [], []  # they are for the old model, which may be lost
        with explained():
            if old:
                old.vacate()
            try:
                new.place(changes.new)
            except (
                RuntimeError,
                MemoryError,
                PulseError,
            ):  # each has its way to say that it is full
                new.vacate()
                if old and changes.old:
                    old.place(changes.old.__getitem__)
                    self._binding = old
                raise
        self._binding = new

    def _stops_before(self, target: Manifest) -> list[Manifest]:
        """The last few versions on the way to `target`, to which we may be asked to go back."""
        if not (self._kept and self._last):
            return []
        self._home.refresh()
        recent = self._home.ledger.ancestry(target, 1 + self._kept)[:0:-1]
        return [each for each in recent if each.version > self._version and self._home.holds(each)]

    def _retrace(self, ways: list[Changes], ways_back: list[Changes]) -> None:
        """Take the nearest of `ways`, and add the changes that undo it to `ways_back`."""
        assert self._binding
        self.settle()
        changes, way_back = ways[-1], self._way_back(ways[-1])
        self._write(Move(changes, self._binding, self._binding.prepare(changes)))
        ways.pop()
        ways_back.append(way_back)

    def _way_back(self, changes: Changes) -> Changes:
        assert self._last
        return replace(self._last, old=changes.old, changed=changes.overwritten())
