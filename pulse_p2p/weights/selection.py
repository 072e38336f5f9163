"""Which of a folder's files make up its checkpoint. protocols/checkpoints.md has the rules.

A trainer's folder also holds optimiser state, logs, earlier checkpoints and copies of the weights.
Those would cost every volunteer bandwidth, and some are private, so they stay out.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from pulse_p2p.errors import BadInput, Incomplete
from pulse_p2p.weights import shard
from pulse_p2p.weights.files import (
    CONFIG,
    SHARD_MAP_SUFFIX,
    folder_of,
    is_data,
    is_shard,
    json_object,
    mapped_shards,
    read_small,
)
from pulse_p2p.weights.parts import ADAPTER, part_of, preferred_weights

_ADAPTER_CONFIG = "adapter_config.json"
_PIPELINE = "model_index.json"  # diffusers lists a pipeline's subfolders here
_TEMPLATES = "additional_chat_templates"
_MAX_DEPTH = 3
_COPY_TENSORS = 8  # shared names that prove a copy; a quantised one keeps only some names

# Subfolders that belong to the model by their name alone: the modules of sentence-transformers,
# and the second tokenizer of some processors.
_MODULE = re.compile(r"((query|document)_)?\d{1,2}_[A-Z][A-Za-z]*|\w+_tokenizer")
# Subfolders that never do: hidden ones, numbered checkpoints, and the weights in another format.
_NEVER = re.compile(
    r"(^|/)(\.[^/]*|[^/]*(checkpoint|ckpt|step|epoch|iter)[-_=]?\d[^/]*|original|last-checkpoint)/"
)
# Shards beside the main ones that are, by their name, a trainer's state or the same weights again.
_NOT_EXTRA = re.compile(
    r"(consolidated|optim|scheduler|rng_state|train(er|ing)_state).*|(adapter_|pytorch_)?model"
    r"|.*\.(fp8|fp16|bf16|fp32|non_ema)"
)
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")  # what DDP and torch.compile put before a name

CONVERT = "load it with from_pretrained() and call save_pretrained(), which writes safetensors"
_OTHER_FORMATS = {
    r"model_world_size_\d+_rank_\d+\.pt": "verl's FSDP shards ({}); merge them with "
    "`python -m verl.model_merger merge --backend fsdp --local_dir DIR --target_dir OUT`, "
    "or add 'hf_model' to the actor's checkpoint.save_contents",
    r".*\.distcp": "a PyTorch distributed checkpoint ({}); merge it with "
    "`accelerate merge-weights DIR OUT`, or save with FULL_STATE_DICT",
    r"(pytorch_model|adapter_model|diffusion_pytorch_model).*\.bin|model.*\.pth?": "a pickle ({}); "
    + CONVERT,
    r".*\.gguf": "GGUF ({}); publish the safetensors that it was made from, or load it with "
    "from_pretrained(DIR, gguf_file=NAME) and call save_pretrained()",
}


def list_folder(folder: Path, prefix: str = "") -> Iterator[str]:
    """The relative path of each entry, and of those in any subfolder that could hold a part."""
    for entry in list(os.scandir(folder / prefix)):
        yield (name := prefix + entry.name)
        with suppress(OSError):  # unreadable, or deleted meanwhile
            if entry.is_dir() and name.count("/") < _MAX_DEPTH and not _NEVER.search(f"{name}/"):
                yield from list_folder(folder, f"{name}/")


def is_companion(name: str, include: Sequence[str] = ()) -> bool:
    """Whether a file goes with a model, whichever of the folder's weights are taken."""
    if is_shard(name) or name.endswith(".index.json") or name == _ADAPTER_CONFIG:
        return False
    if name.rpartition("/")[0] not in ("", _TEMPLATES):
        return False
    wanted = is_data(name) and name != "trainer_state.json"
    return wanted or any(fnmatch(name, pattern) for pattern in include)


def choose_files(
    root: Path,
    names: list[str],
    include: Sequence[str] = (),
    tensor_names: Callable[[str], Iterable[str]] = lambda _: (),
) -> list[str]:
    """Which of the files `names` make the checkpoint.

    Only the top folder's JSON files and the shard maps need be under `root` yet. `tensor_names`
    reads a shard's header; without it, a copy of the weights is recognised by its file name only.
    """
    unwanted = [pattern[1:] for pattern in include if pattern.startswith("!")]
    names = [n for n in names if not (_NEVER.search(n) or any(fnmatch(n, p) for p in unwanted))]
    taken = {name for name in names if _is_wanted(name, include)}
    taken.update(_parts(root, names, tensor_names))
    if not any(map(is_shard, taken)):
        if below := next((name for name in names if is_shard(name) and "/" in name), None):
            raise Incomplete(f"{root} has no weights of its own; try {(root / below).parent}")
        refuse_other_format(root, names)
        raise Incomplete(f"{root} holds no {shard.SUFFIX} file")
    return [name for name in names if name in taken]


def _parts(
    root: Path, names: list[str], tensor_names: Callable[[str], Iterable[str]]
) -> Iterator[str]:
    """The main weights, the extra shards beside them, and the subfolders that hold a part."""
    folders: dict[str, list[str]] = defaultdict(list)  # the file names in "", "unet/" and so on
    for name in names:
        folders[folder_of(name)].append(name.rpartition("/")[2])
    top = folders.pop("", [])
    is_pipeline = _PIPELINE in top
    components = json_object(read_small(root / _PIPELINE), _PIPELINE) if is_pipeline else {}
    main = _weights(root, top, any_name=not is_pipeline)

    @cache
    def tensors(folder: str, *files: str) -> set[str]:
        found = (name for file in filter(is_shard, files) for name in tensor_names(folder + file))
        return {_WRAPPERS.sub("", name) for name in found}

    def extras(folder: str, files: list[str], weights: list[str]) -> Iterator[str]:
        for part in _other_shards(files, weights):
            if not _is_copy(tensors(folder, *part), tensors(folder, *weights)):
                yield from part

    yield from (*main, *extras("", top, main))
    copies: tuple[str, ...] = ()
    for folder, files in sorted(folders.items()):
        is_component = folder[:-1] in components
        is_named = is_component or bool(_MODULE.fullmatch(folder[:-1]))
        if folder.startswith(copies) or not (is_named or main):
            continue
        weights = _weights(root / folder, [f for f in files if f != CONFIG], any_name=is_named)
        if weights and _is_copy(tensors(folder, *weights), tensors("", *main)):
            copies += (folder,)
        elif is_component and not weights:
            refuse_other_format(root / folder, files)
        if (weights or is_named) and folder not in copies:
            chosen = *weights, *extras(folder, files, weights), *filter(is_companion, files)
            yield from filter(is_data, (folder + file for file in chosen))


def _is_copy(tensors: set[str], original: set[str]) -> bool:
    shared = len(tensors & original)
    return 2 * shared > len(tensors) or shared >= _COPY_TENSORS


def refuse_other_format(place: Path, names: list[str]) -> None:
    """If one of these files is weights in a format that we know of, say how to convert them."""
    for pattern, advice in _OTHER_FORMATS.items():
        for name in names:
            if re.fullmatch(pattern, name.rpartition("/")[2]):
                raise BadInput(f"{place} has its weights only as {advice.format(name)}")


def _is_wanted(name: str, include: Sequence[str]) -> bool:
    """`--include '*'` means the other small files. Shards and subfolders must be spelt out."""
    spelt_out = (p for p in include if "/" in p or (is_shard(p) and "/" not in name))
    return is_companion(name, include) or any(fnmatch(name, pattern) for pattern in spelt_out)


def _weights(folder: Path, names: list[str], *, any_name: bool) -> list[str]:
    """The files that a loader would open, or else with `any_name` all the folder's shards."""
    names = [name for name in names if is_data(name)]
    if not (best := preferred_weights(names, lambda: read_small(folder / CONFIG))):
        shards = [name for name in names if is_shard(name) and any_name]
        if numbered := next((n for n in shards if part_of(n) + shard.SUFFIX != n), None):
            wanted = part_of(numbered) + SHARD_MAP_SUFFIX
            raise Incomplete(f"{folder} has numbered shards but no {wanted}")
        return shards
    if is_shard(best):
        # Beside whole weights, an adapter's config would make transformers look for the adapter.
        return [best, _ADAPTER_CONFIG] if best == ADAPTER else [best]
    source, content = str(folder / best), read_small(folder / best)
    metadata = json_object(content, source).get("metadata")
    if isinstance(metadata, dict) and "delta_encoding" in metadata:
        raise BadInput(f"{folder} holds a delta, not whole weights; save full checkpoints")
    if not (shards := mapped_shards(content, source)):
        raise Incomplete(f"{source} names no shards")
    if missing := set(shards) - {name for name in names if is_shard(name)}:
        raise Incomplete(f"{source} names {min(missing)!r}, which is missing")
    return [best, *shards]


def _other_shards(names: list[str], weights: list[str]) -> list[list[str]]:
    """The files of each further part that lies beside `weights`, such as a value head."""
    parts, own = defaultdict(list), set(map(part_of, weights))
    for name in names if weights else ():
        part = part_of(name)
        if is_shard(name) and is_data(name) and part not in own and not _NOT_EXTRA.fullmatch(part):
            parts[part].append(name)
    return [[*shards, part + SHARD_MAP_SUFFIX] for part, shards in parts.items()]
