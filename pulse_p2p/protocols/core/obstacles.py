"""What keeps a node from fetching what it has planned: a data budget, a disk budget or the disk."""

from typing import NamedTuple

from pulse_p2p.common.units import show_bytes
from pulse_p2p.protocols.core.events import Conditions
from pulse_p2p.protocols.core.storage import Storage
from pulse_p2p.protocols.records.signed import Manifest


class Obstacle(NamedTuple):
    code: str  # its name in a report
    text: str
    pauses: bool  # whether all fetching stops; otherwise it only slows down


class Needs(NamedTuple):
    """The room on disk that a plan for reaching `head` has yet to take."""

    head: Manifest
    fetch_bytes: int
    derive_bytes: int


def budget_is_too_small(conditions: Conditions, head: Manifest, chain_bytes: int = 0) -> bool:
    """A base is made beside the last one, so the disk budget must have room for two."""
    max_disk = conditions.max_disk
    return max_disk is not None and 2 * head.base_bytes + chain_bytes > max_disk


def find_obstacle(conditions: Conditions, storage: Storage, needs: Needs | None) -> Obstacle | None:
    """`needs` is None if nothing is lacking."""
    if conditions.budget_is_spent:
        text = "this month's data budget is spent; raise --monthly-data, or wait"
        return Obstacle("data_budget", text, pauses=True)
    if storage.error and (needs or storage.is_paused):
        return Obstacle("disk_error", storage.error, pauses=storage.is_paused)
    if not needs:
        return None
    head, free_bytes = needs.head, conditions.free_bytes
    if budget_is_too_small(conditions, head, head.chain_bytes):
        least = show_bytes(2 * head.base_bytes + head.chain_bytes)
        text = f"this run needs at least {least}; raise --max-disk"
        return Obstacle("disk_limit", text, pauses=budget_is_too_small(conditions, head))
    if (needed_bytes := needs.fetch_bytes + needs.derive_bytes) > free_bytes:
        needed, free = show_bytes(needed_bytes), show_bytes(free_bytes)
        text = f"this home needs {needed} more, but its disk has {free} free"
        return Obstacle("disk_full", text, pauses=needs.fetch_bytes > free_bytes)
    return None
