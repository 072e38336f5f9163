"""Write a version's changes into a live torch model, in place, on whatever devices it is on.

All the work of finding, converting and checking is done in `prepare`, on the host. `commit` only
scatters, one tensor at a time, so a device needs room for only one tensor's changes. A tensor that
is held in 8 bits is written in the same ways, with a block where another has a value.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from pulse_p2p.errors import BadInput, describe
from pulse_p2p.model.coded import Coded
from pulse_p2p.model.eight_bits import Quantised, ReadPart, Touched, quantise, touched_blocks
from pulse_p2p.model.host_copy import SPARSE_SHARE, Change, Changes
from pulse_p2p.model.placement import Placement, Plain, Pretrained
from pulse_p2p.model.stored import elements
from pulse_p2p.model.tensors import (
    TORCH_DTYPES,
    as_torch,
    describe_tensor,
    is_pretrained,
    torch_shape,
    unwrap,
    unwrap_name,
)
from pulse_p2p.weights.files import Files
from pulse_p2p.weights.parts import extra_tensors
from pulse_p2p.weights.snapshot import InMemory
from pulse_p2p.weights.table import Block, Table, Tensor, blocks_of

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_WRITABLE = torch.Tensor, torch.nn.Parameter, Coded

Read = Callable[[Tensor], Block]


class _Feed(NamedTuple):
    """A placement, and for each live tensor that it fills, the name of the result to take."""

    placement: Placement
    results: dict[str, str]


class _Scatter(NamedTuple):
    name: str
    indices: torch.Tensor
    values: torch.Tensor | Quantised  # with the latter, the indices count blocks


class Update(NamedTuple):
    changes: Changes
    scatters: list[_Scatter]
    copies: list[_Feed]


class Binding:
    """With `strict`, a checkpoint tensor that the model has no place for is refused.

    That does not apply to extra parts, such as a value head in a file of its own.
    """

    def __init__(
        self, model: torch.nn.Module, *, strict: bool = True, device: torch.device | None = None
    ) -> None:
        model = unwrap(model)
        self.model, self._strict, self._device = model, strict, device
        self._rules = Pretrained(model) if is_pretrained(model) else Plain()
        self._slots = dict(_slots(model))
        self._placed: tuple[tuple[Tensor, ...], list[_Feed]] = (), []
        self._held: tuple[Table, Files] | None = None  # the version that the model holds, if any

    @property
    def is_current(self) -> bool:
        """Whether the model has what was last committed. A failed undo makes it False."""
        return self._held is not None

    def place(self, read: Read) -> None:
        self.model.to(self._device)

    def vacate(self) -> None:
        self.model.cpu()

    def adopt(self, table: Table) -> None:
        """Record that the model already holds this version."""
        self._plan(table, {})  # this refuses a version that does not fill the model
        self._held = table, {}

    def prepare(self, changes: Changes) -> Update:
        """Work out what to write. No value changes, so the model may be in use."""
        feeds, update = self._plan(changes.table, changes.files), Update(changes, [], [])
        if not (self.is_current and changes.keeps_tensors):
            return update._replace(copies=feeds)
        for feed in feeds:
            if any(source in changes.changed for source in feed.placement.sources):
                if (scatters := self._scatters(feed, changes)) is None:
                    update.copies.append(feed)
                else:
                    update.scatters.extend(scatters)
        return update

    @torch.inference_mode()
    def commit(self, update: Update) -> None:
        """If this raises, the model is put back as it was, unless it held no version before."""
        before, self._held = self._held, None
        try:
            for scatter in update.scatters:
                _scatter(self._live(scatter.name), scatter)
            self._copy(update.copies, update.changes.new)
        except BaseException:
            if before is not None and update.changes.old:
                with suppress(RuntimeError):  # a lost device
                    # The plan is made afresh, since `prepare` may have untied a tensor.
                    self._copy(self._plan(*before), update.changes.old.__getitem__)
                    self._held = before
            raise
        self._held = update.changes.table, update.changes.files

    @torch.inference_mode()
    def refill(self, read: Read) -> None:
        """Write every tensor of the version that the model is meant to hold."""
        assert self._held
        self._copy(self._plan(*self._held), read)

    @torch.inference_mode()
    def audit(self, expected: InMemory, table: Table, *, repair: bool) -> list[str]:
        """The live tensors that differ in any bit from the version that was last committed."""
        wrong = []
        feeds = self._plan(table, expected.files)
        for name, value in self._results(feeds, expected.arrays.__getitem__):
            if not _holds(self._live(name), value):
                wrong.append(name)
                if repair:
                    _write(self._live(name), value)
        if repair:
            self._held = table, expected.files
        return wrong

    def _live(self, name: str) -> torch.Tensor:
        """A live tensor. We look it up each time, since `to()` may have replaced it."""
        tensor: torch.Tensor = getattr(*self._slots[name])
        return tensor

    def _copy(self, feeds: Iterable[_Feed], read: Read) -> None:
        for name, value in self._results(feeds, read):
            _write(self._live(name), value)
        if torch.accelerator.is_available():
            for device in {self._live(name).device for name in self._slots}:
                if device.type != "cpu":  # so that every stream sees the new weights
                    torch.accelerator.synchronize(device)

    def _results(self, feeds: Iterable[_Feed], read: Read) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole live tensors, on the host, as loading would make them. 8 bits come later."""
        for placement, results in feeds:
            target = self._live(placement.target)
            sources = [_cast(as_torch(read(t), t), target) for t in placement.sources]
            made = _convert(placement, sources)
            for name, result in results.items():
                live, value = self._live(name), _cast(made[result], self._live(name))
                yield name, live.oriented(value) if isinstance(live, Coded) else value

    def _scatters(self, feed: _Feed, changes: Changes) -> list[_Scatter] | None:
        """The sparse writes for one feed, or None if so much changed that copying is quicker."""
        if not feed.placement.convert:
            source = feed.placement.sources[0]
            if (change := changes.changed[source]).indices is None:
                return None
            old = partial(changes.old.part, source)
            each = [self._scatter_for(name, source, change, old) for name in feed.results]
            return list(filter(None, each)) if all(each) else None
        # A converter is a black box, so both versions go through it, and the results are compared.
        scatters, olds = [], dict(self._results([feed], changes.old.__getitem__))
        for name, value in self._results([feed], changes.new):
            made = describe_tensor(name, value.dtype, value.shape)
            new, before = (elements(_bytes(each), made) for each in (value, olds.pop(name)))
            if len(indices := np.flatnonzero(new != before)) > SPARSE_SHARE * new.size:
                return None
            change, old = Change(indices, new[indices]), partial(_part, before.view(np.uint8))
            if not (scatter := self._scatter_for(name, made, change, old)):
                return None
            scatters.append(scatter)
        return scatters

    def _scatter_for(
        self, name: str, tensor: Tensor, change: Change, old: ReadPart
    ) -> _Scatter | None:
        """`tensor` describes the bits that changed. Only blocks need the `old` ones."""
        if isinstance(live := self._live(name), Coded):
            touched = touched_blocks(tensor, old, change)
            return _Scatter(name, *touched) if touched else None
        assert change.indices is not None
        values = torch.from_numpy(change.values.view(np.uint8)).view(TORCH_DTYPES[tensor.dtype])
        return _Scatter(name, torch.from_numpy(change.indices).long(), values.to(live.dtype))

    def _plan(self, table: Table, files: Files) -> list[_Feed]:
        """Decide what fills each live tensor. Tied tensors are written only once."""
        if self._placed[0] != table.layout.tensors:
            self._placed = table.layout.tensors, self._place(table.layout.tensors, files)
        feeds = [_Feed(placement, dict(results)) for placement, results in self._placed[1]]
        fed = {name: feed for feed in feeds for name in feed.results}
        owners: dict[object, str] = {}
        ties = self._rules.ties()
        for name in sorted(fed, key=ties.__contains__):
            owner = owners.setdefault(_memory(self._live(name)), name)
            if owner != name and _digests(table, fed[owner]) == _digests(table, fed[name]):
                del fed[name].results[name]
            elif owner != name:
                self._untie(name, owner)
                owners[_memory(self._live(name))], ties = name, self._rules.ties()
        partners = {source: name for name, source in ties.items()} | ties
        for name in self._slots:
            if name in fed or (memory := _memory(self._live(name))) in owners:
                continue
            if (partner := partners.get(name, "")) in fed:
                fed[partner].results[name], owners[memory] = partner, name
            elif not self._rules.may_be_missing(name):
                raise BadInput(f"the model has the tensor {name!r}, which this version lacks")
        return [feed for feed in feeds if feed.results]

    def _place(self, tensors: tuple[Tensor, ...], files: Files) -> list[_Feed]:
        feeds, seen, extra = [], set(), extra_tensors(files)
        for placement in self._rules.place(tensors, self._slots):
            if placement.target not in self._slots:
                is_needed = self._strict and placement.sources[0] not in extra
                if is_needed and not self._rules.may_be_unused(placement.target):
                    raise BadInput(
                        f"the model has no place for the tensor {placement.sources[0].name!r}; "
                        "pass strict=False to leave such tensors out"
                    )
                continue
            made = self._dry_run(placement)
            for name, value in made.items():
                if name in seen:
                    raise BadInput(f"two tensors of this version would both load into {name!r}")
                seen.add(name)
                shape = tuple(self._live(name).shape) if name in self._slots else "no place"
                if tuple(value.shape) != shape:
                    raise BadInput(
                        f"the tensor {name!r} has the shape {tuple(value.shape)} in this version, "
                        f"but {shape} in the model"
                    )
            feeds.append(_Feed(placement, {name: name for name in made}))
        return feeds

    def _dry_run(self, placement: Placement) -> dict[str, torch.Tensor]:
        """Run a placement on tensors without data, to learn the names and shapes that it makes."""
        dtype, blanks = self._live(placement.target).dtype, []
        for source in placement.sources:
            theirs = TORCH_DTYPES.get(source.dtype)
            if theirs != dtype and not {theirs, dtype} <= _FLOATS:
                raise BadInput(f"the tensor {source.name!r} is {source.dtype}, not {dtype} as here")
            blanks.append(torch.empty(torch_shape(source), dtype=dtype, device="meta"))
        try:
            return _convert(placement, blanks)
        except (RuntimeError, ValueError) as error:
            raise BadInput(
                f"cannot make the tensor {placement.target!r}: {describe(error)}"
            ) from None

    def _untie(self, name: str, owner: str) -> None:
        """Give a tied tensor its own memory, as `from_pretrained` does if their values differ."""
        if name not in self._rules.ties():
            raise BadInput(f"the model ties {name!r} to {owner!r}, but in this version they differ")
        shared = self._live(name)
        own = torch.nn.Parameter(shared.detach().clone(), shared.requires_grad)
        setattr(*self._slots[name], own)
        self._rules.untied(name)


def _slots(model: torch.nn.Module) -> Iterator[tuple[str, tuple[torch.nn.Module, str]]]:
    """The module and attribute of each tensor that a checkpoint would hold."""
    modules = {
        unwrap_name(f"{path}.").removesuffix("."): module
        for path, module in model.named_modules(remove_duplicate=False)
    }
    for key, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor):
            continue
        path, _, attribute = (name := unwrap_name(key)).rpartition(".")
        is_own = getattr(modules.get(path), attribute, None) is tensor
        if not is_own or tensor.is_meta or type(tensor) not in _WRITABLE:
            raise BadInput(
                f"the model's {name!r} is sharded, quantised, offloaded or computed, "
                "so it cannot be updated in place"
            )
        yield name, (modules[path], attribute)


def _convert(placement: Placement, values: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    return placement.convert(values) if placement.convert else {placement.target: values[0]}


def _cast(value: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """8-bit weights are derived from the published bits, whatever type the model computes in."""
    return value if isinstance(live, Coded) else value.to(live.dtype)


def _write(live: torch.Tensor, value: torch.Tensor) -> None:
    if isinstance(live, Coded):
        quantise(value, into=live.held)
    else:
        _bits(live).copy_(_bits(value))


def _holds(live: torch.Tensor, value: torch.Tensor) -> bool:
    if isinstance(live, Coded):
        return all(map(_holds, live.held, quantise(value)))
    return torch.equal(_bits(live).cpu(), _bits(value))


def _scatter(live: torch.Tensor, scatter: _Scatter) -> None:
    if isinstance(scatter.values, Quantised):
        assert isinstance(live, Coded)
        Touched(scatter.indices, scatter.values).write(live.held)
        return
    if live.dtype != scatter.values.dtype:
        raise BadInput(f"the model's {scatter.name!r} changed its dtype; prepare again")
    indices, values = scatter.indices.to(live.device), _bits(scatter.values).to(live.device)
    if live.is_contiguous():
        _bits(live).view(-1).scatter_(0, indices, values)
    else:
        _bits(live).index_put_(torch.unravel_index(indices, live.shape), values)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every device copies and compares exactly."""
    return tensor.detach().view(_BITS[tensor.element_size()])


def _bytes(tensor: torch.Tensor) -> Block:
    return tensor.reshape(-1).view(torch.uint8).numpy()


def _part(data: Block, offset: int, size_bytes: int) -> Block:
    return data[offset : offset + size_bytes]


def _memory(tensor: torch.Tensor) -> object:
    """A key that is equal for tensors that share their memory."""
    tensor = tensor.codes if isinstance(tensor, Coded) else tensor
    start = tensor.data_ptr() if tensor.numel() else id(tensor)
    return tensor.device, start, tensor.shape, tensor.stride()


def _digests(table: Table, feed: _Feed) -> list[bytes]:
    return [table.digest(block) for source in feed.placement.sources for block in blocks_of(source)]
