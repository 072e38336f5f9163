"""The names, types and files that `save_pretrained` would give a model, without writing it.

transformers renames tensors as it loads them, fuses some (a layer's experts, say), and ties
others. We run its reverse conversion once, on tensors without data, to learn what each live tensor
becomes when it is saved. Most are only renamed or sliced, which costs no copy. The others are
converted a layer at a time, so the model never exists twice.
"""

import copy
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode

from pulse_p2p.errors import BadInput
from pulse_p2p.model.tensors import is_pretrained
from pulse_p2p.publishing.adapters import adapted_layers
from pulse_p2p.publishing.checkpoints import companions_of
from pulse_p2p.publishing.complete import Shapes, check_tensors
from pulse_p2p.publishing.live import Pair
from pulse_p2p.weights.cast import needs_precision
from pulse_p2p.weights.checkpoint import read_companions
from pulse_p2p.weights.files import Files, json_object

_LAYER = re.compile(r".*?\.\d+\.|")


class _KeepViews(TorchFunctionMode):
    """Makes `contiguous()` do nothing."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **kwargs or {})


class SavedForm:
    """How the tensors in `outline` are saved. Only a transformers model's are changed at all."""

    def __init__(
        self,
        model: Any,
        outline: dict[str, torch.Tensor],
        dtype: torch.dtype | None,
        keep: Sequence[str],
    ) -> None:
        self._model, self._dtype, self._keep = model, dtype, keep
        self.shapes = {name: tensor.shape for name, tensor in outline.items()}
        self._ignored = set(getattr(model, "_keys_to_ignore_on_save", None) or ())
        precise = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        if dtype == torch.float16:
            precise.update(getattr(model, "_keep_in_fp32_modules", None) or ())
        self._precise = [re.compile(pattern.replace("*", ".*")) for pattern in precise]
        self._is_master: dict[str, bool] = {}

        saved = self._convert(dict(outline))
        self.saved_shapes = {name: tensor.shape for name, tensor in saved.items()}
        saved_names = {id(tensor): name for name, tensor in saved.items()}
        self._renamed = {n: saved_names[id(t)] for n, t in outline.items() if id(t) in saved_names}
        converted = outline.keys() - self._renamed.keys()
        self._slices = self._find_slices(outline) if converted else {}
        self._layers: dict[str, set[str]] = {}
        for name in converted - self._slices.keys():
            self._layers.setdefault(_layer_of(name), set()).add(name)
        # Each tied tensor with its source, by live and by saved names. An equal one is left out.
        self.tied = {} if _adapters_untie(model) else _ties(model)
        self.saved_ties = {
            self._renamed[name]: self._renamed[source]
            for name, source in self.tied.items()
            if name in self._renamed and source in self._renamed
        }

    def apply(self, pairs: Iterable[Pair]) -> Iterator[tuple[str, torch.Tensor, torch.dtype]]:
        """Each saved tensor, and the type to store it in. Unknown tensors pass as they are."""
        waiting: dict[str, dict[str, torch.Tensor]] = {}
        for name, tensor in pairs:
            if name in self._ignored:
                continue
            dtype = self._dtype_for(name, tensor)
            if self.shapes.get(name) != tensor.shape:
                yield name, tensor, dtype
            elif name in self._renamed:
                yield self._renamed[name], tensor, dtype
            elif name in self._slices:
                flat = tensor.contiguous().view(-1)
                for saved_name, like in self._slices[name].items():
                    part = flat[like.storage_offset() :].as_strided(like.shape, like.stride())
                    yield saved_name, part, dtype
            else:
                layer = _layer_of(name)
                # A copy, since a stream may reuse its buffer for the next tensor.
                waiting.setdefault(layer, {})[name] = tensor.to(dtype, copy=True)
                if waiting[layer].keys() == self._layers[layer]:
                    yield from self._converted(waiting.pop(layer))
        for tensors in waiting.values():
            missing = min(self._layers[_layer_of(min(tensors))] - tensors.keys())
            raise BadInput(f"{min(tensors)!r} came without {missing!r}, which is saved with it")

    def check(self, found: Shapes, *, saved: bool) -> None:
        """Refuse unless `found`, under saved or else live names, is all of this form's model."""
        expected, ties = (self.saved_shapes, self.saved_ties) if saved else (self.shapes, self.tied)
        patterns = getattr(self._model, "_keys_to_ignore_on_load_missing", None) or ()
        optional = {name for name in expected if any(re.search(p, name) for p in patterns)}
        optional |= {name for name, source in ties.items() if source in found}
        optional |= {source for name, source in ties.items() if name in found}
        check_tensors(found, expected, optional | self._ignored)

    def _dtype_for(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        if self._dtype is None or tensor.dtype != torch.float32:
            return tensor.dtype
        if name not in self._is_master:
            is_precise = any(pattern.search(name) for pattern in self._precise)
            self._is_master[name] = not is_precise and not needs_precision(name, self._keep)
        return self._dtype if self._is_master[name] else tensor.dtype

    @torch.inference_mode(False)  # in inference mode, a view does not know its base
    def _find_slices(self, outline: dict[str, torch.Tensor]) -> dict[str, dict[str, torch.Tensor]]:
        """Each saved tensor as a view of a live one. Empty if converting does more than slice."""
        blanks = {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in outline.items()}
        owners = {id(blank): name for name, blank in blanks.items()}
        try:
            with _KeepViews():
                saved = self._convert(dict(blanks))
        except RuntimeError:  # some step needed its copy
            return {}
        slices: dict[str, dict[str, torch.Tensor]] = {}
        for name, tensor in saved.items():
            owner = owners.get(id(tensor if tensor._base is None else tensor._base))
            if owner is None or tensor._version or tensor.dtype != blanks[owner].dtype:
                return {}
            slices.setdefault(owner, {})[name] = tensor
        return slices

    def _converted(
        self, tensors: dict[str, torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor, torch.dtype]]:
        for name, tensor in self._convert(tensors).items():
            if self.saved_shapes.get(name) != tensor.shape:
                raise BadInput(
                    f"{name!r} cannot be converted apart from the rest of the model; "
                    "save checkpoints and use `pulse-p2p publish --watch`"
                )
            yield name, tensor, tensor.dtype

    def _convert(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if not is_pretrained(self._model):
            return tensors
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self._model, tensors))


def model_files(model: Any) -> Files:
    """A model's config and generation config."""
    if not is_pretrained(model):
        return {}
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if _adapters_untie(model):
        config.tie_word_embeddings = False
    return saved_files(config, model.generation_config if model.can_generate() else None)


def saved_files(*things: Any) -> Files:
    """What configs, tokenizers and processors write."""
    with tempfile.TemporaryDirectory() as folder:
        for thing in things:
            if thing is not None:
                thing.save_pretrained(folder)
        return read_companions(Path(folder))


def from_config(config: Any) -> tuple[Any, Files]:
    """A model without data, if transformers knows its kind, and the files that go with it."""
    if not isinstance(config, str | os.PathLike):
        model = _empty_model(config.to_dict())
        return model, saved_files(config) if model is None else model_files(model)
    files = companions_of(os.fspath(config))
    return _empty_model(json_object(files["config.json"], f"{config}/config.json")), files


def _empty_model(settings: dict[str, Any]) -> Any:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    usual = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(settings.get("model_type", ""), "")
    kind = getattr(transformers, (settings.get("architectures") or [usual])[0], None)
    if kind is None or settings.get("quantization_config"):  # packing changes names and shapes
        return None
    return _build(kind, kind.config_class.from_dict(settings))


def empty_like(model: Any) -> Any:
    """The whole model that a live one's config describes, without data, if it can be built."""
    if not is_pretrained(model) or getattr(model, "hf_quantizer", None):
        return None
    config = copy.deepcopy(model.config)
    config._attn_implementation = "eager"  # the others may load kernels or ask for a GPU
    for kind in type(model).__mro__:
        if getattr(kind, "config_class", None) and not issubclass(kind, FSDPModule):
            with suppress(Exception):  # a user's subclass may need more than a config
                return _build(kind, config)
    return None


def _build(kind: Any, config: Any) -> Any:
    with torch.device("meta"), torch.random.fork_rng([]):  # the trainer's random numbers stay put
        return kind(config)


def _ties(model: Any) -> dict[str, str]:
    return model.get_expanded_tied_weights_keys(True) if is_pretrained(model) else {}


def _adapters_untie(model: Any) -> bool:
    """Whether one end of a tie has an adapter, so that the two differ once it is merged."""
    ends = [name for tie in _ties(model).items() for name in tie]
    adapted = tuple(f"{path}." for path in adapted_layers(model)) if ends else ()
    return any(name.startswith(adapted) for name in ends)


def _layer_of(name: str) -> str:
    match = _LAYER.match(name)
    return match[0] if match else ""
