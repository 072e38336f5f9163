"""The downlink: what to take of an offer, and what to do when it does not come.

A chunk that we took is an *order*. While an order is on time, its chunk is in `Page.ordered` and
is taken from nobody else. A late order stays open, but its chunk is wanted again, and whichever
copy comes first cancels the other.
"""

import math
import random
from collections import deque
from dataclasses import dataclass, field

from cachetools import FIFOCache

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.messages.transfer import PAGE_CHUNKS, Cancel
from pulse_p2p.protocols.scheduler import limits, masks
from pulse_p2p.protocols.scheduler.events import Action, ItemId, PartArrived, PeerId, Send
from pulse_p2p.protocols.scheduler.interest import Interest
from pulse_p2p.protocols.scheduler.pages import ChunkKey, ItemState, Page, PageKey


@dataclass(slots=True)
class _Order:
    page: Page
    chunk: int  # its mask
    at: float
    grace_s: float  # for which it is not late
    received_bytes: int = 0
    late: bool = False


@dataclass(slots=True)
class _Source:
    id: PeerId
    rtt_s: float
    usual_s: float  # from an order to its chunk
    orders: dict[ChunkKey, _Order] = field(default_factory=dict)
    # The bytes received of each excused chunk, and the last offer of each item.
    excused: FIFOCache[ChunkKey, int] = field(default_factory=lambda: FIFOCache(limits.MAX_EXCUSED))
    offered: FIFOCache[ItemId, tuple[Page, int]] = field(
        default_factory=lambda: FIFOCache(limits.MAX_WANTS)
    )
    lane_count: int = 0
    trust_bytes: float = limits.FIRST_ALLOWANCE_BYTES
    offered_at: float = 0
    heard_at: float = 0  # the last part, or the order that ended an idle spell
    delivered_at: float = -math.inf  # the last whole chunk
    stalled: bool = False
    shun_s: float = limits.STALL_S
    shunned_until: float = 0


class Downloads:
    def __init__(self, interest: Interest, rng: random.Random, out: list[Action]) -> None:
        self._interest = interest
        self._rng = rng
        self._out = out
        self._sources: dict[PeerId, _Source] = {}
        self._usual_s = limits.STALL_S / 4  # from an order to its chunk
        self._stored_at: deque[float] = deque(maxlen=limits.PACE_SAMPLES)
        self.check_at = math.inf

    def add_peer(self, peer: PeerId, rtt_s: float) -> None:
        self._sources[peer] = _Source(peer, rtt_s, usual_s=1.5 * rtt_s)

    def remove_peer(self, peer: PeerId) -> None:
        self._release(list(self._sources.pop(peer).orders.values()))

    def widened(self, peer: PeerId, lane_count: int) -> None:
        self._sources[peer].lane_count = lane_count

    def sources(self, item: ItemState) -> int:
        offers = (source.offered.get(item.id) for source in self._sources.values())
        return sum(1 for offer in offers if offer and offer[0].missing & offer[1])

    def order(
        self, peer: PeerId, page: Page, offered: int, count: int, wants: list[int], now: float
    ) -> int:
        """Take the offered chunks that the most of our peers want too."""
        source = self._sources[peer]
        if page in self._interest:
            source.offered[page.item.id], source.offered_at = (page, offered), now
        candidates = offered & self._interest.wanted(page)
        for order in source.orders.values():
            if order.page is page:
                candidates &= ~order.chunk
        if candidates and page.missing.bit_count() * page.item.chunk_bytes < limits.LAST_BYTES:
            candidates &= ~self._on_offer_sooner(source, page, now)
        is_cold = now - source.delivered_at > limits.COLD_AFTER_S and not source.lane_count
        if is_cold and not page.item.bulk:
            count = 1
        count = min(count, self._room(source, page.item, now))
        taken = masks.rarest(candidates, count, wants, self._rng)
        self._expect(source, page, taken, now)
        return taken

    def pushed(
        self, peer: PeerId, key: PageKey, page: Page | None, chunks: int, now: float
    ) -> None:
        """Let all of these chunks come, and rely on those that we would have taken."""
        source, (item, number) = self._sources[peer], key
        for position in masks.bits(chunks):
            source.excused[(item, number * PAGE_CHUNKS + position)] = 0
        if page:
            chunks &= self._interest.wanted(page)
            self._expect(source, page, masks.first(chunks, self._room(source, page.item, now)), now)

    def part_arrived(self, part: PartArrived, now: float) -> None:
        source, key = self._sources[part.peer], (part.item, part.index)
        if order := source.orders.get(key):
            received_bytes = order.received_bytes = order.received_bytes + part.size_bytes
        elif key in source.excused:
            received_bytes = source.excused[key] = source.excused[key] + part.size_bytes
        else:
            raise BadInput("sent a chunk that was not asked for")
        if received_bytes > limits.MAX_CHUNK_BYTES or part.size_bytes <= 0:
            raise BadInput("sent a chunk without end")
        source.heard_at, source.stalled = now, False

    def stored(self, peer: PeerId | None, page: Page, index: int, now: float) -> None:
        self._stored_at.append(now)
        key, sources = (page.item.id, index), self._sources.values()
        sender, was_late = self._sources.get(peer or ""), page.late >> (index - page.start) & 1
        for source in [sender] if sender and key in sender.orders and not was_late else sources:
            if key not in source.orders:
                continue
            if source.id != peer:
                self._cancel(source, key)
                continue
            order = source.orders.pop(key)
            page.item.observe(order.received_bytes)
            source.trust_bytes += order.received_bytes
            source.delivered_at = now
            source.shun_s, source.shunned_until = limits.STALL_S, 0
            source.usual_s += 0.3 * (now - order.at - source.usual_s)
            self._usual_s += 0.1 * (min(now - order.at, 4 * self._usual_s) - self._usual_s)

    def lost(self, page: Page, index: int) -> None:
        """Close the order, if any, that brought a chunk which could not be written."""
        key = (page.item.id, index)
        for source in self._sources.values():
            if key in source.orders:
                page.ordered &= ~source.orders[key].chunk
                self._cancel(source, key)

    def withdrawn(self, peer: PeerId, key: PageKey, chunks: int, now: float) -> None:
        source, (item, number) = self._sources[peer], key
        keys = [(item, number * PAGE_CHUNKS + position) for position in masks.bits(chunks)]
        if orders := [source.orders.pop(key) for key in keys if key in source.orders]:
            self._distrust(source, now)
            self._release(orders)

    def abandon(self, item: ItemState) -> None:
        for source in self._sources.values():
            source.offered.pop(item.id, None)
            for key in [key for key in source.orders if key[0] == item.id]:
                source.orders[key].page.ordered = 0
                self._cancel(source, key)

    def check(self, now: float) -> list[PeerId]:
        """Want again the chunks that are late. Returns the peers that are as good as dead."""
        owing = [source for source in self._sources.values() if source.orders]
        late: list[_Order] = []
        ending: dict[ItemState, bool] = {}
        for source in owing:
            if not source.stalled and now - source.heard_at > limits.STALL_S + 2 * source.rtt_s:
                source.stalled = True
                self._distrust(source, now)
            for order in source.orders.values():
                item = order.page.item
                if item not in ending:
                    ending[item] = self._interest.ending(item)
                if now - order.at < order.grace_s:
                    continue
                if source.stalled or (ending[item] and self._is_slow(source, order, now)):
                    late.append(order)
        self._release(late)
        pause_s = limits.TICK_S if any(ending.values()) else 4 * limits.TICK_S
        self.check_at = now + pause_s if owing else math.inf
        return [source.id for source in owing if now - source.heard_at > limits.DEAD_S]

    def _on_offer_sooner(self, source: _Source, page: Page, now: float) -> int:
        """What quicker peers have offered so lately that they will soon offer it again."""
        chunks, recent_s = 0, min(source.usual_s, limits.STALL_S)
        recent_count = sum(now - at < recent_s for at in self._stored_at)
        if self._interest.wanted(page).bit_count() > limits.LAST_DELIVERIES * recent_count:
            return 0
        for other in self._sources.values():
            is_quicker = other.rtt_s + other.usual_s + limits.QUICKER_S < source.usual_s
            if (
                is_quicker
                and now - other.offered_at < recent_s
                and self._room(other, page.item, now)
            ):
                its_page, offered = other.offered.get(page.item.id, (None, 0))
                chunks |= offered if its_page is page else 0
        return chunks

    def _expect(self, source: _Source, page: Page, chunks: int, now: float) -> None:
        if chunks:
            if not source.orders:
                source.heard_at, source.stalled = now, False
            for position in masks.bits(chunks):
                key = (page.item.id, page.start + position)
                source.orders[key] = _Order(page, 1 << position, now, self._grace_s(page, key))
            page.ordered |= chunks
            self.check_at = min(self.check_at, now + limits.TICK_S)

    def _grace_s(self, page: Page, key: ChunkKey) -> float:
        if not (page.item.bulk and page.late):
            return 0
        copies = sum(key in source.orders for source in self._sources.values())
        return min(limits.STALL_S * limits.COPY_FACTOR**copies, limits.DEAD_S) if copies else 0

    def _room(self, source: _Source, item: ItemState, now: float) -> int:
        """How many more chunks we will rely on this peer for."""
        if (source.stalled and source.orders) or now < source.shunned_until:
            return 0
        if item.bulk and not source.orders:
            owing = sum(1 for other in self._sources.values() if other.orders and not other.stalled)
            if owing >= limits.MAX_BULK_SOURCES:
                return 0
        trusted = min(limits.MAX_ORDERS, max(2, int(source.trust_bytes / item.chunk_bytes)))
        return max(0, trusted - len(source.orders))

    def _is_slow(self, source: _Source, order: _Order, now: float) -> bool:
        """Whether a fresh order would probably finish before this one."""
        if now - source.heard_at > limits.PAUSE_S + limits.PAUSE_RTTS * source.rtt_s:
            return True
        age_s = now - order.at
        if age_s < limits.LATE_FACTOR * self._usual_s:
            return False
        left_bytes = order.page.item.chunk_bytes - order.received_bytes
        if order.received_bytes and age_s < 3 * limits.LATE_FACTOR * self._usual_s:
            return age_s * left_bytes / order.received_bytes > self._usual_s
        return True

    def _distrust(self, source: _Source, now: float) -> None:
        source.trust_bytes = 0
        source.shunned_until = now + source.shun_s
        source.shun_s = min(2 * source.shun_s, limits.MAX_SHUN_S)

    def _release(self, orders: list[_Order]) -> None:
        on_time = [order for order in orders if not order.late]
        for order in on_time:
            order.late = True
            order.page.ordered &= ~order.chunk
            order.page.late |= order.chunk
        for page in dict.fromkeys(order.page for order in on_time):
            self._interest.announce(page)

    def _cancel(self, source: _Source, key: ChunkKey) -> None:
        order = source.orders.pop(key)
        source.excused[key] = order.received_bytes
        if not order.received_bytes:
            self._out.append(Send(source.id, Cancel(*order.page.key, masks.pack(order.chunk))))
