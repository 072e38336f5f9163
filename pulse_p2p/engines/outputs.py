"""What `node` does with --out and --engine: it puts together a folder, an engine and the hooks."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from pulse_p2p.common.units import show_bytes, show_duration
from pulse_p2p.engines import external
from pulse_p2p.engines.engine import Engine, EngineSettings
from pulse_p2p.engines.folders import Folders, claimed
from pulse_p2p.engines.hook import Hooks
from pulse_p2p.engines.started.launch import Launch
from pulse_p2p.engines.started.vllm import StartedVllm
from pulse_p2p.model.follow import Follower
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home

log = logging.getLogger(__name__)

_USUAL_STEP_S = 60
_7B_BYTES = 14 * 10**9


@dataclass
class Outputs:
    root: Path  # the folder of versions
    engine_settings: EngineSettings | None = None
    on_update: str | None = None
    on_withdraw: str | None = None
    min_interval_s: float = 0.0
    allow_code: bool = False
    launch: Launch | None = None  # if the node starts the engine itself
    engine: Engine | None = field(default=None, init=False)  # once `follow` has started
    _follower: Follower | None = field(default=None, init=False)

    def follow(self, path: Path, emit: Callable[..., None], check: Callable[[], None]) -> NoReturn:
        """Keep them at the newest version of the home at `path`, until `check` raises."""
        with claimed(self.root), ExitStack() as stack:
            home = Home(path)
            folders = Folders(home, self.root, allow_code=self.allow_code)
            settings, started = self.engine_settings, None
            if settings and self.launch:
                started = StartedVllm(home, folders, settings, self.launch, emit, check)
                self.engine = stack.enter_context(closing(started))
            elif settings:
                self.engine = external.named(settings.name)(home, folders, settings)
            hooks = Hooks(home, folders, self.on_update, self.on_withdraw)
            self._warn_of_writes(home.ledger.head)
            self._follower = Follower(
                home,
                self.engine or folders,
                emit,
                min_interval_s=self.min_interval_s,
                on_update=hooks.updated,
                on_withdraw=hooks.withdrawn,
                release=started.release if started else None,
            )
            self._follower.run(check, self.engine.decode_ahead if self.engine else lambda: False)

    def is_current(self) -> bool:
        """Whether the newest held version is in place, and its hook has run."""
        return self._follower is not None and self._follower.is_current()

    def _warn_of_writes(self, head: Manifest | None) -> None:
        interval_s = max(self.min_interval_s, _USUAL_STEP_S)
        size_bytes = head.model_bytes if head else _7B_BYTES
        engine = self.engine_settings
        if self.launch and self.launch.has_sparse_disk and engine and not engine.every_folder:
            return  # it warns by itself, if memory is too short for that
        unless = (
            self.engine.TAKES_PATCHES_IF
            if self.engine and engine and not engine.every_folder
            else ""
        )
        log.warning(
            "%seach switch writes the whole model to %s: %s a day for %s, at one switch in %s. "
            "That wears a disk; --min-interval makes it less.",
            f"unless {unless}, " if unless else "",
            self.root.resolve(),
            show_bytes(size_bytes * 86400 / interval_s),
            "this model" if head else "a 7B model",
            show_duration(interval_s),
        )
