"""The models that llama.cpp computes as transformers does, and their settings in its terms.

llama.cpp fixes some choices that a config leaves open, and would run a model that differs in one of
them without complaint. So each family lists what is assumed, and any other model is refused.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulse_p2p.errors import BadInput

Settings = dict[str, Any]  # GGUF's keys, without the architecture's name in front

_MOST_LAYERS, _MOST_EXPERTS = 512, 1024  # past these, llama.cpp ends the process
_YARN_DEFAULTS: Settings = {"attention_factor": None, "mscale": None, "mscale_all_dim": None}
_YARN_DEFAULTS |= {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_UNTURNED = 1e30  # a frequency that is divided by this stands still


class Unsupported(BadInput):
    """llama.cpp would not give this model's logits. The torch back end may."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the llama.cpp back end cannot run {what}")


@dataclass(frozen=True)
class Family:
    arch: str  # llama.cpp's name for it
    assumes: Mapping[str, Any]  # a setting that is absent or None counts as False
    settings: tuple[Callable[[Any], Settings], ...] = ()
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    layer_types: tuple[str, ...] = ("full_attention",)
    pairs_neighbours: bool = False  # RoPE turns neighbouring rows of a head, and not its two halves
    norms_lack_one: bool = False  # a checkpoint stores a norm's weights less 1


@dataclass(frozen=True)
class Blueprint:
    """What llama.cpp must be told of a model, apart from its weights."""

    family: Family
    config: Any  # of the text model, with its defaults filled in
    settings: Settings
    constants: dict[str, NDArray[np.float32]] = field(default_factory=dict)

    @classmethod
    def of(cls, whole_config: Any) -> "Blueprint":
        config, kind = whole_config.get_text_config(), whole_config.model_type
        family = FAMILIES.get(config.model_type)
        if not family or config.model_type not in (kind, f"{kind}_text"):
            raise Unsupported(f"models of the type {kind!r}")
        if getattr(whole_config, "quantization_config", None):
            raise Unsupported("a checkpoint that is already quantised")
        for key, assumed in family.assumes.items():
            if ((value := getattr(config, key, None)) or False) != assumed:
                raise Unsupported(f"a model whose {key} is {value!r:.50}")
        if odd := set(layer_types(config)) - set(family.layer_types):
            raise Unsupported(f"this model's layers of the type {min(odd)!r}")
        rope = _rope(config, "full_attention")
        if rope["rope_type"] not in family.rope_types:
            raise Unsupported(f"this model's RoPE of the type {rope['rope_type']!r}")
        settings = _sizes(config) | _rope_settings(config, rope)
        for more in family.settings:
            settings |= more(config)
        return cls(family, config, settings, _rope_divisors(config, rope))


def layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers


def head_size(config: Any, kind: str = "full_attention") -> int:
    layer = _layer(config, kind)
    return int(getattr(layer, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _layer(config: Any, kind: str) -> Any:
    """The settings of the first layer of a kind, for the models whose layers differ."""
    kinds = layer_types(config)
    if config.model_type != "gemma4_text" or kind not in kinds:
        return config
    if not hasattr(config, "per_layer_config"):
        raise Unsupported("Gemma 4 with this release of transformers")
    return config.per_layer_config[kinds.index(kind)]


def _require(is_met: object, what: str) -> None:
    if not is_met:
        raise Unsupported(what)


def _sizes(config: Any) -> Settings:
    heads, size = config.num_attention_heads, head_size(config)
    shared_heads = [_layer(config, kind).num_key_value_heads for kind in layer_types(config)]
    _require(0 < len(shared_heads) <= _MOST_LAYERS, f"a model of {len(shared_heads)} layers")
    _require(all(0 < n <= heads and heads % n == 0 for n in shared_heads), "these counts of heads")
    _require(size > 0 and size % 2 == 0, f"heads of the size {size}")
    return {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": len(shared_heads),
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", 0),
        "attention.head_count": heads,
        "attention.head_count_kv": shared_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }


def _rope(config: Any, kind: str) -> Settings:
    rope: Settings = config.rope_parameters.get(kind, config.rope_parameters)
    return rope


def _rope_settings(config: Any, rope: Settings) -> Settings:
    settings: Settings = {"rope.freq_base": float(rope["rope_theta"]), "rope.scaling.type": "none"}
    is_partial = rope.get("partial_rotary_factor", 1) != 1 and rope["rope_type"] != "proportional"
    _require(not is_partial or config.model_type.startswith("qwen3_5"), "this model's partial RoPE")
    if rope["rope_type"] == "yarn":
        for key, usual in _YARN_DEFAULTS.items():
            _require(rope.get(key, usual) == usual, f"YaRN with its own {key}")
        _require((rope.get("factor") or 0) >= 1, "YaRN without a factor")
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] in ("linear", "yarn"):
        settings["rope.scaling.type"] = rope["rope_type"]
        settings["rope.scaling.factor"] = float(rope["factor"])
    return settings


def _rope_divisors(config: Any, rope: Settings) -> dict[str, NDArray[np.float32]]:
    """llama.cpp takes two kinds of RoPE as a divisor for each of the plain frequencies."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    size = head_size(config)
    plain = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
    if rope["rope_type"] == "llama3":
        divisors = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
    elif rope["rope_type"] == "proportional":
        turned = int(rope.get("partial_rotary_factor", 1) * size // 2)
        divisors = np.where(np.arange(size // 2) < turned, rope.get("factor", 1), _UNTURNED)
    else:
        return {}
    return {"rope_freqs.weight": divisors.astype(np.float32)}


def _experts(config: Any) -> Settings:
    count = getattr(config, "num_local_experts", None) or config.num_experts
    used = getattr(config, "num_experts_per_tok", None) or config.top_k_experts
    _require(0 < used <= count <= _MOST_EXPERTS, f"a mixture that uses {used} of {count} experts")
    sizes = {
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "expert_shared_feed_forward_length": getattr(config, "shared_expert_intermediate_size", 0),
    }
    return {"expert_count": count, "expert_used_count": used} | {
        key: size for key, size in sizes.items() if size
    }


def _granite(config: Any) -> Settings:
    scales = {
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
    }
    _require(all(scales.values()), "a multiplier of zero")  # which it takes for none
    return scales | {"rope.scaling.finetuned": True}  # for Granite, this turns RoPE on


def _delta_net(config: Any) -> Settings:
    size, rope = config.linear_key_head_dim, config.rope_parameters
    groups, heads = config.linear_num_key_heads, config.linear_num_value_heads
    _require(size == config.linear_value_head_dim, "linear attention with two sizes of head")
    _require(0 < groups <= heads and heads % groups == 0, "these counts of heads")
    turned = int(head_size(config) * rope.get("partial_rotary_factor", 1))
    _require(0 < turned <= head_size(config) and turned % 2 == 0, "this model's partial RoPE")
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": size,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": size * heads,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
        "rope.dimension_count": turned,
        "rope.dimension_sections": [
            turned,
            turned,
            turned,
            0,
        ],  # text has one position for all three
    }


def _windows(config: Any) -> Settings:
    rope, is_local = _rope(config, "sliding_attention"), "sliding_attention".__eq__
    is_plain = rope["rope_type"] == "default" and rope.get("partial_rotary_factor", 1) == 1
    _require(is_plain and (config.sliding_window or 0) > 0, "this model's sliding windows")
    return {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": list(map(is_local, config.layer_types)),
        "rope.freq_base_swa": float(rope["rope_theta"]),
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }


def _query_scale(largest_layers: int) -> Callable[[Any], Settings]:
    """llama.cpp guesses Gemma's scale from its count of layers. RoPE's own factor corrects that."""

    def settings(config: Any) -> Settings:
        is_largest = config.num_hidden_layers == largest_layers
        guess = config.hidden_size // config.num_attention_heads if is_largest else config.head_dim
        ratio = math.sqrt(guess / config.query_pre_attn_scalar)
        return {"rope.scaling.attn_factor": math.sqrt(ratio)}  # it scales queries and keys alike

    return settings


def _soft_caps(config: Any) -> Settings:
    _require(config.attn_logit_softcapping and config.final_logit_softcapping, "it without caps")
    return {"attn_logit_softcapping": float(config.attn_logit_softcapping)}


def _gemma4(config: Any) -> Settings:
    kinds, size = config.layer_types, head_size(config, "sliding_attention")
    own = len(kinds) - config.num_kv_shared_layers  # the later layers use these ones' keys
    lenders = kinds[own - 2 : own] == ["sliding_attention", "full_attention"]
    _require(own >= 2 and (lenders or own == len(kinds)), "this model's shared keys")
    _require(config.use_bidirectional_attention != "all", "bidirectional attention")
    per_layer = config.hidden_size_per_layer_input or 0
    is_whole = not per_layer or config.vocab_size_per_layer_input == config.vocab_size
    _require(is_whole, "a model with two sizes of vocabulary")
    widths = [1 + (config.use_double_wide_mlp and layer >= own) for layer in range(len(kinds))]
    return {
        "feed_forward_length": [config.intermediate_size * width for width in widths],
        "embedding_length_per_layer_input": per_layer,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.key_length_swa": size,
        "attention.value_length_swa": size,
        "rope.dimension_count_swa": size,
    } | (_experts(config) if config.enable_moe_block else {})


_SILU = {"hidden_act": "silu"}
_GLOBAL = _SILU | {"sliding_window": False}
_UNBIASED = {"attention_bias": False}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": False}
_GEMMA = _UNBIASED | {"hidden_activation": "gelu_pytorch_tanh"}
_CAUSAL = {"use_bidirectional_attention": False}
_LLAMA_ROPES = "default", "linear", "yarn", "llama3"
_WINDOWED, _HYBRID = (("full_attention", f"{each}_attention") for each in ("sliding", "linear"))

FAMILIES = {  # by the `model_type` of the text model
    "llama": Family("llama", _SILU, (), _LLAMA_ROPES, pairs_neighbours=True),
    "mistral": Family("llama", _GLOBAL, (), _LLAMA_ROPES, pairs_neighbours=True),
    "mixtral": Family("llama", _GLOBAL, (_experts,), _LLAMA_ROPES, pairs_neighbours=True),
    "granite": Family("granite", _SILU, (_granite,), pairs_neighbours=True),
    "granitemoe": Family("granitemoe", _SILU, (_granite, _experts), pairs_neighbours=True),
    "qwen2": Family("qwen2", _SILU),
    "qwen2_moe": Family("qwen2moe", _SILU | _ALL_SPARSE | {"norm_topk_prob": False}, (_experts,)),
    "qwen3": Family("qwen3", _SILU | _UNBIASED),
    "qwen3_moe": Family(
        "qwen3moe", _GLOBAL | _UNBIASED | _ALL_SPARSE | {"norm_topk_prob": True}, (_experts,)
    ),
    "qwen3_5_text": Family(
        "qwen35", _SILU | _UNBIASED, (_delta_net,), layer_types=_HYBRID, norms_lack_one=True
    ),
    "qwen3_5_moe_text": Family(
        "qwen35moe",
        _SILU | _UNBIASED,
        (_delta_net, _experts),
        layer_types=_HYBRID,
        norms_lack_one=True,
    ),
    "gemma": Family(
        "gemma", _UNBIASED | _CAUSAL | {"hidden_act": "gelu_pytorch_tanh"}, norms_lack_one=True
    ),
    "gemma2": Family(
        "gemma2",
        _GEMMA | _CAUSAL,
        (_windows, _soft_caps, _query_scale(46)),
        ("default",),
        _WINDOWED,
        norms_lack_one=True,
    ),
    "gemma3_text": Family(
        "gemma3",
        _GEMMA | _CAUSAL | {"attn_logit_softcapping": False, "final_logit_softcapping": False},
        (_windows, _query_scale(62)),
        ("default", "linear"),
        _WINDOWED,
        norms_lack_one=True,
    ),
    "gemma4_text": Family("gemma4", _GEMMA, (_windows, _gemma4), ("proportional",), _WINDOWED),
}
