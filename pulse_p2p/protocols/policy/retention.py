"""What a home keeps: the two newest bases, and every version from the older of them on.

The older base's chain lets a node that was away catch up by patches. A disk budget must also leave
room for the next base, which is made before the last one can go. If it cannot hold all that, only
the newest base is kept.

One more base is kept for as long as a peer is downloading it. Otherwise a joiner whose link is
slower than the run would see every base pruned before it had all of it.

The versions that a gateway's checks still need are kept too, even beyond the budget. They take one
more base at most, and only until those replies have been checked.
"""

from typing import NamedTuple

from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.signed import Manifest

_STRAGGLERS_SHARE = 0.05  # of a base: the last patches before it, for nodes that are just behind


class Keep(NamedTuple):
    records: set[bytes]
    items: set[bytes]


def to_keep(
    inventory: Inventory, max_disk: int | None, in_demand: int | None, needed: int | None = None
) -> Keep | None:
    """None while no base is held, as nothing can then be spared.

    `in_demand` is the version of a base that a peer is downloading. `needed` is the oldest version
    that a gateway may have to check.
    """
    ledger = inventory.ledger
    bases = [manifest for manifest in inventory.bases() if inventory.has_base(manifest)]
    if not bases:
        return None
    kept = _from(inventory, bases[-2:][0])
    room_bytes = float("inf") if max_disk is None else max_disk - bases[-1].base_bytes
    stragglers = []
    if _size_bytes(inventory, kept) > room_bytes:
        kept = _from(inventory, bases[-1])
        spare_bytes = _STRAGGLERS_SHARE * bases[-1].base_bytes
        if room_bytes >= bases[-1].base_bytes:  # the budget can be met, so leave the chain room
            spare_bytes = min(spare_bytes, (room_bytes - _size_bytes(inventory, kept)) / 2)
        for manifest in ledger.ancestry(bases[-1])[1:]:
            if not manifest.patch or (spare_bytes := spare_bytes - manifest.patch.size_bytes) < 0:
                break
            stragglers.append(manifest)
    elif wanted := [m for m in bases[:-2] if m.version == in_demand]:
        kept[:0] = wanted if _size_bytes(inventory, kept + wanted) <= room_bytes else []
    items = inventory.items_of(kept)
    items.update(item for manifest in stragglers for item in manifest.patch_items)
    chain = [] if needed is None else _chain_from(inventory, bases, needed)
    for at, manifest in enumerate(chain):
        is_patched = at and inventory.has_patch(manifest)
        items.update(manifest.patch_items if is_patched else manifest.items)
    # A span that ends after the head has only come before its manifest.
    spans = [span for span in inventory.spans.values() if span.version > kept[-1].version]
    spans += (span for manifest in kept for span in inventory.spans_to(manifest))
    records = *kept, *stragglers, *chain, *spans, *(ledger.fork or ())
    return Keep({record.digest for record in records}, items)


def _chain_from(inventory: Inventory, bases: list[Manifest], version: int) -> list[Manifest]:
    """From the last base that `version` can be built on."""
    return _from(inventory, next((m for m in bases[::-1] if m.version <= version), bases[0]))


def _from(inventory: Inventory, base: Manifest) -> list[Manifest]:
    return [m for m in inventory.ledger.line.values() if m.version >= base.version]


def _size_bytes(inventory: Inventory, manifests: list[Manifest]) -> int:
    """What these take with their held bases and spans, once all their patches are here."""
    patch_bytes = sum(m.patch.size_bytes for m in manifests if m.patch)
    patch_bytes += sum(map(inventory.origin_bytes, manifests))
    spans = (span for manifest in manifests for span in inventory.spans_to(manifest))
    patch_bytes += sum(span.patch.size_bytes for span in spans if inventory.has_patch(span))
    return patch_bytes + sum(m.base_bytes for m in manifests if inventory.has_base(m))
