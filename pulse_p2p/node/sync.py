"""Keeps the ledger in step with the swarm's.

Gossip is only a hint. Peers also tell each other their heads, on connecting, on each change and on
a timer; whoever is ahead sends its records, and gaps are filled by walking back the hash links.
"""

import logging
import random
from collections.abc import Callable, Iterable

import trio

from pulse_p2p.errors import BadInput, NewerFormat, describe
from pulse_p2p.net.host import Host
from pulse_p2p.node.peer import Peer
from pulse_p2p.protocols.ledger import Gap, Ledger
from pulse_p2p.protocols.messages import (
    MAX_RECORDS,
    Fork,
    GetManifests,
    Head,
    Records,
    SyncMessage,
    decode_message,
    encode_message,
)
from pulse_p2p.protocols.records import Heartbeat, Record
from pulse_p2p.store.home import now_ms

log = logging.getLogger(__name__)

_TICK_S = 1.0
_HEADS_EVERY_S = 30.0
_ASK_AGAIN_S, _MAX_ASK_AGAIN_S = 1.0, 60.0  # doubles, since nobody may have a pruned manifest
_ASK_BURST, _ASKS_PER_S = 100, 5  # well within what a peer allows, however long the history is
_CATCH_UP_COST = 4  # a head is small, and the records that answer it are not
_CLOCK_SKEW_S = 300.0  # a heartbeat that looks older than this is a replay, not a wrong clock


class Sync:
    def __init__(
        self, host: Host, ledger: Ledger, peers: dict[str, Peer], keep: Callable[[Record], None]
    ) -> None:
        """`keep` is given each new epoch and manifest, to store it."""
        self.held: int | None = None
        self.needs_upgrade: str | None = None
        self.towards_publisher: str | None = None
        """The peer that first brought the latest heartbeat."""
        self.heartbeat_at: float | None = None
        self._host, self._ledger, self._peers, self._keep = host, ledger, peers, keep
        self._topic = f"pulse-p2p/{ledger.run.hex()}"
        self._told: Head | None = None
        self._asked: Gap | None = None
        self._ask_at, self._ask_again_s = 0.0, _ASK_AGAIN_S
        self._asks_left = _ASK_BURST
        self._passed_on: set[bytes] = set()  # of the latest records

    async def subscribe(self) -> None:
        await self._host.subscribe(self._topic, self._gossiped)

    async def run(self) -> None:
        heads_at = trio.current_time() + _HEADS_EVERY_S
        while True:
            await trio.sleep(_TICK_S)
            if (head := self._head()) != self._told or trio.current_time() >= heads_at:
                self._told, heads_at = head, trio.current_time() + _HEADS_EVERY_S
                for peer in self._peers.values():
                    peer.send(head)
            self._asks_left = min(self._asks_left + _ASKS_PER_S, _ASK_BURST)
            self._fill_gap()

    async def announce(self, record: Record) -> None:
        """Gossip a record of our own, with the epoch that vouches for it."""
        await self._host.gossip(self._topic, encode_message(_records(self._ledger.epoch, record)))

    def greet(self, peer: Peer) -> None:
        peer.send(self._head())
        if self._ledger.heartbeat:  # it shows a newcomer where to send its reports
            peer.send(_records(self._ledger.epoch, self._ledger.heartbeat))
        self._ask_at = 0

    def received(self, peer: Peer, message: SyncMessage) -> None:
        match message:
            case Head():
                peer.head = message
                self._catch_up(peer, message)
            case GetManifests():
                found = self._ledger.ancestry(self._ledger.manifest(message.digest), message.count)
                peer.send(_records(*found))
            case Records():
                peer.charge(len(message.records) - self.offer(message.records, peer.id) - 1)
                self._fill_gap(peer)
            case Fork():
                self.offer_fork(message.first, message.second)

    def offer_fork(self, first: bytes, second: bytes) -> None:
        for record in self._ledger.offer_fork(first, second):
            self._keep(record)

    def offer(self, records: Iterable[bytes], source: str | None = None) -> int:
        """Judge records from the peer `source`, or a mirror. Returns how many were new."""
        new_count = 0
        for raw in records:
            try:
                record = self._ledger.offer(raw)
            except NewerFormat as error:
                self.needs_upgrade = str(error)  # unproven, so only shown when nothing else moves
                continue
            if isinstance(record, Heartbeat):
                age_s = (now_ms() - record.time_ms) / 1000
                self.towards_publisher = source
                self.heartbeat_at = trio.current_time() - (age_s if age_s > _CLOCK_SKEW_S else 0)
            elif record:
                self.needs_upgrade = None
                self._keep(record)
            new_count += record is not None
        return new_count

    def _gossiped(self, source: str, data: bytes) -> bool:
        """Whether to pass it on: only if all of it is true and the latest, and only once."""
        ledger, peer = self._ledger, self._peers.get(source)
        try:
            message = decode_message(data)
            if not isinstance(message, Records) or not 0 < len(message.records) <= 2:
                return False
            self.offer(message.records, source)
        except BadInput as offence:
            if peer:
                peer.drop(describe(offence))
            return False
        self._fill_gap(peer)
        latest = set(_records(ledger.epoch, ledger.head, ledger.heartbeat).records)
        news = set(message.records) - self._passed_on
        if not news or not latest.issuperset(message.records) or data != encode_message(message):
            return False
        self._passed_on = self._passed_on & latest | news
        return True

    def _head(self) -> Head:
        epoch, head = self._ledger.epoch, self._ledger.head
        return Head(
            epoch.epoch if epoch else None,
            head.version if head else None,
            head.digest if head else None,
            self._ledger.fork is not None,
            self.held,
            len(self._peers),
        )

    def _catch_up(self, peer: Peer, theirs: Head) -> None:
        ledger, ours = self._ledger, self._head()
        if _rank(theirs) > _rank(ours):
            peer.send(ours)  # which it answers with its records
        elif theirs.forked and theirs.epoch == ours.epoch:
            return
        elif _rank(theirs) < _rank(ours) or theirs.digest != ours.digest:
            peer.charge(_CATCH_UP_COST)
            # At equal rank our head and theirs prove a fork. After one, only a newcomer needs it.
            halts = ledger.fork and theirs.version is not None
            peer.send(_records(ledger.epoch, None if halts else ledger.head))
            if ledger.fork:
                peer.send(Fork(ledger.fork[0].raw, ledger.fork[1].raw))

    def _fill_gap(self, likely: Peer | None = None) -> None:
        gap, now = self._ledger.gap, trio.current_time()
        if not gap or not self._peers or (gap == self._asked and now < self._ask_at):
            return
        if not self._asks_left:
            return
        self._asks_left -= 1
        if gap != self._asked:
            self._ask_again_s = _ASK_AGAIN_S
        asked = [likely] if likely and gap != self._asked else list(self._peers.values())
        count = min(gap.version - self._ledger.floor + 1, MAX_RECORDS)
        for peer in random.sample(asked, min(3, len(asked))):
            peer.send(GetManifests(gap.digest, count))
        self._asked, self._ask_at = gap, now + self._ask_again_s
        self._ask_again_s = min(2 * self._ask_again_s, _MAX_ASK_AGAIN_S)


def _records(*records: Record | None) -> Records:
    return Records(list(dict.fromkeys(record.raw for record in records if record)))


def _rank(head: Head) -> tuple[int, bool, int]:
    """Who knows more. Within an epoch, the proof of a fork outranks any version."""
    epoch, version = (-1 if number is None else number for number in (head.epoch, head.version))
    return epoch, head.forked, version
