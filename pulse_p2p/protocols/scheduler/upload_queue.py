"""One peer as our uplink sees it: what it wants, its open offer, and its queue of chunks.

A peer has at most one open offer, and can take only what that offer allows. So we decide how long
its queue is, whatever it sends us.
"""

from dataclasses import dataclass
from operator import attrgetter

from pulse_p2p.protocols.messages.transfer import Withdraw
from pulse_p2p.protocols.scheduler import limits, masks
from pulse_p2p.protocols.scheduler.events import Action, PeerId, Send, Upload
from pulse_p2p.protocols.scheduler.pages import ItemStates, Page, PageKey
from pulse_p2p.protocols.scheduler.window import Path

_SIZE = attrgetter("size_bytes")


@dataclass(slots=True)
class OpenOffer:
    page: Page
    offered: int
    count: int
    size_bytes: float
    at: float
    scattered: bool  # the chunks came out of `page.unsent`, and go back unless taken


@dataclass(slots=True)
class _Queued:
    page: Page
    position: int
    size_bytes: float
    at: float
    is_pushed: bool


class UploadQueue:
    def __init__(self, peer: PeerId, rtt_s: float, items: ItemStates, out: list[Action]) -> None:
        self.id = peer
        self.path = Path(rtt_s)
        self.wants: dict[PageKey, int] = {}
        self.pushes_left = 0  # how many chunks we may send it without an offer
        self.offer: OpenOffer | None = None
        self.next_page: Page | None = None  # that it waits to be offered
        self.lane_count = 0
        self.unsent_bytes = 0.0  # waiting or being sent
        self.load_bytes = 0.0  # those, and what is on offer
        self.priority = 0  # of the last offer
        self.stuck_at = 0.0
        self.resume_at = 0.0
        self._items = items
        self._out = out
        self._waiting: list[_Queued] = []
        self._handed: list[_Queued] = []  # with the driver
        self._allowance_bytes = float(limits.FIRST_ALLOWANCE_BYTES)
        self._backoff_s = limits.FIRST_BACKOFF_S
        self._turn_at = {False: 0.0, True: 0.0}  # by whether the item is bulk

    @property
    def room_bytes(self) -> float:
        return self._allowance_bytes - self.load_bytes

    @property
    def may_push(self) -> bool:
        """A pushed chunk cannot use lanes, so on a link that needs them an offer is quicker."""
        return self.pushes_left > 0 and self.path.rtt_s >= limits.NEAR_S and not self.lane_count

    def most_urgent_page(self) -> Page | None:
        """The most urgent page that we could offer now."""
        if self.offer:
            return None
        best = None
        for key, wanted in self.wants.items():
            page = self._items.page(*key)
            if page and page.held & wanted and (best is None or page.rank < best.rank):
                best = page
        return best if best and self._has_room(best) else None

    def place(self, page: Page) -> float:
        """Its place in line. Peers take turns, but whoever is behind gets a head start.

        That way all finish together, and every uplink has someone to send to until the end. Each
        chunk taken uses up some of the head start, so pretending to be behind gains little.
        """
        behind = self.wants[page.key].bit_count() / page.size
        return self._turn_at[page.item.bulk] - behind * _head_start_s(page)

    def open(self, offer: OpenOffer) -> None:
        self.offer, self.priority = offer, offer.page.item.priority
        self._advance(offer.at)

    def close(self, offer: OpenOffer, taken: int, now: float) -> None:
        page, self.offer = offer.page, None
        if taken:
            self._backoff_s = limits.FIRST_BACKOFF_S
        elif self.wants.get(page.key, 0) & offer.offered:
            self.resume_at = now + self._backoff_s
            self._backoff_s = min(2 * self._backoff_s, limits.MAX_BACKOFF_S)
        bulk, most_s = page.item.bulk, _head_start_s(page)
        share = limits.BULK_HEAD_START_SHARE if bulk else limits.HEAD_START_SHARE
        used_s = taken.bit_count() / page.size * most_s / share
        self._turn_at[bulk] = min(max(self._turn_at[bulk], now) + used_s, now + most_s)
        self.add(page, taken, now)

    def add(self, page: Page, chunks: int, now: float, *, is_pushed: bool = False) -> None:
        size_bytes = page.item.chunk_bytes
        self._waiting += (
            _Queued(page, position, size_bytes, now, is_pushed) for position in masks.bits(chunks)
        )
        self._waiting.sort(key=lambda queued: queued.page.item.priority)
        self._advance(now)

    def cancel(self, key: PageKey, chunks: int, now: float) -> None:
        self._waiting = [
            queued
            for queued in self._waiting
            if queued.page.key != key or not chunks >> queued.position & 1
        ]
        self._advance(now)

    def uploaded(self, size_bytes: int, most_bytes: float, now: float) -> None:
        """Allow a longer queue to a link that empties it promptly, and a shorter one otherwise."""
        if not self._handed:
            return  # it was sent on an earlier link to the same peer
        queued = self._handed.pop(0)
        if size_bytes:
            queued.page.item.observe(size_bytes)
            prompt = now - queued.at < limits.PROMPT_S + limits.PROMPT_RTTS * self.path.rtt_s
            allowance_bytes = self._allowance_bytes + size_bytes * (1 if prompt else -0.5)
            self._allowance_bytes = max(1, min(allowance_bytes, most_bytes))
        else:
            self._withdraw(queued)
        self._advance(now)

    def excuse_delay(self, now: float) -> None:
        """A link whose parts wait for the governor is not stuck, however slowly they go."""
        self.stuck_at = max(self.stuck_at, now + limits.STALL_S)

    def _has_room(self, page: Page) -> bool:
        """Whether the queue is nearly empty, or holds only chunks less urgent than this page."""
        if len(self._waiting) > limits.MAX_OFFER_CHUNKS:
            return False
        return 2 * self.load_bytes <= self._allowance_bytes or all(
            page.item.priority < queued.page.item.priority
            for queued in self._handed + self._waiting
        )

    def _advance(self, now: float) -> None:
        """Hand the driver just enough chunks to keep the link busy, and recount what we owe."""
        handed_bytes = sum(map(_SIZE, self._handed))
        while self._waiting and handed_bytes < max(limits.HANDED_BYTES, self._allowance_bytes / 4):
            queued = self._waiting.pop(0)
            page = queued.page
            if self._items.get(page.item.id) is page.item and page.held >> queued.position & 1:
                self._handed.append(queued)
                handed_bytes += queued.size_bytes
                self._out.append(
                    Upload(self.id, page.item.id, page.start + queued.position, queued.is_pushed)
                )
            else:
                self._withdraw(queued)
        self.load_bytes = self.unsent_bytes = handed_bytes + sum(map(_SIZE, self._waiting))
        if self.offer:
            self.load_bytes += self.offer.size_bytes
        sending_s = self._handed[0].size_bytes / limits.SLOW_BYTES_PER_S if self._handed else 0
        self.stuck_at = now + limits.STUCK_S + self.path.rtt_s + sending_s

    def _withdraw(self, queued: _Queued) -> None:
        self._out.append(
            Send(self.id, Withdraw(*queued.page.key, masks.pack(1 << queued.position)))
        )


def _head_start_s(page: Page) -> float:
    return limits.BULK_HEAD_START_S if page.item.bulk else limits.HEAD_START_S
