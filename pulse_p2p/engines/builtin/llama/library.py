"""The calls into llama.cpp: its devices, a model's memory, and a context's cache.

llama-cpp-python binds most of them. We bind a few more, and one of those is not public, so that
package is pinned exactly. Each object here frees its memory when the last reference to it goes.
"""

import ctypes
import logging
import math
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from llama_cpp import llama_cpp as c
from numpy.typing import NDArray

from pulse_p2p.engines.builtin.llama.families import Blueprint
from pulse_p2p.engines.builtin.llama.layout import Target
from pulse_p2p.errors import BadInput, Unavailable

log = logging.getLogger(__name__)

# The other back ends rearrange a tensor after it is loaded, so it cannot be written in place.
_ACCELERATORS = "CUDA", "ROCm", "MTL", "Vulkan"
_TORCH_NAMES = {"mps": ("mtl",), "cuda": ("cuda", "rocm")}
_INTEGRATED, _ERROR_LEVEL = 2, 4  # from ggml's enums
_errors = deque[str](maxlen=4)


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, c._lib))


_device_count = _bind("ggml_backend_dev_count", c_size_t)
_device_at = _bind("ggml_backend_dev_get", c_void_p, c_size_t)
_device_name = _bind("ggml_backend_dev_name", c_char_p, c_void_p)
_device_type = _bind("ggml_backend_dev_type", ctypes.c_int, c_void_p)
_device_memory = _bind("ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
_find_tensor = _bind("_ZNK11llama_model10get_tensorEPKc", c_void_p, c_void_p, c_char_p)
_tensor_bytes = _bind("ggml_nbytes", c_size_t, c_void_p)
_tensor_data = _bind("ggml_get_data", c_void_p, c_void_p)
_is_host = _bind("ggml_backend_buffer_is_host", c_bool, c_void_p)
_download = _bind("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
_upload = _bind("ggml_backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)


class _TensorHead(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("buffer", c_void_p))


def _note(level: int, text: bytes, _: object) -> None:
    if line := text.decode(errors="replace").strip(".\n "):
        log.debug("%s", line)
        if level == _ERROR_LEVEL:
            _errors.append(line)


_LOG_CALLBACK = c.llama_log_callback(_note)
c.llama_log_set(_LOG_CALLBACK, c_void_p())
c.llama_backend_init()


def _failure(what: str) -> Unavailable:
    """The first error that llama.cpp logged names the cause."""
    cause = _errors[0][:200] if _errors else "it gave no reason"
    _errors.clear()
    return Unavailable(f"llama.cpp could not {what}: {cause}")


class Device(NamedTuple):
    """An accelerator."""

    name: str
    handle: int
    shares_memory: bool  # with the host

    @property
    def memory_bytes(self) -> tuple[int, int]:
        """How much is free, and how much there is."""
        free, total = c_size_t(), c_size_t()
        _device_memory(self.handle, ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value


def devices() -> list[Device]:
    """The accelerators that this build can use, with the integrated ones last."""
    found = [
        Device(name, handle, name.startswith("MTL") or _device_type(handle) == _INTEGRATED)
        for handle in map(_device_at, range(_device_count()))
        if (name := _device_name(handle).decode()).startswith(_ACCELERATORS)
    ]
    return sorted(found, key=lambda device: device.shares_memory)


def usable_device(name: str | None) -> Device | None:
    """The named accelerator, or the best one. None is the CPU. torch's names work too."""
    if name in (None, "cpu"):
        return None if name else next(iter(devices()), None)
    kind, _, number = str(name).lower().partition(":")
    spellings = tuple(each + number for each in _TORCH_NAMES.get(kind, (kind,)))
    for device in devices():
        if device.name.lower() in spellings or device.name.lower().removesuffix("0") in spellings:
            return device
    known = ", ".join(["cpu", *(device.name for device in devices())])
    raise BadInput(f"this build of llama.cpp has no device {name!r}; it has {known}")


def shares_tied_head() -> bool:
    """With more than the CPU, llama.cpp may make a second copy that we could not find."""
    return bool(_device_count() == 1)


class Model:
    """A model whose weights are all zero at first."""

    def __init__(
        self, blueprint: Blueprint, targets: Mapping[str, Target], device: Device | None
    ) -> None:
        self.device, options = device, c.llama_model_default_params()
        chosen = (c_void_p * 2)(device and device.handle, None)
        options.devices, options.n_gpu_layers = ctypes.addressof(chosen), -1 if device else 0
        options.load_mode, options.lazy_mode = c.LLAMA_LOAD_MODE_NONE, c.LLAMA_LAZY_MODE_OFF
        options.use_extra_bufts = False  # which would rearrange the weights
        with tempfile.TemporaryDirectory() as folder:
            _write_hollow(path := Path(folder, "model.gguf"), blueprint, targets)
            self.handle = c.llama_model_load_from_file(bytes(path), options)
        if not self.handle:
            raise _failure("load the model")
        weakref.finalize(self, c.llama_model_free, self.handle).atexit = False
        self._tensors = {name: _find_tensor(self.handle, name.encode()) for name in targets}

    @contextmanager
    def editing(self, name: str, *, is_whole: bool) -> Iterator[NDArray[np.uint8]]:
        """A tensor's bytes. With `is_whole`, the caller overwrites all of them."""
        if not (tensor := self._tensors[name]):  # llama.cpp leaves out what it does not use
            raise BadInput(f"llama.cpp has no place for the tensor {name!r}")
        size = _tensor_bytes(tensor)
        if _is_host(_TensorHead.from_address(tensor).buffer):
            yield np.frombuffer(
                (ctypes.c_uint8 * size).from_address(_tensor_data(tensor)), np.uint8
            )
            return
        data = np.empty(size, np.uint8)
        if not is_whole:
            _download(tensor, data.ctypes.data, 0, size)
        yield data
        _upload(tensor, data.ctypes.data, 0, size)


def _write_hollow(path: Path, blueprint: Blueprint, targets: Mapping[str, Target]) -> None:
    """A GGUF file with a hole where its weights belong, so it takes next to no disk."""
    writer = gguf.GGUFWriter(path, arch := blueprint.family.arch)
    writer.add_tokenizer_model("none")
    for key, value in blueprint.settings.items():
        is_count = type(value) is int
        kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{arch}.{key}", value, kind)
    for name, values in blueprint.constants.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    hole_bytes = writer.data_alignment
    for name, (shape, stored, _) in targets.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, stored))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=stored)
        hole_bytes += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in blueprint.constants.values():
        writer.write_tensor_data(values)
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + hole_bytes)


class Shape(NamedTuple):
    """The most that a context holds, and that one pass reads and gives."""

    cells: int
    sequences: int
    tokens: int
    outputs: int


class Context:
    """One cache, in which sequences that begin alike share their cells."""

    def __init__(self, model: Model, shape: Shape, threads: int) -> None:
        options = c.llama_context_default_params()
        options.n_ctx, options.n_seq_max = shape.cells, shape.sequences
        options.n_batch = options.n_ubatch = shape.tokens
        options.n_outputs_max = shape.outputs
        options.n_threads = options.n_threads_batch = threads
        options.kv_unified = options.swa_full = options.no_perf = True
        self.shape, self._handle = shape, c.llama_init_from_model(model.handle, options)
        if not self._handle:
            raise _failure("make room for its cache")
        weakref.finalize(self, _free_context, self._handle, model).atexit = False
        self._memory = c.llama_get_memory(self._handle)
        self.vocabulary = c.llama_vocab_n_tokens(c.llama_model_get_vocab(model.handle))

    def decode(self, batch: NDArray[np.int32]) -> NDArray[np.float32]:
        """`batch` has rows of tokens, positions, sequences, and whether logits are wanted.

        The next call overwrites the logits.
        """
        tokens, positions, sequences, wanted = np.ascontiguousarray(batch)
        pointers = sequences.ctypes.data + sequences.itemsize * np.arange(
            len(tokens), dtype=np.intp
        )
        arrays = tokens, None, positions, np.ones_like(tokens), pointers, wanted.astype(np.int8)
        kinds = (kind for _, kind in c.llama_batch._fields_[1:])
        fields = [
            each if each is None else each.ctypes.data_as(kind)
            for each, kind in zip(arrays, kinds, strict=True)
        ]
        if c.llama_decode(self._handle, c.llama_batch(len(tokens), *fields)):
            raise _failure("run the model")
        c.llama_synchronize(self._handle)  # the weights may be written as soon as we return
        if not (count := int(wanted.sum())):
            return np.empty((0, self.vocabulary), np.float32)
        return np.ctypeslib.as_array(c.llama_get_logits(self._handle), (count, self.vocabulary))

    def copy(self, source: int, sequence: int, length: int) -> None:
        c.llama_memory_seq_cp(self._memory, source, sequence, 0, length)

    def forget(self, sequence: int) -> None:
        c.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def take_over(self, other: "Context") -> None:
        """Copy all that a smaller context holds."""
        size = c.llama_state_get_size(other._handle)
        state = (ctypes.c_uint8 * size)()
        size = c.llama_state_get_data(other._handle, state, size)
        if not (size and c.llama_state_set_data(self._handle, state, size)):
            raise _failure("enlarge its cache")


def _free_context(handle: Any, _outlives_it: Model) -> None:
    c.llama_free(handle)
