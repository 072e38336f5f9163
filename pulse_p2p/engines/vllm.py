"""Updates vLLM: by sparse_disk patch files where that backend is on, and otherwise by reloading.

With sparse_disk, vLLM keeps a host copy of its own. It builds it from the folder that it last
loaded, and advances it by numbered files. The numbers are ours, not the run's versions, so a jump
or a rollback is one ordinary patch.
"""

import logging
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from pulse_p2p.engines import sparse_disk
from pulse_p2p.engines.engine import Engine, EngineSettings, Overdue, label_of
from pulse_p2p.engines.folders import Folders
from pulse_p2p.errors import Unavailable, describe
from pulse_p2p.model.differences import changed_file
from pulse_p2p.model.host_copy import Changes, HostCopy
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.weights.files import refuse_code

log = logging.getLogger(__name__)

CACHE_PATIENCE_S = 10.0  # an external cache may refuse a reset while it is being written
# The highest patch number that the engine may have seen. It must outlive this process.
_PATCH_COUNT = state.Key("vllm_patch_count", int, 0)


class Vllm(Engine):
    NAME = "vLLM"
    USUAL_URL = "http://127.0.0.1:8000"
    HINTS: ClassVar = {("GET", 404): "start it with VLLM_SERVER_DEV_MODE=1"}

    def __init__(self, home: Home, folders: Folders, settings: EngineSettings) -> None:
        super().__init__(home, folders, settings)
        self._host = HostCopy(settings.host_copy)
        self._patches = folders.root / ".sparse_disk"
        self._is_sparse = False

    def decode_ahead(self) -> bool:
        return self._is_sparse and self._host.decode_ahead(self._home)

    def switch(self, manifest: Manifest) -> None:
        if not self.loaded:
            self._is_sparse = self._backend() == "sparse_disk"
            if not self._is_ours:
                self._home.index.set(_PATCH_COUNT(0))
        elif self._is_sparse:
            if self._host.manifest != self.loaded:
                self._host.apply(self._host.changes_to(self._home, self.loaded))
            if self._patch(self._host.changes_to(self._home, manifest)):
                return
        super().switch(manifest)
        if self._is_sparse:  # make our host copy now, before this version can be pruned
            self._host.apply(self._host.changes_to(self._home, manifest))

    def _patch(self, changes: Changes) -> bool:
        """Update the engine by one patch file, unless these changes call for a full reload."""
        manifest, selected = changes.manifest, sparse_disk.select(changes)
        if selected is None or changed_file(self._host.weights.files, changes.files):
            return False
        if not self._folders.allow_code:
            refuse_code(changes.files)
        if self._settings.every_folder:
            self._write(manifest)
        number = self._home.index.get(_PATCH_COUNT) + 1
        sparse_disk.write(path := sparse_disk.path_of(self._patches, number), selected)
        self._home.index.set(_PATCH_COUNT(number))
        with self._updating(manifest):
            self._pause()
            self._transfer(number)
            self._reset_cache_and_label(manifest)
        self._host.apply(changes)
        path.unlink()
        if self._settings.every_folder:
            self._folders.link(manifest)
        return True

    def _write(self, manifest: Manifest) -> Path:
        return self._folders.write(manifest, self._host.at_hand)

    def _reload(self, folder: Path, manifest: Manifest) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        was_paused = self._is_sparse and self._call("/is_paused", get=True).get("is_paused")
        self._pause()
        if was_paused:
            with suppress(Unavailable):  # an update that was left open would block ours
                self._call("/finish_weight_update", {})
        self._call("/collective_rpc", reload)
        if self._is_sparse:
            try:
                self._rebuild_its_copy()
            except Unavailable as error:
                log.warning("%s; using full reloads instead of sparse_disk", describe(error))
                self._is_sparse, self._host = False, HostCopy(self._settings.host_copy)
                self._call("/collective_rpc", reload)
        self._reset_cache_and_label(manifest)

    def _rebuild_its_copy(self) -> None:
        """Have vLLM make its host copy from the folder that it has just loaded.

        It then replays every patch file from number 1, so we give it empty ones up to the last.
        """
        count = self._home.index.get(_PATCH_COUNT)
        self._clear_patches()
        sparse_disk.write(self._patches / "blank", {})
        for number in range(1, count + 1):
            sparse_disk.path_of(self._patches, number).symlink_to("blank")
        info = {"patch_dir": str(self._patches), "base_version": 0}
        self._call("/init_weight_transfer_engine", {"init_info": info})
        self._transfer(count)
        self._clear_patches()

    def _clear_patches(self) -> None:
        shutil.rmtree(self._patches, ignore_errors=True)
        self._patches.mkdir()

    def _transfer(self, number: int) -> None:
        self._call("/start_weight_update")
        self._call("/update_weights", {"update_info": {"version": number}})
        self._call("/finish_weight_update", {})

    def _reset_cache_and_label(self, manifest: Manifest) -> None:
        """Drop the prefixes that the old weights computed, and label the new weights."""
        give_up_at = time.monotonic() + CACHE_PATIENCE_S
        route = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        while self._call(route).get("success") is not True:
            if time.monotonic() >= give_up_at:
                raise Unavailable("vLLM could not reset its prefix cache")
            time.sleep(0.1)
        self._call("/update_weight_version", {"new_version": label_of(manifest)})

    def _backend(self) -> object:
        config = self._call("/server_info?config_format=json", get=True).get("vllm_config") or {}
        return (config.get("weight_transfer_config") or {}).get("backend")

    def _label(self) -> str:
        return str(self._call("/weight_info", get=True).get("weight_version"))

    def _pause(self) -> None:
        if self._continues:
            return self._suspend()
        if self._settings.drain_s:
            with suppress(Overdue):
                self._call("/pause?mode=wait", timeout_s=self._settings.drain_s)
                return None
        return self._abort()

    def _suspend(self) -> None:
        # Clearing the cache sends the running requests back to the queue, to be recomputed.
        self._call("/pause?mode=keep&clear_cache=true")

    def _abort(self) -> None:
        self._call("/pause?mode=abort")

    def _resume(self) -> None:
        self._call("/resume")
