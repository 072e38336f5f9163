"""Plans for a home's model: once before any weights are fetched, and again before each load.

Much can change during a download or a pause, so a later plan measures the memory again. It keeps
the device and the precision, or a game that was running at the end of a pause would leave the
volunteer on the CPU for good.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pulse_p2p.common.disk import free_space
from pulse_p2p.common.memory import Limit, resident_bytes
from pulse_p2p.common.units import show_bytes
from pulse_p2p.engines.builtin.sizing.machine import survey, why_unservable
from pulse_p2p.engines.builtin.sizing.plan import Machine, OnDisk, Plan, Wishes, decide
from pulse_p2p.engines.builtin.sizing.sizes import Sizes
from pulse_p2p.errors import Damaged, PulseError, Unavailable
from pulse_p2p.node.status import Section
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store import work
from pulse_p2p.store.home import Home
from pulse_p2p.store.pause import current_pause
from pulse_p2p.store.rebuild import open_version
from pulse_p2p.weights.files import CONFIG, Files
from pulse_p2p.weights.precision import Precision
from pulse_p2p.weights.table import Tensor

log = logging.getLogger(__name__)

NOTICE_S = 2.0  # for a peer to pass on the gateway's newest notice, once we are linked
_POLL_S = 0.1
_NO_NOTICE = (
    "this model needs 8 bits here, and no gateway has said yet whether it takes such work. "
    "The download waits for that, unless you pass --precision"
)


class Outline(NamedTuple):
    """A model without its weights."""

    tensors: Sequence[Tensor]
    files: Files

    @property
    def shape(self) -> object:
        """Equal for versions that one plan suits."""
        return self.tensors, self.files.get(CONFIG)


def outline_of(home: Home, version: Manifest | None = None) -> Outline | None:
    """That of a held version, or else of the newest base whose index has come."""
    with suppress(PulseError, OSError):  # it is damaged, which a node mends
        if held := version or home.newest_held():
            chain = open_version(home, held)
            return Outline(chain.layout.tensors, chain.files)
    for base in reversed(home.bases()):
        if base.base_index and base.base_index.item in home.complete:
            with suppress(Damaged, OSError):
                table, files = home.base_info(base)
                return Outline(table.layout.tensors, files)
    return None


def download_bytes(home: Home) -> int:
    """What a home that holds no version has yet to fetch."""
    head = home.ledger.head
    if not head or home.newest_held():
        return 0
    base = home.ledger.line.get(head.base_version)
    index_bytes = base.base_index.size_bytes if base and base.base_index else 0
    return max(index_bytes + head.base_bytes + head.chain_bytes - home.disk_bytes(), 0)


def taken_precision(home: Home) -> Precision | None:
    """The lowest at which the run takes work, if its gateway has said."""
    return notice.precision if (notice := work.last_heard(home).notice) else None


class Planner:
    """`folder` is the volunteer's place for the host copy. A visitor's is `near` its real home."""

    def __init__(
        self, home: Home, wishes: Wishes, folder: Path | None = None, *, near: Path | None = None
    ) -> None:
        self.folder = folder or near or home.path
        self._home, self._wishes = home, replace(wishes, has_copy_on_disk=folder is not None)
        self._plan: Plan | None = None
        self._waiting = "waiting to learn the model's size"
        self._shape: object = None
        self._first_limits: Sequence[Limit] = ()

    def machine(self, outline: Outline) -> Machine:
        disk_bytes = free_space(self.folder) - download_bytes(self._home)
        machine = survey(*outline, self._wishes, disk_bytes)
        # What running has added to the process is in every estimate, and must not count twice.
        self._first_limits = self._first_limits or machine.limits
        used = {limit.source: limit.used_bytes for limit in self._first_limits}
        limits = [
            Limit(limit.source, limit.room_bytes - own, own)
            for limit in machine.limits
            for own in [min(limit.used_bytes, used.get(limit.source, limit.used_bytes))]
        ]
        return replace(machine, limits=limits)

    def first(self, check: Callable[[], None], *, works: bool) -> Plan:
        """Waits for the model's outline, and for the gateway's terms if they matter.

        Raises if the model does not fit. `check` is called while it waits.
        """
        home = self._home
        while home.newest_held() and (pause := current_pause(home.index)):
            self._waiting = f"no model is loaded, since work is {pause.text}"
            self._wait(check)  # the memory is not ours to count on yet
        while not (outline := outline_of(home)):
            self._wait(check)
        linked_at, machine = time.monotonic(), self.machine(outline)
        sizes = Sizes.of(*outline)
        plan = decide(sizes, machine, self._wishes)
        if (lacking_bytes := download_bytes(home)) > (free_bytes := free_space(home.path)):
            raise Unavailable(
                f"the model takes {show_bytes(lacking_bytes)} of disk, and {home.path} has "
                f"{show_bytes(free_bytes)} free; make room, or name another --home"
            )
        if works and plan.precision != Precision.FULL:
            has_fallen = self._wishes.precision is None
            if self._taken(check, linked_at + NOTICE_S, waits=has_fallen) == Precision.FULL:
                if has_fallen:
                    plan = decide(sizes, machine, self._wishes, may_fall=False)
                else:
                    log.warning("this run takes no 8-bit work, so it will give this node none")
        if lacking_bytes and (reason := why_unservable(outline.files)):
            log.warning("this server cannot run the newest base: %s", reason)
        self._wishes = replace(self._wishes, device=plan.place.device, precision=plan.precision)
        return self._adopt(plan)

    def again(self, version: Manifest) -> Plan:
        """Call it while no model is loaded. Raises if this version does not fit now."""
        assert self._plan
        if not (outline := outline_of(self._home, version)):
            return self._plan  # the load will name the damage
        self._shape = outline.shape
        return self._adopt(decide(Sizes.of(*outline), self.machine(outline), self._wishes))

    def is_outgrown(self, loaded: Manifest, version: Manifest) -> bool:
        """Whether the loaded model must go to make way. Raises if this version would not fit."""
        assert self._plan
        if (version.files_id, version.model_bytes) == (loaded.files_id, loaded.model_bytes):
            return False
        if not (outline := outline_of(self._home, version)) or outline.shape == self._shape:
            return False
        machine, old = self.machine(outline), self._plan
        places = [  # as they would be without the loaded model
            replace(place, free_bytes=place.free_bytes and place.free_bytes + old.device_bytes)
            for place in machine.places
        ]
        new = decide(Sizes.of(*outline), replace(machine, places=places), self._wishes)
        is_tight = new.on_disk != OnDisk.NOTHING or self._wishes.max_bytes is not None
        is_resized = version.model_bytes != loaded.model_bytes
        if not (is_outgrown := new.place.backend != old.place.backend or (is_tight and is_resized)):
            self._shape = outline.shape
        return is_outgrown

    def section(self) -> Section:
        if not self._plan:
            return Section(self._waiting, is_waiting=True)
        return Section(f"{show_bytes(resident_bytes())} now. The model {self._plan.text}")

    def _taken(self, check: Callable[[], None], due_at: float, *, waits: bool) -> Precision | None:
        """A stored notice may be old, so a refusal is believed only once a newer one is due."""
        while (taken := taken_precision(self._home)) != Precision.EIGHT_BIT:
            if time.monotonic() >= due_at and (taken or not waits):
                break
            if time.monotonic() >= due_at and self._waiting != _NO_NOTICE:
                self._waiting = _NO_NOTICE
                log.warning("%s", _NO_NOTICE)
            self._wait(check)
        return taken

    def _adopt(self, plan: Plan) -> Plan:
        old, self._plan = self._plan, plan
        if not old or old.place.backend != plan.place.backend or old.on_disk != plan.on_disk:
            log.info("the model %s", plan.text)
        return plan

    def _wait(self, check: Callable[[], None]) -> None:
        check()
        time.sleep(_POLL_S)
        self._home.refresh()
