"""Pin a run's origin in its home, as the user names it or as we can tell by ourselves.

The pin outlasts the process, and `owner.publish` needs no network to act on it.
"""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pulse_p2p.errors import BadInput, PulseError, describe
from pulse_p2p.net import hub
from pulse_p2p.owner.signing import check_may_sign
from pulse_p2p.protocols.records.origin import HubFiles
from pulse_p2p.store.home import Home
from pulse_p2p.store.origin import PIN, Pin
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.files import is_shard

log = logging.getLogger(__name__)


def name_origin(home: Home, name: str | Literal[False]) -> None:
    """Pin `owner/name[@revision]`, or forbid any origin. The same name again changes nothing."""
    if name is False or name.lower() == "none":
        home.index.set(PIN(False))
        return
    check_may_sign(home)
    old = pin if isinstance(pin := home.index.get(PIN), Pin) else None
    if not old or name not in (old.name, old.files.repository):
        files, folder = _files(hub.download(name))
        home.index.set(PIN(Pin(name, files, folder, is_due=not old or old.files != files)))
    elif _is_lost(old):
        try:
            folder = _files(hub.download(f"{old.files.repository}@{old.files.commit}"))[1]
            home.index.set(PIN(Pin(old.name, old.files, folder)))
        except PulseError as error:  # the run must go on
            log.warning("the origin's files are gone from %s: %s", old.folder, describe(error))


def suggest_origin(home: Home, name: str, revision: str | None = None) -> None:
    """Pin the model that was loaded as `name`, unless the home has a pin, or forbids one.

    Only the Hugging Face cache is looked in. A model that is not there gives no origin.
    """
    pin = home.index.get(PIN)
    if pin is False or (isinstance(pin, Pin) and not _is_lost(pin)):
        return
    for snapshot in hub.cached_snapshots(name, revision):
        with suppress(PulseError, OSError):  # the cache may have only its config
            home.index.set(PIN(Pin(name, *_files(snapshot))))
            return


def _files(folder: Path) -> tuple[HubFiles, str]:
    shards = tuple(filter(is_shard, Checkpoint(folder).files))
    repository = folder.parent.parent.name.removeprefix("models--").replace("--", "/")
    if not (files := HubFiles(repository, folder.name, shards)).is_plain:
        raise BadInput(f"{repository} cannot be an origin: its shards have odd or too many names")
    return files, str(folder.absolute())


def _is_lost(pin: Pin) -> bool:
    """Whether the cache was cleared or moved while the origin is still of use."""
    paths = (Path(pin.folder, name) for name in pin.files.shards)
    return not pin.saves_nothing and not all(map(Path.exists, paths))
