"""Which of a version's tensors a volunteer may hold in 8 bits, and the room that they then take.

The rule reads only a tensor's name, shape and dtype, so every back end and the checker agree on
it, and a machine knows what a model needs before it downloads one.
"""

import math
import re
from collections.abc import Collection
from enum import StrEnum

from pulse_p2p.weights.cast import needs_precision
from pulse_p2p.weights.table import Tensor

# llama.cpp's Q8_0: each 32 neighbours in a row share an FP16 scale, and have one byte each.
Q8_BLOCK_VALUES = 32
Q8_BLOCK_BYTES = 2 + Q8_BLOCK_VALUES

# The published bits are then in a file, and each of these bounds what a step keeps in memory.
WAITING_SHARE = 1 / 8  # of a tensor's bytes: changes that are not yet in the file
CHANGES_SHARE = 1 / 8  # of the model's bytes: the step's own changes
EARLY_SHARE = 1 / 16  # of the model's bytes: those that were decoded while the patch was arriving
BLOCKS_SHARE = 1 / 8  # of a tensor's blocks: those that the step has derived again

_FLOATS = {"BF16", "F16", "F32"}
# Routers, convolutions, norms and the biases of experts are small, and rounding them costs most.
_SENSITIVE = re.compile(r"(^|\.)gate(\.|$)|router|expert_gate|conv|norm|bias$")


class Precision(StrEnum):
    """How a volunteer holds the weights that it generates with."""

    FULL = "full"
    EIGHT_BIT = "8bit"


def is_quantised(tensor: Tensor, precision: Precision = Precision.EIGHT_BIT) -> bool:
    """Whether a checkpoint's tensor is held in 8 bits. Three axes are a stack of experts."""
    return (
        precision == Precision.EIGHT_BIT
        and tensor.dtype in _FLOATS
        and len(tensor.shape) in (2, 3)
        and tensor.size_bytes > 0
        and tensor.shape[-1] % Q8_BLOCK_VALUES == 0
        and not _SENSITIVE.search(tensor.name)
        and not needs_precision(tensor.name)
    )


def held_bytes(tensor: Tensor, precision: Precision) -> int:
    if is_quantised(tensor, precision):
        return math.prod(tensor.shape) // Q8_BLOCK_VALUES * Q8_BLOCK_BYTES
    return tensor.size_bytes


def working_bytes(tensors: Collection[Tensor]) -> int:
    """The most host memory that following a run in 8 bits takes, besides the weights themselves."""
    published_bytes = sum(tensor.size_bytes for tensor in tensors)
    derived_bytes = sum(held_bytes(tensor, Precision.EIGHT_BIT) for tensor in tensors)
    largest_bytes = max((tensor.size_bytes for tensor in tensors), default=0)
    kept_bytes = (WAITING_SHARE + CHANGES_SHARE) * published_bytes + BLOCKS_SHARE * derived_bytes
    return int(kept_bytes) + 2 * largest_bytes  # one tensor at a time is read whole and derived
