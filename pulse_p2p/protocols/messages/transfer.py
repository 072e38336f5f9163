"""The messages that schedulers exchange, as protocols/transfer.md defines them. Tags are 16 to 31.

An item's chunks are grouped in pages. A set of one page's chunks travels as a *mask*: a
little-endian integer whose bit `i` stands for the page's chunk `i`.
"""

import msgspec

PAGE_CHUNKS = 1024
PUSHES_PER_WANT = 8  # how many chunks a `Want` lets its receiver send without an offer


class _Message(msgspec.Struct, frozen=True, array_like=True):
    item: bytes
    page: int


class Want(_Message, frozen=True, tag=16):
    """The chunks that I lack and have asked nobody for. This replaces what I said before."""

    wanted: bytes


class Offer(_Message, frozen=True, tag=17):
    """My uplink has room: choose up to `count` of the `offered` chunks."""

    wanted: bytes
    offered: bytes
    count: int


class Take(_Message, frozen=True, tag=18):
    """The one answer to an `Offer`: send these, which may be none."""

    wanted: bytes
    taken: bytes
    clock_ms: int  # when the offer came, on any steady clock: it tells your queue from mine


class Cancel(_Message, frozen=True, tag=19):
    """I no longer need these chunks that I took."""

    chunks: bytes


class Withdraw(_Message, frozen=True, tag=20):
    """I cannot send these chunks that you took."""

    chunks: bytes


class Push(_Message, frozen=True, tag=21):
    """These chunks follow, as if you had taken them."""

    wanted: bytes
    pushed: bytes


TransferMessage = Want | Offer | Take | Cancel | Withdraw | Push
