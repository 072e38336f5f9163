"""One core on a modelled disk, with a clock that the test moves and peers that the test plays."""

import math
import random

import msgspec
from nacl.signing import SigningKey

from pulse_p2p.protocols.core import Config, Core, Driver, events
from pulse_p2p.protocols.messages.link import WIRE_VERSION, Hello, Here, Records
from pulse_p2p.protocols.records.addresses import peer_id_from_key
from pulse_p2p.protocols.trust import proofs
from pulse_p2p.sim.disk import Disk


def key_of(number):
    return SigningKey(number.to_bytes(32))


def id_of(number):
    return peer_id_from_key(bytes(key_of(number).verify_key))


def ip_of(number):
    return f"fd00:{number:x}::1"


def address_of(number):
    return f"/ip6/{ip_of(number)}/tcp/1/p2p/{id_of(number)}"


class Harness(Driver):
    """Disk errands finish at once, unless their kind is in `slow`. All actions go in `log`."""

    def __init__(self, inventory, *, disk=None, conditions=(), **config):
        self.time, self.due, self.log, self.slow = 0.0, math.inf, [], set()
        self.inventory, self.disk, self.silent = inventory, disk or Disk(inventory), set()
        config = Config(identity=key_of(0), items_on_disk=set(self.disk.sizes), **config)
        super().__init__(Core(config, inventory, random.Random(0), self.time))
        self.performers = dict.fromkeys(events.Action.__args__, self._perform)
        self.conditions, self.unix_offset_s = events.Conditions(), 1e9
        self.set(**dict(conditions))

    def now(self):
        return self.time

    def wake_at(self, time):
        self.due = time

    def set(self, **changes):
        unix_s = self.time + self.unix_offset_s
        self.conditions = msgspec.structs.replace(self.conditions, unix_s=unix_s, **changes)
        self.tell(self.conditions)

    def wait(self, seconds):
        """Peers keep their links alive, unless they are in `silent`."""
        end = self.time + seconds
        while self.due <= end:
            self.time, self.due = max(self.time, self.due), math.inf
            for peer in list(self.core.peers.linked.values()):
                if peer.id not in self.silent and self.time - peer.heard_at > 2:
                    self.tell(events.Received(peer.id, Here(peer.addresses)))
            self.tick()
        self.time = end

    def link(self, number, *, dialled=False, ip=None, links=0, bootstrap=False, swarm=True):
        self.tell(events.LinkUp(id_of(number), ip or ip_of(number), dialled, False, 0.01))
        if bootstrap:
            self.greet(number, proof=None, swarm=False, bootstrap=True)
        else:
            self.greet(number, swarm=swarm, links=links)

    def greet(self, number, **changes):
        """The Hello of a peer that has the invite, and wants a place."""
        proof = proofs.proof(self.inventory.ledger.run, id_of(number), id_of(0))
        hello = Hello(WIRE_VERSION, proof, True, False, ())
        self.hear(number, msgspec.structs.replace(hello, **changes))

    def hear(self, number, message):
        self.tell(events.Received(id_of(number), message))

    def learn(self, *manifests):
        """Peer 1 tells us of these manifests."""
        if id_of(1) not in self.core.peers.linked:
            self.link(1)
        newest_first = [manifest.raw for manifest in reversed(manifests)]
        for start in range(0, len(manifests), 32):
            self.hear(1, Records(newest_first[start : start + 32]))

    def fetching(self):
        return {transfer.item: transfer.wish for transfer in self.core.transfers.fetching()}

    def fetched_patches(self):
        wishes = self.fetching().items()
        return sorted(w.manifest.version for item, w in wishes if item in w.manifest.patch_items)

    def fetched_bases(self):
        return [wish.manifest.version for wish in self.fetching().values() if not wish.blob]

    def supply(self, item, share=1.0):
        """Chunks of an item that is being fetched arrive, until we have this share of them."""
        transfer = self.core.transfers.all[item]
        assert transfer.wish.fetch
        for index in sorted(transfer.missing):
            if index < share * transfer.chunk_count:
                self.disk.write(item, index)
                self.tell(events.ChunkStored(None, item, index))

    def supply_patches(self, *manifests):
        for manifest in manifests:
            self.supply(manifest.patch.item)

    def supply_base(self, base, share=1.0):
        if base.base_index.item not in self.inventory.complete:
            self.supply(base.base_index.item)
        self.supply(base.blocks_item, share)

    def take(self, kind):
        """Remove the logged actions of a kind, and return them."""
        found = [action for action in self.log if isinstance(action, kind)]
        self.log = [action for action in self.log if not isinstance(action, kind)]
        return found

    def sent(self, kind):
        """The peer and the message, for each message of a kind since the last such call."""
        found = [a for a in self.log if isinstance(a, events.Send) and isinstance(a.message, kind)]
        self.log = [action for action in self.log if not any(action is a for a in found)]
        return [(action.peer, action.message) for action in found]

    def held(self):
        return [action.manifest.version for action in self.take(events.Held)]

    def _perform(self, action):
        self.log.append(action)
        if type(action) not in self.slow:
            self.finish(action)

    def finish(self, action):
        match action:
            case events.Scan():
                self.tell(self.disk.scan(action, boasting=False))
            case events.Discard():
                self.disk.delete(action.item)
            case events.OpenDraft():
                self.disk.open_draft(action)
            case events.Promote():
                self.disk.promote(action)
            case events.DropDrafts():
                self.disk.drop_drafts(action)
            case events.Seal():
                self.disk.seal(action.item)
            case events.MarkDamaged():
                self.inventory.mark(action.item, False)
            case events.Prune():
                self.disk.prune(self.conditions.max_disk, action.in_demand)
            case events.Derive():
                for index in self.disk.derive(action):
                    self.tell(events.ChunkStored(None, action.base.blocks_item, index))
        store_errands = events.Save, events.Seal, events.MarkDamaged, events.Prune, events.Derive
        if isinstance(action, store_errands):
            self.tell(events.Done(action))
