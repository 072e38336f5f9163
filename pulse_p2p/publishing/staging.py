"""A copy of the weights in host memory: the only work that training waits for."""

import mmap
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from pulse_p2p.errors import BadInput
from pulse_p2p.model.tensors import as_torch, describe_tensor
from pulse_p2p.weights.cast import with_config_dtype
from pulse_p2p.weights.files import Files, make_shards
from pulse_p2p.weights.snapshot import InMemory
from pulse_p2p.weights.table import BLOCK_BYTES, MAX_NAME_CHARS, Block, Layout, Tensor

_MIN_PINNED_BYTES = 1 << 16  # smaller copies gain nothing, and pinning takes whole pages
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class _Slot(NamedTuple):
    tensor: Tensor
    array: Block
    view: torch.Tensor  # shares the array's memory


class Buffer:
    """Holds one version. Its memory is reused, since new pages cost more than the copy does."""

    def __init__(self) -> None:
        self._slots: dict[str, _Slot] = {}

    def fill(self, tensors: Iterable[tuple[str, torch.Tensor, torch.dtype]]) -> None:
        """Copy each tensor in the type given. Afterwards the trainer may change them all."""
        spare, self._slots = self._slots, {}
        streams: set[torch.cuda.Stream] = set()
        try:
            for name, source, dtype in tensors:
                if name in self._slots:
                    raise BadInput(f"two tensors are named {name!r}")
                slot = spare.pop(name, None)
                if not slot or slot.view.dtype != dtype or slot.view.shape != source.shape:
                    slot = None
                    spare.clear()  # the model has changed, so free the old one's memory first
                slot = self._slots[name] = slot or _new_slot(name, source, dtype)
                if source.is_cuda:
                    streams.add(torch.cuda.current_stream(source.device))
                    # Cast on the device, so that half as much crosses the bus.
                    slot.view.copy_(source.to(dtype).contiguous(), non_blocking=True)
                else:
                    slot.view.copy_(source)
        finally:
            for stream in streams:
                stream.synchronize()
        if not any(slot.array.size for slot in self._slots.values()):
            raise BadInput("there are no weights to publish; an iterator can be used only once")

    def shapes(self) -> dict[str, torch.Size]:
        return {name: slot.view.shape for name, slot in self._slots.items()}

    def snapshot(self, files: Files, tied: Mapping[str, str]) -> InMemory:
        """The version, less each tensor that equals the one to which it is `tied`."""
        slots = dict(self._slots)
        for name, source in tied.items():
            if name in slots and source in slots and _equal(slots[name], slots[source]):
                del slots[name]
        arrays = {slot.tensor: slot.array for slot in slots.values()}
        layout = Layout(arrays)
        return InMemory(arrays, {**with_config_dtype(files, layout), **make_shards(layout)})


def _equal(one: _Slot, other: _Slot) -> bool:
    return (one.view.dtype, one.view.shape) == (other.view.dtype, other.view.shape) and all(
        np.array_equal(one.array[at : at + BLOCK_BYTES], other.array[at : at + BLOCK_BYTES])
        for at in range(0, one.array.size, BLOCK_BYTES)
    )


@torch.inference_mode(False)  # a tensor made in inference mode is writable only in that mode
def _new_slot(name: str, source: torch.Tensor, dtype: torch.dtype) -> _Slot:
    if name == "__metadata__" or len(name) > MAX_NAME_CHARS:
        raise BadInput(f"{name[:80]!r} cannot be a tensor's name in safetensors")
    tensor = describe_tensor(name, dtype, source.shape)
    array = _allocate(tensor.size_bytes, pinned=source.is_cuda)
    return _Slot(tensor, array, as_torch(array, tensor))


def _allocate(size_bytes: int, *, pinned: bool) -> Block:
    if not pinned or size_bytes < _MIN_PINNED_BYTES:
        return np.empty(size_bytes, np.uint8)
    # Not torch's pinned allocator, which rounds each size up to a power of two.
    array = np.frombuffer(mmap.mmap(-1, size_bytes), np.uint8)
    cuda: Any = torch.cuda
    cuda.check_error(cuda.cudart().cudaHostRegister(array.ctypes.data, size_bytes, _PORTABLE))
    weakref.finalize(array, cuda.cudart().cudaHostUnregister, array.ctypes.data).atexit = False
    return array
