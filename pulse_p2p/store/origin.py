"""A run's origin: the publisher's patch from it, and the base that a joiner makes with that."""

import logging
from pathlib import Path
from typing import NamedTuple

import msgspec

from pulse_p2p.codec.chain import Chain
from pulse_p2p.codec.diff import write_patch
from pulse_p2p.codec.patch import Patch
from pulse_p2p.common.disk import size_of
from pulse_p2p.errors import BadInput, Damaged, PulseError, describe
from pulse_p2p.protocols.records.origin import MAX_PATCH_SHARE, HubFiles, Origin
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.weights.cast import Matched
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.snapshot import Snapshot, hash_blocks
from pulse_p2p.weights.table import Table

log = logging.getLogger(__name__)


class Pin(msgspec.Struct, frozen=True):
    """The origin that a publisher's home remembers."""

    name: str  # as the user gave it, which may be a branch that has moved on
    files: HubFiles
    folder: str  # where those files are on this machine
    is_due: bool = False  # the next version is to be a base, so that joiners need not wait for one
    saves_nothing: bool = False


PIN = state.Key[Pin | bool]("origin_pin", Pin | bool, True)
"""Before there is a pin, True lets a publisher find an origin by itself, and False forbids that."""


class Offer(NamedTuple):
    """The fields of an `Origin`, but for its patch."""

    files: HubFiles
    size_bytes: int
    weights_id: bytes


def origin_is_due(home: Home) -> bool:
    return isinstance(pin := home.index.get(PIN), Pin) and pin.is_due


def write_origin_patch(
    home: Home, path: Path, base: Snapshot, table: Table, base_bytes: int
) -> Offer | None:
    """Write the patch from the home's origin to a new base, if that is of use.

    A failure is only a warning, since the base is whole without the patch.
    """
    if not isinstance(pin := home.index.get(PIN), Pin) or pin.saves_nothing:
        return None
    try:
        origin = Checkpoint(Path(pin.folder), only=pin.files.shards)
        weights_id = hash_blocks(origin, "hashing the origin").weights_id
        # A joiner gets the small files with the base's table, so this patch brings none.
        made = write_patch(path, Matched(origin, base.layout), Matched(base, base.layout))
        if made.new.weights_id != table.weights_id:
            raise Damaged("the weights changed while they were read")
    except (PulseError, OSError) as error:
        log.warning("this base has no patch from the origin %s: %s", pin.files, describe(error))
        home.index.set(PIN(msgspec.structs.replace(pin, is_due=False)))
        return None
    saves_nothing = size_of(path) >= MAX_PATCH_SHARE * base_bytes
    home.index.set(PIN(msgspec.structs.replace(pin, is_due=False, saves_nothing=saves_nothing)))
    if saves_nothing:
        log.warning("no longer offering the origin %s, as its patch saves nothing", pin.files)
        return None
    size_bytes = sum(size_of(origin.path / name) for name in pin.files.shards)
    return Offer(pin.files, size_bytes, weights_id)


def open_origin(folder: Path, origin: Origin) -> Snapshot:
    """The origin's files in `folder`, checked against its weights id."""
    checkpoint = Checkpoint(folder, only=origin.files.shards)
    if hash_blocks(checkpoint, "checking the origin").weights_id != origin.weights_id:
        raise BadInput(f"the weights in {folder} are not those that the run names")
    return checkpoint


def base_from(home: Home, origin: Origin, weights: Snapshot) -> Snapshot:
    """A base's weights, by its patch from the origin. The reader must check each block's hash."""
    patch = Patch(home.item_path(origin.patch.item))
    return Chain(Matched(weights, patch.layout), [patch])
