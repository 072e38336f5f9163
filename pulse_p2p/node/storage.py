"""Carries out the core's actions on the home. Anything slow runs in a thread."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from weakref import WeakSet

import trio

from pulse_p2p.codec.chain import Chain
from pulse_p2p.errors import Damaged, PulseError, Unavailable, describe
from pulse_p2p.node.chores import Chores
from pulse_p2p.node.driver import TrioDriver
from pulse_p2p.node.home_thread import HomeThread, write_to
from pulse_p2p.node.origin import find_origin
from pulse_p2p.node.threads import in_thread
from pulse_p2p.node.write_behind import WriteBehind
from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.recipes import Recipe, Source
from pulse_p2p.store import guestlist, state
from pulse_p2p.store.base import adopt
from pulse_p2p.store.drafts import DraftItem
from pulse_p2p.store.home import Home
from pulse_p2p.store.items import Blob, Blocks, Item
from pulse_p2p.store.origin import base_from
from pulse_p2p.store.rebuild import open_base, open_patches, open_version
from pulse_p2p.store.retention import prune
from pulse_p2p.store.spans import make_spans, remake_span
from pulse_p2p.store.verify import find_damage
from pulse_p2p.weights.snapshot import Snapshot

log = logging.getLogger(__name__)

_INLINE_BYTES = 256 << 10  # up to here, hashing and a cached write cost less than a thread does
_MAX_UNWRITTEN_BYTES = 8 << 20  # past this, a slow disk slows down the peers that send to us
_REUSED_BYTES = 4 << 20  # the buffers that one block passes through


class Storage:
    def __init__(self, driver: TrioDriver, home: Home, checkpoint: Snapshot | None) -> None:
        """`checkpoint` is the user's own copy of some version."""
        self.home = home
        self.items: dict[bytes, Item] = {}
        self.chores = Chores(driver.nursery)
        self._driver, self._checkpoint = driver, checkpoint
        self._origins: dict[bytes, Snapshot] = {}  # by weights id
        self._scans: dict[bytes, events.Scan] = {}  # those that are running, and still wanted
        # A thread may still be writing to an item that has been closed.
        self._opened: WeakSet[Item] = WeakSet()
        self._behind: dict[bytes, WriteBehind] = {}
        self._is_failing = False  # the last write of a chunk failed
        self._thread = HomeThread(home)
        driver.performers |= {
            events.Scan: self._start_scan,
            events.Seal: self._start_seal,
            events.Close: self._close,
            events.Discard: self._discard,
        }
        # Spans are slow to make, so they have a thread of their own.
        thread, spans, on_errand = self._thread, HomeThread(home), driver.on_errand
        mark_damaged = home.index.mark_damaged
        on_errand(events.Save, self._save)
        on_errand(events.MarkDamaged, lambda e: write_to(home, partial(mark_damaged, e.item)))
        on_errand(events.OpenOrigin, partial(find_origin, self._origins))
        on_errand(events.Derive, self._derive)
        on_errand(events.Bind, lambda e: thread.run(partial(guestlist.bind, claims=e.claims)))
        on_errand(events.Prune, lambda e: thread.run(partial(_prune, e.in_demand)))
        on_errand(events.MakeSpans, lambda e: spans.run(lambda h: make_spans(h, e.end, e.starts)))
        on_errand(events.RemakeSpan, lambda e: spans.run(partial(remake_span, span=e.span)))
        # glibc keeps freed memory in proportion to the largest buffer that it has seen freed.
        # Without this, each block is opened in fresh pages, which cost as much as the work.
        bytes(_REUSED_BYTES)

    async def read(self, item_id: bytes, index: int) -> bytes:
        """A verified chunk in its envelope, or nothing if we no longer have it."""
        if (behind := self._behind.get(item_id)) and index in behind.unwritten:
            return behind.unwritten[index]
        if item := self.items.get(item_id):
            try:
                if item.size_bytes(index) <= _INLINE_BYTES:
                    return item.read(index)
                return await trio.to_thread.run_sync(item.read, index)
            except (Damaged, OSError) as error:
                if self.items.get(item_id) is item and not self._was_pruned(item):
                    log.warning("%s; fetching it again", describe(error))
                    self._driver.tell(events.ChunkLost(item_id, index))
        return b""

    async def write(self, peer: str | None, item_id: bytes, index: int, envelope: bytes) -> None:
        """Verify and keep a chunk from a peer, or else from a mirror. Raises `Damaged`."""
        if finish := self.start_write(peer, item_id, index, envelope):
            await finish()

    def start_write(
        self, peer: str | None, item_id: bytes, index: int, envelope: bytes
    ) -> Callable[[], Awaitable[None]] | None:
        """Do what `write` does at once, or else return a function that does it in a thread."""
        item = self.items[item_id]

        async def finish() -> None:
            await self.chores.wait(item_id)
            with self._writing(peer, item, index):
                await trio.to_thread.run_sync(item.write, index, envelope)

        if behind := self._room_behind(item, index):
            item.open(index, envelope)
            behind.add(index, envelope)
            self._driver.tell(events.ChunkStored(peer, item_id, index))
        elif item.size_bytes(index) > _INLINE_BYTES or self.chores.are_pending(item_id):
            return finish
        else:
            with self._writing(peer, item, index):
                item.write(index, envelope)
        return None

    @contextmanager
    def _writing(self, peer: str | None, item: Item, index: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self.items.get(item.id) is item:
                self._lost(item, [index], error)
        else:
            self._is_failing = False
            if self.items.get(item.id) is item:
                self._driver.tell(events.ChunkStored(peer, item.id, index))

    def _room_behind(self, item: Item, index: int) -> WriteBehind | None:
        """Where a chunk may wait in memory. A draft's may not, as a server reads it at once."""
        is_blob = isinstance(item, Blob) and not isinstance(item, DraftItem)
        is_small = is_blob and item.size_bytes(index) <= _INLINE_BYTES
        unwritten_bytes = sum(behind.size_bytes for behind in self._behind.values())
        if not is_small or self._is_failing or unwritten_bytes > _MAX_UNWRITTEN_BYTES:
            return None
        if item.id not in self._behind:
            lost = partial(self._lost_behind, item)
            self._behind[item.id] = WriteBehind(item, self._driver.nursery, lost)
        return self._behind[item.id]

    def _lost_behind(self, item: Item, indices: Iterable[int], error: OSError) -> None:
        if self.items.get(item.id) is item:
            self._behind.pop(item.id, None)
            self._lost(item, indices, error)

    def _lost(self, item: Item, indices: Iterable[int], error: OSError) -> None:
        self._is_failing = True
        reason = f"cannot write in {self.home.path}: {describe(error)}"
        for index in indices:
            self._driver.tell(events.StoreFailed(reason, (item.id, index)))

    def _was_pruned(self, item: Item) -> bool:
        """Another process may have deleted it since we last looked."""
        with suppress(PulseError):
            self.home.refresh()
        return not self.home.versions_with(item.id)

    def _start_scan(self, errand: events.Scan) -> None:
        """A patch is usually complete or not yet begun, and then needs neither task nor thread."""
        home, is_complete = self.home, errand.item in self.home.complete
        is_quick = errand.blob and isinstance(errand.blob.digests, bytes)
        is_begun = self.chores.are_pending(errand.item) or home.item_path(errand.item).exists()
        if is_quick and (is_complete or not is_begun):
            self._opened.add(item := self.items.setdefault(errand.item, self._open(errand)))
            count = item.chunk_count
            self._driver.tell(
                events.Scanned(errand, count, set(range(0 if is_complete else count)))
            )
        else:
            self._scans[errand.item] = errand
            self._driver.start(errand, self._scan)

    async def _scan(self, errand: events.Scan) -> events.Scanned:
        def is_missing(index: int) -> bool:
            trio.from_thread.check_cancelled()
            if self._scans.get(errand.item) is not errand:
                raise Unavailable("it is no longer shared")
            return not item.has(index)

        await self.chores.wait(errand.item)
        try:
            item = self.items.get(errand.item) or await in_thread(partial(self._open, errand))
        except (Damaged, FileNotFoundError):  # in an item that holds the hashes of this one
            await self._thread.run(lambda home: find_damage(home, [errand.manifest]))
            raise
        chunks = range(0 if errand.item in self.home.complete else item.chunk_count)
        missing = await in_thread(
            lambda: set(filter(is_missing, chunks) if item.path.exists() else chunks)
        )
        if self._scans.get(errand.item) is errand:
            self.items[errand.item] = item
            self._opened.add(item)
            del self._scans[errand.item]
        return events.Scanned(errand, item.chunk_count, missing)

    def _open(self, errand: events.Scan) -> Item:
        if errand.blob:
            return self.home.blob(errand.blob, compress=errand.blob is errand.manifest.base_index)
        return self.home.blocks(errand.manifest)

    def _close(self, action: events.Close) -> None:
        self.items.pop(action.item, None)
        self._behind.pop(action.item, None)  # it still writes what it has
        self._scans.pop(action.item, None)

    def _discard(self, action: events.Discard) -> None:
        files = [item.file for item in self._opened if item.id == action.item]

        def delete() -> None:
            for file in files:
                file.retire()
            self.home.item_path(action.item).unlink()

        self.chores.add(action.item, delete)

    async def _save(self, errand: events.Save) -> None:
        await write_to(
            self.home, partial(guestlist.save, self.home, errand.records, sync=errand.sync)
        )

    def _start_seal(self, errand: events.Seal) -> None:
        item, behind = self.items[errand.item], self._behind.get(errand.item)

        async def seal(_: events.Seal) -> None:
            await (behind.finish() if behind else in_thread(item.sync))
            if behind and self._behind.get(item.id) is behind and not behind.unwritten:
                del self._behind[item.id]
            await write_to(self.home, partial(self.home.index.add, (), [item.id]))

        self._driver.start(errand, seal)

    async def _derive(self, errand: events.Derive) -> None:
        """Make the blocks that the recipe gives, and then take any that the checkpoint has."""
        blocks, checkpoint = self.items.get(errand.base.blocks_item), self._checkpoint
        made: set[int] = set()
        if not isinstance(blocks, Blocks):  # a manifest can give a blob's id as its weights id
            return

        def make(home: Home) -> None:
            if not errand.recipe.is_download:
                source = _follow(home, errand.recipe, checkpoint, self._origins)
                made.update(adopt(blocks, source, errand.blocks))
            if checkpoint:
                made.update(adopt(blocks, checkpoint, [i for i in errand.blocks if i not in made]))

        await self._thread.run(make)
        for index in sorted(made) if self.items.get(blocks.id) is blocks else ():
            self._driver.tell(events.ChunkStored(None, blocks.id, index))


def _follow(
    home: Home, recipe: Recipe, checkpoint: Snapshot | None, origins: dict[bytes, Snapshot]
) -> Snapshot:
    try:
        start: Snapshot
        if recipe.source is Source.HELD:
            start = open_version(home, recipe.start)
        elif checkpoint and recipe.source is Source.CHECKPOINT:
            start = checkpoint
        elif (origin := recipe.start.origin) and recipe.source is Source.ORIGIN:
            weights = origins.get(origin.weights_id, checkpoint)
            assert weights  # the user's checkpoint may be the origin
            start = base_from(home, origin, weights)
        else:
            start = open_base(home, recipe.start)
        return Chain(start, open_patches(home, recipe.steps))
    except (PulseError, FileNotFoundError):
        find_damage(home, home.ledger.line.values())
        raise


def _prune(in_demand: int | None, home: Home) -> None:
    if home.index.get(state.IN_DEMAND) != in_demand:
        home.index.set(state.IN_DEMAND(in_demand))  # a publisher prunes too
    prune(home, wait=False)
