"""Keep a torch model of your own at a run's newest version, from ordinary blocking code."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import torch

from pulse_p2p.common.paths import expanded
from pulse_p2p.errors import BadInput, PulseError, Withdrawn, describe
from pulse_p2p.model.follow import POLL_S, Report, due, failure
from pulse_p2p.model.live import LiveModel, Move
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.store.invites import read_invite

log = logging.getLogger(__name__)


class Version(NamedTuple):
    version: int
    step: int | None
    weights_id: str


class Subscriber:
    """Wait for a version, prepare it while the model is in use, and commit it when it is not.

        with Subscriber(model, "~/run", join=invite) as subscriber:
            while subscriber.wait():
                subscriber.prepare()
                with lock:  # whatever keeps requests off the model
                    subscriber.commit()

    With `join` (an invite, or a file that holds one), a node runs on `home` in this process,
    listening on `listen`. Without it, the home is followed as some other node fills it.
    `origin=False` is that node's `--no-origin`, and `origin=True` its `--origin`.
    `host_copy` names a folder in which the one host copy is kept as a file, rather than in memory.
    With `strict=False`, tensors for which the model has no place are left out.
    Calls may come from any thread, but one at a time. `current` may be read at any time.

    If the run disowns the model's version, `current` is None until the next commit, and the model
    must not be used. `wait` or `prepare` also calls `on_withdraw` with that version, once.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        home: str | os.PathLike[str],
        *,
        join: str | None = None,
        listen: str | Sequence[str] | None = None,
        origin: bool | None = None,
        host_copy: str | os.PathLike[str] | None = None,
        strict: bool = True,
        on_withdraw: Callable[[Version], object] = lambda _: None,
    ) -> None:
        self._on_withdraw = on_withdraw
        self._served: Manifest | None = None
        self._prepared: Move | None = None
        self._background = ThreadPoolExecutor(1, "pulse-p2p subscriber")
        self._settled: Future[None] = self._background.submit(lambda: None)
        self._node, path = None, expanded(home)
        if join is not None:
            from pulse_p2p.node.background import BackgroundNode
            from pulse_p2p.node.settings import Settings

            addresses = (listen,) if isinstance(listen, str) else listen
            settings = Settings(
                listen=None if addresses is None else tuple(addresses), origin=origin
            )
            self._node = BackgroundNode(path, settings, read_invite(join))
        self._home = Home(path)
        folder = expanded(host_copy) if host_copy else None
        try:
            self._live = LiveModel(self._home, model, host_copy=folder, strict=strict)
        except BaseException:
            if self._node:
                self._node.close()
            raise
        self._report = Report(self._home)
        self._view, self._view_lock = Home(path), threading.Lock()  # for `current`, on any thread

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def current(self) -> Version | None:
        """The version that the model holds. None if it holds none, or the run has disowned it."""
        with self._view_lock:
            self._view.refresh()
            served = self._served
            return _version(served) if served and not self._view.ledger.disowns(served) else None

    def wait(self, version: int = 0, *, timeout_s: float | None = None) -> Version | None:
        """The newest version, once the model lacks it and it is `version` or later.

        Returns None if the timeout passes first, and `current` if that is already the `version`
        asked for, or later. Meanwhile it decodes what has arrived of the next patch, which leaves
        less for `prepare` to do.
        """
        give_up_at = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        self._refresh()
        while not (wanted := due(self._home, self._served)) or wanted.version < version:
            if version and self._served and self._served.version >= version:
                return _version(self._served)
            while not self._refresh():
                if self._node:
                    self._node.check()
                if (left_s := give_up_at - time.monotonic()) <= 0:
                    return None
                if not (self._settled.done() and self._live.decode_ahead()):
                    time.sleep(min(POLL_S, left_s))
        return _version(wanted)

    def prepare(self, version: int | None = None) -> Version:
        """Decode and verify a held version, the newest by default. The model may be in use."""
        self._settled.result()
        self._prepared = None
        self._refresh()
        newest = due(self._home, self._served) or self._served
        target = newest if newest and version is None else self._home.require(version)
        try:
            self._prepared = self._live.prepare(target)
        except PulseError as error:
            self._report.update(self._served, failure(target, error))
            raise
        return _version(target)

    def commit(self) -> Version:
        """Write the prepared version into the model, which must not be in use.

        If this raises, `current` says what the model holds: the version before, or None.
        """
        if not (move := self._prepared):
            raise BadInput("nothing is prepared; call prepare() before commit()")
        self._prepared, target = None, move.manifest
        try:
            self._home.refresh()
            if self._home.ledger.disowns(target):
                raise Withdrawn(target.version)
            self._live.commit(move)
        except BaseException as error:
            self._served = self._served if self._live.manifest else None
            self._report.update(self._served, failure(target, error))
            raise
        self._served = target
        self._settled = self._background.submit(self._settle, target)
        return _version(target)

    def audit(self, *, repair: bool = True) -> list[str]:
        """Compare every bit of the model with `current`, and name the tensors that were wrong."""
        self._settled.result()
        if not self._served:
            raise BadInput("there is nothing to audit until a version is committed")
        return self._live.audit(repair=repair)

    def close(self) -> None:
        """Stop the node, if this subscriber started one, and free the host copy."""
        self._background.shutdown()
        self._report.update(None)
        self._prepared = None
        self._live.close()
        if self._node:
            self._node.close()

    def _refresh(self) -> bool:
        """Catch up with the home, and give up the model's version if the run has disowned it."""
        has_news = self._home.refresh()
        if (served := self._served) and self._home.ledger.disowns(served):
            self._settled.result()
            self._served, reason = None, describe(Withdrawn(served.version))
            self._report.update(None, reason)
            log.warning("%s", reason)
            self._on_withdraw(_version(served))
        return has_news

    def _settle(self, served: Manifest) -> None:
        """Bring the host copy up to a commit. It runs on our thread, to keep the pause short."""
        self._live.settle()
        self._report.update(served)


def _version(manifest: Manifest) -> Version:
    return Version(manifest.version, manifest.step, manifest.weights_id.hex())
