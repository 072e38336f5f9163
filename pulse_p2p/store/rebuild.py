"""Rebuild a held version from the nearest version at hand and the patches after it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pulse_p2p.codec.chain import Chain
from pulse_p2p.codec.patch import Patch
from pulse_p2p.errors import BadInput, Damaged, Unavailable
from pulse_p2p.protocols.policy.rebase import MAX_CHAIN
from pulse_p2p.protocols.policy.routes import Route, routes_to
from pulse_p2p.protocols.records.signed import Manifest, Span, Step
from pulse_p2p.store.base import Base
from pulse_p2p.store.home import Home
from pulse_p2p.store.verify import check_records, find_damage, find_repairs, known_damage
from pulse_p2p.weights import shard
from pulse_p2p.weights.export import export
from pulse_p2p.weights.files import files_id
from pulse_p2p.weights.parts import extra_tensors
from pulse_p2p.weights.snapshot import Snapshot, hash_blocks

T = TypeVar("T")


def lineage(home: Home, target: Manifest) -> tuple[Manifest, list[Step]]:
    """The nearest held base, and the fewest steps from it to the held version `target`."""
    routes = _stored_routes(home, target)
    return next((r.start, r.steps) for r in routes if r.start and home.has_base(r.start))


def steps_from(
    home: Home, weights_ids: set[bytes], target: Manifest, limit: int | None = None
) -> list[Step] | None:
    """The fewest stored steps, up to `limit`, that lead from any of these weights to `target`."""
    for route in _stored_routes(home, target):
        if limit is not None and route.cost > limit:
            break
        if (route.first.old_weights_id if route.first else target.weights_id) in weights_ids:
            return route.steps
    return None


def _stored_routes(home: Home, target: Manifest) -> Iterator[Route]:
    """Each step takes a pass over the model, so a span costs little more than one patch."""
    return routes_to(home, target, lambda step: 1 if home.has_patch(step) else None)


def open_patches(home: Home, steps: Sequence[Step]) -> list[Patch]:
    """Stored patches, checked against their records."""
    patches = []
    for step in steps:
        assert step.patch
        blob = home.blob(step.patch)
        if not blob.has(0):  # or a flipped bit in the header would look like a newer format
            raise Damaged(f"the patch of version {step.version} is damaged")
        patches.append(patch := Patch(blob.path))
        if (patch.old_id, patch.new_id) != (step.old_weights_id, step.weights_id):
            raise Damaged(f"the patch of version {step.version} does not match its manifest")
    return patches


def open_base(home: Home, manifest: Manifest) -> Base:
    return Base(home.item_path(manifest.blocks_item), home.base_info(manifest))


def open_version(home: Home, target: Manifest) -> Chain:
    """A held version. Its files are verified; its reader must check the weights id."""

    def open_chain() -> Chain:
        if home.require(target.version) != target:
            raise Unavailable(f"version {target.version} was revoked")
        base, steps = lineage(home, target)
        return Chain(open_base(home, base), open_patches(home, steps))

    chain = _despite_pruning(home, open_chain)
    if files_id(chain.files) != target.files_id:
        raise Damaged(f"the files of version {target.version} do not match its manifest")
    return chain


def check_rebuilt(manifest: Manifest, weights_id: bytes) -> None:
    if weights_id != manifest.weights_id:
        raise Damaged(f"version {manifest.version} does not rebuild to its signed id")


def _despite_pruning(home: Home, read: Callable[[], T]) -> T:
    """Call `read` again if it fails while items are being pruned.

    Readers take no lock. Pruning deletes an item's row before its file, so a reader that misses a
    file can tell from the index whether that is damage.
    """
    home.refresh()
    while True:
        deletions = home.deletions
        try:
            return read()
        except (Damaged, FileNotFoundError):
            home.refresh()
            if home.deletions == deletions:
                raise


@contextmanager
def diagnosed(home: Home, target: Manifest) -> Iterator[None]:
    """If reading `target` fails, find the damage, and mark it for a node to repair."""
    try:
        yield
    except (Damaged, FileNotFoundError):
        home.refresh()
        if not home.holds(target) and not known_damage(home):
            raise Unavailable(f"version {target.version} was pruned while it was read") from None
        if not home.holds(target):
            raise
        ledger, (base, steps) = home.ledger, lineage(home, target)
        if damage := find_damage(home, [base, *(ledger.line[step.version] for step in steps)]):
            raise Damaged(f"{damage[0]}; a running node repairs it from its peers") from None
        # A revoked key may have signed a false span between true versions. Patches will do instead.
        if old := [s for s in steps if isinstance(s, Span) and not ledger.is_current(s.epoch)]:
            home.index.remove([span.digest for span in old], ())
            home.refresh()
        raise


def read_version(
    home: Home,
    target: Manifest,
    at_hand: tuple[Snapshot, bytes] | None,
    read: Callable[[Chain], T],
) -> T:
    """Call `read` on a version, which it must check against the weights id.

    `at_hand` is an earlier snapshot with its weights id, and patching it is tried first. If that
    fails the check, or its patches are gone, `read` is called on the version built from the base.
    """
    if at_hand and (steps := steps_from(home, {at_hand[1]}, target, MAX_CHAIN)) is not None:
        with suppress(BadInput, FileNotFoundError):
            chain = Chain(at_hand[0], open_patches(home, steps))
            if files_id(chain.files) == target.files_id:
                return read(chain)
    with diagnosed(home, target):
        return read(open_version(home, target))


def checkout(
    home: Home,
    target: Manifest,
    out: Path,
    *,
    start: Snapshot | None = None,
    allow_code: bool = False,
) -> None:
    """Write a held version to `out`, from the base or from `start`, an earlier version."""
    with diagnosed(home, target):
        version = open_version(home, target)
        if start:
            table = hash_blocks(start)  # it may have been published without its extra parts
            ids = {table.weights_id, table.without(extra_tensors(start.files)).weights_id}
            if (steps := steps_from(home, ids, target)) is None:
                raise BadInput(f"no held patches lead from that folder to version {target.version}")
            version, files = Chain(start, open_patches(home, steps)), version.files
            version.files = files
        as_file = out.suffix == shard.SUFFIX
        export(version, target.weights_id, out, as_file=as_file, allow_code=allow_code)


def verify(home: Home) -> None:
    """Check every record and chunk, then rebuild the newest version. Raises `Damaged`."""

    def check() -> None:
        find_repairs(home)
        found = known_damage(home) + check_records(home)
        if found := found + find_damage(home, home.ledger.line.values()):
            more = f", and {len(found) - 1} more" if found[1:] else ""
            raise Damaged(f"{found[0]}{more}; a running node repairs that from its peers")
        if newest := home.newest_held():
            check_rebuilt(newest, hash_blocks(open_version(home, newest), "rebuilding").weights_id)

    _despite_pruning(home, check)
