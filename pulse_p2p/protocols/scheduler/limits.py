"""Every number that the scheduler's behaviour depends on, with its reason."""

import math

from pulse_p2p.protocols.parcel import MAX_INLINE_CHUNKS

KIB = 1024
MIB = 1024 * KIB

# Links. An idle one costs nothing, and under loss only more TCP flows bring more speed.
TARGET_PEERS = 24
MAX_PEERS = 100  # a reachable node must have room for many that can only dial out

# The uplink.
QUEUE_TARGET_S = 0.06  # a queue this long rides out jitter, and barely delays a chunk's next hop
QUEUE_TARGET_RTTS = 0.3  # added to that, since answers from far away come in bunches
FIRST_WINDOW_BYTES = 512 * KIB  # 20 Mb/s for 200 ms
MIN_WINDOW_BYTES = 128 * KIB  # delay that others cause must not silence us
MAX_WINDOW_BYTES = 64 * MIB  # 2.5 Gb/s for 200 ms
CAPPED_WINDOW_S = 0.4  # a rate cap builds no queue that we could measure
GAIN = 0.4  # the window's growth in a round trip with no queue
DELAY_SAMPLES = 2  # the least of these is our own queue; the rest is the peers'
RECENT_SAMPLES = 32  # while one of these met no queue, a far longer delay is one flow's own
SLOW_FLOWS_BYTES = 1 * MIB  # up to this window, which keeps 16 such flows busy
OFFERS_PER_WINDOW = 10  # fewer would save messages, but spread a new chunk to fewer peers
ROUNDS_PER_PAGE = 4  # however wide the window, a small patch must not go to only a few peers
NEAR_S = 0.02  # further away, each such round costs too much, and one must do
MIN_OFFER_BYTES = 64 * KIB  # an offer and its answer cost as much CPU as 32 KiB of data
MIN_BUSY_PEERS = 2  # one sends while the other answers, however large a chunk is
MAX_BULK_PEERS = 20  # newcomers served at once; more would only take the link from patches
MAX_OFFER_CHUNKS = 256  # tiny tensors make tiny chunks, and each offer costs a round trip
FIRST_ALLOWANCE_BYTES = 128 * KIB  # all that an untried peer can hold up, in either direction
PROMPT_S, PROMPT_RTTS = 0.2, 2  # a peer's allowance grows while its chunks leave within their sum
HANDED_BYTES = 64 * KIB  # given to the driver ahead of time; the rest can still be cancelled
STUCK_S = 0.5  # after this and the time that its chunk may take, a peer stops counting as load
SLOW_BYTES_PER_S = 128 * KIB  # a Reno flow at 100 ms and 2% loss
FIRST_BACKOFF_S = 0.05  # before offering again to a peer that wants chunks but took none
MAX_BACKOFF_S = 1.0
HEAD_START_S = 20.0  # in the line for offers, of a peer that lacks a whole page
HEAD_START_SHARE = 0.3  # of a page: taking this much from one node uses up the head start

# The downlink.
TICK_S = 0.05  # how often orders are checked for lateness
HOLD_OFFER_S = 1.0  # a publisher's first offer may overtake its manifest
STALL_S = 1.5  # silence after which others may send a peer's chunks: several TCP timeouts
DEAD_S = 60.0  # silence after which the peer is dropped; a tight rate cap is not that slow
MAX_SHUN_S = 60.0  # each stall in a row doubles the time for which a peer's offers are declined
LATE_FACTOR = 2.0  # at an item's end, a chunk this much slower than usual is ordered again
PAUSE_S, PAUSE_RTTS = 0.3, 3  # so is one whose sender is silent for their sum: TCP has timed out
RELAY_AFTER_S = 2.0  # with no chunk by a direct link for this long, a relay may bring any
MAX_BULK_SOURCES = 16  # keeps a base from filling the downlink's queue ahead of patches
MAX_ORDERS = 2 * MAX_OFFER_CHUNKS  # per peer: one offer in flight and one being answered
MAX_CHUNK_BYTES = 2 * MIB  # a block is 1 MiB, and its envelope adds little

# What is asked for at once.
FOCUS_PAGES = 32  # bounds what a new link costs, however far behind we are
FOCUS_PAGES_PER_ITEM = 3  # the next pages keep links busy while one ends
ROTATE_S = 10.0  # a page that nobody supplies for this long gives way to one that waits

# What a peer can make us keep or do.
MAX_WANTS = 2 * FOCUS_PAGES
MAX_EXCUSED = 2 * MAX_ORDERS  # cancelled chunks that may be on their way all the same
MESSAGE_BURST = 4000  # messages that move no chunk; honest peers send a few per page
MESSAGES_PER_S = 200
MESSAGES_PER_CHUNK = 4  # earned by moving one, so that no link is too fast for the limit

MIN_PATCH_CHUNK_BYTES = 16 * KIB
MAX_PATCH_CHUNK_BYTES = 256 * KIB
CHUNK_COST_BYTES = 140  # tuned: 16 KiB chunks for a patch of 1 MB, 32 KiB for 2
AMPLE_CHUNK_BYTES = 32 * KIB  # larger ones save little CPU, and take a lossy flow over a second


def chunk_bytes_for(size_bytes: int) -> int:
    """The chunk size for a patch: a power of two, near the square root of a small one's size.

    A chunk is passed on only once it is whole, so each hop costs time in proportion to its size,
    while messages and hashes cost in proportion to their number. If it can be, that is few
    enough for the manifest to list the hashes.
    """
    chunk_bytes = MIN_PATCH_CHUNK_BYTES
    best_bytes = min(math.sqrt(size_bytes * CHUNK_COST_BYTES), AMPLE_CHUNK_BYTES)
    least_bytes = max(best_bytes, size_bytes / MAX_INLINE_CHUNKS)
    while chunk_bytes < min(least_bytes, MAX_PATCH_CHUNK_BYTES):
        chunk_bytes *= 2
    return chunk_bytes
