"""Publish the checkpoints that appear in a folder: finished ones only, once each, in step order.

A checkpoint is finished when its marker exists, its shards are whole, and it has stopped changing.
Waiting for it to stop changing also keeps out a checkpoint that is being deleted. A trainer that
resumes writes earlier steps again, and those are new versions like any other.
"""

import errno
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec

from pulse_p2p.common.disk import locked
from pulse_p2p.errors import BadInput, Incomplete, NotFinite, Unavailable, describe
from pulse_p2p.node import status
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.publishing.checkpoints import CheckpointPublisher
from pulse_p2p.publishing.folders import Saved, scan
from pulse_p2p.store import state
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.files import is_shard

MARKED_QUIET_S = 0.4  # how long a checkpoint with a marker must stay unchanged
QUIET_S = 3.0  # and one without, where nothing else shows that its last file has been written
PATIENCE_S = 15.0  # how long a stalled checkpoint holds back a later one that is finished
RETRY_S = 5.0  # between attempts while the disk is full
_POLL_S, _LONGEST_POLL_S = 0.25, 10.0


class _Entry(msgspec.Struct, array_like=True):
    """What became of a checkpoint. It is stored before the version, so a crash repeats nothing."""

    written_ns: int | None  # when its newest shard was written; None if it is skipped for good
    step: int
    version: int | None = None  # None if it was not published


_WATCHED: state.Key[dict[str, _Entry]] = state.Key("watched", dict[str, _Entry], {})


class _Sighting(NamedTuple):
    """A checkpoint's files, and since when they have been like that."""

    files: dict[str, tuple[int, int]]
    since_s: float


class Watcher:
    def __init__(self, publisher: CheckpointPublisher, folder: Path, marker: str | None = None):
        if folder.exists() and not folder.is_dir():
            raise BadInput(f"{folder} is not a folder")
        self._folder, self._marker = folder.resolve(), marker
        self._publisher, self._home, self._note = publisher, publisher.home, publisher.note
        stored = self._home.index.get(_WATCHED)
        self._entries = {path: entry for path, entry in stored.items() if self._happened(entry)}
        self._sightings: dict[Path, _Sighting] = {}
        self._said: dict[Path, str] = {}
        self._attempt: tuple[_Entry, dict[str, _Entry]] | None = None  # see `_publish`
        self._retry_at_s: float | None = None  # set while paused

    def run(
        self,
        around_poll: Callable[[], AbstractContextManager[None]],
        on_version: Callable[[Manifest], None],
    ) -> NoReturn:
        home = self._home.path
        with locked(home / "watch.lock", f"another `publish --watch` is running on {home}"):
            absent = "" if self._folder.exists() else ", which does not exist yet"
            self._note(f"watching {self._folder}{absent}")
            if not status.is_running(home):
                self._note(f"no node is seeding this home; start `pulse-p2p node --home {home}`")
            while True:
                with around_poll():
                    manifest = self.poll(started_s := time.monotonic())
                if manifest:
                    on_version(manifest)
                else:
                    # Thousands of checkpoints on a network disk take a while to list.
                    time.sleep(min(_POLL_S + 4 * (time.monotonic() - started_s), _LONGEST_POLL_S))

    def poll(self, now_s: float) -> Manifest | None:
        """Publish the next checkpoint, if one is due. Pause while the home cannot be written."""
        if self._retry_at_s is not None and now_s < self._retry_at_s:
            return None
        try:
            self._home.refresh()
            manifest = self._settle() or self._publish_next(now_s)
        except (OSError, Unavailable) as error:
            is_full = not isinstance(error, OSError) or error.errno in (errno.ENOSPC, errno.EDQUOT)
            if not is_full or self._home.ledger.fork:
                raise
            if self._retry_at_s is None:
                with suppress(OSError):  # the log may be on the same disk
                    self._note(f"paused, and retrying every {RETRY_S:g} s: {describe(error)}")
            self._retry_at_s = now_s + RETRY_S
            return None
        if manifest and self._retry_at_s is not None:
            self._retry_at_s = None
            self._note("resumed")
        return manifest

    def _publish_next(self, now_s: float) -> Manifest | None:
        found = scan(self._folder, self._marker)
        self._sight(found, now_s)
        stalled: list[Saved] = []
        for saved in found:
            if not self._is_new(saved):
                continue
            still_s = now_s - self._sightings[saved.path].since_s
            try:
                checkpoint = self._open(saved, still_s)
            except (BadInput, FileNotFoundError) as error:
                if still_s >= QUIET_S:
                    self._say(saved, f"waiting for step {saved.step}: {describe(error)}")
                if still_s < PATIENCE_S:
                    break
                stalled.append(saved)
                continue
            for earlier in stalled:
                self._give_up(earlier)
            return self._publish(saved, checkpoint, found)
        return None

    def _sight(self, found: list[Saved], now_s: float) -> None:
        before, self._sightings = self._sightings, {}
        for saved in found:
            last = before.get(saved.path)
            is_same = last and last.files == saved.files
            self._sightings[saved.path] = (
                last if last and is_same else _Sighting(saved.files, now_s)
            )
        self._said = {path: text for path, text in self._said.items() if path in self._sightings}

    def _is_new(self, saved: Saved) -> bool:
        written_ns = max(saved.weights_ns, default=0)
        if entry := self._entries.get(str(saved.path)):
            return entry.written_ns is not None and written_ns > entry.written_ns
        head = self._home.ledger.head
        if head and head.restores is not None:  # whatever was saved before a rollback is undone
            return written_ns > head.time_ms * 1_000_000
        if not head or head.step is None or saved.step > head.step:
            return True
        # An earlier step is new only if it was written after the head was, as on a resume.
        known = [e.written_ns for e in self._entries.values() if e.version == head.version]
        return written_ns > (max(filter(None, known), default=0) or head.time_ms * 1_000_000)

    def _open(self, saved: Saved, still_s: float) -> Checkpoint:
        marked_ns = saved.marked_ns() if saved.marker else None
        if saved.marker and marked_ns is None:
            raise Incomplete(
                f"{saved.marker} has not marked it as finished "
                "(if its trainer writes no such file, pass --marker none)"
            )
        is_marked = marked_ns is not None and marked_ns >= max(saved.weights_ns, default=0)
        if still_s < (MARKED_QUIET_S if is_marked else QUIET_S):
            raise Incomplete("it is still changing")
        checkpoint = self._publisher.open(saved.path)
        if (entry := self._entries.get(str(saved.path))) and entry.written_ns is not None:
            # When a step is saved again in place, the files of the earlier save make it look whole.
            used = [saved.files[n][1] for n in saved.files if n in checkpoint.files and is_shard(n)]
            if min(used, default=entry.written_ns + 1) <= entry.written_ns or (
                saved.marker and not is_marked
            ):
                raise Incomplete("it is being saved again")
        return checkpoint

    def _publish(self, saved: Saved, checkpoint: Checkpoint, found: list[Saved]) -> Manifest | None:
        head, epoch = self._home.ledger.head, self._home.ledger.epoch
        version = head.version + 1 if head else epoch.first_version if epoch else 0
        written_ns = max(saved.weights_ns, default=0)
        entries = {p: e for p, e in self._entries.items() if Path(p).exists()}
        entry = entries[str(saved.path)] = _Entry(written_ns, saved.step, version)
        went_back = head and head.step is not None and saved.step <= head.step
        if went_back or (head and head.restores is not None):
            for later in found:  # the trainer went back, and abandoned these
                if later.step > saved.step and 0 < max(later.weights_ns, default=0) < written_ns:
                    entries[str(later.path)] = _Entry(max(later.weights_ns), later.step)
        self._home.index.set(_WATCHED(entries))
        self._attempt = entry, entries  # if this fails part-way, the next poll sees how far it got
        try:
            manifest = self._publisher.publish(checkpoint, saved.step)
        except (BadInput, FileNotFoundError) as refusal:
            self._home.index.set(_WATCHED(self._entries))
            try:
                checkpoint.check_unchanged()
            except Incomplete as error:
                self._say(saved, f"step {saved.step} is not published: {describe(error)}")
                return None
            if not isinstance(refusal, NotFinite):
                raise
            # The trainer may yet go back and save good steps, so the watch goes on.
            self._attempt, self._entries[str(saved.path)] = None, _Entry(written_ns, saved.step)
            self._home.index.set(_WATCHED(self._entries))
            self._note(f"skipped step {saved.step}: {describe(refusal)}")
            return None
        if manifest.version != version:  # the home first caught up with the swarm
            entry.version = manifest.version
            self._home.index.set(_WATCHED(entries))
        self._attempt, self._entries = None, entries
        return manifest

    def _settle(self) -> Manifest | None:
        """The version that the last attempt stored before it failed, if it got that far."""
        attempt, self._attempt = self._attempt, None
        if not attempt or not self._happened(attempt[0]):
            return None
        entry, self._entries = attempt
        return self._home.ledger.line.get(entry.version or 0)

    def _give_up(self, saved: Saved) -> None:
        self._entries[str(saved.path)] = _Entry(None, saved.step)
        self._note(
            f"skipped step {saved.step}: {saved.path} is unfinished, and a later one is ready"
        )

    def _happened(self, entry: _Entry) -> bool:
        """False if the entry was stored, but its version then was not."""
        ledger = self._home.ledger
        if entry.version is None:
            return True
        if manifest := ledger.line.get(entry.version):
            return manifest.step == entry.step
        return ledger.head is not None and entry.version < ledger.head.version

    def _say(self, saved: Saved, text: str) -> None:
        """Note something about a checkpoint, unless that was the last thing noted about it."""
        if self._said.get(saved.path) != text:
            self._said[saved.path] = text
            self._note(text)
