"""The trust rules: which records to believe, and which line of versions they make.

- Only the highest epoch counts. Its key vouches for manifests from its first version on.
- An epoch can end the run. It then vouches for no manifest of its own.
- An older manifest is believed only when one that we believe names its hash.
- Two different records for one place are a fork. Both are kept as proof, and the line stays on the
  branch that it had until a higher epoch.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.signed import (
    Epoch,
    Heartbeat,
    Manifest,
    Record,
    check_signature,
    parse,
)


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
        self._current: dict[int, Manifest] = {}  # the line's manifests that this epoch signed
        self._newest_version = -1  # among those
        self._walked: tuple[Manifest, Manifest] | None = None  # a head, and its oldest ancestor

    def offer(self, raw: bytes) -> Record | None:
        """Judge a stranger's bytes. Returns the record if it is true and new; raises if forged."""
        record = self._parse(raw)
        if record.digest in self.records or not self._believes(record):
            return None
        self.admit(record)
        return record

    def offer_fork(self, first: bytes, second: bytes) -> list[Record]:
        """Judge two records that are said to conflict. Returns those to keep, in order."""
        pair = [self._parse(first), self._parse(second)]
        if first == second or _place(pair[0]) != _place(pair[1]):
            raise BadInput("a proof of a fork shows none")
        if isinstance(pair[0], Epoch):
            for record in pair:
                check_signature(record, self.run)
            return [record for record in pair if self.offer(record.raw)]
        if self.fork or self.has_ended or not self.is_current(pair[0].epoch):
            return []
        for record in pair:
            self._check_manifest(record)
        named = {manifest.previous for manifest in self._current.values()}
        pair.sort(key=lambda record: record.digest not in named)  # our own branch first
        for record in pair:
            self.admit(record)
        return pair

    def admit(self, record: Record) -> None:
        """Take a record that was judged before, such as one from our own store."""
        if isinstance(record, Heartbeat):
            self.heartbeat = record
            return
        if record.digest in self.records:
            return
        self.records[record.digest] = record
        line = self.__dict__.pop("line", None)
        if isinstance(record, Manifest):
            self._take_place(record)
            if line and record is self.head and record.version > next(reversed(line)):
                line[record.version] = record  # the usual step, which must not cost a whole line
                self.__dict__["line"] = line
        elif isinstance(record, Epoch) and (not self.epoch or record.epoch > self.epoch.epoch):
            self.epoch, self.fork, self.heartbeat = record, None, None
            self._keep_current(())
            for known in self.records.values():  # a repaired epoch comes after its manifests
                if isinstance(known, Manifest):
                    self._take_place(known)
        elif self.epoch and record.epoch == self.epoch.epoch:
            self.fork = self.epoch, record

    def forget(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            self.records.pop(digest, None)
        self._keep_current(m for m in self._current.values() if m.digest in self.records)

    @cached_property
    def line(self) -> dict[int, Manifest]:
        """The manifests that count, in order of version. There may be gaps.

        A new head is added to this same dict. Any other change makes a new one.
        """
        earlier = {manifest.version: manifest for manifest in self.ancestry(self._cut)}
        return dict(sorted((earlier | self._current).items()))

    @property
    def head(self) -> Manifest | None:
        return self._current.get(self._newest_version) or self._cut

    @property
    def has_ended(self) -> bool:
        return self.epoch is not None and self.epoch.ends_run

    @property
    def ending(self) -> str | None:
        """The words for the end of the run, if it has come."""
        if not self.epoch or not self.epoch.ends_run:
            return None
        last = self.epoch.last_version
        return f"the run has ended {'with no version' if last is None else f'at version {last}'}"

    @property
    def gap(self) -> Gap | None:
        if not self.epoch:
            return None
        version, digest = self.epoch.first_version - 1, self.epoch.previous
        if head := self.head:
            oldest = self._oldest_ancestor(head)
            version, digest = oldest.version - 1, oldest.previous
        return Gap(version, digest) if digest and version >= self.floor else None

    def disowns(self, manifest: Manifest) -> bool:
        """Whether a version that was once on the line is no longer part of the run.

        Being absent from the line is not enough: old manifests are pruned, and those that a new
        epoch builds on may still be on their way.
        """
        line, version = self.line, manifest.version
        if version in line or not (epoch := self.epoch):
            return line.get(version, manifest) != manifest
        if manifest.epoch == epoch.epoch:
            return manifest.digest in self.records  # it is on the other branch of a fork
        if version + 1 == epoch.first_version:
            return manifest.digest != epoch.previous
        cuts = (r for r in self.records.values() if isinstance(r, Epoch))
        if any(cut.epoch > manifest.epoch and cut.first_version <= version for cut in cuts):
            return True
        # Otherwise it shares the fate of the later manifests of its branch that we still have.
        manifests = (r for r in self.records.values() if isinstance(r, Manifest))
        later = (m for m in manifests if version <= m.version < epoch.first_version)
        return bool(self._cut) and any(line.get(m.version) != m for m in later)

    def manifest(self, digest: bytes | None) -> Manifest | None:
        record = self.records.get(digest or b"")
        return record if isinstance(record, Manifest) else None

    def ancestors(self, manifest: Manifest | None) -> Iterator[Manifest]:
        """`manifest`, then each one before it, for as long as they are known."""
        while manifest:
            yield manifest
            manifest = self._before(manifest.version, manifest.previous)

    def ancestry(self, manifest: Manifest | None, limit: int | None = None) -> list[Manifest]:
        return list(islice(self.ancestors(manifest), limit))

    @property
    def _cut(self) -> Manifest | None:
        return self._before(self.epoch.first_version, self.epoch.previous) if self.epoch else None

    def _before(self, version: int, previous: bytes | None) -> Manifest | None:
        manifest = self.manifest(previous)
        return manifest if manifest and manifest.version == version - 1 else None

    def _oldest_ancestor(self, head: Manifest) -> Manifest:
        """Resumes the last walk, so that fetching a long history costs no more than its length."""
        oldest = head
        while True:
            if self._walked and oldest is self._walked[0]:
                oldest = self._walked[1]
            if not (parent := self._before(oldest.version, oldest.previous)):
                self._walked = head, oldest
                return oldest
            oldest = parent

    def _take_place(self, manifest: Manifest) -> None:
        if not self.epoch or manifest.epoch != self.epoch.epoch:
            return
        self._newest_version = max(self._newest_version, manifest.version)
        ours = self._current.setdefault(manifest.version, manifest)
        if ours is not manifest and not self.fork:
            self.fork = ours, manifest
            # What led us back to the rival belongs to its branch.
            while child := self._current.get(manifest.version + 1):
                if child.previous != manifest.digest:
                    break
                manifest = self._current.pop(child.version)
            self._keep_current(self._current.values())

    def _keep_current(self, manifests: Iterable[Manifest]) -> None:
        self._current = {manifest.version: manifest for manifest in manifests}
        self._newest_version, self._walked = max(self._current, default=-1), None
        self.__dict__.pop("line", None)

    def _parse(self, raw: bytes) -> Record:
        if (record := parse(raw)).run != self.run:
            raise BadInput("a signed record belongs to another run")
        return record

    def is_current(self, epoch: int) -> bool:
        return self.epoch is not None and self.lowest_epoch <= epoch == self.epoch.epoch

    def _believes(self, record: Record) -> bool:
        epoch = self.epoch
        if isinstance(record, Epoch):
            check_signature(record, self.run)
            if self.is_current(record.epoch):
                return not (self.fork and isinstance(self.fork[0], Epoch))
            return record.epoch >= max(self.lowest_epoch, epoch.epoch if epoch else 0)
        if not epoch:
            return False
        if isinstance(record, Manifest) and (record.version, record.digest) == self.gap:
            if record.version < epoch.first_version:
                return record.epoch < epoch.epoch
            self._check_manifest(record)  # its hash vouches for it, but it may become a proof
            return True
        if not self.is_current(record.epoch) or (self.fork and isinstance(self.fork[0], Epoch)):
            return False  # a key that we do not know may have signed it
        if isinstance(record, Heartbeat):
            check_signature(record, epoch.publishing_key)
            return not self.heartbeat or record.time_ms > self.heartbeat.time_ms
        if not isinstance(record, Manifest):
            return False
        self._check_manifest(record)
        is_wanted = record.version > self._newest_version or record.version in self._current
        return is_wanted and not self.fork and not epoch.ends_run

    def _check_manifest(self, manifest: Record) -> None:
        epoch = self.epoch
        assert epoch and isinstance(manifest, Manifest)
        check_signature(manifest, epoch.publishing_key)
        strays = manifest.version == epoch.first_version and manifest.previous != epoch.previous
        if strays or manifest.version < epoch.first_version or manifest.epoch != epoch.epoch:
            raise BadInput("a manifest does not follow from the start of its epoch")


def _place(record: Record) -> tuple[int, int | None]:
    """What only one record may be signed for."""
    if not isinstance(record, Epoch | Manifest):
        raise BadInput("a proof of a fork shows none")
    return record.epoch, record.version if isinstance(record, Manifest) else None
