"""A copy of the weights in host memory: the only work that training waits for."""

import mmap
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from pulse_p2p.errors import BadInput
from pulse_p2p.integrations.tensors import as_torch, describe_tensor
from pulse_p2p.weights.cast import with_config_dtype
from pulse_p2p.weights.files import Files, make_shards
from pulse_p2p.weights.snapshot import InMemory
from pulse_p2p.weights.table import BLOCK_BYTES, MAX_NAME_CHARS, Block, Layout, Tensor

_MIN_PINNED_BYTES = 1 << 16  # smaller copies gain nothing, and pinning takes whole pages
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class Stage:
    """Room for one version. Its memory is reused, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._arrays: dict[Tensor, Block] = {}

    def fill(self, tensors: Iterable[tuple[str, torch.Tensor, torch.dtype]]) -> None:
        """Copy each tensor in the type given. Afterwards the trainer may change them all."""
        spare, self._arrays = self._arrays, {}
        names: set[str] = set()
        streams: set[torch.cuda.Stream] = set()
        try:
            for name, source, dtype in tensors:
                if name in names:
                    raise BadInput(f"two tensors are named {name!r}")
                if name == "__metadata__" or len(name) > MAX_NAME_CHARS:
                    raise BadInput(f"{name[:80]!r} cannot be a tensor's name in safetensors")
                names.add(name)
                tensor = describe_tensor(name, dtype, source.shape)
                if (array := spare.pop(tensor, None)) is None:
                    spare.clear()  # the model has changed, and its old shape must not linger
                    array = _allocate(tensor.size_bytes, pinned=source.is_cuda)
                self._arrays[tensor] = array
                if source.is_cuda:
                    streams.add(torch.cuda.current_stream(source.device))
                    source = source.to(dtype).contiguous()  # so that half as much crosses the bus
                with torch.inference_mode(False), torch.no_grad():
                    as_torch(array, tensor).copy_(source, non_blocking=source.is_cuda)
        finally:
            for stream in streams:
                stream.synchronize()
        if not any(tensor.size_bytes for tensor in self._arrays):
            raise BadInput("there are no weights to publish; an iterator can be used only once")

    def snapshot(self, files: Files, tied: Mapping[str, str]) -> InMemory:
        """The version, less each tensor that equals the one to which it is `tied`."""
        named = {tensor.name: tensor for tensor in self._arrays}
        arrays = dict(self._arrays)
        for name, source in tied.items():
            if name in named and source in named and self._equal(named[name], named[source]):
                del arrays[named.pop(name)]
        layout = Layout(arrays)
        return InMemory(arrays, {**with_config_dtype(files, layout), **make_shards(layout)})

    def _equal(self, one: Tensor, other: Tensor) -> bool:
        left, right = self._arrays[one], self._arrays[other]
        return (one.dtype, one.shape) == (other.dtype, other.shape) and all(
            np.array_equal(left[at : at + BLOCK_BYTES], right[at : at + BLOCK_BYTES])
            for at in range(0, left.size, BLOCK_BYTES)
        )


def _allocate(size_bytes: int, *, pinned: bool) -> Block:
    if not pinned or size_bytes < _MIN_PINNED_BYTES:
        return np.empty(size_bytes, np.uint8)
    # Not torch's pinned allocator, which rounds each size up to a power of two.
    array = np.frombuffer(mmap.mmap(-1, size_bytes), np.uint8)
    cuda: Any = torch.cuda
    cuda.check_error(cuda.cudart().cudaHostRegister(array.ctypes.data, size_bytes, _PORTABLE))
    weakref.finalize(array, cuda.cudart().cudaHostUnregister, array.ctypes.data).atexit = False
    return array
