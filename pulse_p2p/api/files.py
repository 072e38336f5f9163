"""A version's small files and tokenizer, for those who hold no model."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import open_version
from pulse_p2p.weights.files import Files

if TYPE_CHECKING:
    from pulse_p2p.api.tokenizer import Texts


class SmallFiles:
    """Its methods block, and may be called from any thread."""

    def __init__(self, home: Path) -> None:
        self._path, self._lock = home, threading.Lock()
        self._texts: tuple[bytes, Texts] | None = None

    def files(self, manifest: Manifest) -> Files:
        return open_version(Home(self._path), manifest).files

    def texts(self, manifest: Manifest) -> "Texts":
        """Needs transformers. It is the same object for as long as the files stay the same."""
        from pulse_p2p.api.tokenizer import Texts

        with self._lock:
            if not self._texts or self._texts[0] != manifest.files_id:
                self._texts = manifest.files_id, Texts(self.files(manifest))
            return self._texts[1]
