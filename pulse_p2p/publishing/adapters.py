"""PEFT adapters, merged a layer at a time on a copy of that layer.

Merging into the live model and unmerging again would not give back the same bits. peft is never
imported from here: a model that uses it has done so.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pulse_p2p.errors import BadInput
from pulse_p2p.model.tensors import unwrap

Copy = Callable[[str, torch.Tensor], torch.Tensor]


def base_model(model: Any) -> Any:
    """The model inside PEFT and any other wrappers. Its adapted layers are still in place."""
    model, peft = unwrap(model), sys.modules.get("peft")
    if not peft or not isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        return model
    try:
        model.base_model._check_merge_allowed()
    except (AttributeError, ValueError):
        kinds = ", ".join(type(config).__name__ for config in model.peft_config.values())
        raise BadInput(
            f"this adapter ({kinds}) cannot be merged into the weights; "
            "publish the folder that its save_pretrained() writes"
        ) from None
    return unwrap(model.base_model.model)


def loaded_from(model: Any) -> tuple[str, str | None]:
    """The name and revision of a model's starting weights. An adapter's config knows them best."""
    model = unwrap(model)
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.base_model_name_or_path:
            return str(adapter.base_model_name_or_path), adapter.revision
    config = getattr(model, "config", None)
    return str(getattr(config, "name_or_path", "")), getattr(config, "_commit_hash", None)


def adapted_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules that PEFT has wrapped, by path."""
    if not (peft := sys.modules.get("peft")):
        return {}
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper
    found: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        if isinstance(child, kinds):
            found[name] = child
        else:
            found |= {f"{name}.{path}": layer for path, layer in adapted_layers(child).items()}
    return found


@torch.no_grad()
def unloaded(layer: nn.Module, prefix: str, copy_tensor: Copy, *, merge: bool) -> Any:
    """What `merge_and_unload` would put in this layer's place."""
    twin = _twin(layer, prefix, copy_tensor)
    try:
        if hasattr(twin, "unload_and_optionally_merge_module"):
            return twin.unload_and_optionally_merge_module(merge, False, None)
        if merge and not twin.merged:
            twin.merge()
    except NotImplementedError:
        raise BadInput(f"the adapter of {prefix[:-1]!r} cannot be merged into it") from None
    return twin.get_base_layer()


def _twin(module: nn.Module, prefix: str, copy_tensor: Copy) -> Any:
    """Copy a module. `deepcopy` would follow FSDP's hooks and copy the whole model."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    twin._state_dict_pre_hooks.clear()
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        twin._parameters[name] = nn.Parameter(copy_tensor(prefix + name, parameter), False)
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        twin._buffers[name] = copy_tensor(prefix + name, buffer)
    for name, child in module._modules.items():
        if child is not None:
            twin._modules[name] = _twin(child, f"{prefix}{name}.", copy_tensor)
    return twin
