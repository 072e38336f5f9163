"""The uplink: whom to offer what, and when.

Peers that could use an offer stand in a line, by the urgency of the page and then by their place.
The first of them gets one whenever the window has room. A chunk that is new to this part of the
swarm does not wait for that: it is pushed to the peers that an offer would take longest to reach.
"""

import math
from collections.abc import Container
from functools import reduce
from operator import and_

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.messages.transfer import PUSHES_PER_WANT, Offer, Push, Take
from pulse_p2p.protocols.policy.governor import Governor
from pulse_p2p.protocols.scheduler import limits, masks
from pulse_p2p.protocols.scheduler.events import Action, PeerId, Send, Uploaded
from pulse_p2p.protocols.scheduler.interest import Interest
from pulse_p2p.protocols.scheduler.pages import ItemState, ItemStates, Page, PageKey
from pulse_p2p.protocols.scheduler.upload_queue import OpenOffer, UploadQueue
from pulse_p2p.protocols.scheduler.window import Window


class Uploads:
    def __init__(
        self,
        items: ItemStates,
        interest: Interest,
        window: Window,
        governor: Governor,
        out: list[Action],
    ) -> None:
        self._items = items
        self._interest = interest
        self._window = window
        self._governor = governor
        self._out = out
        self._queues: dict[PeerId, UploadQueue] = {}
        self._wanted_by: dict[PageKey, dict[UploadQueue, int]] = {}  # each one's `wants`, by page
        self._changed: dict[PeerId, UploadQueue] = {}  # whose place must be worked out again
        self._line: dict[PeerId, tuple[tuple[int, int], float, PeerId, Page]] = {}
        self._busy: dict[PeerId, UploadQueue] = {}
        self._full = False  # the line waits for the window
        self._stuck_at = math.inf  # no busy peer stops counting as load before this
        self._uploaded_at = -math.inf
        self.wake_at = math.inf

    def add_peer(self, peer: PeerId, rtt_s: float) -> None:
        self._queues[peer] = UploadQueue(peer, rtt_s, self._items, self._out)

    def remove_peer(self, peer: PeerId) -> None:
        offer = self._queues[peer].offer
        for key in list(self._queues[peer].wants):
            self.note_wants(peer, key, 0)
        for table in (self._queues, self._changed, self._line, self._busy):
            table.pop(peer, None)
        self.review_all()
        if offer and offer.scattered:
            offer.page.unsent |= offer.offered

    def wants(self, key: PageKey) -> list[int]:
        return list(self._wanted_by.get(key, {}).values())

    def wanted_by_all(self, page: Page, but: Container[PeerId]) -> int:
        wants = (t.wants.get(page.key, 0) for peer, t in self._queues.items() if peer not in but)
        return reduce(and_, wants, page.all)

    def note_wants(self, peer: PeerId, key: PageKey, wanted: int) -> None:
        """Remember this even of an item that we have yet to hear of."""
        queue = self._change(peer)
        if wanted:
            queue.wants[key] = self._wanted_by.setdefault(key, {})[queue] = wanted
            if len(queue.wants) > limits.MAX_WANTS:
                self.note_wants(peer, next(iter(queue.wants)), 0)
        elif queue.wants.pop(key, None):
            del self._wanted_by[key][queue]
            if not self._wanted_by[key]:
                del self._wanted_by[key]

    def presume_wanted(self, page: Page) -> None:
        """Everyone will want what was just published: not waiting to hear so saves a round trip."""
        scatter_bytes = len(self._queues) * page.item.chunk_bytes
        self._window.guess_at_least(min(scatter_bytes, limits.MAX_FIRST_SCATTER_BYTES))
        for peer, queue in self._queues.items():
            if not queue.wants:
                self.note_wants(peer, page.key, page.all)

    def gained(self, page: Page, chunk: int) -> None:
        """Review the peers that want a chunk which we now hold, unless they are in line for it."""
        for queue, wanted in self._wanted_by.get(page.key, {}).items():
            if queue.next_page is not page and wanted & chunk and not queue.offer:
                self._changed[queue.id] = queue

    def allow_pushes(self, peer: PeerId) -> None:
        self._queues[peer].pushes_left = PUSHES_PER_WANT

    def push_if_new(self, page: Page, chunk: int, now: float) -> None:
        """Send a chunk without an offer, if most peers are fetching its page and none has it."""
        size_bytes = page.item.chunk_bytes
        room_bytes = min(limits.PUSH_BYTES, self._window.size_bytes) - page.pushed_bytes
        asking = self._wanted_by.get(page.key, {})
        if page.item.bulk or room_bytes < size_bytes or 2 * len(asking) < len(self._queues):
            return
        if not all(wanted & chunk for wanted in asking.values()):
            return
        far = [queue for queue in asking if queue.may_push]
        far.sort(key=lambda queue: (queue.pushes_left, queue.path.rtt_s), reverse=True)
        for queue in far[: int(room_bytes / size_bytes)]:
            queue.pushes_left -= 1
            page.pushed_bytes += size_bytes
            wanted = self._interest.tell(queue.id, page)
            self._out.append(Send(queue.id, Push(*page.key, wanted, masks.pack(chunk))))
            self.note_wants(queue.id, page.key, asking[queue] & ~chunk)
            queue.add(page, chunk, now, is_pushed=True)

    def review_all(self) -> None:
        self._changed.update(self._queues)

    def take(self, peer: PeerId, answer: Take, now: float) -> None:
        queue, taken = self._change(peer), masks.unpack(answer.taken)
        offer = queue.offer
        if offer is None or offer.page.key != (answer.item, answer.page):
            raise BadInput("answered an offer that was not made")
        if taken & ~offer.offered or taken.bit_count() > offer.count:
            raise BadInput("took more than was offered")
        if offer.scattered:
            offer.page.unsent |= offer.offered & ~taken
        delay_s = queue.path.outward_delay_s(offer.at, answer.clock_ms / 1000, now)
        is_alone = len(self._busy) <= 1 and queue.load_bytes <= offer.size_bytes
        if is_alone and self._uploaded_at <= offer.at:
            delay_s = 0  # it waited behind one burst, and the uplink has been idle since
        if self._governor.is_limiting(now):  # the queue is here, and not in the router
            unsent_bytes = sum(each.unsent_bytes for each in self._busy.values())
            delay_s += limits.PACED_QUEUE_SHARE * unsent_bytes / self._governor.bytes_per_s
        in_use = self._full or 3 * queue.load_bytes >= self._window.size_bytes
        taken_bytes = offer.size_bytes * taken.bit_count() / offer.count
        brief = offer.page.size_bytes < limits.LAST_BYTES
        self._window.answered(taken_bytes, delay_s, queue.path.rtt_s, in_use=in_use, brief=brief)
        queue.close(offer, taken, now)

    def cancel(self, peer: PeerId, key: PageKey, chunks: int, now: float) -> None:
        self._change(peer).cancel(key, chunks, now)

    def uploaded(self, event: Uploaded, now: float) -> None:
        self._uploaded_at = now
        self._change(event.peer).uploaded(event.size_bytes, self._window.size_bytes, now)

    def part_sent(self, peer: PeerId, now: float) -> None:
        if self._governor.is_limiting(now):
            self._queues[peer].excuse_delay(now)

    def widened(self, peer: PeerId, lane_count: int) -> None:
        self._queues[peer].lane_count = lane_count

    def make_offers(self, now: float) -> None:
        if now >= self.wake_at:
            self.wake_at = self._stuck_at = math.inf
            self._changed.update(self._queues)
        elif not self._changed:
            return
        for queue in self._changed.values():
            self._review(queue, now)
        self._changed.clear()
        self._full = False
        while self._line:
            _, _, peer, page = min(self._line.values())
            if not self._admits(page.item, peer):
                if self._stuck_at < self.wake_at:
                    self.wake_at = self._stuck_at
                return
            self._offer(self._queues[peer], page, now)

    def _change(self, peer: PeerId) -> UploadQueue:
        queue = self._changed[peer] = self._queues[peer]
        return queue

    def _review(self, queue: UploadQueue, now: float) -> None:
        if queue.load_bytes and now < queue.stuck_at:
            self._busy[queue.id] = queue
            if queue.stuck_at < self._stuck_at:
                self._stuck_at = queue.stuck_at
        else:
            self._busy.pop(queue.id, None)
        page = queue.next_page = queue.most_urgent_page()
        if page and now >= queue.resume_at:
            self._line[queue.id] = (page.rank, queue.place(page), queue.id, page)
            return
        self._line.pop(queue.id, None)
        if page:
            self.wake_at = min(self.wake_at, queue.resume_at)

    def _admits(self, item: ItemState, peer: PeerId) -> bool:
        """Whether the uplink has room, if what is less urgent than `item` is left out."""
        ahead = [t.load_bytes for t in self._busy.values() if t.priority <= item.priority]
        needs_flows = item.bulk and not self._window.is_capped
        if len(ahead) < (limits.MIN_BULK_PEERS if needs_flows else limits.MIN_BUSY_PEERS):
            return True
        if item.bulk and len(ahead) - (peer in self._busy) >= limits.MAX_BULK_PEERS:
            return False
        self._full = sum(ahead) >= self._window.size_bytes
        return not self._full

    def _offer_count(self, queue: UploadQueue, page: Page) -> int:
        """A peer's share of the window or of the page, in chunks."""
        is_first = not page.missing and queue.wants[page.key] == page.all
        if is_first and not (page.item.bulk or self._window.is_capped):
            return 1  # so that each peer soon has something to pass on
        peers = len(self._line.keys() | self._busy.keys())
        rounds = limits.ROUNDS_PER_PAGE if queue.path.rtt_s < limits.NEAR_S else 1
        share_bytes = min(
            self._window.size_bytes / min(limits.OFFERS_PER_WINDOW, peers),
            page.size_bytes / (rounds * peers),
        )
        least_bytes = min(limits.MIN_OFFER_BYTES, page.size_bytes / limits.TARGET_PEERS)
        room_bytes = min(max(least_bytes, share_bytes), queue.room_bytes)
        return max(1, min(round(room_bytes / page.item.chunk_bytes), limits.MAX_OFFER_CHUNKS))

    def _offer(self, queue: UploadQueue, page: Page, now: float) -> None:
        count = self._offer_count(queue, page)
        useful = page.held & queue.wants[page.key]
        scattered = masks.first(useful & page.unsent, count)
        page.unsent ^= scattered
        offered = scattered or page.held
        count = min(count, (scattered or useful).bit_count())
        size_bytes = count * page.item.chunk_bytes
        queue.open(OpenOffer(page, offered, count, size_bytes, now, bool(scattered)))
        self._review(queue, now)
        wanted = self._interest.tell(queue.id, page)
        self._out.append(Send(queue.id, Offer(*page.key, wanted, masks.pack(offered), count)))
