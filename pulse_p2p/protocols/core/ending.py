"""The end of a run: saying so, and choosing when a node that was asked to may leave.

Such a node stays until it holds the last version, and then until its neighbours do too. If it left
at once, the first nodes to finish would take the only copies with them.
"""

import math

from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import Ended, Finished
from pulse_p2p.protocols.core.peers import Peer
from pulse_p2p.protocols.core.transfers import Transfers
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.signed import Epoch

MIN_STAY_S = 2.0  # time to tell our neighbours what we hold, so that they can leave too
IDLE_S = 15.0  # a neighbour that takes nothing from us for this long does not need us
MAX_STAY_S = 600.0  # however much they take
_LOOK_S = 0.25


class Ending:
    def __init__(
        self, context: Context, inventory: Inventory, members: dict[str, Peer], transfers: Transfers
    ) -> None:
        self._context, self._inventory = context, inventory
        self._members, self._transfers = members, transfers
        self._end: Epoch | None = None
        self._complete_at = math.inf  # since when we have held the last version
        self._has_heir = self._has_finished = False
        self._timer = Timer(context, self._consider_leaving)

    def review(self) -> None:
        """Call this once all that the ledger has is saved."""
        ledger = self._inventory.ledger
        if (end := ledger.epoch if ledger.has_ended else None) != self._end:
            self._end, self._complete_at, self._has_heir = end, math.inf, False
            if end:
                self._context.out.append(Ended(end.last_version))
        if end and self._context.config.exit_at_end:
            self._timer.after()

    def _consider_leaving(self) -> None:
        end, now, held = self._end, self._context.now, self._inventory.newest_held()
        if not end or end != self._inventory.ledger.epoch or self._has_finished:
            return
        if (held.digest if held else None) != end.previous:
            return
        self._complete_at = min(self._complete_at, now)
        heads = [peer.head for peer in self._members.values()]
        done = [head and (head.epoch, head.held) == (end.epoch, end.last_version) for head in heads]
        self._has_heir |= any(done)
        busy_at = max([self._complete_at, *(t.sent_at for t in self._transfers.all.values())])
        if self._has_heir and all(done):
            leave_at = self._complete_at + MIN_STAY_S
        else:
            leave_at = min(busy_at + IDLE_S, self._complete_at + MAX_STAY_S)
        if now >= leave_at:
            self._has_finished = True
            self._context.out.append(Finished())
        else:
            self._timer.after(_LOOK_S)
