"""What goes into the scheduler, and what comes out.

An *item* is a numbered sequence of chunks under one id: a patch, or the blocks of a base. The
scheduler decides who sends which chunk when. It never sees their bytes: its driver moves, verifies
and stores them, and reports back.
"""

from msgspec import Struct

from pulse_p2p.protocols.messages.link import Message

PeerId = str
ItemId = bytes


class PeerUp(Struct, frozen=True):
    """A link is open. `rtt_s` is a first estimate of its round trip.

    A `relayed` link spends someone else's bandwidth, so it carries only what no direct one can.
    """

    peer: PeerId
    rtt_s: float
    relayed: bool = False


class PeerDown(Struct, frozen=True):
    peer: PeerId


class Widened(Struct, frozen=True):
    """The link to a peer now has this many lanes."""

    peer: PeerId
    lane_count: int


class Share(Struct, frozen=True):
    """Serve the chunks of `item` that are `held`, and fetch the rest.

    Lower `priority` goes first, in both directions. `chunk_bytes` is a typical chunk's size on
    the wire. `origin` is true on the publisher, which scatters each chunk once before repeating
    any. Sharing an item again changes its priority and `fetch`, and may add chunks at its end.
    """

    item: ItemId
    chunk_count: int
    chunk_bytes: int
    priority: int
    held: frozenset[int] | range = frozenset()
    origin: bool = False
    fetch: bool = True
    is_for_all: bool = True  # or some peers never hear of it, so only those that ask may get it


class Forget(Struct, frozen=True):
    item: ItemId


class Received(Struct, frozen=True):
    """A well-formed but otherwise unchecked message from a peer."""

    peer: PeerId
    message: Message | None  # None: one from a later release


class PartArrived(Struct, frozen=True):
    """Some bytes of a chunk came in. Every part is reported, the last one too."""

    peer: PeerId
    item: ItemId
    index: int
    size_bytes: int


class ChunkStored(Struct, frozen=True):
    """A chunk is verified and can be served. `peer` is None if it came from outside the swarm."""

    peer: PeerId | None
    item: ItemId
    index: int


class ChunkRefused(Struct, frozen=True):
    """A whole chunk came from `peer` and failed verification."""

    peer: PeerId
    item: ItemId
    index: int


class ChunkLost(Struct, frozen=True):
    """A chunk is not in the store after all: found damaged, or verified but not written."""

    item: ItemId
    index: int


class Uploaded(Struct, frozen=True):
    """An `Upload` has ended: the socket took its last part, or nothing was sent (size 0).

    One follows every `Upload`, unless `PeerDown` comes first.
    """

    peer: PeerId
    item: ItemId
    index: int
    size_bytes: int


class Tick(Struct, frozen=True):
    """The time that `Scheduler.deadline` asked for has come."""


Event = (
    PeerUp
    | PeerDown
    | Widened
    | Share
    | Forget
    | Received
    | PartArrived
    | ChunkStored
    | ChunkRefused
    | ChunkLost
    | Uploaded
    | Tick
)


class Send(Struct, frozen=True):
    """Send a message, ahead of any parts that wait for the same peer."""

    peer: PeerId
    message: Message


class Upload(Struct, frozen=True):
    """Send a chunk, in parts. Uploads to one peer go one after another, in order."""

    peer: PeerId
    item: ItemId
    index: int
    is_pushed: bool = False  # then it must use no lane, or it could overtake its `Push`


class Disconnect(Struct, frozen=True):
    """Close the link to a peer. `PeerDown` follows. Without `offence`, it may link again."""

    peer: PeerId
    reason: str
    offence: bool = True


Action = Send | Upload | Disconnect
