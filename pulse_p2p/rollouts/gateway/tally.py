"""Each volunteer's totals and state. They change on the loop, and are saved on a thread."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import trio
from cachetools import LRUCache

from pulse_p2p.errors import PulseError, describe
from pulse_p2p.node import status
from pulse_p2p.rollouts.core import events
from pulse_p2p.rollouts.core.policy import Run
from pulse_p2p.rollouts.core.roster import MAX_REMEMBERED, Roster
from pulse_p2p.rollouts.gateway import accounts
from pulse_p2p.rollouts.gateway.evidence import Case, Evidence

log = logging.getLogger(__name__)

_SAVE_S = 1.0  # a power cut loses the credits of at most this long
_ROWS_PER_S = 500  # so that rewriting the dashboard's table takes well under 1% of a core

Change = events.Credit | events.Trust | events.Drop | events.Pardon


class Tally:
    """Making one blocks, as it reads what earlier gateways left in the home."""

    def __init__(self, home: Path) -> None:
        self.trouble: str | None = None  # why the last save failed
        self._home, self._evidence = home, Evidence(home)
        self._entries = LRUCache[str, status.VolunteerEntry](MAX_REMEMBERED)
        self._entries.update({entry.peer_id: entry for entry in status.volunteers(home)})
        self.dropped = {
            id_: self[id_].fault or "it was dropped before this gateway last started"
            for id_ in self._evidence.volunteers
        }
        with accounts.opened(home) as db:
            for volunteer in set(db.suspected()) - self.dropped.keys():
                db.pardon(volunteer)
            self.proven = db.proven()
            self._suspects = {id_: db.suspects(id_) for id_ in db.suspected()}
        self._unsaved: list[tuple[Change, str, float]] = []  # each with a name and a Unix time
        self._has_unsaved_drop = False
        self._saving = trio.Lock()

    def __getitem__(self, volunteer: str) -> status.VolunteerEntry:
        return self._entries.setdefault(volunteer, status.VolunteerEntry(volunteer))

    def record(self, change: Change, run: Run) -> None:
        entry, at = self[change.volunteer], time.time()
        if isinstance(change, events.Credit):
            entry.replies += change.is_whole
            entry.tokens += change.tokens
            entry.passed += change.is_checked
        elif isinstance(change, events.Trust):
            entry.doubted += change.is_doubt
        elif isinstance(change, events.Drop):
            log.warning("dropped the volunteer %s: %s", change.volunteer, change.reason)
            self._has_unsaved_drop = True
            if change.suspect_since is not None:  # which is on the loop's clock
                at -= trio.current_time() - change.suspect_since
        self._unsaved.append((change, run.name_of(change.volunteer), at))

    def entries(self, roster: Roster) -> list[status.VolunteerEntry]:
        entries = [self[id_] for id_ in dict.fromkeys([*self._entries, *roster.present])]
        for entry in entries:
            volunteer = roster.present.get(entry.peer_id)
            entry.fault = roster.dropped.get(entry.peer_id, "")
            entry.state = "dropped" if entry.fault else volunteer.state if volunteer else "away"
        return entries

    async def suspects(self) -> dict[str, list[str]]:
        """The ids of each dropped volunteer's replies that came after its last passed check."""
        while self._has_unsaved_drop and not self.trouble:
            await self._save()
        return self._suspects

    async def keep_saving(self, roster: Roster, handle: Callable[[events.Event], None]) -> NoReturn:
        table_at = 0.0
        try:
            while True:
                for volunteer in await self._save():
                    log.info("pardoned the volunteer %s", volunteer)
                    handle(events.Pardoned(volunteer))
                if (now := trio.current_time()) >= table_at:
                    table_at = now + len(self._entries) / _ROWS_PER_S
                    await status.save(self._home / status.VOLUNTEERS, self.entries(roster))
                await trio.sleep(_SAVE_S)
        finally:
            await self._save()
            await status.save(self._home / status.VOLUNTEERS, self.entries(roster))

    async def _save(self) -> set[str]:
        """What cannot be saved is tried again. Returns whom the `pardon` command has pardoned."""
        with trio.CancelScope(shield=True):
            async with self._saving:
                changes = self._unsaved[:]
                try:
                    await trio.to_thread.run_sync(self._write, changes)
                except (PulseError, OSError) as error:
                    self.trouble = f"the gateway cannot save its records: {describe(error)}"
                    return set()
                del self._unsaved[: len(changes)]
                self._has_unsaved_drop = any(isinstance(c[0], events.Drop) for c in self._unsaved)
                self.trouble = None
                pardoned = await trio.to_thread.run_sync(self._evidence.pardoned_elsewhere)
        return pardoned

    def _write(self, changes: list[tuple[Change, str, float]]) -> None:
        if not changes:
            return
        suspects = dict(self._suspects)
        with accounts.opened(self._home) as db:
            for change, name, at in changes:
                id_ = change.volunteer
                if isinstance(change, events.Credit):
                    db.add(change, name, at)
                elif isinstance(change, events.Trust):
                    db.trust(id_, is_proven=change.is_proven)
                elif isinstance(change, events.Drop):
                    self._evidence.keep(Case.of(change))
                    db.suspect(id_, None if change.suspect_since is None else at)
                    suspects[id_] = db.suspects(id_)
                else:
                    self._evidence.pardon(id_)
                    db.pardon(id_)
                    suspects.pop(id_, None)
        self._suspects = suspects
