"""Other ways to deliver over the same links, worked out as steady flows.

They meet no faults, no jitter, no control traffic and no change in a line, so the
comparison favours them.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from pulse_p2p.sim.congestion import FIRST_PACKETS
from pulse_p2p.sim.link import Path
from pulse_p2p.sim.population import Member, path_between
from pulse_p2p.sim.port import HEADER_BYTES, MSS_BYTES
from pulse_p2p.sim.scenario import Scenario

PULSE_FACTOR = 3.5  # PULSE's encoding over ours, on the typical reference update
_RELAYED_BYTES = 16 * 1024  # a relay passes on this much as soon as it has it


def one_server(
    scenario: Scenario, server: Member, nodes: Sequence[Member], size_bytes: float
) -> list[float]:
    """Each node's time, if all fetch from the publisher at once and share its uplink fairly."""
    paths = [path_between(scenario, server, node) for node in nodes]
    limits = [_limit(path, node) for path, node in zip(paths, nodes, strict=True)]
    left, share = _goodput(server.up_bytes_per_s, scenario.loss), math.inf
    for served, limit in enumerate(sorted(limits)):
        if limit * (len(limits) - served) >= left:
            share = left / (len(limits) - served)
            break
        left -= limit
    return [
        1.5 * path.rtt_s + _transfer_s(size_bytes, min(limit, share), path)  # told, asks, receives
        for path, limit in zip(paths, limits, strict=True)
    ]


class Tree(NamedTuple):
    times_s: list[float]
    root_children: int


def relay_tree(
    scenario: Scenario, root: Member, nodes: Sequence[Member], size_bytes: float
) -> Tree:
    """The best of many trees, with the fastest reachable nodes at the top."""
    ranked = sorted(nodes, key=lambda node: -node.up_bytes_per_s * _can_relay(node))
    rate, trees = root.up_bytes_per_s / (len(nodes) + 1), []
    while times := _tree(scenario, root, ranked, size_bytes, rate):
        trees.append(Tree(times, min(len(nodes), int(root.up_bytes_per_s / rate))))
        rate *= 1.1
    return min(trees, key=lambda tree: (max(tree.times_s), tree.root_children))


def _tree(
    scenario: Scenario, root: Member, ranked: list[Member], size_bytes: float, rate: float
) -> list[float] | None:
    """Each relay feeds as many children as it can at `rate`. None if that leaves some out."""
    times: list[float] = []
    relays = deque([(root, 0.0, math.inf)])  # with when its stream starts, and how fast that is
    while relays and len(times) < len(ranked):
        relay, starts_at, inflow = relays.popleft()
        children = ranked[len(times) : len(times) + int(relay.up_bytes_per_s / rate)]
        for child in children:
            path = path_between(scenario, relay, child)
            share = _goodput(relay.up_bytes_per_s, scenario.loss) / len(children)
            flow = min(inflow, share, _limit(path, child))
            reached_at = starts_at + path.rtt_s / 2
            times.append(reached_at + _transfer_s(size_bytes, flow, path))
            if _can_relay(child):
                relays.append((child, reached_at + min(size_bytes, _RELAYED_BYTES) / flow, flow))
    return times if len(times) == len(ranked) else None


def _can_relay(node: Member) -> bool:
    return node.nat == "reachable" and node.uploads


def _limit(path: Path, receiver: Member) -> float:
    return min(_goodput(receiver.down_bytes_per_s, path.loss), path.steady_bytes_per_s)


def _goodput(bytes_per_s: float, loss: float) -> float:
    return bytes_per_s * (1 - loss) * MSS_BYTES / (MSS_BYTES + HEADER_BYTES)


def _transfer_s(size_bytes: float, bytes_per_s: float, path: Path) -> float:
    """Slow start wastes a round trip for each doubling of the window but the last."""
    window_bytes = min(bytes_per_s * path.rtt_s, size_bytes)
    doublings = math.log2(max(2, window_bytes / MSS_BYTES / FIRST_PACKETS))
    return size_bytes / bytes_per_s + (doublings - 1) * path.rtt_s
