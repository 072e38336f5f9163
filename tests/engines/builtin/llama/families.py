"""A tiny model of each family that llama.cpp runs, with the settings that real ones have."""

from functools import partial

import torch
import transformers

from tests.model.models import tiny

WIDE = {"hidden_size": 64, "intermediate_size": 96}  # so that rows are whole 8-bit blocks
_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 64.0}
_YARN |= {"original_max_position_embeddings": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": 32}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"]}
_WINDOWS = {"head_dim": 32, "sliding_window": 16}
_WINDOWS |= {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
}
_GEMMA_3 = _WINDOWS | {"query_pre_attn_scalar": 48, "rope_parameters": _GEMMA_3_ROPE}
_GEMMA_4 = _WINDOWS | {"global_head_dim": 64, "final_logit_softcapping": 30.0}
_GEMMA_4_SMALL = _GEMMA_4 | {"vocab_size_per_layer_input": 257, "hidden_size_per_layer_input": 32}
_GEMMA_4_SMALL |= {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2}
_GEMMA_4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA_4_MIXTURE = _GEMMA_4 | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
_GEMMA_4_MIXTURE |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA_4_MIXTURE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5}
_GRANITE |= {"attention_multiplier": 0.1}


def wide(kind="llama", dtype=torch.bfloat16, **settings):
    return _stirred(tiny(kind, dtype=dtype, **WIDE | {"initializer_range": 0.15} | settings))


def with_pictures(kind, text, vision, dtype=torch.bfloat16):
    """As the makers publish it, with the text model inside another."""
    text = wide(f"{kind}_text", **text).config.to_dict()
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    return _stirred(
        transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    )


@torch.no_grad()
def _stirred(model):
    """Norms and biases start out neutral, which would hide one that is misplaced."""
    for weight in model.state_dict().values():
        if weight.ndim == 1 or not weight.any():
            weight += 0.2 * torch.randn_like(weight)
    return model


_TOWER = {"hidden_size": 16, "intermediate_size": 16}
FAMILIES = {
    "llama": partial(wide, tie_word_embeddings=True),
    "llama3": partial(wide, rope_parameters=_LLAMA_3, head_dim=32),
    "biased-llama": partial(wide, attention_bias=True, mlp_bias=True),
    "mistral": partial(wide, "mistral", sliding_window=None),
    "mixtral": partial(wide, "mixtral", num_local_experts=4),
    "granite": partial(wide, "granite", **_GRANITE),
    "granite-mixture": partial(wide, "granitemoe", **_GRANITE),
    "qwen2": partial(wide, "qwen2"),
    "qwen2-mixture": partial(wide, "qwen2_moe", **_SHARED),
    "qwen3": partial(wide, "qwen3", head_dim=32, tie_word_embeddings=True),
    "qwen3-yarn": partial(wide, "qwen3", head_dim=32, rope_parameters=_YARN),
    "qwen3-mixture": partial(wide, "qwen3_moe", norm_topk_prob=True, **_EXPERTS),
    "qwen3.5": partial(wide, "qwen3_5_text", **_DELTA_NET),
    "qwen3.5-mixture": partial(wide, "qwen3_5_moe_text", **_DELTA_NET, **_SHARED),
    "qwen3.5-pictures": partial(
        with_pictures, "qwen3_5", _DELTA_NET, _TOWER | {"depth": 1, "num_heads": 2}
    ),
    "gemma": partial(wide, "gemma", head_dim=32),
    "gemma2": partial(wide, "gemma2", **_WINDOWS),
    "gemma3": partial(wide, "gemma3_text", **_GEMMA_3),
    "gemma3-pictures": partial(
        with_pictures,
        "gemma3",
        _GEMMA_3,
        _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14},
    ),
    "gemma4": partial(wide, "gemma4_text", **_GEMMA_4_SMALL),
    "gemma4-mixture": partial(wide, "gemma4_text", **_GEMMA_4_MIXTURE),
}
