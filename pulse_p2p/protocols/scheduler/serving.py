"""The uplink: whom to offer what, and sending what they take.

A peer has at most one offer open and can take only what that allows, so its queue is as long as
we chose to make it, whatever it sends.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.scheduler import limits, masks
from pulse_p2p.protocols.scheduler.events import Action, PeerId, Send, Upload, Uploaded
from pulse_p2p.protocols.scheduler.focus import Focus
from pulse_p2p.protocols.scheduler.items import Item, Items, Page, PageKey
from pulse_p2p.protocols.scheduler.window import Window
from pulse_p2p.protocols.transfer import Offer, Withdraw


@dataclass(slots=True)
class _OpenOffer:
    page: Page
    offered: int
    count: int
    size_bytes: float
    at: float
    scattered: bool  # the chunks came out of `page.unsent`, and go back unless taken


@dataclass(slots=True)
class _Job:
    page: Page
    position: int
    size_bytes: float
    at: float


@dataclass(slots=True, eq=False)
class _Taker:
    id: PeerId
    rtt_s: float
    wants: dict[PageKey, int] = field(default_factory=dict)
    offer: _OpenOffer | None = None
    waiting: list[_Job] = field(default_factory=list)
    handed: deque[_Job] = field(default_factory=deque)  # with the driver
    load_bytes: float = 0  # of the three above
    allowance_bytes: float = limits.FIRST_ALLOWANCE_BYTES
    item: Item | None = None  # of the last offer
    offered_at: float = -math.inf
    stuck_at: float = 0
    resume_at: float = 0
    backoff_s: float = limits.FIRST_BACKOFF_S


class Serving:
    def __init__(self, items: Items, focus: Focus, window: Window, out: list[Action]) -> None:
        self._items = items
        self._focus = focus
        self._window = window
        self._out = out
        self._takers: dict[PeerId, _Taker] = {}
        self.wake_at = math.inf

    def add_peer(self, peer: PeerId, rtt_s: float) -> None:
        self._takers[peer] = _Taker(peer, rtt_s)

    def remove_peer(self, peer: PeerId) -> None:
        taker = self._takers.pop(peer)
        if taker.offer and taker.offer.scattered:
            taker.offer.page.unsent |= taker.offer.offered

    def wants(self, key: PageKey) -> list[int]:
        return [mask for taker in self._takers.values() if (mask := taker.wants.get(key))]

    def note_wants(self, peer: PeerId, key: PageKey, wanted: int) -> None:
        """Remember this even of an item that we have yet to hear of."""
        wants = self._takers[peer].wants
        if not wanted:
            wants.pop(key, None)
            return
        wants[key] = wanted
        if len(wants) > limits.MAX_WANTS:
            del wants[next(iter(wants))]

    def presume_wanted(self, page: Page) -> None:
        """Everyone will want what was just published: not waiting to hear so saves a round trip."""
        for taker in self._takers.values():
            if len(taker.wants) < limits.FOCUS_PAGES:
                taker.wants.setdefault(page.key, page.all)

    def take(self, peer: PeerId, key: PageKey, taken: int, wanted: int, now: float) -> None:
        taker = self._takers[peer]
        offer = taker.offer
        if offer is None or offer.page.key != key:
            raise BadInput("answered an offer that was not made")
        if taken & ~offer.offered or taken.bit_count() > offer.count:
            raise BadInput("took more than was offered")
        page, taker.offer = offer.page, None
        if offer.scattered:
            page.unsent |= offer.offered & ~taken
        taker.rtt_s = min(taker.rtt_s, now - offer.at)
        self._window.answered(offer.size_bytes, now - offer.at - taker.rtt_s, taker.rtt_s)
        if taken:
            taker.backoff_s = limits.FIRST_BACKOFF_S
        elif wanted & offer.offered:
            taker.resume_at = now + taker.backoff_s
            taker.backoff_s = min(2 * taker.backoff_s, limits.MAX_BACKOFF_S)
        size_bytes = page.item.chunk_bytes
        taker.waiting += (_Job(page, position, size_bytes, now) for position in masks.bits(taken))
        taker.waiting.sort(key=lambda job: job.page.item.priority)
        self._advance(taker, now)

    def cancel(self, peer: PeerId, key: PageKey, chunks: int, now: float) -> None:
        taker = self._takers[peer]
        taker.waiting = [
            job for job in taker.waiting if job.page.key != key or not chunks >> job.position & 1
        ]
        self._advance(taker, now)

    def uploaded(self, event: Uploaded, now: float) -> None:
        taker = self._takers[event.peer]
        if not taker.handed:
            return  # from an earlier link to the same peer
        job = taker.handed.popleft()
        if not event.size_bytes:
            self._withdraw(taker, job)
        else:
            job.page.item.observe(event.size_bytes)
            prompt = now - job.at < taker.rtt_s + 2 * limits.QUEUE_TARGET_S
            allowance = taker.allowance_bytes + event.size_bytes * (1 if prompt else -0.5)
            taker.allowance_bytes = max(1, min(allowance, self._window.size_bytes))
        self._advance(taker, now)

    def make_offers(self, now: float) -> None:
        """Fill the window: the most urgent page first, and peers in turn."""
        self.wake_at = math.inf
        self._window.full = False
        busy: list[_Taker] = []
        choices: list[tuple[int, int, float, int, _Taker, Page]] = []
        for order, taker in enumerate(self._takers.values()):
            if taker.load_bytes and now < taker.stuck_at:
                busy.append(taker)
            if taker.offer or not taker.wants or not (page := self._best_page(taker)):
                continue
            if now < taker.resume_at:
                self.wake_at = min(self.wake_at, taker.resume_at)
            elif self._has_room(taker, page.item):
                rank = (page.item.priority, page.number, taker.offered_at, order)
                choices.append((*rank, taker, page))
        choices.sort()
        shares = min(limits.OFFERS_PER_WINDOW, len(choices) + len(busy))
        for *_, taker, page in choices:
            if not self._admits(page.item, taker, busy):
                self.wake_at = min(self.wake_at, *(other.stuck_at for other in busy))
                return
            self._offer(taker, page, self._window.size_bytes / shares, now)
            if taker not in busy:
                busy.append(taker)

    def _best_page(self, taker: _Taker) -> Page | None:
        best = None
        for key, wanted in taker.wants.items():
            page = self._items.page(*key)
            if page and page.held & wanted and (best is None or _rank(page) < _rank(best)):
                best = page
        return best

    def _has_room(self, taker: _Taker, item: Item) -> bool:
        """Whether the link is about to run dry, or only carries something less urgent."""
        if not taker.load_bytes:
            return True
        if taker.waiting:
            return (
                2 * taker.load_bytes <= taker.allowance_bytes
                and len(taker.waiting) <= limits.MAX_OFFER_CHUNKS
            ) or item.priority < taker.waiting[0].page.item.priority
        return (
            2 * taker.load_bytes <= taker.allowance_bytes
            or item.priority < taker.handed[-1].page.item.priority
        )

    def _admits(self, item: Item, taker: _Taker, busy: list[_Taker]) -> bool:
        """Whether the uplink has room, if what is less urgent than `item` is left out."""
        ahead = [other for other in busy if other.item and other.item.priority <= item.priority]
        if len(ahead) < limits.MIN_BUSY_PEERS:
            return True
        if item.bulk and len(ahead) >= limits.MAX_BULK_PEERS and taker not in ahead:
            return False
        self._window.full = sum(other.load_bytes for other in ahead) >= self._window.size_bytes
        return not self._window.full

    def _offer(self, taker: _Taker, page: Page, share_bytes: float, now: float) -> None:
        useful = page.held & taker.wants[page.key]
        room_bytes = min(share_bytes, taker.allowance_bytes - taker.load_bytes)
        count = max(1, min(round(room_bytes / page.item.chunk_bytes), limits.MAX_OFFER_CHUNKS))
        scattered = masks.first(useful & page.unsent, count)
        page.unsent ^= scattered
        offered = scattered or page.held
        count = min(count, (scattered or useful).bit_count())
        size_bytes = count * page.item.chunk_bytes
        taker.offer = _OpenOffer(page, offered, count, size_bytes, now, bool(scattered))
        taker.item, taker.offered_at = page.item, now
        self._advance(taker, now)
        wanted = self._focus.tell(taker.id, page)
        self._out.append(Send(taker.id, Offer(*page.key, wanted, masks.pack(offered), count)))

    def _advance(self, taker: _Taker, now: float) -> None:
        """Keep the driver just supplied, and restate the peer's load."""
        handed_bytes = sum(job.size_bytes for job in taker.handed)
        ahead_bytes = max(limits.HANDED_BYTES, taker.allowance_bytes / 4)
        while taker.waiting and handed_bytes < ahead_bytes:
            job = taker.waiting.pop(0)
            page = job.page
            if self._items.get(page.item.id) is page.item and page.held >> job.position & 1:
                taker.handed.append(job)
                handed_bytes += job.size_bytes
                self._out.append(Upload(taker.id, page.item.id, page.start + job.position))
            else:
                self._withdraw(taker, job)
        taker.load_bytes = handed_bytes + sum(job.size_bytes for job in taker.waiting)
        if taker.offer:
            taker.load_bytes += taker.offer.size_bytes
        sending_s = taker.handed[0].size_bytes / limits.SLOW_BYTES_PER_S if taker.handed else 0
        taker.stuck_at = now + limits.STUCK_S + taker.rtt_s + sending_s

    def _withdraw(self, taker: _Taker, job: _Job) -> None:
        self._out.append(Send(taker.id, Withdraw(*job.page.key, masks.pack(1 << job.position))))


def _rank(page: Page) -> tuple[int, int]:
    return page.item.priority, page.number
