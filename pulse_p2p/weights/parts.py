"""Which shard holds each tensor of a version, and under what name.

Most versions are one model. Some have further *parts* beside the main weights: a value head in a
file of its own, or the subfolders of a diffusers pipeline. Two parts may use the same tensor name,
and the layout then tells them apart by a prefix. protocols/weights.md has the rules.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Container

import msgspec

from pulse_p2p.errors import BadInput
from pulse_p2p.weights import shard
from pulse_p2p.weights.files import (
    CONFIG,
    SHARD_MAP_SUFFIX,
    Files,
    is_shard,
    json_object,
    mapped_shards,
)
from pulse_p2p.weights.table import MAX_NAME_CHARS, MAX_TENSORS, Tensor

SINGLE, ADAPTER = f"model{shard.SUFFIX}", f"adapter_model{shard.SUFFIX}"
_DIFFUSERS = f"diffusion_pytorch_model{shard.SUFFIX}"
_ENDING = re.compile(r"(-\d{5}-of-\d{5,6})?\.safetensors\Z")


def part_of(path: str) -> str:
    """A shard's path without its number and suffix, such as `unet/diffusion_pytorch_model`."""
    return _ENDING.sub("", path)


def preferred_weights(names: Collection[str], config: Callable[[], bytes]) -> str | None:
    """Of the files in one folder, the shard or shard map that a loader would open."""
    named = json_object(config(), CONFIG).get("transformers_weights") if CONFIG in names else None
    maps = [name for name in names if name.endswith(SHARD_MAP_SUFFIX)]
    order = [str(named), SINGLE, f"{SINGLE}.index.json", ADAPTER]
    order += [*(maps if len(maps) == 1 else ()), _DIFFUSERS, f"{_DIFFUSERS}.index.json"]
    return next((n for n in order if n in maps or (n in names and is_shard(n))), None)


def extra_shards(files: Files) -> set[str]:
    """The shards that are not the main weights."""
    shards, top = set(filter(is_shard, files)), [path for path in files if "/" not in path]
    has_choice = len({part_of(path) for path in top if is_shard(path)}) > 1
    if not has_choice or not (main := preferred_weights(top, lambda: files[CONFIG])):
        return shards.difference(top)
    return shards.difference([main] if is_shard(main) else mapped_shards(files[main], main))


def extra_tensors(files: Files) -> frozenset[Tensor]:
    """The tensors that are not in the main weights, and that a model or an engine may leave out."""
    if not (extra := extra_shards(files)):
        return frozenset()
    return frozenset(tensor for tensor, (path, _) in place_tensors(files).items() if path in extra)


def place_tensors(files: Files) -> dict[Tensor, tuple[str, int]]:
    """The shard and offset of each tensor, under the name that it has in the layout."""
    headers = _headers(files)
    prefixed = _prefixed_shards(files, headers)
    places: dict[Tensor, tuple[str, int]] = {}
    owners: dict[str, str] = {}
    for path, offsets in headers.items():
        for tensor, offset in offsets.items():
            if path in prefixed:
                tensor = msgspec.structs.replace(tensor, name=f"{part_of(path)}/{tensor.name}")
            if len(tensor.name) > MAX_NAME_CHARS:
                raise BadInput(f"{path} has a tensor whose name is too long")
            if owners.setdefault(tensor.name, path) != path:
                raise BadInput(
                    f"both {owners[tensor.name]} and {path} hold {tensor.name!r}; "
                    "name one file, or move the other away"
                )
            places[tensor] = path, offset
    return places


def layout_name(path: str, name: str, names: Container[str]) -> str:
    """What a layout with these `names` calls the tensor `name` of the shard `path`."""
    return prefixed if (prefixed := f"{part_of(path)}/{name}") in names else name


def _headers(files: Files) -> dict[str, dict[Tensor, int]]:
    headers, count = {}, 0
    for path in filter(is_shard, files):
        headers[path] = shard.parse_header(files[path], path)
        if (count := count + len(headers[path])) > MAX_TENSORS:
            raise BadInput(f"a model may have {MAX_TENSORS:,} tensors")
    return headers


def _prefixed_shards(files: Files, headers: dict[str, dict[Tensor, int]]) -> set[str]:
    """The shards of each extra part that shares a tensor name with some other shard."""
    if not (extra := extra_shards(files)):
        return set()
    uses = Counter(tensor.name for header in headers.values() for tensor in header)
    parts = {part_of(path) for path in extra if any(uses[t.name] > 1 for t in headers[path])}
    return {path for path in extra if part_of(path) in parts}
