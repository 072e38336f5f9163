"""Read whole tensors, one at a time, from a model, a state dict or a stream.

Gathering a DTensor is a collective, so every rank must go through all the pairs in the same order.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from pulse_p2p.errors import BadInput
from pulse_p2p.model.tensors import unwrap_name
from pulse_p2p.publishing.adapters import adapted_layers, unloaded

Pair = tuple[str, torch.Tensor]
Weights = nn.Module | Mapping[str, torch.Tensor] | Iterable[Pair]

_PARALLEL_PREFIX = re.compile(r"^(module\.)+")
_SAVE_INSTEAD = "save whole checkpoints and use `pulse-p2p publish --watch`"


def model_tensors(model: nn.Module, *, merge: bool = True) -> Iterator[Pair]:
    """An unwrapped model's tensors, perhaps still sharded. Adapters are merged on copies."""
    return _walk(model, "", lambda name, tensor: whole(name, tensor).clone(), merge)


def model_outline(model: nn.Module) -> dict[str, torch.Tensor]:
    """What `model_tensors` would yield, as tensors without data. It needs no other rank."""
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise BadInput(f"FSDP1's flat parameters cannot be gathered; use FSDP2, or {_SAVE_INSTEAD}")
    quantizer: Any = getattr(model, "hf_quantizer", None)
    if quantizer and (adapted_layers(model) or quantizer.get_state_dict_and_metadata(model)[0]):
        raise BadInput(
            f"this model's weights are packed by {type(quantizer).__name__}, "
            f"so they cannot be published from memory; {_SAVE_INSTEAD}"
        )
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            _checked(unwrap_name(name), parameter)
    return {name: _blank(name, tensor) for name, tensor in _walk(model, "", _blank, merge=False)}


def has_dtensors(model: nn.Module) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in (*model.parameters(), *model.buffers()))


def named_tensors(weights: Mapping[str, torch.Tensor] | Iterable[Pair]) -> Iterator[Pair]:
    """A state dict or a stream, without the prefixes that wrappers add."""
    if isinstance(weights, str | torch.Tensor) or not isinstance(weights, Iterable):
        raise _not_weights(weights)
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise _not_weights(pair)
        name = _PARALLEL_PREFIX.sub("", unwrap_name(pair[0]))
        if ".base_layer." in name:
            raise BadInput(f"{name!r} has an adapter that is not merged; publish the model itself")
        yield name, pair[1]


def whole(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Gather a tensor onto this rank. One that was not sharded is still the trainer's memory."""
    tensor = _checked(name, tensor).detach()
    if isinstance(tensor, DTensor):
        # An offloaded shard must first return to the device on which its mesh communicates.
        on_device: Any = tensor.to(tensor.device_mesh.device_type)
        tensor = on_device.full_tensor()
    return tensor


def _blank(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not getattr(tensor, "is_meta", False):  # the copy of an adapted layer is made of blanks
        _checked(name, tensor)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) not in (torch.Tensor, nn.Parameter) and not isinstance(tensor, DTensor):
        cause = f"is a {type(tensor).__name__}, not a plain tensor or a DTensor"
    elif tensor.layout != torch.strided or tensor.is_quantized:
        cause = "is sparse or packed"
    elif tensor.is_meta:
        cause = "is on the meta device, as offloaded weights are, so it has no data"
    elif hasattr(tensor, "_fsdp_flattened") or name.endswith("_flat_param"):
        cause = "is part of a flat parameter of FSDP1"
    elif tensor.shape == (0,) and (hasattr(tensor, "ds_id") or name.endswith("weight")):
        cause = "is an empty placeholder, as DeepSpeed ZeRO-3 leaves them"
    else:
        return tensor
    raise BadInput(f"{name!r} {cause}; pass whole (name, tensor) pairs, or {_SAVE_INSTEAD}")


def _walk(
    model: nn.Module, prefix: str, copy: Callable[[str, torch.Tensor], torch.Tensor], merge: bool
) -> Iterator[Pair]:
    adapted = {unwrap_name(f"{p}."): layer for p, layer in adapted_layers(model).items()}
    inside = tuple(adapted)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not (name := unwrap_name(name)).startswith(inside):
            yield prefix + name, tensor
    for path, layer in adapted.items():
        plain = unloaded(layer, prefix + path, copy, merge=merge)
        yield from _walk(plain, prefix + path, lambda _, tensor: tensor, merge)


def _not_weights(found: object) -> BadInput:
    return BadInput(
        f"expected a model, a state dict or (name, tensor) pairs, but got a {type(found).__name__}"
    )
