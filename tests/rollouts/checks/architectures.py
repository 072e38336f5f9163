"""Tiny models of the kinds that the checker must treat differently."""

from functools import partial

from tests.model.models import tiny, tiny_vision

_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 40}
_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_DELTA_NET = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 8}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_GEMMA_4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 16}
_GEMMA_4 |= {"vocab_size_per_layer_input": 257, "hidden_size_per_layer_input": 8}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

ARCHITECTURES = {
    "llama": tiny,
    "gpt2": partial(tiny, "gpt2"),  # it has no `Linear` layers
    "gemma2": partial(tiny, "gemma2", head_dim=8, sliding_window=16),  # it caps its logits
    "gemma4": partial(tiny, "gemma4_text", **_GEMMA_4),  # its layers' heads differ in size
    "longrope": partial(tiny, "phi3", original_max_position_embeddings=40, rope_parameters=_ROPE),
    "qwen3-vl": tiny_vision,
    "mixtral": partial(tiny, "mixtral"),
    "gpt-oss": partial(tiny, "gpt_oss", head_dim=8, sliding_window=16, **_EXPERTS),
    "lfm2": partial(tiny, "lfm2", layer_types=["conv", "full_attention"]),
    "qwen3.5": partial(
        tiny, "qwen3_5_text", layer_types=["linear_attention", "full_attention"], **_DELTA_NET
    ),
    "bamba": partial(
        tiny, "bamba", attn_layer_indices=[1], **_MAMBA_2
    ),  # it must be told positions
    # Its recurrent layers can only continue with one token at a time.
    "jamba": partial(tiny, "jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1),
}
