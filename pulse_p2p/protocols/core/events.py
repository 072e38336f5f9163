"""What a driver tells the core, and what the core asks of a driver.

An *errand* is an action that takes time. The driver ends each with one event: `Done`, unless its
own description names another. The core reads the driver's `Inventory` and admits records to its
ledger. The driver brings the inventory up to date before it reports an errand that changed it.
"""

from msgspec import Struct
from nacl.signing import SigningKey

from pulse_p2p.protocols.core.recipes import Recipe
from pulse_p2p.protocols.policy.flows import FlowState
from pulse_p2p.protocols.policy.segments import Draft
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.protocols.records.origin import Origin
from pulse_p2p.protocols.records.signed import Claim, Manifest, Record, Segment, Span
from pulse_p2p.protocols.scheduler.events import ChunkLost as ChunkLost
from pulse_p2p.protocols.scheduler.events import ChunkRefused as ChunkRefused
from pulse_p2p.protocols.scheduler.events import ChunkStored as ChunkStored
from pulse_p2p.protocols.scheduler.events import Disconnect as Disconnect
from pulse_p2p.protocols.scheduler.events import ItemId, PeerId
from pulse_p2p.protocols.scheduler.events import Received as Received
from pulse_p2p.protocols.scheduler.events import Send as Send
from pulse_p2p.protocols.scheduler.events import Tick as Tick
from pulse_p2p.protocols.scheduler.events import Upload as Upload
from pulse_p2p.protocols.scheduler.events import Uploaded as Uploaded

# Errands.


class Dial(Struct, frozen=True):
    """Link to a peer. Success is reported by `Dialled`."""

    peer: PeerId
    addresses: dict[str, str | None]  # each with the IP that told us of it, or None for the user


class Probe(Struct, frozen=True):
    """See whether a fresh connection reaches a peer at the IP that its link comes from."""

    peer: PeerId
    ip: str
    port: int


class Reserve(Struct, frozen=True):
    """Become reachable through a linked relay."""

    peer: PeerId
    address: str


class SetLanes(Struct, frozen=True):
    """Open or retire lanes of a link that we dialled, until it has this many."""

    peer: PeerId
    count: int


class Save(Struct, frozen=True):
    """Store records. Without `sync`, the next `Seal` is what makes them durable."""

    records: list[Record]
    sync: bool = True


class Scan(Struct, frozen=True):
    """Open an item, and find which of its chunks are missing. Success is reported by `Scanned`."""

    item: ItemId
    manifest: Manifest
    blob: Metainfo | None  # None for the blocks of a base


class Seal(Struct, frozen=True):
    """Make an item durable, and mark it complete."""

    item: ItemId


class MarkDamaged(Struct, frozen=True):
    item: ItemId


class Derive(Struct, frozen=True):
    """Make these blocks of a base by a recipe. Each one made is reported by `ChunkStored`."""

    base: Manifest
    recipe: Recipe
    blocks: list[int]


class OpenOrigin(Struct, frozen=True):
    """Check the origin by its weights id, and keep it at hand for `Derive`.

    Without `download`, only the cache is looked in, and the errand may end with `NotCached`.
    """

    origin: Origin
    download: bool


class Prune(Struct, frozen=True):
    """Delete what `retention.to_keep` does not keep."""

    in_demand: int | None


class Bind(Struct, frozen=True):
    """Sign and store a guest list that gives these invites to their claimants."""

    claims: list[Claim]


class MakeSpans(Struct, frozen=True):
    """Encode a span from each of these versions. Sign and store those that are worth offering."""

    end: Manifest
    starts: list[Manifest]


class RemakeSpan(Struct, frozen=True):
    """Encode a span that the publisher has signed, and store it as complete."""

    span: Span


Errand = (Dial | Probe | Reserve | SetLanes | OpenOrigin | MakeSpans | RemakeSpan) | (
    Save | Scan | Seal | MarkDamaged | Derive | Prune | Bind
)

# Other actions.


class Admit(Struct, frozen=True):
    """This peer has shown its invite, so gossip, notices and work may now pass beside its link."""

    peer: PeerId


class Store(Struct, frozen=True):
    """Verify and write a chunk before reading more from this peer.

    `ChunkStored`, `ChunkRefused` or `StoreFailed` follows.
    """

    peer: PeerId
    item: ItemId
    index: int
    parts: list[bytes]


class Close(Struct, frozen=True):
    """An item is no longer shared. Any scan of it may be cancelled."""

    item: ItemId


class Discard(Struct, frozen=True):
    """Delete an incomplete item."""

    item: ItemId


class OpenDraft(Struct, frozen=True):
    """Share a draft, or more of it. `Close` ends that."""

    draft: Draft


class KeepSegment(Struct, frozen=True):
    """Put a segment where a server on this home will find it."""

    segment: Segment


class Promote(Struct, frozen=True):
    """Make what we have of a draft the start of this patch's item."""

    draft: ItemId
    patch: Metainfo


class DropDrafts(Struct, frozen=True):
    but: ItemId | None


class Gossip(Struct, frozen=True):
    data: bytes
    topic: str = ""  # the end of the topic's name


class Forward(Struct, frozen=True):
    """Pass on the gossip that this event brought."""


class Held(Struct, frozen=True):
    manifest: Manifest


class Ended(Struct, frozen=True):
    """The owner has ended the run."""

    version: int | None  # the last


class Finished(Struct, frozen=True):
    """With `exit_at_end`: the last version is held, and no neighbour needs this node any more."""


class Warn(Struct, frozen=True):
    text: str


Action = (Errand | Send | Upload | Disconnect | Store | Close | Discard | Gossip | Forward) | (
    Admit | OpenDraft | KeepSegment | Promote | DropDrafts | Held | Ended | Finished | Warn
)

# Events.


class Conditions(Struct, frozen=True, kw_only=True):
    """The node's surroundings. Sent first, and again after these or the inventory change."""

    addresses: tuple[str, ...] = ()  # announced, listening and relayed
    unix_s: float = 0
    free_bytes: float = float("inf")
    budget_is_spent: bool = False
    budget_bytes_per_s: float = float("inf")  # what is left of it, over the rest of the month
    cap_share: float = 0  # how much of --max-down the last few seconds used
    publishing_key: SigningKey | None = None
    keep_all: bool = False
    max_disk: int | None = None
    wants_weights: bool = True  # if not, only the records and the newest base's index are fetched
    served: int | None = None
    trouble: str = ""  # why a service beside the node cannot work, as a reason for its report


class LinkUp(Struct, frozen=True):
    """A link is open. If the peer had another, `LinkDown` came first."""

    peer: PeerId
    ip: str
    dialled: bool
    relayed: bool
    rtt_s: float


class LinkDown(Struct, frozen=True):
    """A link has ended. `offence` is what the driver caught the peer doing, if anything."""

    peer: PeerId
    offence: str | None = None


class LanesChanged(Struct, frozen=True):
    peer: PeerId
    count: int


class PartSent(Struct, frozen=True):
    """A part was written for a peer that the uplink `governs`. `flow` is of its connection."""

    peer: PeerId
    size_bytes: int
    is_on_lane: bool
    flow: FlowState | None
    late_s: float = 0  # by how much the sender overslept, if it slept until its turn


class KeepLink(Struct, frozen=True):
    """Another protocol, such as the gateway's, starts or stops relying on the link to a peer."""

    peer: PeerId
    keep: bool


class Gossiped(Struct, frozen=True):
    peer: PeerId
    data: bytes
    topic: str = ""


class Drafted(Struct, frozen=True):
    """A publisher has signed a segment in this home."""

    segment: Segment


class Mirrored(Struct, frozen=True):
    """Records from a mirror. `handle` raises `BadInput` if they are forged."""

    records: list[bytes]
    fork: tuple[bytes, bytes] | None = None
    spans: list[bytes] = []


class StoreFailed(Struct, frozen=True):
    """The store cannot be used, as when its disk is full."""

    reason: str
    chunk: tuple[ItemId, int] | None = None  # that was verified, but could not be written


class Done(Struct, frozen=True):
    errand: Errand
    error: str | None = None


class Dialled(Struct, frozen=True):
    peer: PeerId
    address: str


class StockHost(Struct, frozen=True):
    """A dial found a libp2p host that is not one of our nodes. `Done` follows, with an error."""

    peer: PeerId
    ip: str


class Scanned(Struct, frozen=True):
    errand: Scan
    chunk_count: int
    missing: set[int]


class NotCached(Struct, frozen=True):
    errand: OpenOrigin


Event = (
    (Conditions | Tick | Done | Drafted | NotCached)
    | (LinkUp | LinkDown | KeepLink | Dialled | StockHost | Received | Gossiped | Mirrored)
    | (Scanned | ChunkStored | ChunkRefused | ChunkLost | StoreFailed | Uploaded)
    | (LanesChanged | PartSent)
)
