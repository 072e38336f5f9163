"""Which spans a publisher makes.

Weights flip back and forth, so one patch across several versions is smaller than their patches
together: about 0.7 of them across 4 versions, and under 0.5 across 12.

Spans of 4, 12 and 48 follow one another, for nodes that skip versions. A span of 13 also ends at
every fourth version, so that a node that is 16 behind can always use one, wherever it stopped. No
span crosses a base, since every node makes each base, and prunes what came before it.
"""

from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.signed import Manifest

STRIDES = SHORTEST, _, LONGEST = 4, 12, 48
_CATCH_UP = 13
MAX_SHARE = 0.9  # of the patches that it replaces; a larger span is not offered


def lacking_starts(inventory: Inventory, end: Manifest) -> list[Manifest]:
    """The held versions from which spans should lead to `end`, if it has none yet."""
    version, earlier = end.version, inventory.ledger.ancestry(end, LONGEST + 1)
    if len(earlier) < 2 or not end.patch or inventory.spans_to(end) or not inventory.holds(end):
        return []
    starts = {version - _CATCH_UP} if version % SHORTEST == 0 else set()
    for stride in STRIDES:
        if version % stride == 0 or end.is_base:
            starts.add((version - 1) // stride * stride)
    starts = {max(start, earlier[1].base_version) for start in starts}
    return [m for m in earlier[2:] if m.version in starts and inventory.holds(m)]


def newest_ends(inventory: Inventory) -> list[Manifest]:
    """The versions whose spans are worth making now, the most useful first.

    A publisher that cannot make them all skips the rest, so that it never falls behind.
    """
    if not (head := inventory.ledger.head):
        return []
    versions = [head.base_version, *(head.version // s * s for s in reversed(STRIDES))]
    ends = map(inventory.ledger.line.get, dict.fromkeys(versions))
    return [end for end in ends if end and end.version > head.version - LONGEST]


def is_worth_offering(
    inventory: Inventory, start: Manifest, end: Manifest, size_bytes: int
) -> bool:
    replaced = inventory.ledger.ancestry(end, end.version - start.version)
    return size_bytes <= MAX_SHARE * sum(m.patch.size_bytes for m in replaced if m.patch)
