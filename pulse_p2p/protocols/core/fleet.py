"""Heartbeats out from the publisher, and reports back to it.

A report retraces the path by which the latest heartbeat came. The heartbeat also says how often to
report, and stretches that as the fleet grows, so no link ever carries more than a few reports a
second, however large the fleet is.

Anyone can invent nodes and sign their reports. So the publisher counts reports by the neighbour
that brought them, and believes no neighbour to have far more nodes behind it than the others do.
"""

import math
from collections import Counter
from statistics import median_low
from typing import NamedTuple

from pulse_p2p.errors import BadInput, Damaged, NewerFormat
from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import Warn
from pulse_p2p.protocols.core.heads import Heads
from pulse_p2p.protocols.core.peers import Peer
from pulse_p2p.protocols.core.planner import Planner
from pulse_p2p.protocols.core.spread import Spread
from pulse_p2p.protocols.messages.link import MAX_HOPS, Reported
from pulse_p2p.protocols.policy.bucket import TokenBucket
from pulse_p2p.protocols.records.addresses import peer_id_from_key
from pulse_p2p.protocols.records.signed import (
    MAX_TIME_MS,
    Heartbeat,
    Report,
    check_signature,
    parse,
    sign,
)
from pulse_p2p.protocols.trust.ledger import Ledger

HEARTBEAT_S = 20.0
MAX_FLEET = 20_000
MIN_LISTED, MIN_COUNTED = 128, 16  # nodes behind one neighbour, however few the others bring
_UNEVEN = 4  # times the usual number of nodes behind a neighbour
_REPORTS_PER_S = 5  # from the whole fleet together
_LINK_BURST = 100  # a node passes on twice what one link may bring, so no link shuts out the rest
REPEAT_S = 60.0  # an unchanged report still shows that its node is alive
_MISSED_REPORTS = 5
EXPLAIN_AFTER_S = 10.0  # every node is behind for a moment at each version, which is not news


class Listing(NamedTuple):
    peer_id: str
    report: Report
    heard_ms: int  # Unix time, by our clock
    party: str  # of the neighbour that brought it
    listed_ms: int  # when its first report came


class Fleet:
    def __init__(
        self,
        context: Context,
        ledger: Ledger,
        members: dict[str, Peer],
        heads: Heads,
        planner: Planner,
    ) -> None:
        self.listings: dict[bytes, Listing] = {}  # the whole fleet, on the publisher only
        self.revision = 0  # of the listings
        self._context, self._ledger, self._members, self._heads = context, ledger, members, heads
        self.spread, self._planner = Spread(ledger), planner
        self._held: int | None = None
        self._held_at, self._lacking_since = context.now, math.inf
        self._behind: Counter[str] = Counter()
        self._from_link: dict[str, TokenBucket] = {}
        self._from_all = TokenBucket(2 * _REPORTS_PER_S, 2 * _LINK_BURST)
        self._beat_at = self._report_at = self._repeat_at = 0.0
        self._said: object = None
        self.timer = Timer(context, self._review)

    def left(self, peer: Peer) -> None:
        self._from_link.pop(peer.id, None)
        if peer.id == self._heads.heartbeat_from:  # our last report may have gone with the link
            self._said = None

    def received(self, peer: Peer, message: Reported) -> None:
        now = self._context.now
        allowance = self._from_link.setdefault(peer.id, TokenBucket(_REPORTS_PER_S, _LINK_BURST))
        try:
            if not allowance.take(1, now):
                return
            report = parse(message.report)
        except NewerFormat:
            return
        except Damaged:
            if message.hops:  # an older release passes on fields that it cannot check
                return
            raise
        if not isinstance(report, Report) or report.run != self._ledger.run:
            raise BadInput("passed on something that is not a report of this run")
        check_signature(report, report.node)
        if not message.hops and peer_id_from_key(report.node) != peer.id:
            raise BadInput("sent another node's report as its own")
        if self._context.conditions.publishing_key:
            self._list(report, peer.party)
        elif message.hops < MAX_HOPS and self._from_all.take(1, now):
            self._send(Reported(message.report, message.hops + 1))

    def _list(self, report: Report, party: str) -> None:
        if last := self.listings.get(report.node):
            if report.time_ms <= last.report.time_ms:
                return
            party = last.party  # so that invented nodes cannot be moved to make room for more
        elif self._is_full(party):
            return
        self._behind[party] += last is None
        peer_id = last.peer_id if last else peer_id_from_key(report.node)
        heard_ms = self._context.unix_ms
        listed_ms = last.listed_ms if last else heard_ms
        self.listings[report.node] = Listing(peer_id, report, heard_ms, party, listed_ms)
        self.spread.add(report, heard_ms, listed_ms)
        self.revision += 1

    def _is_full(self, party: str) -> bool:
        has_its_share = self._behind[party] >= self._most(party, MIN_LISTED)
        return has_its_share or len(self.listings) >= MAX_FLEET

    def _most(self, party: str, at_least: int) -> int:
        """How many nodes we believe can be behind one neighbour."""
        others = [count for other, count in self._behind.items() if other != party]
        return max(at_least, _UNEVEN * median_low(others or [0]))

    def _review(self) -> None:
        context, heartbeat = self._context, self._ledger.heartbeat
        self._note_progress()
        if context.conditions.publishing_key:
            if context.now >= self._beat_at or not heartbeat:
                self._beat_at = context.now + HEARTBEAT_S
                self._beat()
            self.timer.at(self._beat_at)
        elif heartbeat and context.config.report:
            news = self._heads.held, context.conditions.served, self._reason()
            due_at = max(self._report_at, self._repeat_at if news == self._said else 0)
            if context.now < due_at:
                self.timer.at(due_at)
            elif self._report(heartbeat, *news):
                wait_s = heartbeat.report_every_s * context.rng.uniform(0.8, 1.2)
                self._said, self._repeat_at = news, context.now + REPEAT_S
                self._report_at = context.now + wait_s
                self.timer.at(self._repeat_at)

    def _note_progress(self) -> None:
        now, head = self._context.now, self._ledger.head
        if self._heads.held != self._held:
            self._held, self._held_at = self._heads.held, now
        is_lacking = head is not None and head.version != self._held
        self._lacking_since = min(self._lacking_since, now) if is_lacking else math.inf

    def _reason(self) -> str:
        """A code for what holds this node up, if anything does."""
        if obstacle := self._planner.obstacle:
            return obstacle.code
        if skipping := self._planner.cadence.skipping:
            return f"skip_{skipping.limit}"
        if self._context.now >= self._lacking_since + EXPLAIN_AFTER_S:
            return self._planner.bottleneck()
        self.timer.at(self._lacking_since + EXPLAIN_AFTER_S)
        return ""

    def _beat(self) -> None:
        context, ledger, head = self._context, self._ledger, self._ledger.head
        key = context.conditions.publishing_key
        if not key or not ledger.epoch or ledger.epoch.publishing_key != bytes(key.verify_key):
            return  # just revoked: peers would take what it signs for a forgery
        # Peers ignore a heartbeat that is not the latest, even if our clock was set back.
        time_ms = max(context.unix_ms, ledger.heartbeat.time_ms + 1 if ledger.heartbeat else 0)
        if time_ms > MAX_TIME_MS:
            self._beat_at = context.now + 180 * HEARTBEAT_S
            stolen = "someone else has signed a heartbeat with the publishing key"
            context.out.append(Warn(f"{stolen}; run `pulse-p2p rotate-key`"))
            return
        counts = (min(n, self._most(party, MIN_COUNTED)) for party, n in self._behind.items())
        every_s = max(math.ceil(sum(counts) / _REPORTS_PER_S), 1)
        oldest_ms = context.unix_ms - 1000 * _MISSED_REPORTS * max(every_s, REPEAT_S)
        self.listings = {k: v for k, v in self.listings.items() if v.heard_ms > oldest_ms}
        self._behind = Counter(listing.party for listing in self.listings.values())
        self.revision += 1
        heartbeat = Heartbeat(
            run=ledger.run,
            epoch=ledger.epoch.epoch,
            time_ms=time_ms,
            head=head.digest if head else None,
            version=head.version if head else None,
            report_every_s=every_s,
        )
        ledger.admit(heartbeat := sign(heartbeat, key))
        self._heads.announce(heartbeat)

    def _report(
        self, heartbeat: Heartbeat, held: int | None, served: int | None, reason: str
    ) -> bool:
        config, held_for_s = self._context.config, self._context.now - self._held_at
        if self._heads.heartbeat_from not in self._members:
            return False
        report = Report(
            run=heartbeat.run,
            epoch=heartbeat.epoch,
            time_ms=self._context.unix_ms,
            node=bytes(config.identity.verify_key),
            name=config.name,
            held=held,
            served=served,
            held_for_ms=None if held is None else round(1000 * held_for_s),
            reason=reason,
        )
        self._send(Reported(sign(report, config.identity).raw, 0))
        return True

    def _send(self, message: Reported) -> None:
        if peer := self._members.get(self._heads.heartbeat_from or ""):
            peer.send(message)
