"""A follow loop that a test steps by hand, on a clock of its own."""

from pulse_p2p.model.follow import Follower
from pulse_p2p.owner.epochs import rotate_key
from pulse_p2p.owner.publish import publish
from pulse_p2p.store import state
from pulse_p2p.store.home import OWNER_KEY, Home
from pulse_p2p.weights.checkpoint import Checkpoint


class Stepped:
    def __init__(self, home, target, **options):
        self.home, self.target, self.now, self.announced = home, target, 0.0, []
        self.withdrawn = []
        self._follower = Follower(home, target, self._emit, clock=lambda: self.now, **options)

    def _emit(self, event, version, **_):
        {"serving": self.announced, "withdrawn": self.withdrawn}[event].append(version)

    def step(self, after_s=0.0):
        """The version that `status` then shows as served."""
        self.now += after_s
        self._follower.step()
        return self.home.index.get(state.SERVED)

    @property
    def error(self):
        return self.home.index.get(state.SERVING_ERROR)


def publish_folder(home, folder, include=(), **options):
    return publish(Home(home), Checkpoint(folder, include), **options)


def revoke_after(home, version):
    rotate_key(Home(home), home / OWNER_KEY, str(version))
