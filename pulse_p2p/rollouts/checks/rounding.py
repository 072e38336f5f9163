"""Makes our one copy of the model compute as an 8-bit volunteer's does.

Its weights are overwritten with the values that their 8-bit codes stand for. The host copy still
has the published ones, so they can be put back.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from pulse_p2p.model.eight_bits import quantise
from pulse_p2p.model.hollow import block_axes
from pulse_p2p.weights.precision import Q8_BLOCK_VALUES
from pulse_p2p.weights.table import Tensor


class EightBits:
    """`tensors` are those of the checkpoint that the model was built from."""

    def __init__(self, model: Any, tensors: Sequence[Tensor]) -> None:
        self._model, self._axes = model, block_axes(model, tensors)

    @torch.inference_mode()
    def round_weights(self) -> None:
        state = self._model.state_dict(keep_vars=True)
        for weight, axis in {state[name]: axis for name, axis in self._axes.items()}.items():
            rows = weight.transpose(axis, -1)
            rows.copy_(_rounded(rows))

    @contextmanager
    def rounding_inputs(self) -> Iterator[None]:
        """llama.cpp also rounds whatever it multiplies with such a weight, which adds noise."""
        with ExitStack() as hooks:
            for path in {name.rpartition(".")[0] for name in self._axes}:
                module = self._model.get_submodule(path)
                hooks.enter_context(module.register_forward_pre_hook(_round_input))
            yield


def _round_input(_: object, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    first = arguments[0] if arguments else None
    if not (isinstance(first, torch.Tensor) and first.is_floating_point()):
        return None
    return None if first.shape[-1] % Q8_BLOCK_VALUES else (_rounded(first), *arguments[1:])


def _rounded(values: torch.Tensor) -> torch.Tensor:
    return quantise(values).values(values.dtype)
