"""Builds a transformers model on the host from a version's weights.

A `Subscriber` of a plain module needs no transformers, so it is imported only where it is used.
"""

import logging
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch

from pulse_p2p.errors import BadInput, PulseError, describe
from pulse_p2p.model.binding import Binding, Read
from pulse_p2p.model.differences import OFFLINE, read_config
from pulse_p2p.model.hollow import Blank, Hollow
from pulse_p2p.model.host_copy import Changes
from pulse_p2p.model.tensors import TORCH_DTYPES, as_torch
from pulse_p2p.weights.files import Files
from pulse_p2p.weights.precision import Precision, is_quantised

log = logging.getLogger(__name__)

_BUILDING = threading.Lock()  # transformers changes torch's default dtype while it builds a model


class Holder(Protocol):
    """A model whose weights can be written in place. `Binding` is the one for torch."""

    @property
    def model(self) -> Any: ...

    @property
    def is_current(self) -> bool:
        """Whether the model has what was last committed."""

    def prepare(self, changes: Changes) -> Any:
        """Work out what `commit` is to write. No value changes, so the model may be in use."""

    def commit(self, update: Any) -> None: ...

    def place(self, read: Read) -> None:
        """Take its room on its device. `read` gives the tensors of the version that it holds."""

    def vacate(self) -> None: ...


class Recipe(NamedTuple):
    """How to build a model. The dtype "auto" is the one that its config or its weights have."""

    device: torch.device
    dtype: str = "auto"
    precision: Precision = Precision.FULL
    build: "Callable[[Changes, Recipe], Holder] | None" = None  # by default, with transformers


def build(changes: Changes, recipe: Recipe) -> Binding:
    """The caller places the model on the recipe's device, once it has made room there."""
    import transformers

    with explained():
        config = servable_config(changes.files)
    tensors, is_8bit = changes.table.layout.tensors, recipe.precision == Precision.EIGHT_BIT
    state, is_hollow = dict[str, torch.Tensor](), is_8bit or changes.is_on_disk
    for tensor in tensors:
        if is_hollow and is_quantised(tensor):
            state[tensor.name] = Blank(tensor.shape, TORCH_DTYPES[tensor.dtype])
        else:  # on a CPU, the model would otherwise share its memory with the host copy
            values = as_torch(changes.new(tensor), tensor)
            state[tensor.name] = values.clone() if recipe.device.type == "cpu" else values
    with _BUILDING, explained():
        kind = _model_class(config)
        if kind.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        model = kind.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=recipe.dtype,
            attn_implementation=None,  # a config may name a kernel to download and run
            experts_implementation="eager" if is_8bit else None,  # others would decode them all
            generation_config=transformers.GenerationConfig(),  # type: ignore[no-untyped-call]
            **OFFLINE,
        )
        if is_hollow:
            binding: Binding = Hollow(model, tensors, recipe.precision, recipe.device)
        else:
            binding = Binding(model, strict=False, device=recipe.device)
        binding.adopt(changes.table)
    return binding


def servable_config(files: Files) -> Any:
    """Raises for a model that we could not build, whatever its weights."""
    config = read_config(files)
    if getattr(config, "quantization_config", None):
        raise BadInput("it is quantised; serve it with `node --engine` or `node --out`")
    _model_class(config)
    return config


def _model_class(config: Any) -> Any:
    """A model that also takes pictures or sound, such as Qwen3-VL, can be given text alone."""
    import transformers

    kind = type(config)
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    if kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING and not config.is_encoder_decoder:
        return transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[kind]
    raise BadInput(f"transformers has no causal language model for {config.model_type!r}")


@contextmanager
def explained() -> Iterator[None]:
    """The boundary with transformers, which raises whatever it likes on a publisher's files."""
    try:
        yield
    except PulseError:
        raise
    except Exception as error:
        log.debug("transformers failed", exc_info=True)
        raise BadInput(f"{type(error).__name__}: {describe(error)}") from None


def usable_device(name: str | None) -> torch.device:
    """The named device, or the best one."""
    best = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    try:
        return torch.zeros(1, device=name or best or "cpu").device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BadInput(f"cannot use the device {name!r}: {describe(error)[:200]}") from None


def cache_name(parameters: Container[str]) -> str:
    """Which parameter of a model's `forward` takes its cache. It differs among releases."""
    return next((n for n in ("cache", "cache_params") if n in parameters), "past_key_values")
