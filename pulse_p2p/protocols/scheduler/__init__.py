"""Who sends which chunk when.

Uplinks are what a swarm is short of, so the sender leads. Peers say which chunks they `Want`. A
node whose uplink has room makes an `Offer` to one of them, who answers with a `Take` of the rarest
chunks that it has asked nobody else for. Thus no request waits in a busy node's queue, nothing is
sent twice, and control traffic grows with the chunks moved, not with the number of links: nobody
announces what it holds, since each offer and answer carries all that its sender still wants. Only
a chunk that is new to all of a node's peers skips the offer, as a `Push`.

Read `events`, and then `machine`, which hands them to `uploads` and `downloads`. Uploads are paced
by `window`, and downloads ask for the pages that `interest` chooses.
"""

from pulse_p2p.protocols.scheduler.machine import Scheduler

__all__ = ["Scheduler"]
