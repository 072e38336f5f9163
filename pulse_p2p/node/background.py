"""A node on a thread of its own, for programs that know nothing of trio."""

from pathlib import Path

import trio

from pulse_p2p.node.node import Emit, open_node
from pulse_p2p.node.settings import Settings
from pulse_p2p.node.threads import TaskStatus, TrioThread
from pulse_p2p.protocols.records.invite import Invite


class BackgroundNode(TrioThread):
    """Listening by the time that the constructor returns. All else is seen through the home."""

    def __init__(
        self,
        home: Path,
        settings: Settings,
        invite: Invite | None = None,
        emit: Emit = lambda *_, **__: None,
    ) -> None:
        async def run(task_status: TaskStatus) -> None:
            async with open_node(home, settings, emit, invite):
                task_status.started()
                await trio.sleep_forever()

        super().__init__(run, "pulse-p2p node")
