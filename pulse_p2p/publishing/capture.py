"""Copy what a trainer passes to `publish` into a buffer, whole and in its saved form."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from pulse_p2p.errors import BadInput
from pulse_p2p.model.tensors import is_pretrained
from pulse_p2p.publishing import live, parallel
from pulse_p2p.publishing.adapters import base_model
from pulse_p2p.publishing.complete import check_snapshot
from pulse_p2p.publishing.live import Pair, Weights
from pulse_p2p.publishing.saved import SavedForm, empty_like, from_config, model_files, saved_files
from pulse_p2p.publishing.staging import Buffer
from pulse_p2p.weights.files import Files

log = logging.getLogger(__name__)


class Captured(NamedTuple):
    """What a filled buffer still needs to become a snapshot."""

    files: Files
    tied: Mapping[str, str]


class _Plan(NamedTuple):
    """How to publish one model, or any stream. It is kept, as it is slower to make than a copy."""

    form: SavedForm
    files: Files
    whole: SavedForm | None  # what the filled buffer must match, unless that is checked already


class Capture:
    def __init__(
        self, config: Any, dtype: torch.dtype | None, keep: Sequence[str], allow_partial: bool
    ) -> None:
        self._dtype, self._keep, self._allow_partial = dtype, keep, allow_partial
        model, files = (None, {}) if config is None else from_config(config)
        form = self._form_of_empty(model)
        self._streams = _Plan(form, files, form)
        self._model: tuple[object, _Plan] | None = None
        self._tokenizer: tuple[Any, Files] = None, {}
        self._has_warned = False

    def take(self, weights: Weights, tokenizer: Any, buffer: Buffer) -> Captured:
        if isinstance(weights, nn.Module):
            model = base_model(weights)
            plan = self._plan_for(model)
            pairs = (
                parallel.gather(model) if parallel.is_split(model) else live.model_tensors(model)
            )
        else:
            plan, pairs = self._streams, live.named_tensors(weights)
        # In a stream, the same address may be a buffer that is being reused.
        ties = plan.form.tied if isinstance(weights, nn.Module | Mapping) else {}
        try:
            buffer.fill(plan.form.apply(_gathered(pairs, ties)))
        except Exception:
            _drain(pairs)  # the other ranks are still gathering
            raise
        if not self._allow_partial:
            self._check(plan, buffer, weights)
        if tokenizer is not self._tokenizer[0]:
            self._tokenizer = tokenizer, saved_files(tokenizer)
        return Captured({**plan.files, **self._tokenizer[1]}, plan.form.saved_ties)

    def _check(self, plan: _Plan, buffer: Buffer, weights: Weights) -> None:
        """Refuse a part of a model: by every name if the config gives them, or else by sizes."""
        if plan.whole is None:
            return
        shapes = buffer.shapes()
        if shapes.keys() & plan.whole.saved_shapes.keys():
            plan.whole.check(shapes, saved=True)
            return
        check_snapshot(buffer.snapshot(plan.files, {}))
        if not plan.files and not self._has_warned and _may_be_one_part(weights):
            self._has_warned = True
            log.warning(
                "with no config, nothing shows whether this rank holds the whole model; pass "
                "config= to have that checked, or allow_partial=True to publish it as it is"
            )

    def _plan_for(self, model: nn.Module) -> _Plan:
        """The last plan, unless the model or the shapes of its parameters have changed."""
        key = (
            model,
            [
                None if tensor is None else tensor.shape
                for module in model.modules()
                for tensor in (*module._parameters.values(), *module._buffers.values())
            ],
        )
        if not self._model or self._model[0] != key:
            try:
                self._model = key, self._make_plan(model)
            except Exception:
                join_gathers(model)
                raise
        return self._model[1]

    def _make_plan(self, model: nn.Module) -> _Plan:
        outline = live.model_outline(model)
        files = {**self._streams.files, **model_files(model)}
        whole = self._form_of_empty(empty_like(model))
        if parallel.is_split(model):  # its tensors arrive as a stream of the whole model's
            return _Plan(whole, files, whole)
        form = SavedForm(model, outline, self._dtype, self._keep)
        if whole.shapes:
            if not self._allow_partial:
                whole.check(form.shapes, saved=False)
            return _Plan(form, files, None)
        return _Plan(form, files, whole if is_pretrained(model) else self._streams.whole)

    def _form_of_empty(self, model: Any) -> SavedForm:
        outline = {} if model is None else dict(model.state_dict())
        return SavedForm(model, outline, self._dtype, self._keep)


def join_gathers(weights: Weights) -> None:
    """Join in the gathers that the publishing rank may be making, and keep nothing."""
    if not isinstance(weights, nn.Module):
        _drain(live.named_tensors(weights))
    elif parallel.is_split(model := base_model(weights)):
        with suppress(BadInput):  # the publishing rank raises it
            _drain(parallel.gather(model))
    elif live.has_dtensors(model):
        _drain(live.model_tensors(model, merge=False))


def _may_be_one_part(weights: Weights) -> bool:
    """Whether there are other ranks, and no sign that they hold the same tensors as this one."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    if isinstance(weights, nn.parallel.DistributedDataParallel):
        return weights.process_group.size() < dist.get_world_size()
    tensors = weights.parameters() if isinstance(weights, nn.Module) else ()
    meshes = (tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    return all(mesh.size() < dist.get_world_size() for mesh in meshes)


def _drain(pairs: Iterable[Pair]) -> None:
    for name, tensor in pairs:
        if isinstance(tensor, DTensor):
            live.whole(name, tensor)


def _gathered(pairs: Iterable[Pair], ties: Mapping[str, str]) -> Iterator[Pair]:
    """Whole tensors. A tied one that shares its source's memory is left out, to save a copy."""
    sources: dict[str, torch.Tensor | None] = dict.fromkeys(ties.values())
    for name, tensor in pairs:
        whole = live.whole(name, tensor)
        if name in sources:
            sources[name] = tensor
        source = sources[ties[name]] if name in ties else None
        if source is None or _address(source) != _address(tensor):
            yield name, whole


def _address(tensor: torch.Tensor) -> object:
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return local.device, local.data_ptr() or id(tensor), local.dtype, local.shape, local.stride()
