"""A home's whole status: its facts, its troubles, and one sentence on what the node is doing."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from pulse_p2p.errors import PulseError, printable
from pulse_p2p.node import status
from pulse_p2p.observe import activity
from pulse_p2p.observe.facts import Summary, gather
from pulse_p2p.observe.troubles import find_troubles
from pulse_p2p.store.home import Home

log = logging.getLogger(__name__)

_NARRATE_S = 5.0


class Observer:
    """Looks at one home again and again. A running bootstrap node's home need hold no run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.home: Home | None = None

    def summary(self) -> Summary:
        path = self.path
        if not self.home and (Home.has_run(path) or not status.is_running(path)):
            self.home = Home(path)  # refuses a folder that has neither a run nor a node
        return _explain(path, self.home)


def summarise(home: Home) -> Summary:
    return _explain(home.path, home)


def narrate(path: Path) -> None:
    """Log what the node is doing whenever it is not simply up to date. Never returns."""
    observer, said = Observer(path), ""
    while True:
        time.sleep(_NARRATE_S)
        with suppress(PulseError, OSError):
            summary = observer.summary()
            is_idle = summary.lag == 0 and summary.peers and not summary.troubles
            is_idle = is_idle and not summary.ended
            if summary.activity != said and not is_idle:
                log.info("%s", printable(said := summary.activity))


def _explain(path: Path, home: Home | None) -> Summary:
    summary = gather(path, home)
    summary.troubles = list(find_troubles(summary, path, home))
    if summary.troubles:
        summary.activity = summary.troubles[0].detail
        if summary.ended:
            summary.activity += f" {activity.ended(summary)}"
    elif summary.node:
        summary.activity = activity.describe(summary, summary.node)
    return summary
