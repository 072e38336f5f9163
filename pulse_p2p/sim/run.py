"""A run without weights: real keys and signed records, whose hashes are of nothing."""

import random

from nacl.signing import SigningKey

from pulse_p2p.common.formats import DIGEST_BYTES
from pulse_p2p.protocols.policy.chunking import chunk_bytes_for
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.policy.rebase import base_is_due
from pulse_p2p.protocols.records.metainfo import MAX_INLINE_CHUNKS, Brief, Metainfo
from pulse_p2p.protocols.records.origin import HubFiles, Origin, origin_chunk_bytes
from pulse_p2p.protocols.records.signed import Epoch, Manifest, Span, sign
from pulse_p2p.protocols.trust.ledger import Ledger

BLOCK_WIRE_BYTES = 700_000  # 1 MiB of BF16 in its envelope
_SPAN_EXPONENT = -0.29  # a span of N versions takes N to this power of their patches, in real runs


def model_bytes(base_bytes: int) -> int:
    return base_bytes * 3 // 2


class Run:
    """Does to the publisher's inventory what `publish` and `rotate-key` do to a home."""

    def __init__(self, rng: random.Random, base_bytes: int, base_every: int | None) -> None:
        self._rng, self._base_bytes, self._base_every = rng, base_bytes, base_every
        self._owner = SigningKey(rng.randbytes(32))
        self.id = bytes(self._owner.verify_key)
        self.inventory = Inventory(Ledger(self.id))
        self.rotate_key(None)

    def rotate_key(self, after: Manifest | None) -> None:
        ledger, self.key = self.inventory.ledger, SigningKey(self._rng.randbytes(32))
        epoch = Epoch(
            run=self.id,
            epoch=ledger.epoch.epoch + 1 if ledger.epoch else 0,
            time_ms=0,
            publishing_key=bytes(self.key.verify_key),
            first_version=after.version + 1 if after else 0,
            previous=after.digest if after else None,
        )
        ledger.admit(sign(epoch, self._owner))

    def append(self, patch_bytes: int, time_ms: int, origin_patch_bytes: int = 0) -> Manifest:
        """A base names an origin as large as the model, if it is given a patch from that."""
        ledger = self.inventory.ledger
        head, epoch = ledger.head, ledger.epoch
        assert epoch
        version = head.version + 1 if head else epoch.first_version
        parent = head if head and self.inventory.holds(head) else None
        chained = parent if parent and not base_is_due(parent, self._base_every) else None
        table_bytes = DIGEST_BYTES * (1 + self._base_bytes // BLOCK_WIRE_BYTES)
        manifest = Manifest(
            run=self.id,
            epoch=epoch.epoch,
            time_ms=time_ms,
            version=version,
            previous=head.digest if head else epoch.previous,
            old_weights_id=parent.weights_id if parent else None,
            weights_id=self._rng.randbytes(DIGEST_BYTES),
            files_id=bytes(DIGEST_BYTES),
            model_bytes=model_bytes(self._base_bytes),
            patch=self._blob(patch_bytes) if parent else None,
            base_version=chained.base_version if chained else version,
            base_bytes=self._base_bytes,
            chain_bytes=chained.chain_bytes + patch_bytes if chained else 0,
            base_index=None if chained else self._blob(table_bytes),
            origin=self._origin(origin_patch_bytes) if origin_patch_bytes and not chained else None,
        )
        ledger.admit(manifest := sign(manifest, self.key))
        for item in manifest.items:
            self.inventory.mark(item, True)
        return manifest

    def _origin(self, patch_bytes: int) -> Origin:
        files = HubFiles("lab/model", "0" * 40, ("model.safetensors",))
        patch = self._blob(patch_bytes, origin_chunk_bytes(patch_bytes))
        return Origin(files, model_bytes(self._base_bytes), self.id, patch)

    def make_spans(self, end: Manifest, starts: list[Manifest], time_ms: int) -> None:
        inventory, epoch = self.inventory, self.inventory.ledger.epoch
        assert epoch
        for start in starts:
            replaced = inventory.ledger.ancestry(end, end.version - start.version)
            patch_bytes = sum(manifest.patch.size_bytes for manifest in replaced if manifest.patch)
            size_bytes = round(patch_bytes * len(replaced) ** _SPAN_EXPONENT)
            chunk_bytes = chunk_bytes_for(size_bytes)
            hashes = self._blob(-(-size_bytes // chunk_bytes) * DIGEST_BYTES)
            patch = Brief(size_bytes, chunk_bytes, hashes)
            span = sign(Span.between(start, end, patch, epoch, time_ms), self.key)
            inventory.add_span(span)
            for item in span.patch_items:
                inventory.mark(item, True)

    def _blob(self, size_bytes: int, chunk_bytes: int = 0) -> Metainfo:
        chunk_bytes = chunk_bytes or chunk_bytes_for(size_bytes)
        count = -(-size_bytes // chunk_bytes)
        make = self._rng.randbytes if count <= MAX_INLINE_CHUNKS else self._blob
        return Metainfo(size_bytes, chunk_bytes, make(count * DIGEST_BYTES))
