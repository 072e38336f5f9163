"""What each volunteer has done for this gateway, for the dashboard. Nothing is decided by it."""

import time
from pathlib import Path

from pulse_p2p.node import status
from pulse_p2p.rollouts.core.roster import MAX_REMEMBERED, Roster, Volunteer

_WRITE_S = 1.0
_ROWS_PER_S = 500  # so that rewriting the table takes well under 1% of a core


class Tally:
    def __init__(self, home: Path) -> None:
        self._path, self._write_at = home / status.VOLUNTEERS, 0.0
        self._workers = {worker.peer_id: worker for worker in status.volunteers(home)}

    def __getitem__(self, peer_id: str) -> status.VolunteerEntry:
        """Past the limit, the volunteer that was looked up longest ago is forgotten."""
        self._workers[peer_id] = self._workers.pop(peer_id, status.VolunteerEntry(peer_id))
        if len(self._workers) > MAX_REMEMBERED:
            del self._workers[next(iter(self._workers))]
        return self._workers[peer_id]

    def count(self, peer_id: str, tokens: int, *, is_whole: bool, is_checked: bool) -> None:
        """Count tokens that were passed on to a client."""
        worker = self[peer_id]
        worker.replies += is_whole
        worker.tokens += tokens
        worker.passed += is_checked

    def write_if_due(self, roster: Roster) -> None:
        if time.monotonic() >= self._write_at:
            self.write(roster)

    def write(self, roster: Roster) -> None:
        self._write_at = time.monotonic() + max(_WRITE_S, len(self._workers) / _ROWS_PER_S)
        for worker in self._workers.values():
            worker.state = "away"
            if worker.peer_id not in roster.dropped:  # it may have been pardoned
                worker.fault = ""
        for peer_id, volunteer in roster.present.items():
            self[peer_id].state = _state(volunteer)
        for peer_id, reason in roster.dropped.items():
            if known := self._workers.get(peer_id):
                known.state, known.fault = "dropped", known.fault or reason
        status.write(self._path, list(self._workers.values()))


def _state(volunteer: Volunteer) -> str:
    if not volunteer.slots or volunteer.version is None:
        return "not ready"
    return "proven" if volunteer.is_proven else "on probation"
