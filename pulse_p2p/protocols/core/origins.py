"""Whether a node may start from the run's origin, and getting hold of it.

The cache is looked in first. The Hub is asked only by a node that holds no version, once the patch
has begun to arrive, and at most once while the node runs, so a publisher cannot fill a volunteer's
cache with one repository after another. After any failure the node says why, and uses the swarm.
"""

import math

from pulse_p2p.protocols.core.context import Context
from pulse_p2p.protocols.core.events import NotCached, OpenOrigin, Warn
from pulse_p2p.protocols.core.transfers import Priority, Transfers, origin_parts
from pulse_p2p.protocols.core.wishes import Wishes
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.origin import HubFiles, Origin
from pulse_p2p.protocols.records.signed import Manifest

# What a byte of the origin costs, in bytes from the swarm. From the Hub it takes only our downlink,
# and from the cache only the time to check it.
_HUB_COST, _CACHE_COST = 0.25, 0.02
_MAX_CARRIED_SHARE = 0.25  # of the base: a larger patch is not worth every follower's uplink


class Origins:
    def __init__(self, context: Context, inventory: Inventory, transfers: Transfers) -> None:
        self.errand: OpenOrigin | None = None
        self._context, self._inventory, self._transfers = context, inventory, transfers
        self._checked = {context.config.checkpoint_id}  # the weights ids of origins at hand
        self._not_cached: set[HubFiles] = set()
        self._refused: set[HubFiles] = set()
        self._has_downloaded = False

    def cost_bytes(self, base: Manifest) -> float | None:
        """What is left to do to have this base's origin and patch, in bytes from the swarm.

        None if we cannot use them. The first time, a warning says why.
        """
        origin = base.origin
        if not origin or self._context.config.origin is False or origin.files in self._refused:
            return None
        must_download = origin.files in self._not_cached
        if must_download and self._inventory.newest_held():
            return None
        if not origin.files.is_plain:
            self._refuse(origin, "its name is not that of safetensors files on the Hub")
            return None
        if must_download and (reason := self._why_not_download()):
            self._refuse(origin, f"it is not in the Hugging Face cache, and {reason}")
            return None
        lacking_bytes = origin.patch.size_bytes - self._transfers.got_bytes(origin.patch.item)
        cost = _HUB_COST if must_download else _CACHE_COST
        return max(lacking_bytes, 0) + cost * origin.size_bytes

    def prepare(self, base: Manifest, wishes: Wishes) -> bool:
        """Get this base's origin and patch. Returns whether the origin is at hand."""
        origin = base.origin
        assert origin
        wishes.add(origin_parts(self._inventory, base), Priority.URGENT)
        if origin.weights_id in self._checked:
            return True
        if self.errand:
            return False
        if origin.files not in self._not_cached:
            self._start(OpenOrigin(origin, download=False))
        elif any(map(self._transfers.got_bytes, base.origin_items)):
            self._has_downloaded = True
            self._not_cached.remove(origin.files)
            self._start(OpenOrigin(origin, download=True))
        return False

    def carry(self, base: Manifest, wishes: Wishes) -> None:
        """Fetch a held base's patch in idle time, since joiners get it from their neighbours."""
        origin = base.origin
        is_small = origin and origin.patch.size_bytes <= _MAX_CARRIED_SHARE * base.base_bytes
        if is_small and self._context.config.upload and not self._has_budget():
            wishes.add(origin_parts(self._inventory, base), Priority.HISTORY)

    def not_cached(self, event: NotCached) -> None:
        self.errand = None
        self._not_cached.add(event.errand.origin.files)

    def done(self, errand: OpenOrigin, error: str | None) -> None:
        self.errand = None
        if error:
            self._refuse(errand.origin, error)
        else:
            self._checked.add(errand.origin.weights_id)

    def _why_not_download(self) -> str | None:
        config = self._context.config
        if self._has_downloaded:
            return "this node has already downloaded another"
        if config.origin:
            return None
        if config.private:
            return "a private run contacts the Hub only with --origin"
        if config.max_down_bytes_per_s or self._has_budget():
            return "its download would escape this node's limits; --origin allows that"
        return None

    def _has_budget(self) -> bool:
        conditions = self._context.conditions
        return conditions.max_disk is not None or conditions.budget_bytes_per_s < math.inf

    def _start(self, errand: OpenOrigin) -> None:
        self.errand = errand
        self._context.out.append(errand)

    def _refuse(self, origin: Origin, reason: str) -> None:
        self._refused.add(origin.files)
        name = f" {origin.files}" if origin.files.is_plain else ""
        text = f"cannot start from the run's origin{name}, so fetching from peers: {reason}"
        self._context.out.append(Warn(text))
