"""Spreads the records of spans, and decides when this node makes one.

The publisher's node makes a version's spans once its patch has had time to spread, so they delay
neither the trainer nor the version. Their records go to every peer, but only nodes that are behind
fetch them. A slow node's neighbours therefore seldom have the span that it needs. Encoding is
deterministic, so it asks one of them to make the span again from the versions that it holds.

A node makes the spans to one version at a time, and then rests for twice as long as that took.
"""

from collections.abc import Iterable
from contextlib import suppress

from pulse_p2p.errors import PulseError
from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import MakeSpans, RemakeSpan, Warn
from pulse_p2p.protocols.core.peers import Peer
from pulse_p2p.protocols.core.storage import Storage
from pulse_p2p.protocols.messages.link import MAX_SPANS, AskSpan, NoSpan, Spanned
from pulse_p2p.protocols.policy import strides
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.signed import Manifest, Span, check_signature, parse

REST_FACTOR = 2
_DELAY_SHARE, _MIN_DELAY_S, _MAX_DELAY_S = 0.25, 1.0, 15.0  # of the time since the version before
_MAX_WAITING = 3  # spans that peers have asked for
_MAX_AGE = 2 * strides.LONGEST  # in versions, of a span that a peer can have us make


class Spans:
    def __init__(
        self, context: Context, inventory: Inventory, members: dict[str, Peer], storage: Storage
    ) -> None:
        self._context, self._inventory = context, inventory
        self._members, self._storage = members, storage
        self._told: dict[str, int | None] = {}  # the epoch that each peer was in at the time
        self._due_at: dict[bytes, float] = {}  # for the newest ends, until they have been tried
        self._asked: dict[bytes, Span] = {}
        self._failed: set[bytes] = set()
        self._errand: MakeSpans | RemakeSpan | None = None
        self._began_at = self._rested_at = context.now
        self.timer = Timer(context, self._start_errand)

    def heard_head(self, peer: Peer) -> None:
        """Tell a peer of the spans that it may have missed, once it can check them."""
        head, ours = peer.head, self._inventory.ledger.head
        if not head or (peer.id in self._told and self._told[peer.id] == head.epoch):
            return
        self._told[peer.id] = head.epoch
        if ours and self._inventory.spans:
            after = ours.base_version if head.held is None else head.held
            self._tell([peer], [s for s in self._inventory.spans.values() if s.version > after])

    def left(self, peer: Peer) -> None:
        self._told.pop(peer.id, None)

    def offer(self, records: Iterable[bytes], source: Peer | None = None) -> None:
        """Judge spans from a peer or a mirror. One under a key that we lack is no offence."""
        inventory, ledger, news = self._inventory, self._inventory.ledger, []
        with suppress(PulseError):
            for span in map(parse, records):
                if not isinstance(span, Span) or span.run != ledger.run or not ledger.epoch:
                    break
                is_new = span.digest not in inventory.spans and span.version >= ledger.floor
                if is_new and ledger.is_current(span.epoch):
                    check_signature(span, ledger.epoch.publishing_key)
                    inventory.add_span(span)
                    self._storage.save(span)
                    news.append(span)
        self._tell((peer for peer in self._members.values() if peer is not source), news)

    def asked(self, peer: Peer, message: AskSpan) -> None:
        span, head = self._inventory.spans.get(message.span), self._inventory.ledger.head
        if span and self._inventory.has_patch(span):
            return
        is_recent = span and head and span.version > head.version - _MAX_AGE
        has_room = len(self._asked) < _MAX_WAITING or message.span in self._asked
        if span and is_recent and has_room and self._can_remake(span):
            self._asked[span.digest] = span
            self.timer.after()
        else:
            peer.send(NoSpan(message.span))

    def done(self, errand: MakeSpans | RemakeSpan, error: str | None) -> None:
        now, self._errand = self._context.now, None
        self._rested_at = now + REST_FACTOR * (now - self._began_at)
        if isinstance(errand, MakeSpans):
            self._tell(self._members.values(), self._inventory.spans_to(errand.end))
        elif error:
            self._failed = self._failed & self._inventory.spans.keys() | {errand.span.digest}
        if error:
            self._context.out.append(Warn(f"cannot make a span: {error}"))
        self.timer.after()

    def _tell(self, peers: Iterable[Peer], spans: list[Span]) -> None:
        if records := [span.raw for span in spans[-MAX_SPANS:]]:
            for peer in peers:
                peer.send(Spanned(records))

    def _start_errand(self) -> None:
        self._note_ends()
        if self._errand or not self._may_make():
            return
        if self._context.now < self._rested_at:
            self.timer.at(self._rested_at)
        elif errand := self._next_to_make() or self._next_to_remake():
            self._errand, self._began_at = errand, self._context.now
            self._context.out.append(errand)

    def _may_make(self) -> bool:
        """Under a disk budget, spans would take the room that the next patches need."""
        conditions, head = self._context.conditions, self._inventory.ledger.head
        has_room = head and conditions.max_disk is None and conditions.free_bytes > head.base_bytes
        return bool(has_room) and self._context.config.upload

    def _note_ends(self) -> None:
        ends = strides.newest_ends(self._inventory) if self._is_publisher() else []
        due_at = self._due_at
        self._due_at = {e.digest: due_at.get(e.digest) or self._quiet_at(e) for e in ends}

    def _is_publisher(self) -> bool:
        ledger = self._inventory.ledger
        return bool(self._context.conditions.publishing_key) and not ledger.fork

    def _quiet_at(self, end: Manifest) -> float:
        """When the version's own patch will have spread."""
        parent = self._inventory.ledger.manifest(end.previous) or end
        delay_s = _DELAY_SHARE * (end.time_ms - parent.time_ms) / 1000
        age_s = max(self._context.unix_ms - end.time_ms, 0) / 1000
        return self._context.now + min(max(delay_s, _MIN_DELAY_S), _MAX_DELAY_S) - age_s

    def _next_to_make(self) -> MakeSpans | None:
        inventory = self._inventory
        for digest, due_at in self._due_at.items():
            if due_at > self._context.now:
                self.timer.at(due_at)
            elif end := inventory.ledger.manifest(digest):
                self._due_at[digest] = float("inf")
                if starts := strides.lacking_starts(inventory, end):
                    return MakeSpans(end, starts)
        return None

    def _next_to_remake(self) -> RemakeSpan | None:
        """A span that a peer has asked for, or one of ours that is damaged."""
        inventory = self._inventory
        ends = (end for item in inventory.damaged for end in inventory.versions_with(item))
        spans = (span for end in ends for span in inventory.spans_to(end))
        damaged = [span for span in spans if not inventory.damaged.isdisjoint(span.patch_items)]
        waiting = [s for s in (*self._asked.values(), *damaged) if self._can_remake(s)]
        self._asked = {s.digest: s for s in waiting[1:] if s.digest in self._asked}
        return RemakeSpan(waiting[0]) if waiting else None

    def _can_remake(self, span: Span) -> bool:
        inventory = self._inventory
        ends = map(inventory.ledger.manifest, (span.previous, span.manifest))
        is_lacking = not inventory.has_patch(span) and span.digest not in self._failed
        return is_lacking and self._may_make() and all(m and inventory.holds(m) for m in ends)
