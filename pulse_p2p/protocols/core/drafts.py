"""Fetches a patch while it is still being encoded. protocols/drafts.md has the rules.

The publisher signs the patch in segments as it writes it, and each adds chunks to one item, the
draft. When the manifest comes, the draft's file becomes the patch's, and the usual scan finds which
chunks it has. So a draft is only a head start: whatever goes wrong with one, the version arrives as
it would have without it.
"""

from collections.abc import Callable
from contextlib import suppress

from pulse_p2p.errors import PulseError
from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.transfers import Priority, Transfers, Wish
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.policy.segments import MAX_SEGMENTS, Draft
from pulse_p2p.protocols.records.signed import Manifest, Segment, check_signature, parse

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
        self._seen: dict[bytes, Segment] = {}  # its segments; they outlast it, to stop replays
        self._draft: Draft | None = None
        self._on_disk: bytes | None = None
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
        """The draft to share, if any. `room_for` says how many bytes may follow a version."""
        draft, head = self._draft, self._inventory.ledger.head
        parent = self._parent(next(iter(self._seen.values()))) if draft else None
        if not (draft and parent and head):
            self._keep_on_disk(None)
            return {}
        self._keep_on_disk(draft.item)
        if head is not parent:
            self._promote(draft, head)
        # After the manifest we still seed the draft, as peers may have yet to hear of it.
        fetch = head is parent and draft.chunk_count * draft.chunk_bytes < room_for(parent)
        return {draft.item: Wish(parent, None, Priority.PATCH, fetch, draft=draft)}

    def _keep_on_disk(self, item: bytes | None) -> None:
        if item != self._on_disk:
            self._on_disk = item
            self._context.out.append(events.DropDrafts(but=item))

    def _promote(self, draft: Draft, manifest: Manifest) -> None:
        """Hand the draft's file to the finished patch, just before that is first scanned."""
        patch, transfers = manifest.patch, self._transfers
        if patch and patch.item not in transfers.all and transfers.got_bytes(draft.item):
            self._context.out.append(events.Promote(draft.item, patch))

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
            self._rank, self._seen = rank, {}
            self._draft = Draft(segment.item, segment.chunk_bytes)
        self._seen[segment.digest] = segment
        if not self._draft:
            return False
        self._draft = self._draft.extended(self._seen.values())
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

    def _expire(self) -> None:
        if self._context.now < self._expires_at:
            self._timer.at(self._expires_at)
        else:
            self._draft = None
            self._on_change()
