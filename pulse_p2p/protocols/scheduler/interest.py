"""Which pages we ask for, and what each peer believes that we want of them.

We tell peers of only a few pages at once. So a link costs the same whether we lack one patch, or
hundreds of them and a base of two million chunks.
"""

import math
from dataclasses import dataclass, field
from itertools import islice

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.messages.transfer import PUSHES_PER_WANT, Want
from pulse_p2p.protocols.scheduler import limits, masks
from pulse_p2p.protocols.scheduler.events import Action, ItemId, PeerId, Send
from pulse_p2p.protocols.scheduler.pages import ItemState, Page


@dataclass(slots=True)
class _Asking:
    told: dict[PeerId, int] = field(default_factory=dict)
    supplied: bool = True  # since the last rotation


class Interest:
    def __init__(self, out: list[Action]) -> None:
        self._out = out
        self._peers: dict[PeerId, int] = {}  # how many chunks each may still push
        self._items: dict[ItemId, ItemState] = {}  # those that are incomplete, and to be fetched
        self._pages: dict[Page, _Asking] = {}
        self.rotate_at = math.inf

    def __contains__(self, page: Page) -> bool:
        return page in self._pages

    def wanted(self, page: Page) -> int:
        return page.all & ~(page.held | page.ordered) if page in self._pages else 0

    def ending(self, item: ItemState) -> bool:
        """Whether all that we lack of `item` has been ordered."""
        pages = item.incomplete.values()
        return len(pages) <= limits.WANTED_PAGES_PER_ITEM and not any(map(self.wanted, pages))

    def add_peer(self, peer: PeerId) -> None:
        self._peers[peer] = 0
        for page in self._pages:
            self.announce(page)

    def remove_peer(self, peer: PeerId) -> None:
        del self._peers[peer]
        for asking in self._pages.values():
            asking.told.pop(peer, None)

    def tell(self, peer: PeerId, page: Page) -> bytes:
        """What we want of `page`, for a message that is about to go to `peer`."""
        wanted = self.wanted(page)
        if page in self._pages:
            self._pages[page].told[peer] = wanted
        return masks.pack(wanted)

    def announce(self, page: Page) -> None:
        """Tell each peer what we want of a page, if we now want more than it knows, or nothing."""
        if asking := self._pages.get(page):
            wanted = self.wanted(page)
            for peer in self._peers:
                told = asking.told.get(peer, 0)
                if wanted & ~told or (told and not wanted):
                    self._out.append(Send(peer, Want(*page.key, self.tell(peer, page))))
                    self._peers[peer] += PUSHES_PER_WANT if wanted else 0

    def charge_push(self, peer: PeerId, count: int) -> None:
        self._peers[peer] -= count
        if not count or self._peers[peer] < 0:
            raise BadInput("pushed what it was not allowed to")

    def supplied(self, page: Page) -> None:
        if asking := self._pages.get(page):
            asking.supplied = True

    def update(self, item: ItemState, fetch: bool, now: float) -> None:
        """Take note that `item`'s priority or its set of incomplete pages has changed."""
        if fetch and item.incomplete:
            self._items[item.id] = item
        elif not self._items.pop(item.id, None):
            return
        self._choose(now)

    def rotate(self, now: float) -> None:
        """Move pages that no peer has sent to the back, so they don't hold up those we can get."""
        supplied = {page.item.id for page, asking in self._pages.items() if asking.supplied}
        for item in dict.fromkeys(page.item for page in self._pages):
            item.idle_turns = 0 if item.id in supplied else item.idle_turns + 1
        for page, asking in self._pages.items():
            if page.item.id not in supplied:
                page.item.incomplete[page.number] = page.item.incomplete.pop(page.number)
            asking.supplied = False
        self.rotate_at = math.inf
        self._choose(now)

    def _choose(self, now: float) -> None:
        items = sorted(self._items.values(), key=lambda item: (item.idle_turns, item.priority))
        fronts = (islice(item.incomplete.values(), limits.WANTED_PAGES_PER_ITEM) for item in items)
        chosen = islice((page for front in fronts for page in front), limits.WANTED_PAGES)
        before = self._pages
        self._pages = {page: before.get(page) or _Asking() for page in chosen}
        for page, asking in before.items():
            if page not in self._pages:
                nothing = Want(*page.key, b"")
                self._out.extend(Send(peer, nothing) for peer, told in asking.told.items() if told)
        for page in self._pages:
            if page not in before:
                self.announce(page)
        waiting = sum(len(item.incomplete) for item in items) > len(self._pages)
        self.rotate_at = min(self.rotate_at, now + limits.ROTATE_S) if waiting else math.inf
