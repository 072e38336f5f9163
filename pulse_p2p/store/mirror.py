"""A run as a tree of static files, which any web server or bucket can serve with plain GET.

    head                the epoch and the newest manifest; it changes with every version
    records/HASH        each manifest
    next/HASH           the manifest after that one, for readers whose cache keeps an old `head`
    items/ID/N          the Nth bundle of an item's chunks

Each file appears whole, and `head` after all that it names. Readers trust none of it.
"""

import errno
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from pulse_p2p.common.disk import Handle, install, scratch
from pulse_p2p.common.formats import Format
from pulse_p2p.errors import BadInput, Damaged, Unavailable, describe
from pulse_p2p.protocols.messages.link import MAX_ENVELOPE_BYTES, SpanRecords
from pulse_p2p.protocols.policy.mirrors import (
    BUNDLE_BYTES,
    HEAD_PATH,
    bundle_path,
    bundles,
    next_path,
    record_path,
)
from pulse_p2p.protocols.policy.strides import LONGEST
from pulse_p2p.protocols.records.signed import MAX_RECORD_BYTES, Manifest, parse
from pulse_p2p.store.home import Home
from pulse_p2p.store.items import Item
from pulse_p2p.store.verify import complete_items, find_damage
from pulse_p2p.weights.parallel import progress

MAX_BUNDLE_BYTES = BUNDLE_BYTES + 2 * MAX_ENVELOPE_BYTES
MAX_HEAD_BYTES = 5 * MAX_RECORD_BYTES
_SPANS = 32  # in `head`, which is polled often
_STAGING = ".partial"
_POLL_S, _RETRY_S = 0.25, 2.0


class MirrorHead(msgspec.Struct, omit_defaults=True):
    records: list[bytes]
    fork: tuple[bytes, bytes] | None = None
    spans: SpanRecords = []


HEAD = Format("mirror head", b"PULSEMIR", MirrorHead)
BUNDLE = Format("mirror bundle", b"PULSEBUN", list[bytes])


class MirrorWriter:
    def __init__(self, home: Home, folder: Path, *, private_destination: bool = False) -> None:
        if home.secret() and not private_destination:
            raise BadInput(
                "this run is private, and a mirror is not encrypted; "
                "pass --private-destination if only its members can read that folder"
            )
        self._home, self._folder = home, folder
        self._is_current = False  # the tree matched the home after the last update
        self._check_folder()

    def update(self) -> Manifest | None:
        """Bring the tree up to the newest held version, which is returned, and drop the pruned."""
        home = self._home
        home.refresh()
        # Usually only the latest versions need writing. After a prune or a failure, check them all.
        news, was_current, self._is_current = home.take_news(), self._is_current, False
        changed = [*filter(home.holds, news)] if was_current and news is not None else None
        manifests = list(home.held().values()) if changed is None else changed
        newest = home.newest_held()
        with scratch(self._folder / _STAGING):
            if not (self._folder / HEAD_PATH).exists():
                self._write_head(None)  # marks the folder as ours
            for manifest in manifests:
                self._write_version(manifest)
            self._write_head(newest)
            for manifest in manifests:  # after `head`, which would otherwise look frozen
                if manifest.previous:
                    self._write_if_changed(next_path(manifest.previous), manifest.raw)
            if changed is None and newest:
                items = home.items_of(manifests)
                self._keep_only("next", {m.previous for m in manifests if m.previous})
                self._keep_only("records", {m.digest for m in manifests})
                self._keep_only("items", items)
        self._is_current = newest is not None
        return newest

    def watch(self, warn: Callable[[str], None]) -> Iterator[Manifest | None]:
        """Keep the tree current for ever, and yield each newest version once it is there.

        A failure pauses it, unless it comes at the very start and is not a full disk.
        """
        yielded: list[Manifest | None] = []
        failure = None
        while True:
            try:
                if failure or not yielded or self._home.refresh():
                    newest = self.update()
                    if failure:
                        warn("resumed")
                    failure = None
                    if yielded != [newest]:
                        yielded = [newest]
                        yield newest
            except (OSError, Damaged, Unavailable) as error:
                is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                if not (yielded or failure or is_full):
                    raise
                if not failure:
                    warn(f"paused: {describe(error)}")
                failure = error
            time.sleep(_RETRY_S if failure else _POLL_S)

    def _write_version(self, manifest: Manifest) -> None:
        try:
            for what, item in complete_items(self._home, manifest):
                self._write_item(item, f"mirroring the {what} of version {manifest.version}")
        except Damaged:
            find_damage(self._home, [manifest])
            raise
        self._write_if_changed(record_path(manifest.digest), manifest.raw)

    def _write_item(self, item: Item, label: str) -> None:
        done_bytes, total_bytes = 0, sum(map(item.size_bytes, range(item.chunk_count)))
        for number, chunks in enumerate(bundles(item.chunk_count, item.size_bytes)):
            if not (self._folder / (path := bundle_path(item.id, number))).exists():
                self._write(path, BUNDLE.dump([item.read(index) for index in chunks]))
            done_bytes += sum(map(item.size_bytes, chunks))
            progress.get()(label, done_bytes, total_bytes)

    def _write_head(self, newest: Manifest | None) -> None:
        home, epoch, fork = self._home, self._home.ledger.epoch, self._home.ledger.fork
        records = [record.raw for record in (epoch, newest) if record]
        ends = filter(home.holds, home.ledger.ancestry(newest, LONGEST)[::-1])
        spans = [span.raw for end in ends for span in home.spans_to(end) if home.has_patch(span)]
        head = MirrorHead(records, (fork[0].raw, fork[1].raw) if fork else None, spans[-_SPANS:])
        self._write_if_changed(HEAD_PATH, HEAD.dump(head))

    def _write_if_changed(self, path: str, content: bytes) -> None:
        if not (file := self._folder / path).exists() or file.read_bytes() != content:
            self._write(path, content)

    def _write(self, path: str, content: bytes) -> None:
        new, target = self._folder / _STAGING / "new", self._folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        Handle(new, write=True).write(0, content)
        install(new, target)

    def _keep_only(self, name: str, ids: set[bytes]) -> None:
        for path in (self._folder / name).glob("*"):
            is_ours = re.fullmatch("([0-9a-f]{32}){1,2}", path.name)
            if is_ours and bytes.fromhex(path.name) not in ids:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _check_folder(self) -> None:
        folder = self._folder
        if (folder / HEAD_PATH).is_file():
            records = HEAD.load((folder / HEAD_PATH).read_bytes()).records
            if any(parse(raw).run != self._home.run for raw in records):
                raise BadInput(f"{folder} mirrors another run; name another folder")
        elif folder.exists() and any(
            p.name not in (_STAGING, "lost+found") for p in folder.iterdir()
        ):
            raise BadInput(f"{folder} is neither empty nor a mirror; name another folder")
        folder.mkdir(parents=True, exist_ok=True)
