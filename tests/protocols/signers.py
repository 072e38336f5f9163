"""A publisher in memory, which signs whatever a test tells it to. Its keys are no secret."""

from nacl.signing import SigningKey

from pulse_p2p.common.formats import digest_of
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.protocols.records.signed import Epoch, Heartbeat, Manifest, Report, sign

OWNER, STRANGER = SigningKey(bytes([1]) * 32), SigningKey(bytes([9]) * 32)
RUN = bytes(OWNER.verify_key)


class Publisher:
    def __init__(self, epoch=0, after=None, *, owner=OWNER, seed=2):
        self.key, self.head = SigningKey(bytes([seed + epoch]) * 32), after
        record = Epoch(
            run=bytes(owner.verify_key),
            epoch=epoch,
            time_ms=1000,
            publishing_key=bytes(self.key.verify_key),
            first_version=after.version + 1 if after else 0,
            previous=after.digest if after else None,
        )
        self.epoch = sign(record, owner)

    def rotate(self, after):
        return Publisher(self.epoch.epoch + 1, after)

    def sign_after(self, parent, *, key=None, **changes):
        version = parent.version + 1 if parent else 0
        metainfo = Metainfo(100, 4096, digest_of(b"%d" % version))
        fields = {
            "run": self.epoch.run,
            "epoch": self.epoch.epoch,
            "time_ms": 2000,
            "version": version,
            "previous": parent and parent.digest,
            "old_weights_id": parent and parent.weights_id,
            "weights_id": digest_of(b"weights %d" % version),
            "files_id": bytes(32),
            "model_bytes": 1000,
            "patch": parent and metainfo,
            "base_version": 0,
            "base_bytes": 700,
            "chain_bytes": 100 * version,
            "base_index": None if parent else metainfo,
        }
        return sign(Manifest(**fields | changes), key or self.key)

    def extend(self, count, **changes):
        manifests = []
        for _ in range(count):
            self.head = self.sign_after(self.head, **changes)
            manifests.append(self.head)
        return manifests

    def heartbeat(self, time_ms=3000, key=None):
        beat = Heartbeat(run=self.epoch.run, epoch=self.epoch.epoch, time_ms=time_ms)
        return sign(beat, key or self.key)


def report(run=RUN, key=STRANGER, **fields):
    node = bytes(STRANGER.verify_key)
    return sign(Report(run=run, epoch=0, time_ms=4000, node=node, **fields), key)
