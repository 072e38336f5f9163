"""Chooses the patches and spans that lead to a version, and finds out which spans can be had.

A span is cheaper than the patches that it replaces, but few peers have it. A node that is only
catching up waits a moment for an offer, and otherwise takes the patches. A node that skips versions
cannot afford those, so it first asks its neighbours, one at a time, to make the span.

A peer may send the patches on our route before it offers the span. So a node that is catching up
goes on waiting while those arrive, which costs nothing, as its link is in use.
"""

import math
from dataclasses import dataclass, field

from pulse_p2p.protocols.core.cadence import Cadence
from pulse_p2p.protocols.core.context import Context
from pulse_p2p.protocols.core.peers import Peer
from pulse_p2p.protocols.core.transfers import Transfers
from pulse_p2p.protocols.messages.link import AskSpan, NoSpan
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.policy.routes import Route, routes_to
from pulse_p2p.protocols.records.signed import Manifest, Span, Step

FAR_BEHIND = 8  # versions; for a node that lacks fewer, a span is not worth waiting for
OFFER_S = 1.5  # for a peer that has a span to offer it
_MAX_SILENT = 3  # peers that are asked for a span, and neither send it nor decline


@dataclass
class _Search:
    """The search for a peer that can send the first span on our route."""

    span: Span
    patch_items: list[bytes]  # on the route when it began, since new patches keep coming
    wait_until: float
    asked: set[str] = field(default_factory=set)
    awaited: str | None = None
    silent_count: int = 0


class Router:
    def __init__(
        self,
        context: Context,
        inventory: Inventory,
        members: dict[str, Peer],
        transfers: Transfers,
        cadence: Cadence,
    ) -> None:
        self._context, self._inventory, self._members = context, inventory, members
        self._transfers, self._cadence = transfers, cadence
        self._held, self._is_catching_up = -1, False
        self._search: _Search | None = None
        self._shun_up_to = -1  # we take no span that ends at or before this version

    @property
    def is_searching(self) -> bool:
        return self._search is not None

    def price(self, step: Step) -> int | None:
        """The bytes that are still to be fetched of a patch or a span."""
        assert step.patch
        if step.start < self._held < step.version:
            return None  # a server could not apply it to the weights that it has
        if self._inventory.has_patch(step):
            return 0
        if isinstance(step, Span) and not self._may_fetch(step):
            return None
        return max(step.patch.size_bytes - self._transfers.got_bytes(step.patch_items[-1]), 1)

    def review(self, target: Manifest) -> None:
        """Call this before asking for prices."""
        held = self._inventory.newest_held()
        self._held = held.version if held else -1
        lag = target.version - (held.version if held else target.base_version)
        self._is_catching_up = lag >= FAR_BEHIND or (self._is_catching_up and lag > 0)
        if self._search and self._members and not self._goes_on(self._search):
            # If nobody near us has this one, a node that is catching up won't find the next ones.
            self._shun_up_to = (self._search.span if self._cadence.skipping else target).version

    def route(self, target: Manifest, start: int) -> list[Step]:
        """The cheapest steps from the version `start`. Missing manifests leave a hole in them."""

        steps: list[Step] = []
        for end in reversed(self._inventory.ledger.line.values()):
            if end.version <= start:
                break
            if end.version <= (steps[0].start if steps else target.version):
                steps[:0] = self._furthest_route(end, start).steps
        return steps

    def follow(self, steps: list[Step]) -> None:
        """Note the steps that are being fetched, and start looking for their first span."""
        span = next((step for step in steps if isinstance(step, Span)), None)
        if not span:
            self._search = None
        elif not self._search or self._search.span is not span:
            items = [i for step in steps if isinstance(step, Manifest) for i in step.patch_items]
            self._search = _Search(span, items, self._context.now + OFFER_S)

    def declined(self, peer: Peer, message: NoSpan) -> bool:
        """Returns whether that was the answer that we were waiting for."""
        search = self._search
        if not search or (search.span.digest, search.awaited) != (message.span, peer.id):
            return False
        search.silent_count -= 1
        search.awaited, search.wait_until = None, -math.inf
        return True

    def _furthest_route(self, end: Manifest, start: int) -> Route:
        def price(step: Step) -> int | None:
            return self.price(step) if step.start >= start else None

        routes = []
        for route in routes_to(self._inventory, end, price):
            routes.append(route)
            if route.version == start:
                break
        return min(routes, key=lambda route: route.version)

    def _may_fetch(self, span: Span) -> bool:
        if span.version <= self._shun_up_to or self._cadence.takes_every_version:
            return False
        return self._is_catching_up or self._cadence.skipping is not None

    def _goes_on(self, search: _Search) -> bool:
        """Whether the span is arriving, or may yet. Asks the next peer for it, if that is due."""
        now, items, transfers = self._context.now, search.span.patch_items, self._transfers
        if self._inventory.has_patch(search.span) or now < search.wait_until:
            return True
        has_begun = any(transfers.got_bytes(i) or transfers.scheduler.sources(i) for i in items)
        if has_begun and not transfers.is_stalled(items):
            return True
        if not self._cadence.skipping:
            return now < transfers.progress_at(search.patch_items) + OFFER_S
        able = [
            peer
            for peer in self._members.values()
            if peer.id not in search.asked
            if peer.head and (peer.head.held or 0) >= search.span.version
        ]
        if not able or search.silent_count >= _MAX_SILENT:
            return False
        peer = self._context.rng.choice([peer for peer in able if not peer.relayed] or able)
        peer.send(AskSpan(search.span.digest))
        search.asked.add(peer.id)
        search.silent_count += 1
        search.awaited, search.wait_until = peer.id, now + self._cadence.patience_s
        return True
