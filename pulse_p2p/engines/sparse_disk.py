"""vLLM's patch files, "sparse_disk/1": flat indices and new values, in one group for each dtype."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pulse_p2p.common.disk import Handle
from pulse_p2p.model.host_copy import Change, Changes
from pulse_p2p.weights import shard
from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.parts import extra_shards, place_tensors
from pulse_p2p.weights.table import Tensor

_SHARD_INDEX = "model.safetensors.index.json"
_INDEX_BYTES = 4


def path_of(folder: Path, number: int) -> Path:
    return folder / f"patch-{number:012}{shard.SUFFIX}"


def select(changes: Changes) -> dict[Tensor, Change] | None:
    """The changes to put in a patch file, or None if vLLM should reload the whole folder instead.

    Extra parts, such as a value head, are left out if vLLM does not load them. It loads the shards
    that the index names or, without an index, every shard at the top of the folder.
    """
    changed, files = dict(changes.changed), changes.files
    if extra := extra_shards(files):
        for tensor, (path, _) in place_tensors(files).items():
            if path in extra and tensor in changed:
                if "/" not in path and _SHARD_INDEX not in files:
                    return None
                del changed[tensor]
    size_bytes = sum(
        (new := change.values).nbytes + _INDEX_BYTES * new.size for change in changed.values()
    )
    has_whole_bytes = all(DTYPES[tensor.dtype].element_bits >= 8 for tensor in changed)
    is_smaller = size_bytes < changes.table.layout.size_bytes
    return changed if changes.keeps_tensors and has_whole_bytes and is_smaller else None


def write(path: Path, changed: Mapping[Tensor, Change]) -> None:
    groups: dict[str, list[Tensor]] = {}
    for tensor in changed:
        groups.setdefault(tensor.dtype, []).append(tensor)
    entries, columns = [], []
    for group, (dtype, tensors) in enumerate(groups.items()):
        counts = [changed[tensor].values.size for tensor in tensors]
        entries += [
            {"name": tensor.name, "shape": tensor.shape, "group": group, "count": count}
            for tensor, count in zip(tensors, counts, strict=True)
        ]
        is_wide = any(math.prod(tensor.shape) > 2**31 for tensor in tensors)
        indices = Tensor(f"{group}.indices", "I64" if is_wide else "I32", (sum(counts),))
        columns.append((indices, Tensor(f"{group}.values", dtype, indices.shape)))
    header = shard.make_header(
        [column for pair in columns for column in pair],
        {"format": "sparse_disk/1", "patches": json.dumps(entries)},
    )
    ends = shard.parse_header(header, str(path))
    path.unlink(missing_ok=True)
    file = Handle(path, write=True)
    file.write(0, header)
    for (indices, values), tensors in zip(columns, groups.values(), strict=True):
        for change in map(changed.__getitem__, tensors):
            where, new = change.indices, change.values
            where = np.arange(new.size) if where is None else where
            narrowed = where.astype(f"<i{DTYPES[indices.dtype].word_bytes}")
            for column, part in ((indices, narrowed), (values, new)):
                file.write(ends[column], part.view(np.uint8).data)
                ends[column] += part.nbytes
