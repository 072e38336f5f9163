"""A volunteer with a real model, in this process, which follows the run and records its jobs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from threading import Event

from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.model.follow import Follower
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.rollouts.volunteer import Volunteer
from pulse_p2p.store.home import Home


class Recording(ServedModel):
    def __init__(self, home):
        super().__init__(home, max_batch=1)
        self.jobs = []

    async def run(self, job, send):
        self.jobs.append(job)
        await super().run(job, send)


@contextmanager
def volunteer(path, invite, kind=Recording):
    def check():
        if is_over.is_set():
            raise StopIteration

    def follow():
        with suppress(StopIteration):
            Follower(Home(path), models[-1], lambda *_, **__: None).run(check)

    models, is_over = [None], Event()
    settings = Settings(listen=(), role=Volunteer(lambda: models[-1]))
    with closing(BackgroundNode(path, settings, Invite.decode(invite))):
        models.append(kind(Home(path)))
        with closing(models[-1]), ThreadPoolExecutor(1) as pool:
            following = pool.submit(follow)
            try:
                yield models[-1]
            finally:
                is_over.set()
            following.result()
