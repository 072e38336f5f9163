"""A run on paper, for tests of the core: signed records, and no bytes."""

import random

import msgspec

from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.signed import sign
from pulse_p2p.protocols.trust.ledger import Ledger
from pulse_p2p.sim.run import Run


class PaperRun(Run):
    def __init__(self, base_every=None, base_bytes=7_000_000, patch_bytes=100_000):
        super().__init__(random.Random(0), base_bytes, base_every)
        self.patch_bytes, self.origin_patch_bytes, self.manifests = patch_bytes, 0, []

    def publish(self, count=1):
        for _ in range(count):
            time_ms = 60_000 * len(self.manifests)
            self.manifests.append(self.append(self.patch_bytes, time_ms, self.origin_patch_bytes))
        return self.manifests[-1]

    def end(self):
        self.rotate_key(self.manifests[-1])
        epoch = msgspec.structs.replace(self.inventory.ledger.epoch, ends_run=True)
        return sign(epoch, self._owner)

    def follower(self, holding=(), epoch=None):
        """An inventory that has the epoch, and all the items of the versions `holding`."""
        inventory = Inventory(Ledger(self.id))
        inventory.ledger.offer((epoch or self.inventory.ledger.epoch).raw)
        for manifest in (self.manifests[version] for version in holding):
            inventory.ledger.admit(manifest)
            for item in manifest.items:
                inventory.mark(item, True)
        return inventory
