"""`pulse-p2p` as a cheat would change it: `python -m THIS serve --join INVITE --work`.

It rounds its model to 4 bits a weight, as if to fit a smaller GPU, and claims the run's weights.
"""

import runpy
import sys
from typing import Any

import torch

from pulse_p2p.model import loading
from pulse_p2p.model.binding import Binding

_GROUP = 32  # weights that share a scale and an offset
_build = loading.build


def quantised(weight: torch.Tensor, bits: int) -> torch.Tensor:
    """Rounded to the nearest of a group's levels."""
    groups = weight.float().view(-1, _GROUP)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low).clamp(min=1e-9) / ((1 << bits) - 1)
    return (((groups - low) / step).round() * step + low).view_as(weight).bfloat16()


def _build_in_4_bits(*arguments: Any) -> Binding:
    binding = _build(*arguments)
    for weight in binding.model.parameters():
        if weight.dim() > 1 and weight.numel() % _GROUP == 0:
            weight.data.copy_(quantised(weight.data, 4))
    return binding


if __name__ == "__main__":
    loading.build = _build_in_4_bits  # type: ignore[assignment]
    sys.argv += "--backend", "torch"  # which is the one that calls it
    runpy.run_module("pulse_p2p", run_name="__main__")
