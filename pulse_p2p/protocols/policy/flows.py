"""What TCP tells of one connection, and how many lanes a link needs because of it.

CUBIC and Reno take every lost packet for congestion. At 1% loss their window stays near twelve
packets, so over 100 ms one connection carries 1.5 Mb/s, whatever the line could. A link on such a
path therefore gets *lanes*: further connections to the same peer, which carry its chunks together.
"""

import math
from typing import NamedTuple

from pulse_p2p.protocols.policy.chunking import FIRST_FLIGHT_BYTES, KIB, MAX_PART_BYTES

MAX_LANES = 8  # of one link
MAX_ACCEPTED_LANES = 128  # from all peers; they leave the slots of inbound connections to others
LANE_UNSENT_BYTES = 2 * KIB  # a lane whose kernel has more to send is passed over
AMPLE_WINDOW_BYTES = 128 * KIB  # 10 Mb/s over 100 ms; a flow that loss leaves this much needs none


class FlowState(NamedTuple):
    rtt_s: float  # smoothed; it counts the queues on the way there and back, but no resending
    window_bytes: float  # the larger of the congestion window and the slow-start threshold
    unsent_bytes: int  # that the kernel holds, and has not yet sent
    resent_packets: int  # less those that the peer has since reported as duplicates
    min_rtt_s: float

    @property
    def is_cut_by_loss(self) -> bool:
        return self.resent_packets > 0 and self.window_bytes < AMPLE_WINDOW_BYTES


def lanes_for(flow: FlowState) -> int:
    """How many flows like this one have twice an ample window between them."""
    return min(math.ceil(2 * AMPLE_WINDOW_BYTES / max(flow.window_bytes, 1)), MAX_LANES)


def lane_part_bytes(flow: FlowState | None) -> int:
    """A part should leave in one flight, so that its chunk takes no further round trip."""
    share_bytes = int(flow.window_bytes / 4) if flow and flow.resent_packets else 0
    return min(max(share_bytes, FIRST_FLIGHT_BYTES), MAX_PART_BYTES)
