"""A node on a thread of its own, for programs that know nothing of trio."""

import math
import threading
from concurrent.futures import Future
from pathlib import Path

import trio

from pulse_p2p.node.node import Emit, open_node
from pulse_p2p.node.settings import Settings
from pulse_p2p.protocols.invite import Invite


class BackgroundNode:
    """Listening by the time that the constructor returns. All else is seen through the home."""

    def __init__(
        self,
        home: Path,
        settings: Settings,
        invite: Invite | None = None,
        emit: Emit = lambda *_, **__: None,
    ) -> None:
        self._failure: BaseException | None = None
        started: Future[tuple[trio.lowlevel.TrioToken, trio.CancelScope]] = Future()

        async def run() -> None:
            async with open_node(home, settings, emit, invite):
                with trio.CancelScope() as scope:
                    started.set_result((trio.lowlevel.current_trio_token(), scope))
                    await trio.sleep(math.inf)

        def main() -> None:
            try:
                trio.run(run)
            except BaseException as error:  # handed to whoever owns this node
                self._failure = error
                if not started.done():
                    started.set_exception(error)

        self._thread = threading.Thread(target=main, name="pulse-p2p node", daemon=True)
        self._thread.start()
        self._token, self._scope = started.result()

    def check(self) -> None:
        """Raise whatever stopped the node, if something did."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        try:
            self._token.run_sync_soon(self._scope.cancel)
        except trio.RunFinishedError:
            return
        self._thread.join()
