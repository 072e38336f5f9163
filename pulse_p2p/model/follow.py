"""The loop that keeps a folder, a model or an engine at the version that it should serve.

That is the newest version that the home holds, or the pinned one. A version that the run has
disowned is taken out of service first, whether or not there is another to put in its place.

While the home is paused, a target whose memory we can free serves nothing.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol, TypeVar

from pulse_p2p.errors import PulseError, Unavailable, Withdrawn, describe
from pulse_p2p.protocols.records.signed import Manifest, parse
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.pause import Pause, current_pause

log = logging.getLogger(__name__)

T = TypeVar("T")

POLL_S = 0.02  # a poll is one SQLite pragma
_PROBE_S = 1.0  # how soon an engine's restart is noticed
_MAX_RETRY_S = 60.0
_FAILURES = (PulseError, OSError, MemoryError)
# The manifest that was last served, which a restart needs even if the home has pruned it.
_LAST_SERVED = state.Key[bytes | None]("last_served", bytes | None, None)


class Target(Protocol):
    def served(self) -> Manifest | None:
        """What is being served. Raises if the target cannot be reached.

        A target that outlives this process raises `Withdrawn` if an earlier process left it
        offering a version that the run may have disowned.
        """

    def switch(self, manifest: Manifest) -> None:
        """Serve this version. If that fails, go back to the last good one, and raise."""

    def withdraw(self, reason: str) -> None:
        """Stop serving now, and end the requests in flight. Serve nothing until the next switch."""


def due(home: Home, served: Manifest | None, pin: int | None = None) -> Manifest | None:
    """The version to move to, if any. It is an earlier one only if `served` is disowned."""
    if served and home.ledger.disowns(served):
        served = None
    if pin is not None:
        return None if served else home.held().get(pin)
    newest = home.newest_held()
    if served and not home.ledger.has_ended and (every := home.index.get(state.EVERY)):
        # The versions on the way to the next one are held too, if no span passes over them.
        stops = (m for m in home.ledger.ancestry(newest, every) if m.version % every == 0)
        newest = next(filter(home.holds, stops), served)
    return None if served and newest and newest.version <= served.version else newest


def check_leftover(home: Home, version: int, matches: Callable[[Manifest], bool]) -> None:
    """Raise unless a version that an earlier process left in service is known to be in the run."""
    ledger, last = home.ledger, home.index.get(_LAST_SERVED)
    if not ledger.epoch or not ledger.epoch.epoch:  # the run has never disowned anything
        return
    for known in (ledger.line.get(version), last and parse(last)):
        if isinstance(known, Manifest) and matches(known) and not ledger.disowns(known):
            return
    raise Withdrawn(version)


def failure(manifest: Manifest, error: BaseException) -> str:
    return f"cannot serve version {manifest.version}: {describe(error)}"


class Report:
    """Records what is served and what is wrong, for `status`, the metrics and the publisher."""

    def __init__(self, home: Home) -> None:
        self.served: Manifest | None = None
        self.error: str | None = None
        self._home, self._is_written = home, True

    def update(self, served: Manifest | None, error: str | None = None) -> None:
        if (served, error) != (self.served, self.error):
            self.served, self.error, self._is_written = served, error, False
        if not self._is_written:
            with suppress(PulseError):  # a full disk must not stop the serving; try again next time
                self._home.index.set(
                    state.SERVED(served.version if served else None),
                    state.SERVING_ERROR(error),
                    *([_LAST_SERVED(served.raw)] if served else []),
                )
                self._is_written = True


class Follower:
    """Drives one target. With `pin`, it stays on that version, even once the home prunes it.

    `release` stops the target and frees its memory until the next switch. It is given the reason
    to tell clients. A target without one is kept up to date during a pause.
    """

    def __init__(
        self,
        home: Home,
        target: Target,
        emit: Callable[..., None],
        *,
        pin: int | None = None,
        min_interval_s: float = 0.0,
        on_update: Callable[[Manifest], None] = lambda _: None,
        on_withdraw: Callable[[int], None] = lambda _: None,
        release: Callable[[str], None] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.report = Report(home)
        self._home, self._target, self._emit, self._clock = home, target, emit, clock
        self._pin, self._min_interval_s = pin, min_interval_s
        self._on_update, self._on_withdraw = on_update, on_withdraw
        self._release = release
        self._pause: Pause | None = None  # the one for which the target was released
        self._served: Manifest | None = None
        self._failed: Manifest | None = None  # the version that the target last refused
        self._error: str | None = None  # why it did, or why a hook failed
        self._withdrawn: str | None = None  # why nothing is served, after a withdrawal
        self._check_at = self._switch_at = self._retry_at = self._retry_s = 0.0

    def run(
        self, check: Callable[[], None], decode_ahead: Callable[[], bool] = lambda: False
    ) -> NoReturn:
        """Follow until `check` raises, or the pinned version turns out to be gone.

        Between versions, `decode_ahead` is called in place of sleeping for as long as it has work.
        """
        while True:
            check()
            if self._home.refresh() or self._clock() >= self._check_at:
                self.step()
            may_switch = self._pin is None and not self._pause and self._clock() >= self._switch_at
            if not (may_switch and decode_ahead()):
                time.sleep(POLL_S)

    def is_current(self) -> bool:
        return bool(self._pause) or due(self._home, self.report.served, self._pin) is None

    def step(self) -> None:
        """Look at the target and the home once, and withdraw or switch if that is due."""
        self._check_at = self._clock() + _PROBE_S
        try:
            self._obey_pause()
            self._check_target()
            if (wanted := due(self._home, self._served, self._pin)) and self._may_try(wanted):
                self._switch(wanted)
        except _FAILURES as error:
            self._retry_at = 0.0  # when the engine comes back, try it at once
            self._announce(None, describe(error))
        else:
            self._announce(self._served, self._error or self._why_pin_waits())

    def _obey_pause(self) -> None:
        if self._release and (pause := current_pause(self._home.index)) != self._pause:
            if pause:
                self._release(f"this server is {pause.text}")
                self._failed = self._error = None
            self._pause = pause

    def _check_target(self) -> None:
        """Learn what the target serves, and withdraw that if the run has disowned it."""
        self._home.refresh()
        if self._failed and self._home.ledger.disowns(self._failed):
            self._failed = self._error = None
        try:
            self._served = self._target.served()
            if self._served and self._home.ledger.disowns(self._served):
                raise Withdrawn(self._served.version)
        except Withdrawn as withdrawn:
            self._withdraw(withdrawn)

    def _withdraw(self, withdrawn: Withdrawn) -> None:
        """Tell the target every time, as an engine may have restarted. Announce it only once."""
        self._served = None
        try:
            self._target.withdraw(describe(withdrawn))
        finally:
            if not self._withdrawn:
                self._withdrawn = describe(withdrawn)
                self._announce(None, None)
                self._emit("withdrawn", version=withdrawn.version)
                self._run_hook(self._on_withdraw, withdrawn.version)

    def _may_try(self, wanted: Manifest) -> bool:
        if self._pause:
            return False
        if wanted == self._failed:
            return self._clock() >= self._retry_at
        return not self._served or self._clock() >= self._switch_at

    def _switch(self, wanted: Manifest) -> None:
        try:
            self._target.switch(wanted)
        except _FAILURES as error:
            self._retry_s = min(2 * self._retry_s, _MAX_RETRY_S) if wanted == self._failed else 1.0
            self._failed, self._retry_at = wanted, self._clock() + self._retry_s
            self._error = failure(wanted, error)
            self._obey_pause()  # a target may give up a long switch for a pause
        else:
            self._failed = self._error = self._withdrawn = None
            self._switch_at, self._check_at = self._clock() + self._min_interval_s, 0.0
        self._check_target()  # the run may have disowned either version during the switch
        if self._served == wanted and not self._failed:
            self._run_hook(self._on_update, wanted)
            self._check_target()

    def _run_hook(self, hook: Callable[[T], None], argument: T) -> None:
        try:
            hook(argument)
        except _FAILURES as error:
            self._error = describe(error)

    def _why_pin_waits(self) -> str | None:
        """Say why the pinned version is not served. Raises if the home has already pruned it."""
        if self._pin is None or self._served or self._pause:
            return None
        oldest = min(self._home.held(), default=0)
        if self._pin < oldest and not (self._withdrawn or self._home.damaged):
            raise Unavailable(
                f"cannot pin version {self._pin}: the oldest that is held here is {oldest}; "
                "a home keeps old versions only with --keep-all"
            )
        return f"waiting for the pinned version {self._pin}, which is not held yet"

    def _announce(self, served: Manifest | None, error: str | None) -> None:
        error = "; ".join(filter(None, (self._withdrawn, error))) or None
        was_served, last_error = self.report.served, self.report.error
        self.report.update(served, error)
        if error and error != last_error:
            log.warning("%s", error)
        if served and served != was_served:
            weights_id = served.weights_id.hex()
            self._emit("serving", version=served.version, step=served.step, weights_id=weights_id)
