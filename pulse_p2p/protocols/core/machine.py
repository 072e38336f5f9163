"""Hands each event to the part of the core that owns it."""

import random
from collections.abc import Callable
from typing import Any, get_args

from pulse_p2p.errors import BadInput, describe
from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.admission import Admission
from pulse_p2p.protocols.core.contacts import Contacts
from pulse_p2p.protocols.core.context import Config, Context, Timer
from pulse_p2p.protocols.core.discovery import Discovery
from pulse_p2p.protocols.core.drafts import Drafts
from pulse_p2p.protocols.core.ending import Ending
from pulse_p2p.protocols.core.fleet import Fleet
from pulse_p2p.protocols.core.heads import Heads
from pulse_p2p.protocols.core.lanes import Lanes
from pulse_p2p.protocols.core.peers import Peer, Peers
from pulse_p2p.protocols.core.planner import Planner
from pulse_p2p.protocols.core.reachability import Reachability
from pulse_p2p.protocols.core.spans import Spans
from pulse_p2p.protocols.core.storage import Storage
from pulse_p2p.protocols.core.transfers import Transfers
from pulse_p2p.protocols.core.uplink import Uplink
from pulse_p2p.protocols.messages import link
from pulse_p2p.protocols.messages.transfer import Take, TransferMessage
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.signed import Heartbeat, Record
from pulse_p2p.protocols.trust.ledger import Ledger

_REVIEW_S = 2.0  # while the plan can change with time alone
_SLEPT_S = 30.0  # a wall clock that gains this much on ours shows that the machine was asleep
_INTRODUCTION_COST = 10
_STRAY_COST = 0.01  # a peer that was not admitted cannot know it yet, and offers all that it has
_TRANSFER_MESSAGES = frozenset(get_args(TransferMessage))


class Core:
    """One node's decisions. The same `rng` and events give the same actions.

    A bootstrap node that seeds no run has no `inventory`.
    """

    def __init__(
        self, config: Config, inventory: Inventory | None, rng: random.Random, now: float
    ) -> None:
        run = inventory.ledger.run if inventory else None
        context = self._context = Context(config, run, rng, now)
        inventory = self._inventory = inventory or Inventory(Ledger(b""))
        self._review_timer = Timer(context, self._review)
        self.contacts = Contacts(context.peer_id, config.named, config.remembered)
        self.peers = Peers(context, self._left)
        self.discovery = Discovery(context, self.peers, self.contacts)
        self.reachability = Reachability(context, self.peers, self.contacts)
        self.heads = Heads(context, inventory, self.peers.members, self._learnt)
        self.transfers = Transfers(
            context, inventory, self.peers.drop, self._review_timer.after, self._offered
        )
        self.uplink = Uplink(context, self.transfers.scheduler.governor)
        self.lanes = Lanes(context, self.uplink.governor)
        self.storage = Storage(context, inventory, self.transfers, self._review_timer.after)
        self.spans = Spans(context, inventory, self.peers.members, self.storage)
        self.planner = Planner(context, inventory, self.peers.members, self.transfers, self.storage)
        self.drafts = Drafts(context, inventory, self.transfers, self._review_timer.after)
        self.fleet = Fleet(context, inventory.ledger, self.peers.members, self.heads, self.planner)
        self.admission = Admission(context, inventory, self.peers, self.heads, self.storage)
        self.ending = Ending(context, inventory, self.peers.members, self.transfers)
        self._shares_the_line = False
        self._handlers: dict[type[events.Event], Callable[[Any], None]] = {
            events.Conditions: self._conditions,
            events.Tick: self.transfers.schedule,
            events.Done: self._done,
            events.LinkUp: self.peers.link_up,
            events.LinkDown: lambda event: self.peers.drop(event.peer, event.offence),
            events.LanesChanged: self._lanes_changed,
            events.PartSent: self._part_sent,
            events.KeepLink: lambda event: self.peers.keep(event.peer, event.keep),
            events.Dialled: lambda event: self.discovery.dialled(event.peer, event.address, None),
            events.StockHost: self.reachability.found_stock_host,
            events.Received: self._received,
            events.Gossiped: self._gossiped,
            events.Drafted: self.drafts.signed,
            events.Mirrored: self._mirrored,
            events.Scanned: self.transfers.scanned,
            events.NotCached: self._not_cached,
            events.ChunkStored: self._stored,
            events.ChunkRefused: self._refused,
            events.ChunkLost: self.transfers.lost,
            events.StoreFailed: self._store_failed,
            events.Uploaded: self.transfers.schedule,
        }

    @property
    def conditions(self) -> events.Conditions:
        return self._context.conditions

    @property
    def deadline(self) -> float:
        """When the next `Tick` is due."""
        due = self.transfers.scheduler.deadline
        return due if due < self._context.due else self._context.due

    def handle(self, event: events.Event, now: float) -> list[events.Action]:
        context = self._context
        context.now = now
        try:
            self._handlers[type(event)](event)
        except BadInput as offence:
            if not isinstance(event, events.Received | events.Gossiped):
                raise
            self.peers.drop(event.peer, describe(offence))
        if now >= context.due:
            context.run_timers()
        actions, context.out = context.out, []
        return actions

    def _review(self) -> None:
        """Work out again what to report, prune, fetch and seed."""
        inventory, storage = self._inventory, self.storage
        self.admission.review()
        self.heads.announce_news()
        # Pruning deletes the files of manifests that are not stored, so fetching waits for a save.
        if storage.is_saving and not storage.error:
            return
        news = inventory.take_news()
        only = news is None or not self._shares_the_line
        versions = inventory.ledger.line.values() if only else news or ()
        storage.review(versions, only=only)
        wishes = self.planner.review() | self.drafts.review(self.planner.room_for_draft)
        self._shares_the_line = not self.conditions.budget_is_spent
        if self._shares_the_line:
            self.transfers.update(versions, wishes, only=only)
        else:
            self.transfers.update((), {}, only=True)
        held = inventory.newest_held()
        self.heads.review(held.version if held else None)
        self.fleet.timer.after()
        self.spans.timer.after()
        if not storage.is_saving:
            self.ending.review()
        if self.planner.is_waiting:
            self._review_timer.after(_REVIEW_S)

    def _conditions(self, conditions: events.Conditions) -> None:
        context = self._context
        before, context.conditions = context.conditions, conditions
        offset_s = conditions.unix_s - context.now
        has_slept = before.unix_s and offset_s - context.unix_offset_s > _SLEPT_S
        gone = set(before.addresses).difference(conditions.addresses)
        context.unix_offset_s = offset_s
        if has_slept or any("/p2p-circuit/" not in address for address in gone):
            self.peers.ping_all()
            self.discovery.start_afresh()
            self.reachability.start_afresh()
        elif conditions.addresses != before.addresses:
            self.reachability.advertise()
        self._review_timer.after()

    def _received(self, event: events.Received) -> None:
        message = event.message
        if not (peer := self.peers.linked.get(event.peer)):
            if (peer := self.peers.greeting.get(event.peer)) and self.peers.greeted(peer, message):
                self._joined(peer)
            return
        peer.heard_at = self._context.now
        if peer.is_member and type(message) is link.Part:
            self.transfers.part_arrived(peer.id, message)
            return
        if peer.is_member and type(message) in _TRANSFER_MESSAGES:
            if type(message) is Take:
                self.uplink.taken(peer, message)
            self.transfers.schedule(event)
            return
        if type(message) in _TRANSFER_MESSAGES and peer.was_offered_a_place and peer.hello.swarm:
            peer.charge(_STRAY_COST)
            return
        if peer.is_member and type(message) is link.Ping:
            self.uplink.pinged(peer, message)
            return
        if peer.is_member and type(message) is link.Pong:
            self.uplink.answered(peer, message)
            return
        peer.charge(1)
        match message:
            case link.WantLanes():
                self.lanes.asked(peer, message)
            case link.Here():
                self.discovery.note_addresses(peer, message.addresses)
            case link.GetPeers():
                peer.charge(_INTRODUCTION_COST)
                self.discovery.introduce(peer, message)
            case link.Peers():
                self.discovery.introduced(peer, message)
            case link.DialBack():
                self.reachability.asked(peer, message)
            case link.DialedBack():
                self.reachability.answered(peer, message)
            case link.Listed():
                self.admission.listed(peer, message)
            case link.Claimed() if peer.is_member:
                self.admission.claimed(message)
            case link.Reported() if peer.is_member:
                self.fleet.received(peer, message)
            case link.Spanned() if peer.is_member:
                self.spans.offer(message.records, peer)
            case link.AskSpan() if peer.is_member:
                self.spans.asked(peer, message)
            case link.NoSpan() if self.planner.router.declined(peer, message):
                self._review_timer.after()
            case _ if peer.is_member and isinstance(message, link.SyncMessage):
                self.heads.received(peer, message)
                self.spans.heard_head(peer)

    def _joined(self, peer: Peer) -> None:
        self.admission.joined(peer)
        if peer.is_member:
            self.heads.joined(peer)
            self.transfers.joined(peer)
            self.uplink.joined(peer)
            self.lanes.joined(peer)
        self.discovery.joined(peer)
        self.reachability.joined(peer)

    def _left(self, peer: Peer) -> None:
        if peer.is_member:
            self.heads.left()
            self.transfers.left(peer)
            self.uplink.left(peer)
            self.lanes.left(peer)
            self.fleet.left(peer)
            self.spans.left(peer)
        self.discovery.left(peer)
        self.reachability.left(peer)

    def _offered(self, peer_id: str) -> None:
        self.uplink.offered(peer_id)

    def _part_sent(self, event: events.PartSent) -> None:
        self.transfers.scheduler.part_sent(event.peer, self._context.now)
        self.lanes.part_sent(event)
        self.uplink.part_sent(event)

    def _lanes_changed(self, event: events.LanesChanged) -> None:
        self.lanes.changed(event)
        self.transfers.lanes_changed(event.peer, event.count)

    def _gossiped(self, event: events.Gossiped) -> None:
        (self.drafts if event.topic else self.heads).gossiped(event)

    def _mirrored(self, event: events.Mirrored) -> None:
        self.heads.offer(event.records)
        if event.fork:
            self.heads.offer_fork(*event.fork)
        self.spans.offer(event.spans)

    def _learnt(self, record: Record) -> None:
        if isinstance(record, Heartbeat):
            self.fleet.timer.after()
            return
        self.storage.save(record)
        if record is self._inventory.ledger.head:  # at once: its ancestors may come next
            self.planner.set_floor()

    def _not_cached(self, event: events.NotCached) -> None:
        self.planner.bases.origins.not_cached(event)
        self._review_timer.after()

    def _stored(self, event: events.ChunkStored) -> None:
        if not self.storage.is_saving:
            self.storage.error = None
        if (transfer := self.transfers.all.get(event.item)) and (event.peer or transfer.wish.blob):
            self.planner.cadence.arrived(transfer.chunk_bytes)  # it was not derived here
        self.transfers.stored(event)

    def _refused(self, event: events.ChunkRefused) -> None:
        transfer = self.transfers.all.get(event.item)
        if transfer and transfer.wish.draft:  # the publisher may have signed two hashes for it
            self.peers.drop(event.peer)
        else:
            self.transfers.schedule(event)

    def _store_failed(self, event: events.StoreFailed) -> None:
        if event.chunk:
            self.transfers.lost(events.ChunkLost(*event.chunk))
        self.storage.write_failed(event.reason)

    def _done(self, event: events.Done) -> None:
        match errand := event.errand:
            case events.Dial():
                self.discovery.dialled(errand.peer, None, event.error)
            case events.Probe():
                self.reachability.probed(errand, event.error)
            case events.Reserve():
                self.reachability.reserved(errand, event.error)
            case events.SetLanes():
                self.lanes.done(errand)
            case events.Save():
                self.storage.saved(errand, event.error)
            case events.Prune():
                self.storage.pruned(event.error)
            case events.Bind():  # after a failure, the claim comes again
                self._review_timer.after()
            case events.OpenOrigin():
                self.planner.bases.origins.done(errand, event.error)
                self._review_timer.after()
            case events.MakeSpans() | events.RemakeSpan():
                self.spans.done(errand, event.error)
                self._review_timer.after()
            case events.Derive():
                self.planner.bases.deriving = None
                if event.error:
                    warning = f"cannot make the base here, so fetching it: {event.error}"
                    self._context.out.append(events.Warn(warning))
                self._review_timer.after()
            case _:
                self.transfers.done(errand, event.error)
