"""Commands on a home's store, which work whether or not a node is running on it."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.cli.checkpoints import open_checkpoint
from pulse_p2p.cli.options import (
    DEFAULT_HOME,
    AllowCodeOption,
    HomeOption,
    JsonOption,
    OutputOption,
    option,
    parse_option,
)
from pulse_p2p.cli.output import note, print_json, print_table, showing_progress
from pulse_p2p.common.units import parse_bytes, show_bytes
from pulse_p2p.errors import BadInput
from pulse_p2p.store import state

if TYPE_CHECKING:
    from pulse_p2p.protocols.records.signed import Manifest

MaxDiskOption = Annotated[
    str | None, option("SIZE", "Keep less history above this size, or 'none'. Remembered.")
]
KeepAllOption = Annotated[
    bool | None, typer.Option("--keep-all/--no-keep-all", help="Archive every version. Remembered.")
]
OwnerKeyOption = Annotated[Path | None, typer.Option(help="If it is not in the home.")]


def init(
    home: HomeOption = DEFAULT_HOME,
    bootstrap: Annotated[
        list[str] | None, option("MULTIADDR", "A bootstrap node, for invites.")
    ] = None,
    mirror: Annotated[list[str] | None, option("URL", "Where a mirror will be served.")] = None,
    private: Annotated[
        bool, typer.Option("--private", help="Admit only those who have an invite.")
    ] = False,
    max_disk: MaxDiskOption = None,
    keep_all: KeepAllOption = None,
) -> None:
    """Start a run, and print its id."""
    from pulse_p2p.protocols.records.addresses import parse_address
    from pulse_p2p.protocols.records.invite import MAX_ADDRESSES
    from pulse_p2p.store.home import OWNER_KEY, Home

    addresses = [str(parse_address(address, need_peer=True)) for address in bootstrap or ()]
    if len(addresses) > MAX_ADDRESSES // 2:
        raise BadInput(f"a run may name {MAX_ADDRESSES // 2} bootstrap addresses")
    retention = retention_settings(max_disk, keep_all)
    store = Home.create(home, addresses, private=private, mirrors=mirror or ())
    store.index.set(*retention)
    print(store.run.hex())
    note(f"Back up {home / OWNER_KEY}. Only `rotate-key`, `mirrors` and `end` need it.")
    if mirror:
        note_joinable()


def log(home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """List the versions that this home knows, oldest first."""
    from pulse_p2p.store import milestones
    from pulse_p2p.store.home import Home

    store = Home(home)
    kept = milestones.usable(store)
    held = kept | store.held()
    line = sorted((kept | store.ledger.line).values(), key=lambda m: m.version)
    if json:
        print_json(
            [manifest_facts(m, held=m.version in held) | {"kept": m.version in kept} for m in line]
        )
        return
    rows = [
        (
            m.version,
            m.step,
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(m.time_ms // 1000)),
            m.weights_id.hex()[:12],
            m.digest.hex()[:12],
            show_bytes(m.patch.size_bytes) if m.patch else None,
            show_bytes(m.base_bytes) if m.is_base else None,
            "kept" if m.version in kept else "yes" if m.version in held else "no",
            "" if m.restores is None else f"rollback to {m.restores}",
        )
        for m in line
    ]
    print_table(
        [("version", "step", "time", "weights", "manifest", "patch", "base", "held", ""), *rows]
    )


def checkout(
    output: OutputOption,
    version: Annotated[int | None, typer.Argument(help="The newest held, by default.")] = None,
    home: HomeOption = DEFAULT_HOME,
    step: Annotated[int | None, option("N", "The newest version with this step.", min=0)] = None,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="CHECKPOINT", help="An earlier version to start from."),
    ] = None,
    allow_code: AllowCodeOption = False,
) -> None:
    """Write a version's files, byte for byte as they were published."""
    from pulse_p2p.store import milestones
    from pulse_p2p.store.home import Home

    store = Home(home)
    target = milestones.find(store, version, step)
    earlier = None if start is None else open_checkpoint(start)
    with showing_progress():
        milestones.checkout(store, target, output, start=earlier, allow_code=allow_code)
    print(f"version {target.version}  {target.weights_id.hex()}")


def verify(home: HomeOption = DEFAULT_HOME) -> None:
    """Check every signature and chunk. Also rebuilds the newest version, as a test."""
    from pulse_p2p.store import milestones, rebuild
    from pulse_p2p.store.home import Home

    store = Home(home)
    with showing_progress():
        rebuild.verify(store)
        milestones.verify(store)
    print(f"ok: {len(store.held())} versions held, of {len(store.ledger.line)} known")


def gc(
    home: HomeOption = DEFAULT_HOME, max_disk: MaxDiskOption = None, keep_all: KeepAllOption = None
) -> None:
    """Delete old versions now. Nodes and publishers also do so after each base."""
    from pulse_p2p.store.home import Home
    from pulse_p2p.store.retention import prune

    store = Home(home)
    store.index.set(*retention_settings(max_disk, keep_all))
    print(f"freed {show_bytes(prune(store))}; {show_bytes(store.disk_bytes())} kept")


def rotate_key(
    home: HomeOption = DEFAULT_HOME,
    owner_key: OwnerKeyOption = None,
    after: Annotated[
        str | None, option("VERSION|HASH|none", "The last manifest to keep; the head by default.")
    ] = None,
) -> None:
    """Replace the publishing key. This starts a new epoch, and revokes the old key."""
    from pulse_p2p.owner import epochs
    from pulse_p2p.store.home import Home

    store = Home(home)
    had_ended = store.ledger.has_ended
    epoch = epochs.rotate_key(store, owner_key, after)
    if had_ended:
        note("The run had ended, and is now open again.")
    print(f"epoch {epoch.epoch} starts at version {epoch.first_version}")


def note_joinable() -> None:
    note("Whoever can read this mirror can also join the run, as with an invite.")


def retention_settings(max_disk: str | None, keep_all: bool | None) -> list[state.Change]:
    """The settings of a home that these flags change."""
    settings = [] if keep_all is None else [state.KEEP_ALL(keep_all)]
    if max_disk is not None:
        settings.append(state.MAX_DISK(parse_option("max-disk", max_disk, parse_bytes)))
    return settings


def manifest_line(manifest: "Manifest") -> str:
    kind = "patch" if manifest.patch else "base"
    size = show_bytes(manifest.patch.size_bytes if manifest.patch else manifest.base_bytes)
    return f"version {manifest.version}  {manifest.weights_id.hex()}  {kind} {size}"


def manifest_facts(manifest: "Manifest", *, held: bool) -> dict[str, object]:
    origin = manifest.origin
    return {
        "version": manifest.version,
        "step": manifest.step,
        "epoch": manifest.epoch,
        "time": manifest.time_ms / 1000,
        "weights_id": manifest.weights_id.hex(),
        "manifest": manifest.digest.hex(),
        "model_bytes": manifest.model_bytes,
        "patch_bytes": manifest.patch.size_bytes if manifest.patch else None,
        "base": manifest.is_base,
        "restores": manifest.restores,
        "origin": str(origin.files) if origin else None,
        "origin_patch_bytes": origin.patch.size_bytes if origin else None,
        "held": held,
    }
