"""Keeps a node's traffic totals in its home, and renews its data budget every month."""

import calendar
import math
import time
from collections.abc import Callable
from contextlib import suppress

import trio

from pulse_p2p.errors import PulseError
from pulse_p2p.net.meter import Meters
from pulse_p2p.store import state
from pulse_p2p.store.index import Index

_CHECK_S = 0.25
_SAVE_S, _SAVE_SHARE = 30.0, 0.01  # a crash forgets at most this much time, or of the budget


class Traffic:
    def __init__(self, index: Index) -> None:
        self.meters = Meters(index.get(state.MAX_UP), index.get(state.MAX_DOWN))
        self.up, self.down = self.meters.up, self.meters.down
        self._index, self._budget_bytes = index, index.get(state.MONTHLY_DATA)
        self._saved = saved = index.get(state.USAGE)
        self.up.total_bytes, self.down.total_bytes = saved.given_bytes, saved.taken_bytes
        self._start_month(_this_month(), saved.month_bytes if saved.month == _this_month() else 0)

    @property
    def budget_is_spent(self) -> bool:
        """While it is, the node must move no chunks and take no work."""
        return self.meters.is_spent

    def budget_bytes_per_s(self) -> float:
        """The rate at which the budget would last exactly to the end of the month."""
        if self._budget_bytes is None:
            return math.inf
        year, month = time.gmtime()[:2]
        end_s = calendar.timegm((year + month // 12, month % 12 + 1, 1, 0, 0, 0))
        return max(self._budget_bytes - self.usage().month_bytes, 0) / max(end_s - time.time(), 1)

    def usage(self) -> state.Usage:
        month_bytes = self.meters.total_bytes - self._month_start_bytes
        return state.Usage(self.up.total_bytes, self.down.total_bytes, self._month, month_bytes)

    async def run(self, on_change: Callable[[bool], None]) -> None:
        """Saves the totals as they grow and at the end, and tells when `budget_is_spent` flips."""
        save_at = trio.current_time() + _SAVE_S
        step_bytes = (self._budget_bytes or math.inf) * _SAVE_SHARE
        was_spent = self.budget_is_spent
        try:
            while True:
                with trio.move_on_after(_CHECK_S):
                    await self.meters.changed.wait()
                if (month := _this_month()) != self._month:
                    self._start_month(month, 0)
                if self.budget_is_spent != was_spent:
                    was_spent = self.budget_is_spent
                    on_change(was_spent)
                saved_bytes = self._saved.given_bytes + self._saved.taken_bytes
                is_due = self.meters.total_bytes > saved_bytes + step_bytes
                if is_due or trio.current_time() >= save_at:
                    save_at = trio.current_time() + _SAVE_S
                    await self._save()
        finally:
            with trio.CancelScope(shield=True):
                await self._save()

    async def _save(self) -> None:
        if (usage := self.usage()) != self._saved:
            with suppress(PulseError):  # a full disk, which the node reports by itself
                await trio.to_thread.run_sync(self._index.set, state.USAGE(usage))
                self._saved = usage

    def _start_month(self, month: str, used_bytes: int) -> None:
        self._month, self._month_start_bytes = month, self.meters.total_bytes - used_bytes
        if self._budget_bytes is not None:
            self.meters.set_budget(self._budget_bytes, used_bytes)


def _this_month() -> str:
    return time.strftime("%Y-%m", time.gmtime())
