"""Who gets a place at a node that is full.

When few nodes can be dialled, the first to come would take every place at all of them, and leave
none for the rest. So a peer with many links makes way for one with few, until they are even.
"""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

_SAFE_LINKS = 4  # counts are only claims, so nobody is pushed below this


def makes_way(link_counts: Mapping[T, int], newcomer_links: int) -> T | None:
    """Which of the peers that dialled us, if any, should leave for the newcomer."""
    richest = max(link_counts, key=link_counts.__getitem__, default=None)
    if richest is None or link_counts[richest] <= max(newcomer_links + 1, _SAFE_LINKS):
        return None
    return richest
