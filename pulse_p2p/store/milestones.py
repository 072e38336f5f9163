"""Versions that the user has saved from pruning, and finding a version among those or the held.

A milestone is a base of its own in `milestones/VERSION-HASH/`, with its signed manifest. It needs
no other version, so pruning goes on as before. It appears whole and verified, or not at all.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pulse_p2p.common.disk import Handle, install, locked, make_folder, require_space, scratch
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import BadInput, Damaged, Unavailable, describe
from pulse_p2p.protocols.records.signed import Manifest, parse
from pulse_p2p.store import rebuild
from pulse_p2p.store.base import Base, BaseInfo
from pulse_p2p.store.home import Home
from pulse_p2p.store.items import PackFile
from pulse_p2p.weights import shard
from pulse_p2p.weights.export import export
from pulse_p2p.weights.files import files_id
from pulse_p2p.weights.snapshot import Snapshot, Tapped, hash_blocks

MILESTONES, STAGING = "milestones", ".milestone.partial"
_LOCK = "keep.lock"
_NAME = re.compile(r"(\d+)-[0-9a-f]{32}")


def keep(home: Home, version: int) -> Manifest:
    """Save a held version. Saving it again replaces the copy, which repairs any damage."""
    with locked(home.path / _LOCK), scratch(home.path / STAGING) as tmp:
        home.refresh()
        target = find(home, version)
        if not home.holds(target):
            return target
        require_space(tmp, target.base_bytes)
        (new := tmp / "new").mkdir()
        with opened(home, target) as source:
            pack = PackFile(new / "blocks", source.layout)
            table = hash_blocks(Tapped(source, pack.add), "saving the milestone")
            rebuild.check_rebuilt(target, table.weights_id)
        Handle(new / "info", write=True).write(0, BaseInfo(table, source.files).encode())
        Handle(new / "manifest", write=True).write(0, target.raw)
        make_folder(home.path / MILESTONES, 0o700)
        if (folder := _folder(home, target)).exists():
            folder.rename(tmp / "old")
        install(new, folder)
    return target


def remove(home: Home, version: int) -> None:
    with locked(home.path / _LOCK), scratch(home.path / STAGING) as tmp:
        if not (doomed := [path for path, number in folders(home.path) if number == version]):
            raise BadInput(f"version {version} is not a milestone; `pulse-p2p keep` lists them")
        for path in doomed:
            shutil.rmtree(path.rename(tmp / "old"))


def folders(path: Path) -> list[tuple[Path, int]]:
    """Each milestone's folder and version, oldest first, whether or not it can be read."""
    names = ((folder, _NAME.fullmatch(folder.name)) for folder in path.glob(f"{MILESTONES}/*"))
    return sorted(((folder, int(name[1])) for folder, name in names if name), key=lambda f: f[1])


def saved(home: Home) -> list[Manifest]:
    """The milestones whose manifest is intact, revoked ones included. `verify` names the rest."""
    return [manifest for path, _ in folders(home.path) if (manifest := _manifest_in(path))]


def usable(home: Home) -> dict[int, Manifest]:
    """The milestones that are still part of the run."""
    return {m.version: m for m in saved(home) if not home.ledger.disowns(m)}


def find(home: Home, version: int | None = None, step: int | None = None) -> Manifest:
    """A held version or a milestone: by its number, the newest with a step, or the newest held."""
    if version is not None and step is not None:
        raise BadInput("give either a VERSION or --step")
    at_hand = usable(home) | home.held()
    if step is not None:
        known = (at_hand | home.ledger.line).values()
        if (version := max((m.version for m in known if m.step == step), default=None)) is None:
            raise Unavailable(_no_such_step(step, list(at_hand.values())))
    if version in at_hand:
        return at_hand[version]
    for path, number in folders(home.path):
        if number == version and _manifest_in(path):
            raise Unavailable(f"the milestone at version {version} was revoked by `rotate-key`")
        if number == version:
            raise Damaged(_damage(version, "its manifest is unreadable"))
    return home.require(version)


@contextmanager
def opened(home: Home, target: Manifest) -> Iterator[Snapshot]:
    """Open a held version or a milestone. Its reader must check the weights id."""
    if home.holds(target) or not _folder(home, target).exists():
        with rebuild.diagnosed(home, target):
            yield rebuild.open_version(home, target)
    else:
        with _milestone(home, target) as base:
            yield base


def checkout(
    home: Home, target: Manifest, out: Path, *, start: Snapshot | None, allow_code: bool
) -> None:
    """Write a held version or a milestone to `out`. Only a held one has any use for `start`."""
    if home.holds(target):
        rebuild.checkout(home, target, out, start=start, allow_code=allow_code)
        return
    with opened(home, target) as version:
        as_file = out.suffix == shard.SUFFIX
        export(version, target.weights_id, out, as_file=as_file, allow_code=allow_code)


def verify(home: Home) -> None:
    """Raises `Damaged` unless every milestone has the weights and files that were signed."""
    for path, version in folders(home.path):
        if not (manifest := _manifest_in(path)):
            raise Damaged(_damage(version, "its manifest is unreadable"))
        with _milestone(home, manifest) as base:
            rebuild.check_rebuilt(manifest, hash_blocks(base, "verifying").weights_id)


@contextmanager
def _milestone(home: Home, manifest: Manifest) -> Iterator[Base]:
    folder = _folder(home, manifest)
    try:
        info = BaseInfo.decode((folder / "info").read_bytes())
        if files_id(info.files) != manifest.files_id:
            raise Damaged("its files do not match its manifest")
        yield Base(folder / "blocks", info)
    except Damaged as error:
        raise Damaged(_damage(manifest.version, describe(error))) from None


def _folder(home: Home, manifest: Manifest) -> Path:
    return home.path / MILESTONES / f"{manifest.version}-{manifest.digest.hex()[:32]}"


def _manifest_in(folder: Path) -> Manifest | None:
    """The manifest, if it has the hash in the folder's name. It was verified when saved."""
    try:
        raw = (folder / "manifest").read_bytes()
    except FileNotFoundError:
        return None
    record = parse(raw) if folder.name.endswith(digest_of(raw).hex()[:32]) else None
    return record if isinstance(record, Manifest) else None


def _damage(version: int, cause: str) -> str:
    return (
        f"the milestone at version {version} is damaged ({cause}); restore it from a backup, "
        f"or run `pulse-p2p keep {version}` again if the version is still held"
    )


def _no_such_step(step: int, at_hand: list[Manifest]) -> str:
    if not (steps := {m.step for m in at_hand if m.step is not None}):
        return "no version here has a step; `pulse-p2p log` lists the versions"
    nearest = min(steps, key=lambda other: (abs(other - step), other))
    return (
        f"no version here has step {step}, and the nearest is step {nearest}; "
        "`pulse-p2p keep VERSION` saves a version before it is pruned"
    )
