"""Where each tensor of a checkpoint goes in a live model.

A plain module has the checkpoint's names. transformers renames, fuses, splits and ties tensors
while it loads them, so for its models we ask its own loading rules.
"""

import copy
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from pulse_p2p.errors import BadInput
from pulse_p2p.weights.table import Tensor

_ONCE_SAVED = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")  # transformers skips these buffers

Convert = Callable[[Sequence[torch.Tensor]], dict[str, torch.Tensor]]


class Placement(NamedTuple):
    """Checkpoint tensors that together make the live tensor `target` and, if converted, others."""

    target: str
    sources: tuple[Tensor, ...]
    convert: Convert | None = None


class Plain:
    """The rules of a module that loads by `load_state_dict`."""

    def place(self, tensors: Sequence[Tensor], live: Collection[str]) -> list[Placement]:
        return [Placement(tensor.name, (tensor,)) for tensor in tensors]

    def ties(self) -> dict[str, str]:
        """Each live tensor that is meant to equal another, unless the checkpoint has both."""
        return {}

    def untied(self, name: str) -> None:
        pass

    def may_be_unused(self, name: str) -> bool:
        return False

    def may_be_missing(self, name: str) -> bool:
        return False


class Pretrained(Plain):
    """The rules of `from_pretrained`."""

    def __init__(self, model: Any) -> None:
        if getattr(model, "hf_quantizer", None):
            raise BadInput("this model was quantised on loading, so it cannot be updated in place")
        self._model = model

    def place(self, tensors: Sequence[Tensor], live: Collection[str]) -> list[Placement]:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(self._model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        scope = self._model.base_model_prefix, dict.fromkeys(live, True)
        placed: list[Placement] = []
        fused: dict[str, dict[Tensor, str]] = {}
        for tensor in sorted(tensors, key=lambda tensor: loading.dot_natural_key(tensor.name)):
            target, pattern = loading.rename_source_key(tensor.name, renamings, converters, *scope)
            if target not in live and tensor.name in live:
                target, pattern = tensor.name, None
            if pattern is None:
                placed.append(Placement(target, (tensor,)))
            else:
                fused.setdefault(target, {})[tensor] = pattern
        for target, patterns in fused.items():
            rule = by_pattern[next(iter(patterns.values()))]
            placed.append(
                Placement(target, tuple(patterns), self._converter(rule, target, patterns))
            )
        return placed

    def ties(self) -> dict[str, str]:
        return dict(self._model.get_expanded_tied_weights_keys(all_submodels=True))

    def untied(self, name: str) -> None:
        self._model.all_tied_weights_keys.pop(name, None)

    def may_be_unused(self, name: str) -> bool:
        patterns = *_ONCE_SAVED, *(self._model._keys_to_ignore_on_load_unexpected or ())
        return any(re.search(pattern, name) for pattern in patterns)

    def may_be_missing(self, name: str) -> bool:
        return any(re.search(p, name) for p in self._model._keys_to_ignore_on_load_missing or ())

    def _converter(self, rule: Any, target: str, patterns: dict[Tensor, str]) -> Convert:
        def convert(values: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
            fresh = copy.deepcopy(rule)
            for (tensor, pattern), value in zip(patterns.items(), values, strict=True):
                fresh.add_tensor(target, tensor.name, pattern, value)
            made = fresh.convert(target, model=self._model, config=self._model.config)
            return {name: v[0] if isinstance(v, list) else v for name, v in made.items()}

        return convert
