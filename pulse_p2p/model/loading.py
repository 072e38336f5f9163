"""Builds a transformers model on the host from a version's weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from pulse_p2p.errors import BadInput, PulseError, describe
from pulse_p2p.model.binding import Binding
from pulse_p2p.model.differences import OFFLINE
from pulse_p2p.model.host_copy import Changes
from pulse_p2p.model.tensors import as_torch

log = logging.getLogger(__name__)


def build(config: Any, changes: Changes, dtype: str, device: torch.device) -> Binding:
    """The caller moves the model to `device`, once it has made room there."""
    if getattr(config, "quantization_config", None):
        raise BadInput("it is quantised; serve it with `node --engine` or `node --out`")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise BadInput(f"transformers has no causal language model for {config.model_type!r}")
    state = {t.name: as_torch(changes.new(t), t) for t in changes.table.layout.tensors}
    if device.type == "cpu":  # or the model would be the host copy
        state = {name: tensor.clone() for name, tensor in state.items()}
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if kind.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    model = kind.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        attn_implementation=None,  # a config may name a kernel to download and run
        experts_implementation=None,
        generation_config=transformers.GenerationConfig(),  # type: ignore[no-untyped-call]
        **OFFLINE,
    )
    binding = Binding(model, strict=False)
    binding.adopt(changes.table)
    return binding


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
