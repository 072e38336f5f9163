"""A transformers model that never exists on the host at full precision, not even while it loads.

transformers builds it around blanks. When it is placed, each blank is replaced by room on the
device, for codes or for values, and that is filled from the published bits a tensor at a time.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from pulse_p2p.errors import BadInput
from pulse_p2p.model.binding import Binding, Read
from pulse_p2p.model.coded import Coded
from pulse_p2p.model.eight_bits import room
from pulse_p2p.model.placement import Placement, Pretrained
from pulse_p2p.weights.precision import Q8_BLOCK_VALUES, Precision, is_quantised
from pulse_p2p.weights.table import Tensor

_HOST = torch.device("cpu")


class Hollow(Binding):
    """The model was built from these tensors, with a `Blank` for each of the large ones."""

    def __init__(
        self, model: Any, tensors: Sequence[Tensor], precision: Precision, device: torch.device
    ) -> None:
        state = model.state_dict(keep_vars=True)
        self._blanks = [name for name, live in state.items() if isinstance(live, Blank)]
        self._axes = block_axes(model, tensors) if precision == Precision.EIGHT_BIT else {}
        self._empty(model, _HOST)
        super().__init__(model, strict=False, device=device)

    def place(self, read: Read) -> None:
        assert self._device
        self._empty(self.model, self._device)
        super().place(read)
        self.refill(read)

    def vacate(self) -> None:
        """The weights are dropped, since the host may have no room for them."""
        self._empty(self.model, _HOST)
        super().vacate()

    @torch.inference_mode(False)
    def _empty(self, model: Any, device: torch.device) -> None:
        """Give each tensor that was a blank new room. Tied ones stay tied."""
        state, rooms = model.state_dict(keep_vars=True), dict[int, torch.Tensor]()
        for name in self._blanks:
            if id(old := state[name]) not in rooms:
                new = _room(old.shape, old.dtype, self._axes.get(name), device)
                is_parameter = isinstance(old, torch.nn.Parameter)
                rooms[id(old)] = torch.nn.Parameter(new, False) if is_parameter else new
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, rooms[id(old)])


class Blank(torch.Tensor):
    """A tensor without memory. It claims to be on the CPU, or transformers would fill it in."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype) -> Self:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_HOST)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.equal.default:
            return True  # so weights are tied; a `Binding` unties those whose bits differ
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "device"}
        args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        return tree_map_only(torch.Tensor, lambda t: Blank(t.shape, t.dtype), func(*args, **kwargs))


def _room(
    shape: Sequence[int], dtype: torch.dtype, axis: int | None, device: torch.device
) -> torch.Tensor:
    if axis is None:
        return torch.empty(shape, dtype=dtype, device=device)
    *stack, rows, width = shape
    held = room((*stack, width, rows) if axis == -2 else shape, device)
    return Coded(held, dtype, is_transposed=axis == -2)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def block_axes(model: Any, tensors: Sequence[Tensor]) -> dict[str, int]:
    """The live tensors that 8 bits hold, each with the axis along which its blocks run."""
    state, axes = model.state_dict(keep_vars=True), dict[int, int]()
    for placement in Pretrained(model).place(tensors, state):
        if placement.target in state and any(map(is_quantised, placement.sources)):
            axes |= {id(state[name]): axis for name, axis in _axes(placement).items()}
    return {name: axes[id(live)] for name, live in state.items() if id(live) in axes}


def _axes(placement: Placement) -> dict[str, int]:
    """A converter is a black box, so it is given each value's place in its block."""
    if not placement.convert:
        return {placement.target: -1}
    places, axes = torch.arange(Q8_BLOCK_VALUES, dtype=torch.int8), {}

    def marked(shape: Sequence[int]) -> torch.Tensor:
        return places.repeat(shape[-1] // Q8_BLOCK_VALUES).expand(*shape[:-1], -1)

    marks = [
        marked(source.shape) if is_quantised(source) else places.new_zeros(source.shape)
        for source in placement.sources
    ]
    for name, made in placement.convert(marks).items():
        if torch.equal(made, marked(made.shape)):
            axes[name] = -1
        elif made.ndim > 1 and torch.equal(made.mT, marked(made.mT.shape)):
            axes[name] = -2
        else:
            raise BadInput(f"it cannot be held in 8 bits, since loading rearranges {name!r}")
    return axes
