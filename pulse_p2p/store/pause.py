"""A volunteer's wish to have the machine back for a while. It outlasts a restart."""

import time

import msgspec

from pulse_p2p.store import state
from pulse_p2p.store.index import Index


class Pause(msgspec.Struct, frozen=True):
    until: float | None = None  # Unix seconds; None until `resume`

    @property
    def text(self) -> str:
        if self.until is None:
            return "paused until `pulse-p2p resume`"
        end = time.localtime(self.until)
        is_today = end[:3] == time.localtime()[:3]
        return f"paused until {time.strftime('%H:%M' if is_today else '%Y-%m-%d %H:%M', end)}"


PAUSE = state.Key[Pause | None]("pause", Pause | None, None)


def current_pause(index: Index) -> Pause | None:
    pause = index.get(PAUSE)
    return None if pause and pause.until is not None and pause.until <= time.time() else pause
