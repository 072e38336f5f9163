"""The inspect command."""

from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.cli.checkpoints import open_checkpoint
from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption, JsonOption, option
from pulse_p2p.cli.output import note, print_json, print_table, showing_progress
from pulse_p2p.common.paths import expanded
from pulse_p2p.common.units import show_bytes
from pulse_p2p.errors import BadInput, printable

if TYPE_CHECKING:
    from pulse_p2p.codec.explain import Explanation, TensorCost

_MOST_ROWS = 20


def inspect(
    target: Annotated[
        str | None, typer.Argument(metavar="[PATCH|VERSION]", help="The newest held, by default.")
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    old: Annotated[
        str | None, option("CHECKPOINT", "What PATCH applies to, for full counts.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="List every tensor.")] = False,
    json: JsonOption = False,
) -> None:
    """Show what a patch or a version changes, and at what cost."""
    from pulse_p2p.codec.explain import explain
    from pulse_p2p.codec.patch import Patch
    from pulse_p2p.store.explain import explain_version
    from pulse_p2p.store.home import Home

    with showing_progress():
        if target is None or (target.isascii() and target.isdigit() and len(target) < 20):
            if old:
                raise BadInput("--old goes with a patch file, not with a version")
            store = Home(home)
            found = explain_version(store, store.require(int(target) if target else None))
        elif (path := expanded(target)).is_file():
            found = explain(Patch(path), None if old is None else open_checkpoint(old))
        else:
            raise BadInput(f"{target} is neither a patch file nor a version number")
    if json:
        print_json(found)
        return
    _print_summary(found)
    _print_tensors(found.tensors, every)
    if found.changed is None:
        note("A count shown as - needs the old weights: pass a patch file with --old CHECKPOINT.")


def _print_summary(found: "Explanation") -> None:
    size_bytes, old_id = found.size_bytes, found.old_weights_id
    touched = sum(tensor.cost_bytes > 0 for tensor in found.tensors)
    rest_bytes = size_bytes - sum(tensor.cost_bytes for tensor in found.tensors)
    counted = "" if found.changed is None else f"{found.changed:,} values ({_share(found)}) in "
    rows = [
        ("version", found.version),
        ("step", found.step),
        ("old", old_id),
        ("new", found.weights_id),
        ("changed", f"{counted}{touched:,} of {len(found.tensors):,} tensors"),
        (
            "patch" if old_id else "base",
            f"{show_bytes(size_bytes)} for {show_bytes(found.model_bytes)} of weights; "
            f"{show_bytes(rest_bytes)} of that is {'the footer and files' if old_id else 'slots'}",
        ),
        ("new files", f"{show_bytes(found.files_bytes)} unpacked" if found.files_bytes else None),
        ("removed", ", ".join(found.removed or ()) or None),
    ]
    for label, text in rows:
        if text is not None:
            print(printable(f"{label:<11}{text}"))


def _print_tensors(tensors: list["TensorCost"], every: bool) -> None:
    ranked = sorted((t for t in tensors if every or t.cost_bytes), key=lambda t: -t.cost_bytes)
    rows = [
        (
            tensor.name,
            tensor.dtype,
            "x".join(map(str, tensor.shape)) or "scalar",
            None if tensor.changed is None else f"{tensor.changed:,}",
            _share(tensor),
            show_bytes(tensor.cost_bytes),
            f"{8 * tensor.cost_bytes / tensor.changed:.1f}" if tensor.changed else None,
            ",".join(mode for mode, _ in tensor.modes.most_common()),
        )
        for tensor in (ranked if every else ranked[:_MOST_ROWS])
    ]
    if rows:
        print()
        header = "tensor", "dtype", "shape", "changed", "share", "cost", "bits/change", "modes"
        print_table([header, *rows])
    if rest := ranked[len(rows) :]:
        cost = show_bytes(sum(tensor.cost_bytes for tensor in rest))
        print(f"and {len(rest):,} more, which cost {cost}; --all lists them")


def _share(counted: "Explanation | TensorCost") -> str | None:
    return None if counted.changed is None else f"{counted.changed / (counted.values or 1):.2%}"
