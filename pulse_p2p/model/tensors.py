"""What both ends of the flow need of torch: tensors as flat bytes, and models without wrappers."""

import re
import sys

import torch

from pulse_p2p.errors import BadInput
from pulse_p2p.weights.table import Block, Tensor

_TORCH_NAMES = {
    "BOOL": "bool",
    "F4": "float4_e2m1fn_x2",
    "U8": "uint8",
    "I8": "int8",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "U16": "uint16",
    "I16": "int16",
    "F16": "float16",
    "BF16": "bfloat16",
    "U32": "uint32",
    "I32": "int32",
    "F32": "float32",
    "C64": "complex64",
    "U64": "uint64",
    "I64": "int64",
    "F64": "float64",
}
TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, torch_name)
    for name, torch_name in _TORCH_NAMES.items()
    if hasattr(torch, torch_name)  # the 4-bit and exponent-only types are recent
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

_PARALLEL_CLASSES = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}
_WRAPPER_NAMES = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def describe_tensor(name: str, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    """A tensor as safetensors lists it. Torch counts 4-bit floats in pairs; safetensors, singly."""
    if dtype not in DTYPE_NAMES:
        raise BadInput(f"tensor {name!r} is {dtype}, which safetensors cannot hold")
    if DTYPE_NAMES[dtype] == "F4":
        return Tensor(name, "F4", (*shape[:-1], 2 * shape[-1]))
    return Tensor(name, DTYPE_NAMES[dtype], tuple(shape))


def as_torch(data: Block, tensor: Tensor) -> torch.Tensor:
    """A torch tensor that shares `data`, which must be writable and aligned for its dtype."""
    if tensor.dtype not in TORCH_DTYPES:
        raise BadInput(f"tensor {tensor.name!r} is {tensor.dtype}, which this torch cannot hold")
    if not data.size:
        return torch.empty(torch_shape(tensor), dtype=TORCH_DTYPES[tensor.dtype])
    return torch.from_numpy(data).view(TORCH_DTYPES[tensor.dtype]).view(torch_shape(tensor))


def torch_shape(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape[:-1], tensor.shape[-1] // 2) if tensor.dtype == "F4" else tensor.shape


def is_pretrained(model: object) -> bool:
    """Whether it is a transformers model. A plain module must not cost that import."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside torch.compile and data parallelism."""
    if {kind.__name__ for kind in type(model).__mro__} & _PARALLEL_CLASSES:
        return unwrap(model.get_submodule("module"))
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def unwrap_name(name: str) -> str:
    """A tensor's name without the parts that torch.compile and activation checkpointing add."""
    return _WRAPPER_NAMES.sub("", name) if "_mod" in name else name
