"""The ways in which patches and spans lead to a version, cheapest first."""

import heapq
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.signed import Manifest, Step

Price = Callable[[Step], int | None]
"""What a step costs, or None if it cannot be used."""


class Route(NamedTuple):
    cost: int
    version: int  # that it starts from
    start: Manifest | None  # None if the ledger lacks it
    first: Step | None = None  # None in the route that starts at the target
    rest: "Route | None" = None

    @property
    def steps(self) -> list[Step]:
        found, route = [], self
        while route.first and route.rest:
            found.append(route.first)
            route = route.rest
        return found


def routes_to(inventory: Inventory, target: Manifest, price: Price) -> Iterator[Route]:
    """The cheapest route from each earlier version, by Dijkstra's search back from `target`.

    It is lazy, so a caller that stops at a start nearby pays nothing for a long history.
    """
    order, seen = count(), set()
    queue = [(0, next(order), Route(0, target.version, target))]
    while queue:
        *_, route = heapq.heappop(queue)
        if (digest := route.first.previous if route.first else target.digest) in seen:
            continue
        seen.add(digest)
        yield route
        for step in inventory.steps_to(route.start) if route.start else ():
            start = inventory.ledger.manifest(step.previous)
            if (cost := price(step)) is not None and (not start or start.version == step.start):
                longer = Route(route.cost + cost, step.start, start, step, route)
                heapq.heappush(queue, (longer.cost, next(order), longer))
