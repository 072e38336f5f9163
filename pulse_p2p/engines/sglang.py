"""Updates SGLang through its route /update_weights_from_disk.

SGLang has no pause that lets requests finish, but the update itself waits for those in flight and
holds back new ones. So to drain, we pause it only at the deadline, or after a failure.
"""

import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from pulse_p2p.engines.engine import Engine, label_of
from pulse_p2p.errors import BadInput, PulseError, Unavailable
from pulse_p2p.protocols.records.signed import Manifest

log = logging.getLogger(__name__)

# Options that keep prefixes outside SGLang, where the flush after an update does not reach them.
_OUTSIDE_CACHES = (
    "hicache_storage_backend",
    "enable_lmcache",
    "enable_unified_cache_external_linker",
)


class Sglang(Engine):
    NAME = "SGLang"
    USUAL_URL = "http://127.0.0.1:30000"
    HINTS: ClassVar = {
        ("GET", 401): "give its --api-key with --engine-api-key",
        ("POST", 401): "give its --admin-api-key with --engine-key",
        ("POST", 403): "start it with --admin-api-key, and give that key with --engine-key",
    }

    def switch(self, manifest: Manifest) -> None:
        if not self.loaded:
            self._check_options()
        super().switch(manifest)

    def _check_options(self) -> None:
        """Refuse a server on which an update would spoil a draft model or leave old prefixes."""
        options = self._call("/server_info", get=True)
        draft = options.get("speculative_draft_model_path")
        if options.get("speculative_algorithm") and draft not in (None, options.get("model_path")):
            raise BadInput(
                "SGLang would load each version into its draft model too; "
                "restart it without --speculative-draft-model-path"
            )
        if option := next(filter(options.get, _OUTSIDE_CACHES), None):
            raise BadInput(
                "SGLang would reuse prefixes that an older version computed; "
                f"restart it without --{option.replace('_', '-')}"
            )
        if self._continues and options.get("disaggregation_mode") == "prefill":
            raise BadInput(
                "a paused SGLang prefill server keeps an older version's prefixes; "
                "use --on-switch drain"
            )
        if not self._is_ours:
            log.info("SGLang will list the model under each version's path, not its present name")

    def _label(self) -> str:
        return str(self._call("/model_info", get=True).get("weight_version"))

    def _reload(self, folder: Path, manifest: Manifest) -> None:
        def end_requests() -> None:
            with suppress(PulseError):  # the update then fails as well, and says why
                self._abort()

        update = {"model_path": str(folder), "weight_version": label_of(manifest)}
        deadline = threading.Timer(self._settings.drain_s, end_requests)
        deadline.daemon = True
        if self._continues:
            self._suspend()
        else:
            deadline.start()
        try:
            reply = self._call("/update_weights_from_disk", update | {"flush_cache": True})
        finally:
            deadline.cancel()
            if deadline.is_alive():
                deadline.join()  # its pause must not arrive after we resume
        if reply.get("success") is not True:
            raise Unavailable(f"SGLang did not load {folder}: {reply.get('message')}")

    def _suspend(self) -> None:
        # Its other such mode, in_place, keeps the requests' caches, and so forbids the flush.
        self._call("/pause_generation", {"mode": "retract"})

    def _abort(self) -> None:
        self._call("/pause_generation", {"mode": "abort"})

    def _resume(self) -> None:
        self._call("/continue_generation", {})
