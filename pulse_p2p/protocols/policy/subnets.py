"""Which peer a full node drops for a newcomer, so that no one party can hold all its connections.

Peer ids cost nothing to make but IP addresses do, so peers are counted by subnet (`subnet_of`).
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def evicted_for(subnet: str, members: Mapping[str, Sequence[T]]) -> T | None:
    """Who makes room for a newcomer from `subnet`, given each subnet's members, oldest first.

    It is the newest member of the most crowded subnet, since older peers have shown that they stay.
    Nobody leaves unless the exchange makes the subnets more even.
    """
    crowd: Sequence[T] = max(members.values(), key=len, default=())
    return crowd[-1] if len(crowd) > len(members.get(subnet, ())) + 1 else None
