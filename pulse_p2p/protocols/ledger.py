"""The trust rules: which records to believe, and which line of versions they make.

- Only the highest epoch counts. Its key vouches for manifests from its first version on.
- An older manifest is believed only when one that we believe names its hash.
- Two different records for one place are a fork. Both are kept as proof, and the head stays where
  it is until a higher epoch.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records import Epoch, Heartbeat, Manifest, Record, check_signature, parse


class Gap(NamedTuple):
    """The newest manifest that the line names but lacks."""

    version: int
    digest: bytes


class Ledger:
    def __init__(self, run: bytes, lowest_epoch: int = 0) -> None:
        self.run = run
        self.lowest_epoch = lowest_epoch
        self.floor = 0
        """Gaps below this version are left open, so a peer cannot feed us a year of history."""
        self.epoch: Epoch | None = None
        self.fork: tuple[Record, Record] | None = None
        self.heartbeat: Heartbeat | None = None
        self.records: dict[bytes, Record] = {}
        self._current: dict[int, Manifest] = {}

    def offer(self, raw: bytes) -> Record | None:
        """Judge a stranger's bytes. Returns the record if it is true and new; raises if forged."""
        record = parse(raw)
        if record.run != self.run:
            raise BadInput("a signed record belongs to another run")
        if record.digest in self.records or not self._believes(record):
            return None
        self.admit(record)
        return record

    def offer_fork(self, first: bytes, second: bytes) -> list[Record]:
        """Judge two records that are said to conflict. Returns them if they are a new proof."""
        one, other = parse(first), parse(second)
        if not isinstance(one, Manifest) or not isinstance(other, Manifest):
            return [record for raw in (first, second) if (record := self.offer(raw))]
        places = {(manifest.run, manifest.epoch, manifest.version) for manifest in (one, other)}
        if len(places) > 1 or first == second or one.run != self.run:
            raise BadInput("a proof of a fork shows none")
        if self.fork or not self.epoch or one.epoch != self.epoch.epoch:
            return []
        for manifest in (one, other):
            self._check_manifest(manifest, self.epoch)
        for manifest in (one, other):
            self.admit(manifest)
        return [one, other]

    def admit(self, record: Record) -> None:
        """Take a record that was judged before, such as one from our own store."""
        if isinstance(record, Heartbeat):
            self.heartbeat = record
            return
        if record.digest in self.records:
            return
        self.records[record.digest] = record
        self._invalidate()
        if isinstance(record, Epoch) and (not self.epoch or record.epoch > self.epoch.epoch):
            self.epoch, self.fork, self.heartbeat, self._current = record, None, None, {}
        elif self.epoch and record.epoch == self.epoch.epoch:
            rival: Record = self.epoch
            if isinstance(record, Manifest):
                rival = self._current.setdefault(record.version, record)
            if rival is not record:
                self.fork = self.fork or (rival, record)

    def forget(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            self.records.pop(digest, None)
        self._current = {v: m for v, m in self._current.items() if m.digest in self.records}
        self._invalidate()

    @cached_property
    def line(self) -> dict[int, Manifest]:
        """The manifests that count, in order of version. There may be gaps."""
        line = dict(self._current)
        cut = self.manifest(self.epoch.previous) if self.epoch else None
        line |= {manifest.version: manifest for manifest in self.ancestry(cut)}
        return dict(sorted(line.items()))

    @property
    def head(self) -> Manifest | None:
        return next(reversed(self.line.values()), None)

    @property
    def gap(self) -> Gap | None:
        if not self.epoch:
            return None
        version, digest = self.epoch.first_version - 1, self.epoch.previous
        if linked := self.ancestry(self.head):
            version, digest = linked[-1].version - 1, linked[-1].previous
        return Gap(version, digest) if digest and version >= self.floor else None

    def manifest(self, digest: bytes | None) -> Manifest | None:
        record = self.records.get(digest or b"")
        return record if isinstance(record, Manifest) else None

    def ancestry(self, manifest: Manifest | None, limit: int | None = None) -> list[Manifest]:
        """`manifest`, then each one before it, for as long as they are known."""
        found: list[Manifest] = []
        while manifest and len(found) != limit:
            found.append(manifest)
            manifest = self.manifest(manifest.previous)
        return found

    def _believes(self, record: Record) -> bool:
        if isinstance(record, Epoch):
            check_signature(record, self.run)
            if self.epoch and record.epoch == self.epoch.epoch:
                return not self.fork
            return record.epoch >= (self.epoch.epoch if self.epoch else self.lowest_epoch)
        if isinstance(record, Manifest) and (record.version, record.digest) == self.gap:
            return True
        if not self.epoch or record.epoch != self.epoch.epoch:
            return False
        if self.fork and isinstance(self.fork[0], Epoch):
            return False  # either of two keys may have signed it
        if isinstance(record, Heartbeat):
            check_signature(record, self.epoch.publishing_key)
            return not self.heartbeat or record.time_ms > self.heartbeat.time_ms
        if not isinstance(record, Manifest):
            return False
        self._check_manifest(record, self.epoch)
        is_newer = not self.head or record.version > self.head.version
        return not self.fork and (is_newer or record.version in self._current)

    @staticmethod
    def _check_manifest(manifest: Manifest, epoch: Epoch) -> None:
        check_signature(manifest, epoch.publishing_key)
        if manifest.version < epoch.first_version:
            raise BadInput("a manifest comes before the start of its epoch")

    def _invalidate(self) -> None:
        self.__dict__.pop("line", None)
