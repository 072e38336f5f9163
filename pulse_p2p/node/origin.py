"""Finds the run's origin in the Hugging Face cache, or downloads it, and checks it."""

import logging
import os
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import trio

from pulse_p2p.common.units import show_bytes
from pulse_p2p.errors import Unavailable
from pulse_p2p.net import hub
from pulse_p2p.node.threads import in_thread
from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.records.origin import Origin
from pulse_p2p.store.origin import open_origin
from pulse_p2p.weights.snapshot import Snapshot

log = logging.getLogger(__name__)

_DOWNLOADER = Path(hub.__file__).with_name("hub_download.py")
_PATIENCE_S, _MIN_BYTES_PER_S = 60.0, 250_000  # a slower Hub is no better than the swarm


async def find_origin(
    at_hand: dict[bytes, Snapshot], errand: events.OpenOrigin
) -> events.NotCached | None:
    """Put the origin in `at_hand`, under its weights id."""
    origin, files = errand.origin, errand.origin.files
    if not find_spec("huggingface_hub"):
        raise Unavailable("that needs `pip install 'pulse-p2p[hub]'`")
    if errand.download:
        folder = await _download(origin)
    else:
        folder = await in_thread(partial(hub.snapshot_folder, files.repository, files.commit))
        if not all((folder / name).exists() for name in files.shards):
            return events.NotCached(errand)
    at_hand[origin.weights_id] = await in_thread(partial(open_origin, folder, origin))
    return None


async def _download(origin: Origin) -> Path:
    files, size = origin.files, show_bytes(origin.size_bytes)
    log.info("downloading the run's origin %s (%s) from the Hugging Face Hub", files, size)
    arguments = files.repository, files.commit, str(origin.size_bytes), *files.shards
    with trio.move_on_after(_PATIENCE_S + origin.size_bytes / _MIN_BYTES_PER_S):
        done = await trio.run_process(
            [sys.executable, "-P", _DOWNLOADER, *arguments],
            capture_stdout=True,
            capture_stderr=True,
            check=False,
            start_new_session=True,  # Ctrl-C is for the node, which then ends the download
        )
        said = os.fsdecode(done.stdout).strip().rpartition("\n")[2]
        if done.returncode:
            raise Unavailable(said or f"its download ended with status {done.returncode}")
        return Path(said)
    raise Unavailable("the Hub is too slow")
