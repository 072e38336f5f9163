"""The state machine: an event and the time go in, actions come out."""

import random
from collections.abc import Callable
from typing import Any, ClassVar, cast

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.messages.transfer import (
    Cancel,
    Offer,
    Push,
    Take,
    TransferMessage,
    Withdraw,
)
from pulse_p2p.protocols.policy.bucket import TokenBucket
from pulse_p2p.protocols.policy.governor import Governor
from pulse_p2p.protocols.records.metainfo import ITEM_ID_BYTES
from pulse_p2p.protocols.scheduler import events, limits, masks
from pulse_p2p.protocols.scheduler.downloads import Downloads
from pulse_p2p.protocols.scheduler.events import Action, Event, ItemId, PeerId
from pulse_p2p.protocols.scheduler.interest import Interest
from pulse_p2p.protocols.scheduler.pages import ItemState, ItemStates
from pulse_p2p.protocols.scheduler.uploads import Uploads
from pulse_p2p.protocols.scheduler.window import Window


class Scheduler:
    """One node's decisions. The same `rng` and events give the same actions.

    With `upload` false it offers nothing. If the driver caps the upload rate, it should say so in
    `upload_bytes_per_s`, so that few chunks share that rate and each is passed on sooner.
    """

    def __init__(
        self, rng: random.Random, *, upload: bool = True, upload_bytes_per_s: float | None = None
    ) -> None:
        self._upload = upload
        self._out: list[Action] = []
        self._items = ItemStates()
        self._fetched: set[ItemId] = set()
        self._peers: dict[PeerId, TokenBucket] = {}  # each one's allowance of messages
        self._relayed: set[PeerId] = set()
        self._early: dict[PeerId, tuple[float, Offer]] = {}  # of unknown items; held until when
        self._interest = Interest(self._out)
        self._downloads = Downloads(self._interest, rng, self._out)
        self.governor, window = Governor(), Window(upload_bytes_per_s)
        self._uploads = Uploads(self._items, self._interest, window, self.governor, self._out)

    @property
    def deadline(self) -> float:
        """When the next `Tick` is due, which may be never."""
        due = min(self._uploads.wake_at, self._downloads.check_at, self._interest.rotate_at)
        return min(due, *(until for until, _ in self._early.values())) if self._early else due

    def sources(self, item: ItemId) -> int:
        """How many peers have offered something that we still lack of `item`."""
        return self._downloads.sources(self._items[item]) if item in self._items else 0

    def is_wanted(self, item: ItemId) -> bool:
        """Whether any peer has said that it wants some of `item`."""
        pages = self._items[item].pages if item in self._items else ()
        return any(self._uploads.wants(page.key) for page in pages)

    def handle(self, event: Event, now: float) -> list[Action]:
        try:
            self._HANDLERS[type(event)](self, event, now)
        except BadInput as offence:
            assert isinstance(event, events.Received | events.PartArrived)
            self._expel(event.peer, str(offence))
        if self._upload:
            self._uploads.make_offers(now)
        actions = self._out.copy()
        self._out.clear()
        return actions

    def part_arrived(self, event: events.PartArrived, now: float) -> None:
        """A part causes no action, so a caller may skip `handle`, and catch `BadInput` itself."""
        if event.peer in self._peers:
            self._downloads.part_arrived(event, now)

    def part_sent(self, peer: PeerId, now: float) -> None:
        if peer in self._peers:
            self._uploads.part_sent(peer, now)

    def _widened(self, event: events.Widened, _: float) -> None:
        if event.peer in self._peers:
            self._uploads.widened(event.peer, event.lane_count)
            self._downloads.widened(event.peer, event.lane_count)

    def _uploaded(self, event: events.Uploaded, now: float) -> None:
        if allowance := self._peers.get(event.peer):
            allowance.owe(-limits.MESSAGES_PER_CHUNK, now)
            self._uploads.uploaded(event, now)

    def _received(self, event: events.Received, now: float) -> None:
        peer, message = event.peer, cast(TransferMessage, event.message)
        if peer not in self._peers:
            return
        if not self._peers[peer].take(1, now):
            raise BadInput("sent too many messages")
        if len(message.item) != ITEM_ID_BYTES or message.page < 0:
            raise BadInput("named a page that cannot exist")
        key = (message.item, message.page)
        if isinstance(message, Cancel):
            self._uploads.cancel(peer, key, masks.unpack(message.chunks), now)
        elif isinstance(message, Withdraw):
            self._downloads.withdrawn(peer, key, masks.unpack(message.chunks), now)
        else:
            wanted = masks.unpack(message.wanted)
            self._uploads.note_wants(peer, key, wanted)
            if isinstance(message, Take):
                self._uploads.take(peer, message, now)
            elif isinstance(message, Offer):
                self._offered(peer, message, now)
            elif isinstance(message, Push):
                self._pushed(peer, message, now)
            elif wanted and peer not in self._relayed:
                self._uploads.allow_pushes(peer)

    def _pushed(self, peer: PeerId, push: Push, now: float) -> None:
        chunks, page = masks.unpack(push.pushed), self._items.page(push.item, push.page)
        self._interest.charge_push(peer, chunks.bit_count())
        self._downloads.pushed(peer, (push.item, push.page), page, chunks, now)
        if page and not self._interest.wanted(page):
            self._interest.announce(page)

    def _offered(self, peer: PeerId, offer: Offer, now: float) -> None:
        if peer in self._early:
            raise BadInput("made an offer before its last was answered")
        if not masks.unpack(offer.offered) or offer.count < 1:
            raise BadInput("offered nothing")
        if offer.item in self._items:
            self._answer(peer, offer, now, now)
        else:
            self._early[peer] = (now + limits.HOLD_OFFER_S, offer)

    def _answer(self, peer: PeerId, offer: Offer, came_at: float, now: float) -> None:
        wanted, taken = b"", 0
        if page := self._items.page(offer.item, offer.page):
            offered, wants = masks.unpack(offer.offered), self._uploads.wants(page.key)
            if peer in self._relayed and now - page.item.supplied_at < limits.RELAY_AFTER_S:
                offered &= self._uploads.wanted_by_all(page, but=self._relayed)
            taken = self._downloads.order(peer, page, offered, offer.count, wants, now)
            wanted = self._interest.tell(peer, page)
        answer = Take(offer.item, offer.page, wanted, masks.pack(taken), round(1000 * came_at))
        self._out.append(events.Send(peer, answer))
        if page and taken and not wanted:
            self._interest.announce(page)

    def _answer_early_offers(self, now: float) -> None:
        for peer, (until, offer) in list(self._early.items()):
            if until <= now or offer.item in self._items:
                del self._early[peer]
                self._answer(peer, offer, until - limits.HOLD_OFFER_S, now)

    def _stored(self, event: events.ChunkStored, now: float) -> None:
        if not (found := self._items.locate(event.item, event.index)):
            return
        page, chunk = found
        page.held |= chunk
        page.ordered &= ~chunk
        self._downloads.stored(event.peer, page, event.index, now)
        self._interest.supplied(page)
        if event.peer not in self._relayed:
            page.item.supplied_at = now
        if self._upload:
            self._uploads.push_if_new(page, chunk, now)
        self._uploads.gained(page, chunk)
        if event.peer in self._peers:
            self._peers[event.peer].owe(-limits.MESSAGES_PER_CHUNK, now)
        if not page.missing:
            page.item.incomplete.pop(page.number, None)
            self._interest.update(page.item, event.item in self._fetched, now)

    def _lost(self, event: events.ChunkLost, now: float) -> None:
        if not (found := self._items.locate(event.item, event.index)):
            return
        page, chunk = found
        page.held &= ~chunk
        page.unsent &= ~chunk
        self._downloads.lost(page, event.index)
        self._uploads.review_all()
        page.item.incomplete[page.number] = page
        self._interest.update(page.item, event.item in self._fetched, now)
        self._interest.announce(page)

    def _share(self, share: events.Share, now: float) -> None:
        item = self._items.get(share.item)
        if item is None:
            item = self._items[share.item] = ItemState(share, now)
            if share.origin and share.is_for_all and len(item.pages) == 1:
                self._uploads.presume_wanted(item.pages[0])
        item.priority, grown = share.priority, item.grow(share)
        self._uploads.review_all()
        if share.fetch:
            self._fetched.add(item.id)
        elif item.id in self._fetched:
            self._fetched.remove(item.id)
            self._downloads.abandon(item)
        self._interest.update(item, share.fetch, now)
        for page in grown:
            self._interest.announce(page)
        self._answer_early_offers(now)

    def _forget(self, event: events.Forget, now: float) -> None:
        if item := self._items.pop(event.item, None):
            self._fetched.discard(item.id)
            self._uploads.review_all()
            self._downloads.abandon(item)
            self._interest.update(item, False, now)

    def _tick(self, _: events.Tick, now: float) -> None:
        self._answer_early_offers(now)
        if now >= self._downloads.check_at:
            for peer in self._downloads.check(now):
                self._expel(peer, "stopped sending", offence=False)  # the path may be at fault
        if now >= self._interest.rotate_at:
            self._interest.rotate(now)

    def _add_peer(self, event: events.PeerUp, now: float) -> None:
        self._remove_peer(event.peer)
        self._peers[event.peer] = TokenBucket(limits.MESSAGES_PER_S, limits.MESSAGE_BURST)
        if event.relayed:
            self._relayed.add(event.peer)
        self._uploads.add_peer(event.peer, event.rtt_s)
        self._downloads.add_peer(event.peer, event.rtt_s)
        self._interest.add_peer(event.peer)

    def _peer_down(self, event: events.PeerDown, _: float) -> None:
        self._remove_peer(event.peer)

    def _refused(self, event: events.ChunkRefused, _: float) -> None:
        self._expel(event.peer, "sent a chunk that does not match its hash")

    def _remove_peer(self, peer: PeerId) -> None:
        if self._peers.pop(peer, None):
            self._early.pop(peer, None)
            self._relayed.discard(peer)
            self._interest.remove_peer(peer)
            self._uploads.remove_peer(peer)
            self._downloads.remove_peer(peer)

    def _expel(self, peer: PeerId, reason: str, *, offence: bool = True) -> None:
        if peer in self._peers:
            self._remove_peer(peer)
            self._out.append(events.Disconnect(peer, reason, offence))

    _HANDLERS: ClassVar[dict[type[Event], Callable[["Scheduler", Any, float], None]]] = {
        events.PeerUp: _add_peer,
        events.PeerDown: _peer_down,
        events.Widened: _widened,
        events.Share: _share,
        events.Forget: _forget,
        events.Received: _received,
        events.PartArrived: part_arrived,
        events.ChunkStored: _stored,
        events.ChunkRefused: _refused,
        events.ChunkLost: _lost,
        events.Uploaded: _uploaded,
        events.Tick: _tick,
    }
