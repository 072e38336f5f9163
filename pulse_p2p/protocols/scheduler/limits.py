"""Every number that the scheduler's behaviour depends on, with its reason."""

KIB = 1024
MIB = 1024 * KIB

# Links. An idle one costs nothing, and on a lossy path only more TCP flows bring more speed.
TARGET_PEERS = 24
MAX_PEERS = 100  # a reachable node must have room for the many that can only dial out

# The window: how many bytes may be on offer or waiting to be sent, to all peers together.
# We aim for a short queue in the router. It keeps the uplink busy through jitter, and barely delays
# a chunk's next hop. Distant peers answer in bunches, so they need a longer one.
QUEUE_TARGET_S, QUEUE_TARGET_RTTS = 0.06, 0.3
# Under the governor, that queue waits in the node. Only this share of what is unsent counts, since
# on a fast line most of it waits for one slow flow, and holds up no other.
PACED_QUEUE_SHARE = 0.3
FIRST_WINDOW_BYTES = 512 * KIB  # 20 Mb/s for 200 ms
MIN_WINDOW_BYTES = 128 * KIB  # we keep uploading even if other programs fill the queue
MAX_WINDOW_BYTES = 64 * MIB  # 2.5 Gb/s for 200 ms
CAPPED_WINDOW_S = 0.4  # under a rate cap there is no queue to measure, so the window is fixed
GAIN = 0.4  # how much the window grows in one round trip if there is no queue
# It grows faster until the queue first reaches this share of its target.
FIRST_GAIN, FIRST_QUEUE_SHARE = 1.2, 0.2
MAX_FIRST_SCATTER_BYTES = 2 * MIB  # a publisher's first window has room for a chunk to each peer
DELAY_SAMPLES = 3  # the smallest of this many delays is taken as our own queue's
# If a recent offer met no queue, a long delay is one lossy flow's own, and the window need not
# shrink. That holds only up to a window that keeps 16 such flows busy.
RECENT_SAMPLES, SLOW_FLOWS_BYTES = 32, 1 * MIB

# The size of an offer.
OFFERS_PER_WINDOW = 10  # fewer would save messages, but spread a new chunk to fewer peers
# A small patch must reach many peers, so each gets its share of a page in several offers. For a
# peer that is further away than NEAR_S, the round trips cost too much, and it gets one.
ROUNDS_PER_PAGE, NEAR_S = 4, 0.02
# An offer and its answer cost as much CPU as 32 KiB of data. Only a small patch has smaller offers,
# so that it comes from all peers at once, and no flow has to wait for TCP's slow start.
MIN_OFFER_BYTES = 64 * KIB
MAX_OFFER_CHUNKS = 256  # tiny tensors make tiny chunks, and each offer costs a round trip

# A chunk that none of a node's peers has yet goes to the furthest of them without an offer, which
# saves a round trip. Pushing more than this of a page only fills slow uplinks with duplicates.
PUSH_BYTES = 128 * KIB

# Who gets the next offer.
MIN_BUSY_PEERS = 2  # even with huge chunks, we send to one peer while another answers
# A home uplink's window holds only a block or two. With so few flows, each waiting for an answer or
# for ACKs that queue at a busy peer, a third of it would stand idle.
MIN_BULK_PEERS = 4
MAX_BULK_PEERS = 20  # that get a base at once; more would take the uplink from patches
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.05, 1.0  # for a peer that wants chunks, but took none
# A peer that lacks a whole page goes this far ahead in the line. It has used that up once it has
# taken this share of the page from us.
HEAD_START_S, HEAD_START_SHARE = 20.0, 0.3
# For a base, it must outlast a round of the line, which is long with a block for each of 88 peers.
# It is used up more slowly too, as a node behind a hard NAT takes most of a page from a few peers.
BULK_HEAD_START_S, BULK_HEAD_START_SHARE = 300.0, 2.0

# One peer's queue of uploads.
FIRST_ALLOWANCE_BYTES = 128 * KIB  # all that we let an untried peer hold up, in either direction
PROMPT_S, PROMPT_RTTS = 0.2, 2  # the allowance grows while chunks leave within the sum of these
HANDED_BYTES = 64 * KIB  # given to the driver ahead of time; the rest can still be cancelled
# A peer whose chunk has not left after this long, plus its time at a slow rate, is stuck. Its
# bytes then no longer count against the window. The rate is a Reno flow's at 100 ms and 2% loss.
STUCK_S, SLOW_BYTES_PER_S = 0.5, 128 * KIB

# Downloads.
TICK_S = 0.05  # how often we look for late chunks
HOLD_OFFER_S = 1.0  # an offer of an unknown item waits this long, as its manifest may be behind it
STALL_S = 1.5  # after this much silence, several TCP timeouts, others may send a peer's chunks
DEAD_S = 60.0  # after this much, the peer is dropped; even a tight rate cap is not that slow
MAX_SHUN_S = 60.0  # each stall in a row doubles the time for which we decline a peer's offers
# At the end of an item, a chunk is also asked of others if it is this many times slower than
# usual, or if its sender has been silent for the sum of the two pauses, since TCP has timed out.
LATE_FACTOR, PAUSE_S, PAUSE_RTTS = 2.0, 0.3, 3
# Copies of a block slow each other on a thin downlink, which would call for ever more of them. So
# each further one is given this many times as long as the last, before it can be late.
COPY_FACTOR = 3
# Once a page lacks less than this, what counts is how soon chunks come, and not that every uplink
# is used. So we leave a chunk to a peer that has just offered it and is quicker by this margin.
LAST_BYTES, QUICKER_S = 1 * MIB, 0.02
# A near peer may have a thin uplink, so at the pace of the last chunks the page must also be done
# within this many of the slower peer's deliveries.
LAST_DELIVERIES, PACE_SAMPLES = 4, 32
# After this long without a chunk, a peer's TCP may start again with a single flight. What follows
# waits for our ACKs, which queue behind our uploads. So we first take one chunk of a patch from it.
COLD_AFTER_S = 1.0
RELAY_AFTER_S = 2.0  # if no direct link has brought a chunk for this long, a relay may bring any
MAX_BULK_SOURCES = 16  # keeps a base from filling the downlink's queue ahead of patches
MAX_ORDERS = 2 * MAX_OFFER_CHUNKS  # for each peer: one offer being sent, and one being answered
MAX_CHUNK_BYTES = 2 * MIB  # a block is 1 MiB, and its envelope adds little

# What we ask for at once.
WANTED_PAGES = 32  # bounds what a new link costs, however far behind we are
WANTED_PAGES_PER_ITEM = 3  # the next pages keep links busy while one ends
ROTATE_S = 10.0  # a page that nobody supplies for this long gives way to one that waits

# What a peer can make us keep or do.
MAX_WANTS = 2 * WANTED_PAGES
MAX_EXCUSED = 2 * MAX_ORDERS  # chunks that we cancelled, but that may already be on their way
MESSAGE_BURST, MESSAGES_PER_S = 4000, 200  # honest peers send a few for each page
MESSAGES_PER_CHUNK = 4  # each chunk that moves allows this many more, so no link is too fast
