"""How far rounding moves a model's logits between two honest machines.

Machines add in different orders, so now and then one rounds a value up where another rounds it
down. From there on their rounding errors are unrelated. We get the same effect with one copy of
the model by reading a track twice, the second time with a few values nudged to their neighbour.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_NUDGE = 0.75 * 2**-8  # at most, as a share of a value; its effect is that of one BF16 rounding
_POOL_VALUES = 1 << 16  # random numbers cost more than the layers do, so we reuse a pool of them
_CLASSES = 64  # this divides the length of a row of `Scores`
_MEASURED_LOGITS = 8  # the highest of each row, since the others are seldom picked
_LEAST_LOGIT = -1e4  # in place of minus infinity


def peaks_of(scores: torch.Tensor) -> torch.Tensor:
    """For each row, the highest score in each class of ids. This is far quicker than a top-k."""
    return torch.unflatten(scores, 1, (-1, _CLASSES)).amax(1).clamp(min=_LEAST_LOGIT)


def noise_between(peaks: torch.Tensor, nudged: torch.Tensor) -> torch.Tensor:
    """For each row, the spread of the change in its highest logits."""
    top = peaks.topk(_MEASURED_LOGITS)
    return (nudged.gather(1, top.indices) - top.values).std(1)


@contextmanager
def dithered(model: Any, generator: torch.Generator) -> Iterator[None]:
    """Make the model round as another machine might. Any volunteer may compute in BF16."""
    pool = (2 * torch.rand(_POOL_VALUES, generator=generator) - 1) * _NUDGE
    pool = pool.to(model.device, model.dtype)

    def nudge(_: object, __: object, value: Any) -> Any:
        if not _is_activation(value):
            return None
        start = int(torch.randint(_POOL_VALUES, (), generator=generator))
        shares = pool.roll(start).repeat(value.numel() // _POOL_VALUES + 1)[: value.numel()]
        return value.addcmul(value, shares.view(value.shape).to(value.dtype))

    def round_to_bf16(_: object, __: object, value: Any) -> Any:
        return value.bfloat16().to(value.dtype) if _is_activation(value) else None

    with ExitStack() as hooks:
        for module in model.modules():
            has_matrix = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
            if has_matrix and module is not model.get_output_embeddings():
                hooks.enter_context(module.register_forward_hook(nudge))
            if model.dtype != torch.bfloat16:
                hooks.enter_context(module.register_forward_hook(round_to_bf16))
        yield


def _is_activation(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
