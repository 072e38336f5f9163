"""What a model takes in memory, as far as its table of tensors and its config tell.

A config is the publisher's text, and architectures spell it in many ways. A setting that is missing
or is no count is taken as zero, which leaves only the weights to go by.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pulse_p2p.errors import BadInput
from pulse_p2p.weights.files import CONFIG, Files, json_object
from pulse_p2p.weights.precision import Precision, held_bytes, is_quantised
from pulse_p2p.weights.table import Tensor

VALUE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_FLOATS = "BF16", "F16", "F32", "F64"
_STATE_SHAPE = "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"
_USUAL_CONTEXT = 4096
_MOST = 1 << 30  # no setting is honestly larger


@dataclass(frozen=True)
class Sizes:
    tensors: Sequence[Tensor]
    files_bytes: int = 0
    dtype: str = ""  # what torch computes in, if the config says
    context: int = _USUAL_CONTEXT
    vocabulary: int = 0
    width: int = 0
    inner_width: int = 0  # of the feed-forward layers that one token passes at once
    cached_values: int = 0  # the keys and values of one token
    state_bytes: int = 0  # what the recurrent layers keep for one sequence, in FP32
    is_mixture: bool = False

    @classmethod
    def of(cls, tensors: Sequence[Tensor], files: Files) -> "Sizes":
        config: dict[str, Any] = {}
        with suppress(BadInput):
            config = json_object(files.get(CONFIG, b"{}"), CONFIG)
        if isinstance(text := config.get("text_config"), dict):
            config |= text
        width = _count(config, "hidden_size", "n_embd", "d_model")
        heads = _count(config, "num_attention_heads", "n_head", "n_heads")
        head_size = _count(config, "head_dim") or width // max(heads, 1)
        layers = _count(config, "num_hidden_layers", "n_layer", "n_layers")
        recurrent_layers = 0
        if isinstance(kinds := config.get("layer_types"), list):
            recurrent_layers = kinds.count("linear_attention")
            layers = sum("attention" in str(kind) and "linear" not in str(kind) for kind in kinds)
        experts = _count(config, "num_experts_per_tok")
        expert_width = _count(config, "moe_intermediate_size", "intermediate_size")
        return cls(
            tensors,
            files_bytes=sum(map(len, files.values())),
            dtype=str(config.get("dtype") or config.get("torch_dtype")),
            context=_count(config, "max_position_embeddings", "n_positions") or _USUAL_CONTEXT,
            vocabulary=_count(config, "vocab_size"),
            width=width,
            inner_width=experts * expert_width or _count(config, "intermediate_size") or 4 * width,
            cached_values=2 * layers * (_count(config, "num_key_value_heads") or heads) * head_size,
            state_bytes=4
            * recurrent_layers
            * math.prod(_count(config, key) for key in _STATE_SHAPE),
            is_mixture=experts > 0,
        )

    @property
    def published_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)

    @property
    def largest(self) -> "Sizes":
        """The largest tensor alone. In nearly every model that is the embeddings."""
        return Sizes(sorted(self.tensors, key=lambda tensor: tensor.size_bytes)[-1:])

    @property
    def has_own_head(self) -> bool:
        return any(tensor.name.endswith("lm_head.weight") for tensor in self.tensors)

    def weights_bytes(self, precision: Precision, value_bytes: int | None = None) -> int:
        """With `value_bytes`, the floats that are not in 8 bits are cast to that size."""
        return sum(
            value_bytes * math.prod(tensor.shape)
            if value_bytes and tensor.dtype in _FLOATS and not is_quantised(tensor, precision)
            else held_bytes(tensor, precision)
            for tensor in self.tensors
        )


def _count(config: Mapping[str, Any], *spellings: str) -> int:
    values = map(config.get, spellings)
    return next((value for value in values if type(value) is int and 0 < value < _MOST), 0)
