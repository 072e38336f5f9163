"""The folder H/evidence, with one file for each volunteer that was dropped.

The files are also the list of dropped volunteers, so deleting one pardons its volunteer.
"""

import time
from pathlib import Path
from typing import Self

import msgspec

from pulse_p2p.common.disk import make_folder, staged, sync
from pulse_p2p.rollouts.core.events import Drop
from pulse_p2p.rollouts.core.roster import MAX_REMEMBERED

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

    @classmethod
    def of(cls, drop: Drop) -> Self:
        case = cls(1, drop.volunteer, drop.reason, time.time())
        if job := drop.job:
            case.job, case.reply, case.receipt = job.data.decode(), bytes(job.received), job.receipt
        return case


class Evidence:
    """Its methods block, and are for one thread at a time."""

    def __init__(self, home: Path) -> None:
        self.folder = home / "evidence"
        self._sizes = {path.stem: path.stat().st_size for path in self.folder.glob("*.json")}

    @property
    def volunteers(self) -> list[str]:
        return list(self._sizes)

    def keep(self, case: Case) -> None:
        """A volunteer's first case is never overwritten."""
        if case.worker in self._sizes or len(self._sizes) >= MAX_REMEMBERED:
            return
        if sum(self._sizes.values()) + len(data := msgspec.json.encode(case)) > MAX_BYTES:
            data = msgspec.json.encode(msgspec.structs.replace(case, job=None, reply=None))
        make_folder(self.folder)
        with staged(self._path(case.worker)) as new:
            new.write_bytes(data)
        self._sizes[case.worker] = len(data)

    def pardon(self, volunteer: str) -> None:
        """Its case is set aside, as PEER_ID.pardoned."""
        if (
            self._sizes.pop(volunteer, None) is not None
            and (path := self._path(volunteer)).exists()
        ):
            path.replace(path.with_suffix(".pardoned"))
            sync(self.folder)

    def pardoned_elsewhere(self) -> set[str]:
        """The volunteers whose files another process has taken away."""
        if not self._sizes:
            return set()
        return self._sizes.keys() - {path.stem for path in self.folder.glob("*.json")}

    def _path(self, volunteer: str) -> Path:
        return self.folder / f"{volunteer}.json"
