"""What `status --json` prints, read from the store and from the running node's report."""

import time
from pathlib import Path
from typing import Literal

import msgspec

from pulse_p2p.node import status
from pulse_p2p.protocols.policy.pace import RECENT_VERSIONS, needed_bytes_per_s
from pulse_p2p.protocols.records.signed import Epoch, Manifest
from pulse_p2p.store import state, work
from pulse_p2p.store.home import Home, open_index
from pulse_p2p.store.index import Index
from pulse_p2p.store.pause import Pause, current_pause

MONTH_S = 30 * 86400

TroubleKind = Literal[
    "fork",
    "stopped",
    "stale",
    "paused",
    "disk_full",
    "ignored",
    "cut_off",
    "frozen_mirror",
    "behind",
    "damage",
    "serving",
    "unreadable",
]


class Trouble(msgspec.Struct):
    kind: TroubleKind
    detail: str  # whole sentences, with the remedy if there is one


class Limits(msgspec.Struct):
    """What the home remembers of its volunteer's wishes."""

    max_up_bytes_per_s: float | None
    max_down_bytes_per_s: float | None
    monthly_bytes: int | None
    upload: bool
    report: bool
    max_memory_bytes: int | None = None
    yields: bool = True


class Summary(msgspec.Struct, kw_only=True):
    """What `status --json` prints. A bootstrap node without a run leaves the run's part empty."""

    run: str | None = None
    activity: str = ""
    troubles: list[Trouble] = []
    running: bool  # a node runs here, and its report is current
    publishes: bool = False  # this home has the run's publishing key
    epoch: int | None = None
    ended: bool = False  # the owner has ended the run
    newest: int | None = None
    held: int | None = None
    served: int | None = None
    lag: int | None = None  # versions between the newest and the one held
    weights_id: str | None = None  # of the version held
    peers: int
    fleet: dict[str, int] = {}  # on the publisher, how many nodes are in each state
    eta_s: float | None = None
    disk_bytes: int = 0
    max_disk_bytes: int | None
    limits: Limits
    needed_bytes_per_s: float | None = None  # to keep up, at the pace of recent versions
    forecast_month_bytes: int | None = None  # both ways together, over 30 days
    forked_at: int | None = None
    serving_error: str | None = None
    pause: Pause | None = None  # while `pulse-p2p pause` holds
    contributed: work.Contribution = msgspec.field(default_factory=work.Contribution)
    sections: dict[str, status.Section]
    node: status.Live | None

    @property
    def is_complete(self) -> bool:
        """The run has ended, and its last version is here."""
        return self.ended and self.held == self.newest

    @property
    def is_new(self) -> bool:
        """This home has started a run, and has yet to publish."""
        return self.publishes and self.newest is None and not self.ended

    @property
    def down_bytes_per_s(self) -> float:
        """The rate to plan with. A burst above the cap is paid back later, so it doesn't count."""
        rate = self.node.down_bytes_per_s if self.node else 0.0
        return min(rate, self.limits.max_down_bytes_per_s or rate)


def gather(path: Path, home: Home | None) -> Summary:
    """The facts alone, without the activity or the troubles."""
    index = home.index if home else open_index(path)
    live = status.read(path / status.LIVE, status.Live)
    summary = Summary(
        running=live is not None,
        peers=len(live.neighbours) if live else 0,
        max_disk_bytes=index.get(state.MAX_DISK),
        limits=_limits(index, live),
        sections=status.sections(path),
        node=live,
    )
    if home:
        _add_run(summary, home)
    return summary


def _limits(index: Index, live: status.Live | None) -> Limits:
    """Those that a running node reports, and otherwise those that the home remembers."""
    return Limits(
        max_up_bytes_per_s=index.get(state.MAX_UP),
        max_down_bytes_per_s=live.max_down_bytes_per_s if live else index.get(state.MAX_DOWN),
        monthly_bytes=live.monthly_budget_bytes if live else index.get(state.MONTHLY_DATA),
        upload=live.uploads if live else index.get(state.UPLOAD),
        yields=index.get(state.YIELDS),
        report=index.get(state.REPORT),
        max_memory_bytes=index.get(state.MAX_MEMORY),
    )


def _contribution(home: Home, section: status.Section | None) -> work.Contribution:
    """A working volunteer's own figures are newer than those that it has stored."""
    stored = home.index.get(work.CONTRIBUTED)
    now = {figure.name: int(figure.value) for figure in section.figures} if section else {}
    return work.Contribution(
        now.get("replies_total", stored.replies), now.get("tokens_total", stored.tokens)
    )


def _add_run(summary: Summary, home: Home) -> None:
    home.refresh()
    live, ledger = summary.node, home.ledger
    heard = [ledger.head.version if ledger.head else None, live.heartbeat_version if live else None]
    heard += [ledger.epoch.last_version] if ledger.epoch and ledger.has_ended else []
    summary.run = home.run.hex()
    summary.publishes = home.publishing_key() is not None
    summary.epoch = ledger.epoch.epoch if ledger.epoch else None
    summary.ended = ledger.has_ended
    summary.newest = max((version for version in heard if version is not None), default=None)
    summary.served = home.index.get(state.SERVED) if live else None
    summary.serving_error = home.index.get(state.SERVING_ERROR)
    summary.pause = current_pause(home.index)
    summary.disk_bytes = home.disk_bytes()
    summary.contributed = _contribution(home, summary.sections.get("work"))
    if (held := home.newest_held()) and summary.newest is not None:
        summary.held, summary.lag = held.version, summary.newest - held.version
        summary.weights_id = held.weights_id.hex()
    match ledger.fork:
        case (Manifest(version=version), _) | (Epoch(first_version=version), _):
            summary.forked_at = version

    recent = ledger.ancestry(ledger.head, RECENT_VERSIONS)[::-1]
    summary.needed_bytes_per_s = needed = needed_bytes_per_s(recent)
    if needed is not None:  # on average a node gives as much as it takes
        summary.forecast_month_bytes = round((1 + summary.limits.upload) * needed * MONTH_S)
    # While versions keep coming, they take their share of the link.
    is_growing = needed and not summary.ended and _is_training(recent)
    spare = summary.down_bytes_per_s - (needed if is_growing and needed else 0)
    if live and live.missing_bytes and spare > 0 and not live.obstacle:
        summary.eta_s = live.missing_bytes / spare


def _is_training(recent: list[Manifest]) -> bool:
    """Whether the newest version is younger than three of the run's usual steps."""
    step_ms = (recent[-1].time_ms - recent[0].time_ms) / (len(recent) - 1)
    return 1000 * time.time() - recent[-1].time_ms < 3 * step_ms
