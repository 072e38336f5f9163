"""Cast weights without torch: masters as they are published, and an origin to its run's types.

Nearly every FP32 master weight changes at each step, but only about 1% of their BF16 casts do.
"""

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
import numpy.typing as npt

from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.files import SHARD_MAP_SUFFIX, Files, folder_of, is_shard, mapped_shards
from pulse_p2p.weights.parts import layout_name
from pulse_p2p.weights.shard import make_header, parse_header
from pulse_p2p.weights.snapshot import Snapshot
from pulse_p2p.weights.table import BLOCK_BYTES, Block, BlockRef, Layout, Tensor

# Quantisation scales, and what engines hold in FP32 even in a BF16 model: the biases that route
# tokens to experts, the decay rates of state-space layers, and rotary frequencies.
_PRECISE = re.compile(
    r"(scale[^.]*|absmax|amax|quant_map|SCB|zero_point"
    r"|e_score_correction_bias|expert_bias|A_log|dt_bias|inv_freq)$"
)
_CONFIG_DTYPE = re.compile(rb'("(?:torch_)?dtype"\s*:\s*")b?float(?:16|32|64)"')
_CONFIG_NAMES = {"BF16": b"bfloat16", "F16": b"float16", "F32": b"float32", "F64": b"float64"}
_TOTAL_SIZE = re.compile(rb'("total_size"\s*:\s*)\d+')
_NUMPY_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_QUIET_NAN = 0x7FC0


def needs_precision(name: str, keep: Sequence[str] = ()) -> bool:
    """Whether a cast must leave this tensor alone. `keep` adds shell-style patterns."""
    return bool(_PRECISE.search(name)) or any(fnmatchcase(name, pattern) for pattern in keep)


def main_float(layout: Layout) -> str | None:
    """The type of most of the weights that are not quantised."""
    elements: Counter[str] = Counter()
    for tensor in layout.tensors:
        if tensor.dtype in _CONFIG_NAMES and not needs_precision(tensor.name):
            elements[tensor.dtype] += tensor.size_bytes // DTYPES[tensor.dtype].word_bytes
    return max(elements, key=elements.__getitem__, default=None)


def with_config_dtype(files: Files, layout: Layout) -> dict[str, bytes]:
    """`files` with the config's dtype set to that of the weights, since engines go by it."""
    if "config.json" not in files or not (dtype := main_float(layout)):
        return dict(files)
    config = _CONFIG_DTYPE.sub(rb'\1%s"' % _CONFIG_NAMES[dtype], files["config.json"])
    return {**files, "config.json": config}


def to_bf16(values: npt.NDArray[np.float32]) -> npt.NDArray[np.uint16]:
    """Round to the nearest, and ties to even, as torch does."""
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    result = rounded.astype(np.uint16)
    result[np.isnan(values)] = _QUIET_NAN  # rounding could carry a NaN's payload into its sign
    return result


class _Converted(Snapshot):
    """Each tensor is read from its original in `source`, and cast if their types differ."""

    def __init__(self, source: Snapshot, originals: dict[Tensor, Tensor]) -> None:
        self._source, self._originals = source, originals
        self.layout, self.files = Layout(originals), {}

    def read(self, block: BlockRef) -> Block:
        original = self._originals[block.tensor]
        if original.dtype == block.tensor.dtype:
            return self._source.read(block._replace(tensor=original))
        width, new_width = DTYPES[original.dtype].word_bytes, block.dtype.word_bytes
        start = block.offset // new_width * width
        end = start + block.size_bytes // new_width * width
        parts = []
        for offset in range(start - start % BLOCK_BYTES, end, BLOCK_BYTES):
            part = BlockRef(original, offset, min(BLOCK_BYTES, original.size_bytes - offset))
            data = self._source.read(part)[max(start - offset, 0) : end - offset]
            parts.append(_convert(data, original.dtype, block.tensor.dtype))
        return np.concatenate(parts)

    def check_unchanged(self) -> None:
        self._source.check_unchanged()


class AsBf16(_Converted):
    """`source` with its FP16, FP32 and FP64 weights in BF16."""

    def __init__(self, source: Snapshot, keep: Sequence[str] = ()) -> None:
        super().__init__(source, {_cast(tensor, keep): tensor for tensor in source.layout.tensors})
        unchanged = self.layout.tensors == source.layout.tensors
        self.files = source.files if unchanged else _recast_files(self.layout, source)


class Matched(_Converted):
    """The tensors of `layout` that `source` has too, cast to the layout's types, and no files.

    Older checkpoints leave out the first part of each name, such as GPT-2's `transformer.`.
    """

    def __init__(self, source: Snapshot, layout: Layout) -> None:
        by_name = {tensor.name: tensor for tensor in source.layout.tensors}
        originals: dict[Tensor, Tensor] = {}
        for tensor in layout.tensors:
            twin = by_name.get(tensor.name) or by_name.get(tensor.name.partition(".")[2])
            if twin and twin.shape == tensor.shape:
                types = {twin.dtype, tensor.dtype}
                if len(types) == 1 or types.issubset(_CONFIG_NAMES):
                    originals[tensor] = twin
        super().__init__(source, originals)


def _convert(data: Block, old: str, new: str) -> Block:
    """Cast by way of FP32."""
    with np.errstate(over="ignore", invalid="ignore"):
        if old == "BF16":
            values = (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = data.view(_NUMPY_TYPES[old]).astype(np.float32, copy=False)
        cast = to_bf16(values) if new == "BF16" else values.astype(_NUMPY_TYPES[new], copy=False)
    return cast.view(np.uint8)


def _cast(tensor: Tensor, keep: Sequence[str]) -> Tensor:
    if tensor.dtype in _NUMPY_TYPES and not needs_precision(tensor.name, keep):
        return Tensor(tensor.name, "BF16", tensor.shape)
    return tensor


def _recast_files(layout: Layout, source: Snapshot) -> Files:
    """Rewrite headers and shard maps. Each tensor stays in its shard, as loaders expect."""
    cast = {tensor.name: tensor for tensor in layout.tensors}
    files = with_config_dtype(source.files, layout)
    sizes = {}
    for path in filter(is_shard, files):
        tensors = [
            Tensor(t.name, cast[layout_name(path, t.name, cast)].dtype, t.shape)
            for t in parse_header(files[path], path)
        ]
        files[path], sizes[path] = make_header(tensors), sum(t.size_bytes for t in tensors)
    for path in (path for path in files if path.endswith(SHARD_MAP_SUFFIX)):
        total_bytes = sum(sizes[folder_of(path) + n] for n in mapped_shards(files[path], path))
        files[path] = _TOTAL_SIZE.sub(rb"\g<1>%d" % total_bytes, files[path])
    return files
