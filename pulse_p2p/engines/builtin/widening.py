"""Faster half-precision layers on a CPU that has no instructions for them, as most at home don't.

With AVX2, torch multiplies one token at a time, so a batch gains nothing. Widening the weights to
FP32, a slice at a time, is three times as fast for 16 tokens and six times for 64. With AVX-512,
torch emulates the instructions, and widening is nearly four times as fast for 512 tokens. Both ways
sum in FP32, but in another order, so a reply that must be repeatable does not use this.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from pulse_p2p.model.coded import Coded

_CPU = torch.cpu.get_capabilities()
IS_NEEDED = _CPU.get("avx2") and not _CPU.get("avx512_bf16")
_HALVES = torch.bfloat16, torch.float16
_MIN_TOKENS = 32 if _CPU.get("avx512_f") else 4  # for fewer, widening costs more than it saves
_SLICE_VALUES = 1 << 20  # a widened slice stays in the CPU's cache


def widened(model: Any, token_count: int) -> AbstractContextManager[object]:
    """A context for one forward pass over this many tokens."""
    is_slow = IS_NEEDED and model.device.type == "cpu" and model.dtype in _HALVES
    return _Widening() if is_slow and token_count >= _MIN_TOKENS else nullcontext()


class _Widening(TorchFunctionMode):
    def __init__(self) -> None:
        self._slice = torch.empty(_SLICE_VALUES, dtype=torch.float32)  # new memory is slow to touch

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is linear:
            func = self._linear
        elif func is scaled_dot_product_attention:
            func = _attend
        return func(*args, **kwargs or {})

    def _linear(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        is_half = weight.dtype in _HALVES and not isinstance(weight, Coded)  # which widens itself
        if not is_half or input.shape[:-1].numel() < _MIN_TOKENS:
            return linear(input, weight, bias)
        wide = input.float()
        parts = [
            linear(wide, self._slice[: rows.numel()].view(rows.shape).copy_(rows))
            for rows in torch.split(weight, _SLICE_VALUES // weight.shape[1])
        ]
        output = torch.cat(parts, -1) if parts[1:] else parts[0]
        return (output if bias is None else output + bias).to(input.dtype)


def _attend(query: torch.Tensor, *tensors: Any, **options: Any) -> torch.Tensor:
    def widen(value: Any) -> Any:
        return value.float() if getattr(value, "dtype", None) in _HALVES else value

    wide = {name: widen(value) for name, value in options.items()}
    return scaled_dot_product_attention(*map(widen, (query, *tensors)), **wide).to(query.dtype)
