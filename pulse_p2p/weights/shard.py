"""The header of a safetensors file: a length, then JSON that places each tensor after it."""

from collections.abc import Iterable

import msgspec

from pulse_p2p.common.formats import Count
from pulse_p2p.errors import BadInput, Damaged
from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.table import MAX_TENSORS, Name, Shape, Tensor

SUFFIX = ".safetensors"
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
MAX_JSON_VALUES = 10 * MAX_TENSORS  # a header has about 10 for each tensor


class _Entry(msgspec.Struct):
    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]


def check_json_size(text: bytes, source: str) -> None:
    """Limit the number of values, since two bytes of JSON can take 60 of memory once parsed."""
    if len(text) > MAX_JSON_VALUES and sum(map(text.count, b",[{")) > MAX_JSON_VALUES:
        raise BadInput(f"{source} has over {MAX_JSON_VALUES:,} JSON values")


def parse_header(header: bytes, source: str) -> dict[Tensor, int]:
    """Each tensor's offset in the file. Tensors must follow the header with no gap or overlap."""
    check_json_size(header, source)
    try:
        raw = msgspec.json.decode(header[LENGTH_BYTES:], type=dict[Name, msgspec.Raw])
        msgspec.json.decode(raw.pop("__metadata__", b"null"), type=dict[str, str] | None)
        if len(raw) > MAX_TENSORS:
            raise BadInput(f"it has over {MAX_TENSORS:,} tensors")
        entries = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in raw.items()}
        tensors = {Tensor(name, e.dtype, e.shape): e.data_offsets for name, e in entries.items()}
    except (ValueError, msgspec.DecodeError, RecursionError, BadInput) as error:
        raise Damaged(f"{source} has a bad safetensors header: {error}") from None
    if int.from_bytes(header[:LENGTH_BYTES], "little") != len(header) - LENGTH_BYTES:
        raise Damaged(f"{source} has a safetensors header of the wrong length")
    offsets, end = {}, 0
    for tensor, extent in sorted(tensors.items(), key=lambda pair: pair[1]):
        if extent != (end, end + tensor.size_bytes):
            raise Damaged(f"{source} has wrong offsets for tensor {tensor.name!r}")
        offsets[tensor], end = len(header) + end, extent[1]
    return offsets


def make_header(tensors: Iterable[Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """A header that transformers accepts. The widest types go first, which aligns every tensor."""
    entries: dict[str, object] = {"__metadata__": metadata or {"format": "pt"}}
    end = 0
    for tensor in sorted(tensors, key=lambda t: (-DTYPES[t.dtype].element_bits, t.name)):
        entries[tensor.name] = _Entry(tensor.dtype, tensor.shape, (end, end + tensor.size_bytes))
        end += tensor.size_bytes
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
