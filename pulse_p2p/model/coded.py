"""A weight that is held in 8 bits, and that any architecture can use as if it were a float tensor.

Layers, embeddings and experts decode only the rows that they need, a slice at a time. Any other
operation decodes the whole tensor for as long as it runs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch.nn.functional import embedding, linear
from torch.utils._pytree import tree_map_only

from pulse_p2p.model import cpu_kernel
from pulse_p2p.model.eight_bits import Quantised
from pulse_p2p.weights.precision import Q8_BLOCK_VALUES

_SLICE_VALUES = 1 << 26  # 128 MB in BF16: about one of a 7B model's largest layers
_CPU_SLICE_VALUES = 1 << 20  # a decoded slice stays in the cache until it is multiplied
_MANY_TOKENS = 16  # for fewer, a CPU multiplies by the codes in less time than it decodes them
_aten = torch.ops.aten


class Coded(torch.Tensor):
    """With `is_transposed`, its last two axes are swapped, as loading does to a few weights."""

    scales: torch.Tensor
    codes: torch.Tensor
    is_transposed: bool

    def __new__(cls, held: Quantised, dtype: torch.dtype, is_transposed: bool = False) -> Self:
        shape = (held.codes.mT if is_transposed else held.codes).shape
        new = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=held.codes.device)
        new.scales, new.codes, new.is_transposed = held.scales, held.codes, is_transposed
        return new

    @property
    def held(self) -> Quantised:
        return Quantised(self.scales, self.codes)

    def oriented(self, values: torch.Tensor) -> torch.Tensor:
        """Turns values from the layout of the codes to this tensor's, or back."""
        return values.mT if self.is_transposed else values

    def decoded(self) -> torch.Tensor:
        return self.oriented(self.held.values(self.dtype))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Coded({tuple(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            shortcut = _SHORTCUTS.get(func)
            result = shortcut(*args, **kwargs or {}) if shortcut else None
            return func(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in (_aten.detach.default, _aten.clone.default):
            return Coded(Quantised(*map(func, args[0].held)), args[0].dtype, args[0].is_transposed)
        if func._schema.is_mutable and isinstance(args[0], Coded):
            raise TypeError("this model changes its own weights, which 8-bit ones do not allow")
        with torch.inference_mode(not func.is_view):  # torch ties a view to its base's counter
            args, kwargs = tree_map_only(Coded, Coded.decoded, (args, kwargs))
            return func(*args, **kwargs)


def _linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> Any:
    """The result has the input's type, whichever type the weights claim to have."""
    if not isinstance(weight, Coded) or weight.is_transposed or weight.codes.ndim != 2:
        return None
    is_many = input.dtype == torch.bfloat16 and input.shape[:-1].numel() >= _MANY_TOKENS
    if not (input.is_cpu and weight.codes.is_cpu):
        output = _in_slices(input, weight.held, partial(_decode, dtype=input.dtype), _SLICE_VALUES)
    elif is_many and cpu_kernel.multiplies_bf16():
        output = _in_slices(input, weight.held, cpu_kernel.decode, _CPU_SLICE_VALUES)
    else:
        output = cpu_kernel.multiply(input, weight.held)
    return (output if bias is None else output + bias).to(input.dtype)


def _in_slices(
    tokens: torch.Tensor, weights: Quantised, decode: Callable[[Quantised], Any], slice_values: int
) -> torch.Tensor:
    if weights.codes.numel() <= slice_values:
        return linear(tokens, decode(weights))
    count = max(slice_values // tokens.shape[-1], 1)
    slices = map(Quantised, *(torch.split(part, count) for part in weights))
    return torch.cat([linear(tokens, decode(each)) for each in slices], -1)


def _decode(weights: Quantised, dtype: torch.dtype) -> torch.Tensor:
    """On an accelerator this is one pass, which reads the codes and writes rounded products."""
    blocks, scales = weights.codes.view(-1, Q8_BLOCK_VALUES), weights.scales.float().view(-1, 1)
    values = torch.mul(blocks, scales, out=torch.empty_like(blocks, dtype=dtype))
    return values.view_as(weights.codes)


def _embedding(input: torch.Tensor, weight: Coded, **_: Any) -> Any:
    """The other options concern training."""
    if weight.is_transposed:
        return None
    return Quantised(weight.scales[input], weight.codes[input]).values(weight.dtype)


def _expert(stack: Any, index: Any) -> Any:
    is_one = isinstance(index, int) or (isinstance(index, torch.Tensor) and not index.ndim)
    if not (isinstance(stack, Coded) and stack.ndim == 3 and is_one):
        return None
    held = Quantised(stack.scales[number := int(index)], stack.codes[number])
    with torch.inference_mode(False):
        return Coded(held, stack.dtype, stack.is_transposed)


# Each gives None for a call that it cannot shorten.
_SHORTCUTS: dict[Callable[..., Any], Callable[..., Any]] = {
    linear: _linear,
    embedding: _embedding,
    torch.Tensor.__getitem__: _expert,
}
