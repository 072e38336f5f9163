"""Fetches a patch while it is still being encoded. protocols/drafts.md has the rules.

The publisher signs the patch in segments as it writes it, and each is shared as a small item. When
the manifest comes, the file that the segments went into becomes the patch's item, and the usual
scan finds which chunks it has. So a draft is only a head start: whatever goes wrong with one, the
version arrives as it would have without it.
"""

from collections.abc import Callable
from contextlib import suppress

from pulse_p2p.errors import PulseError
from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.transfers import Priority, Transfers, Wish
from pulse_p2p.protocols.inventory import Inventory
from pulse_p2p.protocols.metainfo import Metainfo
from pulse_p2p.protocols.records import Manifest, Segment, check_signature, parse
from pulse_p2p.protocols.segments import MAX_SEGMENTS

TOPIC = "/drafts"
KEEP_S = 60.0  # after a draft's last segment; by then its manifest has come, or never will


class Drafts:
    def __init__(
        self,
        context: Context,
        inventory: Inventory,
        transfers: Transfers,
        on_change: Callable[[], None],
    ) -> None:
        self._context, self._inventory = context, inventory
        self._transfers, self._on_change = transfers, on_change
        self._rank = 0, 0, 0  # of the newest draft, which is the only one that we keep
        self._seen: set[bytes] = set()  # its segments, so that none can be replayed
        self._segments: list[Segment] = []
        self._on_disk: str | None = None
        self._expires_at = 0.0
        self._timer = Timer(context, self._expire)

    def signed(self, event: events.Drafted) -> None:
        if self._take(event.segment):
            self._context.out.append(events.Gossip(event.segment.raw, TOPIC))

    def gossiped(self, event: events.Gossiped) -> None:
        with suppress(PulseError):  # no offence: its key may be one that we do not know
            if isinstance(segment := parse(event.data), Segment) and self._take(segment):
                self._context.out += events.Forward(), events.KeepSegment(segment)

    def review(self, room_for: Callable[[Manifest], float]) -> dict[bytes, Wish]:
        """The segments to share. `room_for` says how large a draft may follow a version."""
        parent = self._parent(self._segments[0]) if self._segments else None
        draft, head = self._segments[0].draft if parent else None, self._inventory.ledger.head
        if draft != self._on_disk:
            self._on_disk = draft
            self._context.out.append(events.DropDrafts(but=draft))
        if not (parent and draft and head):
            return {}
        if head is not parent and head.patch and self._gives_a_start(head.patch):
            self._context.out.append(events.Promote(draft, head.patch))
        # After the manifest we still seed the segments, as peers may have yet to hear of it.
        room_bytes = room_for(parent) if head is parent else 0
        wishes = {}
        for segment in self._segments:
            if blob := segment.blob:
                fetch = segment.chunks.stop * blob.chunk_bytes <= room_bytes
                wishes[segment.item] = Wish(parent, blob, Priority.PATCH, fetch, segment=segment)
        return wishes

    def _take(self, segment: Segment) -> bool:
        """Keep a segment if it is true, new and of the newest draft."""
        parent, epoch = self._parent(segment), self._inventory.ledger.epoch
        if not parent or not epoch or segment.digest in self._seen:
            return False
        rank = segment.epoch, parent.version, segment.time_ms
        if rank < self._rank or (rank == self._rank and len(self._seen) >= MAX_SEGMENTS):
            return False
        check_signature(segment, epoch.publishing_key)
        if rank > self._rank:
            self._rank, self._seen, self._segments = rank, set(), []
        self._seen.add(segment.digest)
        self._segments.append(segment)
        self._expires_at = self._context.now + KEEP_S
        self._timer.at(self._expires_at)
        self._on_change()
        return True

    def _parent(self, segment: Segment) -> Manifest | None:
        """The version that a segment follows, if that is the head or the one before it."""
        ledger = self._inventory.ledger
        if ledger.fork or not ledger.epoch or ledger.has_ended:
            return None
        if (segment.run, segment.epoch) != (ledger.run, ledger.epoch.epoch):
            return None
        recent = ledger.ancestry(ledger.head, 2)
        return next((each for each in recent if each.digest == segment.previous), None)

    def _gives_a_start(self, patch: Metainfo) -> bool:
        is_begun = patch.item in self._inventory.complete or patch.item in self._transfers.all
        return not is_begun and any(self._transfers.got_bytes(s.item) for s in self._segments)

    def _expire(self) -> None:
        if self._context.now < self._expires_at:
            self._timer.at(self._expires_at)
        else:
            self._segments = []
            self._on_change()
