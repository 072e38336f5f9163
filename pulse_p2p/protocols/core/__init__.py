"""Every decision that a node takes, as one state machine: events and the time in, actions out.

`node/` carries the actions out on real sockets and disks, and `sim/` on modelled ones. Read
`events` for the vocabulary, and then `machine`, which hands each event to one of these parts:

    peers          checks that a peer has the invite, gives out places, and bans offenders
    admission      spreads the list of named invites, and keeps a private run to its guests
    discovery      dials until there are enough peers, from the addresses in `contacts`
    reachability   finds out whether others can dial us, and reserves a relay if not
    heads          learns of new versions, and tells peers of them
    planner        chooses what to fetch; `bases` and `recipes` choose how to get each base
    cadence        chooses which versions to follow, and `router` the patches and spans to them
    spans          spreads the records of spans, and has them made
    transfers      takes each item from empty to complete, with the `scheduler` moving its chunks
    uplink         measures the router's queue for the governor, which paces every upload
    lanes          gives a link more connections when loss, and not a queue, limits it
    storage        saves records, reports held versions, and prunes
    fleet          sends heartbeats out from the publisher, and reports back to it
    ending         says that the run has ended, and when a node may leave
    spread         works out from those reports how long each version took to arrive

A new version passes through `heads`, `planner`, `transfers` and `storage`, in that order.
"""

from pulse_p2p.protocols.core.context import Config
from pulse_p2p.protocols.core.driver import Driver
from pulse_p2p.protocols.core.machine import Core

__all__ = ["Config", "Core", "Driver"]
