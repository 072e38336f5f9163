"""The folder H/evidence, with one file for each volunteer that was dropped.

The files are also the list of dropped volunteers: delete one and restart the gateway to pardon it.
"""

import logging
from pathlib import Path

import msgspec

from pulse_p2p.common.disk import make_folder, staged
from pulse_p2p.errors import PulseError, describe
from pulse_p2p.rollouts.core.roster import MAX_REMEMBERED

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 30  # identities are free, so past this only the reason and the receipt are kept


class Case(msgspec.Struct, omit_defaults=True):
    """As JSON, with bytes in base64. The receipt's digests cover `job` and `reply` exactly."""

    format: int
    worker: str
    reason: str
    time: float
    job: str | None = None
    reply: bytes | None = None
    receipt: bytes | None = None


class Evidence:
    def __init__(self, home: Path) -> None:
        self.folder = home / "evidence"
        self._sizes = {path.stem: path.stat().st_size for path in self.folder.glob("*.json")}

    @property
    def workers(self) -> list[str]:
        return list(self._sizes)

    def keep(self, case: Case) -> None:
        """Blocks. For one thread at a time. A volunteer's first case is never overwritten."""
        if case.worker in self._sizes or len(self._sizes) >= MAX_REMEMBERED:
            return
        if sum(self._sizes.values()) + len(data := msgspec.json.encode(case)) > MAX_BYTES:
            data = msgspec.json.encode(msgspec.structs.replace(case, job=None, reply=None))
        try:
            make_folder(self.folder)
            with staged(self.folder / f"{case.worker}.json") as new:
                new.write_bytes(data)
            self._sizes[case.worker] = len(data)
        except (OSError, PulseError) as error:
            log.warning("cannot keep the evidence against %s: %s", case.worker, describe(error))
