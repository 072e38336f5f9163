"""Real nodes on loopback, all in the test's own trio loop."""

from dataclasses import replace
from functools import partial

import trio

from pulse_p2p.node.node import open_node
from pulse_p2p.node.settings import Settings
from pulse_p2p.observe.health import Observer
from tests.processes import LOOPBACK, PATIENCE_S

DEFAULTS = Settings(listen=(LOOPBACK,))


async def until(condition, patience_s=PATIENCE_S):
    with trio.fail_after(patience_s):
        while not (value := condition()):
            await trio.sleep(0.02)
    return value


async def publish(run, count=1, **options):
    return await trio.to_thread.run_sync(partial(run.publish, count, **options))


class Member:
    def __init__(self, path):
        self.path, self.held, self.node = path, [], None
        self._scope, self._stopped = trio.CancelScope(), trio.Event()

    async def live(self, settings, invite, task_status):
        with self._scope:
            async with open_node(self.path, settings, self._emit, invite) as self.node:
                task_status.started(self)
                await trio.sleep_forever()
        self._stopped.set()

    def _emit(self, event, **facts):
        if event == "held":
            self.held.append(facts["version"])

    @property
    def address(self):
        return self.node.addresses[0]

    @property
    def invite(self):
        return self.node.home.invite([self.address])

    @property
    def taken_bytes(self):
        return self.node.traffic.down.total_bytes

    @property
    def given_bytes(self):
        return self.node.traffic.up.total_bytes

    def summary(self):
        return Observer(self.path).summary()

    async def holds(self, version):
        await until(lambda: version in self.held)

    async def says(self, words):
        return await until(lambda: words in (said := self.summary().activity) and said)

    async def stop(self):
        self._scope.cancel()
        await self._stopped.wait()


async def start_member(nursery, root, name, invite=None, /, **settings):
    return await nursery.start(Member(root / name).live, replace(DEFAULTS, **settings), invite)
