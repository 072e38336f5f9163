"""Undo bad steps by publishing an earlier version's weights again.

Nothing is revoked. To every node the rollback is one more patch, so versions only ever rise.
"""

from pulse_p2p.errors import BadInput
from pulse_p2p.owner.cache import CACHE
from pulse_p2p.owner.publish import publish
from pulse_p2p.owner.signing import check_may_sign
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store import milestones
from pulse_p2p.store.home import Home


def roll_back(home: Home, version: int) -> Manifest:
    """Append a version with the weights, files and step of a held version or a milestone."""
    check_may_sign(home)
    target = milestones.find(home, version)
    if target == home.ledger.head:
        raise BadInput(f"version {version} is the newest; name the last good version before it")
    has_cache = (home.path / CACHE).exists()  # a `Publisher` keeps its copy in memory instead
    with milestones.opened(home, target) as weights:
        return publish(home, weights, step=target.step, cache=has_cache, restores=target)
