"""Keeps our ledger in step with the swarm's.

Gossip is only a hint. Peers also tell each other their heads, on connecting, on each change and on
a timer. Whoever is ahead sends its records, and gaps are filled by walking back the hash links.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from pulse_p2p.errors import NewerFormat
from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import Forward, Gossip, Gossiped
from pulse_p2p.protocols.core.peers import Peer, direct_count
from pulse_p2p.protocols.messages.link import (
    MAX_RECORDS,
    Fork,
    GetManifests,
    Head,
    Records,
    SyncMessage,
    decode_message,
    encode_message,
)
from pulse_p2p.protocols.policy.bucket import TokenBucket
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.signed import Heartbeat, Record
from pulse_p2p.protocols.trust.ledger import Gap

_TELL_AFTER_S, _TELL_EVERY_S = 1.0, 30.0  # after a change, and with none
_TELL_LINKS_AFTER_S = 5.0  # our number of links changes often, and matters little
_ASK_AGAIN_S, _MAX_ASK_AGAIN_S = 1.0, 60.0  # doubles, since nobody may have a pruned manifest
_ASKS_PER_S, _ASK_BURST = 5, 100  # well within what a peer allows, however long the history is
_CATCH_UP_COST = 4  # a head is small, and the records that answer it are not
_CLOCK_SKEW_S = 300.0  # a heartbeat that looks older than this is a replay, not a wrong clock


class Heads:
    def __init__(
        self,
        context: Context,
        inventory: Inventory,
        members: dict[str, Peer],
        on_record: Callable[[Record], None],
    ) -> None:
        """`on_record` is given each new record that a peer or a mirror brings."""
        self.held: int | None = None
        self.needs_upgrade: str | None = None
        self.heartbeat_at: float | None = None
        self.heartbeat_from: str | None = None  # the peer that first brought the latest one
        self._context, self._ledger = context, inventory.ledger
        self._members, self._on_record = members, on_record
        self._known = self._ledger.epoch, self._ledger.head  # the swarm needs no gossip of these
        self._forwarded: set[bytes] = set()  # of the latest records
        self._told: Head | None = None
        self._tell_at = 0.0
        self._asked: Gap | None = None
        self._ask_at, self._ask_again_s = 0.0, _ASK_AGAIN_S
        self._asks = TokenBucket(_ASKS_PER_S, _ASK_BURST)
        self._tell_timer = Timer(context, self._tell)
        self._gap_timer = Timer(context, self._fill_gap)

    def review(self, held: int | None) -> None:
        """Tell peers of whatever has changed, and ask them for whatever is missing."""
        self.held, told = held, self._told
        if not told or replace(self._head(), links=told.links) != told:
            self._tell_timer.after(_TELL_AFTER_S)
        self._fill_gap()

    def announce_news(self) -> None:
        """Gossip the newest record that was signed in this home, rather than learnt from peers."""
        latest = self._ledger.epoch, self._ledger.head
        fresh = [record for record in latest if record and record not in self._known]
        self._known = latest
        if fresh:
            self.announce(fresh[-1])

    def announce(self, record: Record) -> None:
        self._context.out.append(Gossip(encode_message(_records(self._ledger.epoch, record))))

    def joined(self, peer: Peer) -> None:
        peer.send(self._head())
        if self._ledger.heartbeat:  # it shows a newcomer where to send its reports
            peer.send(_records(self._ledger.epoch, self._ledger.heartbeat))
        self._ask_at = 0
        self._fill_gap()
        self._tell_timer.after(_TELL_LINKS_AFTER_S)

    def left(self) -> None:
        self._tell_timer.after(_TELL_LINKS_AFTER_S)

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

    def gossiped(self, event: Gossiped) -> None:
        """Gossip is passed on only if all of it is true and the latest, and only once."""
        ledger, message = self._ledger, decode_message(event.data)
        if not isinstance(message, Records) or not 0 < len(message.records) <= 2:
            return
        self.offer(message.records, event.peer)
        self._fill_gap(self._members.get(event.peer))
        latest = set(_records(ledger.epoch, ledger.head, ledger.heartbeat).records)
        news = set(message.records) - self._forwarded
        if news and latest.issuperset(message.records) and event.data == encode_message(message):
            self._forwarded = self._forwarded & latest | news
            self._context.out.append(Forward())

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
                age_s = (self._context.unix_ms - record.time_ms) / 1000
                self.heartbeat_at = self._context.now - (age_s if age_s > _CLOCK_SKEW_S else 0)
                self.heartbeat_from = source
            elif record:
                self.needs_upgrade = None
            if record:
                self._learnt(record)
                new_count += 1
        return new_count

    def offer_fork(self, first: bytes, second: bytes) -> None:
        try:
            for record in self._ledger.offer_fork(first, second):
                self._learnt(record)
        except NewerFormat as error:
            self.needs_upgrade = str(error)

    def _learnt(self, record: Record) -> None:
        self._known = self._ledger.epoch, self._ledger.head
        self._on_record(record)

    def _head(self) -> Head:
        epoch, head = self._ledger.epoch, self._ledger.head
        return Head(
            epoch.epoch if epoch else None,
            head.version if head else None,
            head.digest if head else None,
            self._ledger.fork is not None,
            self.held,
            direct_count(self._members),
        )

    def _tell(self) -> None:
        if (head := self._head()) != self._told or self._context.now >= self._tell_at:
            self._told, self._tell_at = head, self._context.now + _TELL_EVERY_S
            for peer in self._members.values():
                peer.send(head)
        self._tell_timer.at(self._tell_at)

    def _catch_up(self, peer: Peer, theirs: Head) -> None:
        ledger, ours = self._ledger, self._head()
        their_rank, our_rank = _rank(theirs), _rank(ours)
        if their_rank > our_rank:
            peer.send(ours)  # which it answers with its records
        elif theirs.forked and theirs.epoch == ours.epoch:
            return
        elif their_rank < our_rank or theirs.digest != ours.digest:
            peer.charge(_CATCH_UP_COST)
            # At equal rank our head and theirs prove a fork. After one, only a newcomer needs it.
            halts = ledger.fork and theirs.version is not None
            peer.send(_records(ledger.epoch, None if halts else ledger.head))
            if ledger.fork:
                peer.send(Fork(ledger.fork[0].raw, ledger.fork[1].raw))

    def _fill_gap(self, likely: Peer | None = None) -> None:
        gap, now = self._ledger.gap, self._context.now
        if not gap or not self._members:
            return
        if gap == self._asked and now < self._ask_at:
            self._gap_timer.at(self._ask_at)
            return
        if not self._asks.take(1, now):
            self._gap_timer.after(1 / _ASKS_PER_S)
            return
        if gap != self._asked:
            self._ask_again_s = _ASK_AGAIN_S
        asked = [likely] if likely and gap != self._asked else list(self._members.values())
        count = min(gap.version - self._ledger.floor + 1, MAX_RECORDS)
        for peer in self._context.rng.sample(asked, min(3, len(asked))):
            peer.send(GetManifests(gap.digest, count))
        self._asked, self._ask_at = gap, now + self._ask_again_s
        self._ask_again_s = min(2 * self._ask_again_s, _MAX_ASK_AGAIN_S)
        self._gap_timer.at(self._ask_at)


def _records(*records: Record | None) -> Records:
    return Records(list(dict.fromkeys(record.raw for record in records if record)))


def _rank(head: Head) -> tuple[int, bool, int]:
    """Who knows more. Within an epoch, the proof of a fork outranks any version."""
    epoch, version = head.epoch, head.version
    return -1 if epoch is None else epoch, head.forked, -1 if version is None else version
