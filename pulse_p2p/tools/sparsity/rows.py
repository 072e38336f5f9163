"""The rows of a sparsity report's tables."""

from msgspec import Struct


class Update(Struct, frozen=True):
    """What changes between two checkpoints, and the size of one patch that covers it."""

    old_step: int
    new_step: int
    share: float  # of the weights, counting each whose bits differ
    patch_bytes: int

    @property
    def steps(self) -> int:
        return self.new_step - self.old_step


class Layer(Struct, frozen=True):
    name: str
    weights: int
    changed: int
    patch_bytes: int


class Magnitude(Struct, frozen=True):
    """The weights whose old absolute value is below 2**exponent, but not below half of that.

    The lowest exponent of a type also takes its zeros and subnormals.
    """

    exponent: int
    weights: int
    changed: int
