"""The files of a version, and the rules for which of them may be written to a volunteer's disk."""

import json
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import BadInput, Damaged, Incomplete
from pulse_p2p.weights import shard
from pulse_p2p.weights.table import Layout, Tensor

Files = Mapping[str, bytes]
"""Relative path to content. A safetensors file appears as its header; blocks fill in the rest."""

MAX_FILES = 10_000  # the largest public models have under 200 shards
MAX_FILES_BYTES = 256 << 20  # held in memory; the largest tokenizers take about 35 MB
SHARD_MAP_SUFFIX = ".safetensors.index.json"
CONFIG = "config.json"

_DATA_SUFFIXES = {
    *(shard.SUFFIX, ".json", ".txt", ".md", ".jinja"),
    *(".model", ".spm", ".tiktoken", ".vocab", ".bpe", ".codes"),  # tokenizers
}
_DATA_NAMES = {"LICENSE", "NOTICE", ".gitattributes"}
_VERSIONED_TOKENIZER = re.compile(r".*\.model\.v\d\w*")  # Mistral's tokenizer.model.v3
_PICKLES = b"\x80", b"PK\x03\x04"  # how pickle.dump and torch.save start a file


def is_data(path: str) -> bool:
    """Whether a file is of a type that no loader runs or unpickles."""
    parsed = PurePosixPath(path)
    hidden = any(part.startswith(".") for part in parsed.parts)
    is_known = parsed.suffix in _DATA_SUFFIXES or bool(_VERSIONED_TOKENIZER.fullmatch(path))
    return path in _DATA_NAMES or (is_known and not hidden)


def refuse_code(files: Files) -> None:
    disguised = [path for path in files if files[path].startswith(_PICKLES) and not is_shard(path)]
    if risky := [path for path in files if not is_data(path)] + disguised:
        raise BadInput(
            f"this version includes {risky[0]!r}, which may be code; "
            "pass --allow-code if you trust its publisher to run programs here"
        )


def is_shard(path: str) -> bool:
    return path.endswith(shard.SUFFIX)


def folder_of(path: str) -> str:
    """The prefix that a path shares with the files beside it: `unet/`, or nothing at the top."""
    return path[: path.rfind("/") + 1]


def files_id(files: Files) -> bytes:
    return digest_of(msgspec.msgpack.encode([(p, digest_of(files[p])) for p in sorted(files)]))


def read_small(path: Path) -> bytes:
    """A file that is not a shard."""
    if path.stat().st_size > MAX_FILES_BYTES:
        raise BadInput(f"{path} is over the {MAX_FILES_BYTES >> 20} MiB allowed beside the weights")
    refuse_lfs_pointer(path, content := path.read_bytes())
    return content


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise Incomplete(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def json_object(content: bytes, source: str) -> dict[str, Any]:
    shard.check_json_size(content, source)
    try:
        # Not msgspec's parser: configs may hold Infinity, which only Python's accepts.
        return msgspec.convert(json.loads(content), dict[str, Any])
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise Damaged(f"{source} is not a JSON object: {error}") from None


def mapped_shards(content: bytes, source: str) -> list[str]:
    """The files that a shard map names, relative to its own folder."""
    names = json_object(content, source).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise Damaged(f"{source} has no weight_map from tensors to files")
    return sorted(set(names.values()))


def check_files(files: Files) -> None:
    """Refuse a file list that could reach outside its folder, or lead a loader there."""
    if len(files) > MAX_FILES or sum(map(len, files.values())) > MAX_FILES_BYTES:
        raise BadInput(
            f"a version may have {MAX_FILES:,} files, with {MAX_FILES_BYTES >> 20} MiB "
            "beside its tensors"
        )
    for path, content in files.items():
        parts = path.split("/")
        odd = any(char in "\\:" or unicodedata.category(char)[0] == "C" for char in path[:256])
        if odd or len(path) > 255 or {"", ".", ".."} & set(parts):
            raise BadInput(f"{path[:255]!r} is not a plain relative path")
        if path.lower().endswith(".index.json"):
            for name in mapped_shards(content, path):
                if folder_of(path) + name not in files or not is_shard(name):
                    raise BadInput(f"{path} names {name!r}, which is not one of the shards")
    if len({unicodedata.normalize("NFD", path).casefold() for path in files}) < len(files):
        raise BadInput("two file names differ only in case or accents, which some disks ignore")
    for path in files:
        if clash := next((up for up in map(str, PurePosixPath(path).parents) if up in files), None):
            raise BadInput(f"{clash!r} is listed as both a file and a folder")


def make_shards(layout: Layout, shard_bytes: int = 5_000_000_000) -> dict[str, bytes]:
    """Shard headers and a shard map for tensors in memory, as transformers would save them."""
    groups: list[list[Tensor]] = [[]]
    used_bytes = 0
    for tensor in layout.tensors:
        if groups[-1] and used_bytes + tensor.size_bytes > shard_bytes:
            groups.append([])
            used_bytes = 0
        groups[-1].append(tensor)
        used_bytes += tensor.size_bytes
    if len(groups) == 1:
        return {f"model{shard.SUFFIX}": shard.make_header(groups[0])}
    shards = {
        f"model-{number:05}-of-{len(groups):05}{shard.SUFFIX}": group
        for number, group in enumerate(groups, 1)
    }
    shard_map = {
        "metadata": {"total_size": layout.size_bytes},
        "weight_map": {tensor.name: path for path, group in shards.items() for tensor in group},
    }
    headers = {path: shard.make_header(group) for path, group in shards.items()}
    return {**headers, f"model{SHARD_MAP_SUFFIX}": msgspec.json.encode(shard_map)}
