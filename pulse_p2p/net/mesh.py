"""libp2p's gossipsub router, which keeps the mesh, without the parts that leak or dial.

As shipped, the router dials whoever a PRUNE names, keeps a record of every message, and has each
RPC carry a signed peer record, whose checking is most of the cost of gossip. Attached to our own
pubsub layer it signs no records, and this subclass removes the rest.
"""

from collections.abc import Callable

from libp2p.peer.id import ID
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11, PROTOCOL_ID_V12, GossipSub
from libp2p.pubsub.pb.rpc_pb2 import RPC, ControlPrune, Message

from pulse_p2p.net.negotiation import encode_message

PROTOCOLS = (PROTOCOL_ID_V12, PROTOCOL_ID_V11)
MAX_CACHED_MESSAGES = 512  # kept five seconds to answer IWANT: 32 MiB at the very most
MAX_BACKOFF_S = 600


class Mesh(GossipSub):
    def __init__(self, send: Callable[[ID, bytes], None]) -> None:
        super().__init__(
            PROTOCOLS,
            degree=6,
            degree_low=4,
            degree_high=12,
            heartbeat_interval=1,
            adaptive_gossip_enabled=False,  # it would slow the heartbeat to 30 s or more
            spam_protection_enabled=False,  # it drops silently; gossip.py throttles instead
            eclipse_protection_enabled=False,
        )
        self.scorer = None  # identities are free, so their scores would mean little
        self._send = send

    def send_rpc(self, peer_id: ID, rpc: RPC, priority: bool = False) -> None:
        if len(rpc.publish) > 1:  # an answer to IWANT, which could pass the limit of one RPC
            for message in rpc.publish:
                self._send(peer_id, encode_message(RPC(publish=[message])))
        else:
            self._send(peer_id, encode_message(rpc))

    def spread(self, message: Message, peers: set[ID]) -> None:
        if len(self.mcache.msgs) < MAX_CACHED_MESSAGES:
            self.mcache.put(message)
        message_id = message.from_id + message.seqno
        encoded = encode_message(RPC(publish=[message]))
        for peer in peers:
            if message_id not in self.dont_send_message_ids.get(peer, ()):
                self._send(peer, encoded)

    async def handle_prune(self, prune_msg: ControlPrune, sender_peer_id: ID) -> None:
        backoff_s = min(prune_msg.backoff, MAX_BACKOFF_S)
        without_peers = ControlPrune(topicID=prune_msg.topicID, backoff=backoff_s)
        await super().handle_prune(without_peers, sender_peer_id)

    def remove_peer(self, peer_id: ID) -> None:
        super().remove_peer(peer_id)
        for backoffs in self.back_off.values():
            backoffs.pop(peer_id, None)
