"""A run that a test can publish to, version by version."""

from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import checkout
from pulse_p2p.weights.checkpoint import Checkpoint
from tests.checkpoints import contents, training, write_folder


class Run:
    def __init__(self, root, *, name="publisher", private=False, bootstrap=(), **model):
        self.root, self.path = root, root / name
        Home.create(self.path, list(bootstrap), private=private)
        self.folders = {}  # by version
        self._steps, self._count = training(**model), 0

    def next_checkpoint(self):
        self._count += 1
        return write_folder(self.root / f"{self.path.name}-step-{self._count}", next(self._steps))

    def publish(self, count=1, *, home=None, **options):
        for _ in range(count):
            folder = self.next_checkpoint()
            manifest = publish(Home(home or self.path), Checkpoint(folder), **options)
            self.folders[manifest.version] = folder
        return manifest

    def assert_exact(self, path, version=None):
        """The home at `path` checks out a version, by default our newest, byte for byte."""
        version = max(self.folders) if version is None else version
        home, self._count = Home(path), self._count + 1
        out = self.root / f"{self.path.name}-checkout-{self._count}"
        checkout(home, home.require(version), out)
        assert contents(out) == contents(self.folders[version])
