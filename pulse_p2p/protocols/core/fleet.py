"""Heartbeats out from the publisher, and reports back to it.

A report retraces the path by which the latest heartbeat came. The heartbeat also says how often to
report, and stretches that as the fleet grows, so no link ever carries more than a few reports a
second, however large the fleet is.

A node that stops cannot say so. The peer that it reported through sees their link close, and sends
that report again, marked as lost. If the node is still there, it corrects that with a new report.

Anyone can invent nodes and sign their reports. So the publisher counts reports by the neighbour
that brought them, and believes no neighbour to have far more nodes behind it than the others do.
"""

import math
from collections import Counter
from statistics import median_low

from pulse_p2p.errors import BadInput, NewerFormat
from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import Warn
from pulse_p2p.protocols.core.heads import Heads
from pulse_p2p.protocols.core.peers import Peer
from pulse_p2p.protocols.core.planner import Planner
from pulse_p2p.protocols.core.spread import Listing, Spread, Spreads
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
JITTER = 0.2  # a node's wait between reports varies by this share, so that they do not bunch
_MISSED_REPORTS = 5
# The reasons of a node that follows the run, but does no work.
DROPPED, FAILING, PAUSED = "dropped", "failing", "paused"
EXPLAIN_AFTER_S = 10.0  # every node is behind for a moment at each version, which is not news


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
        self._context, self._ledger, self._members, self._heads = context, ledger, members, heads
        self._spreads, self._planner = Spreads(ledger, self.listings.values()), planner
        self._held: int | None = None
        self._held_at, self._lacking_since = context.now, math.inf
        self._behind: Counter[str] = Counter()
        self._from_link: dict[str, TokenBucket] = {}
        self._from_all = TokenBucket(2 * _REPORTS_PER_S, 2 * _LINK_BURST)
        self._beat_at = self._report_at = self._repeat_at = 0.0
        self._said: object = None
        self._reported_to: str | None = None  # the peer that took our latest report
        self._own_reports: dict[str, Report] = {}  # the latest that each neighbour gave us
        self.timer = Timer(context, self._review)

    def left(self, peer: Peer) -> None:
        self._from_link.pop(peer.id, None)
        if report := self._own_reports.pop(peer.id, None):
            self._pass_on(report, Reported(report.raw, 0, is_lost=True), peer)
        if peer.id == self._reported_to:  # it will now say that we are lost
            self._said, self._report_at = None, 0.0
            self.timer.after()

    def take_spreads(self) -> dict[bytes, Spread]:
        """Each spread that has changed since the last call, by its manifest's hash."""
        every_s = self._ledger.heartbeat.report_every_s if self._ledger.heartbeat else REPEAT_S
        free_ms = self._context.unix_ms - 1000 * (1 + JITTER) * every_s
        for listing in self.listings.values():
            is_held_up = listing.report.reason not in ("", DROPPED, FAILING, PAUSED)
            # A node that is free to report again would have told us of a newer version.
            if is_held_up or listing.is_lost or listing.heard_ms < free_ms:
                self._spreads.still_lacks(listing)
        return self._spreads.take_news()

    def received(self, peer: Peer, message: Reported) -> None:
        now = self._context.now
        allowance = self._from_link.setdefault(peer.id, TokenBucket(_REPORTS_PER_S, _LINK_BURST))
        try:
            if not allowance.take(1, now):
                return
            report = parse(message.report)
        except NewerFormat:
            return
        if not isinstance(report, Report) or report.run != self._ledger.run:
            raise BadInput("passed on something that is not a report of this run")
        check_signature(report, report.node)
        if not message.hops and peer_id_from_key(report.node) != peer.id:
            raise BadInput("sent another node's report as its own")
        if not message.hops:
            self._own_reports[peer.id] = report
        self._pass_on(report, message, peer)

    def _pass_on(self, report: Report, message: Reported, sender: Peer) -> None:
        if not self._context.conditions.publishing_key:
            upstream = self._upstream()
            if upstream and message.hops < MAX_HOPS and self._from_all.take(1, self._context.now):
                upstream.send(Reported(message.report, message.hops + 1, message.is_lost))
        elif not message.is_lost:
            self._list(report, sender.party)
        # Only the peers that carried a node's latest report have its bytes to send again.
        elif (last := self.listings.get(report.node)) and last.report.raw == report.raw:
            self.listings[report.node] = last._replace(is_lost=True)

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
        self._spreads.arrived(self.listings[report.node])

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
                wait_s = heartbeat.report_every_s * context.rng.uniform(1 - JITTER, 1 + JITTER)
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
        if trouble := self._context.conditions.trouble:
            return trouble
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
        for node in [node for node, each in self.listings.items() if each.heard_ms <= oldest_ms]:
            del self.listings[node]
        self._behind = Counter(listing.party for listing in self.listings.values())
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
        """Returns whether the report went by a path that is known to lead to the publisher."""
        context, upstream = self._context, self._upstream()
        is_taken_for_lost = self._reported_to and self._reported_to not in self._members
        if not upstream and not (is_taken_for_lost and self._members):
            return False
        # Until the next heartbeat shows a new path, any peer is worth one try.
        peer = upstream or context.rng.choice(list(self._members.values()))
        report = Report(
            run=heartbeat.run,
            epoch=heartbeat.epoch,
            time_ms=context.unix_ms,
            node=bytes(context.config.identity.verify_key),
            name=context.config.name,
            held=held,
            served=served,
            held_for_ms=None if held is None else round(1000 * (context.now - self._held_at)),
            reason=reason,
            software=context.config.software,
        )
        self._reported_to = peer.id
        peer.send(Reported(sign(report, context.config.identity).raw, 0))
        return upstream is not None

    def _upstream(self) -> Peer | None:
        return self._members.get(self._heads.heartbeat_from or "")
