"""TRL's tree attention in plain torch, since its own needs FlashAttention and so a GPU.

TRL packs a step's samples into a tree, in which a shared prefix appears once. The tree is a list of
chains, and each chain's tokens attend to the path that leads from the root to the chain's end.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from pulse_p2p.errors import BadInput

_NAME = "pulse_p2p_tree"


def use_portable_attention(model: Any) -> None:
    AttentionInterface.register(_NAME, tree_attention)
    AttentionMaskInterface.register(_NAME, lambda **_: None)
    model.set_attn_implementation(_NAME)


def tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _: None, **options: Any
) -> tuple[Tensor, None]:
    """The tensors are (1, heads, tokens, width). The result has its tokens before its heads."""
    if "tree_kv_index" not in options:  # as when a callback runs the model itself
        attend = AttentionInterface()["sdpa"]  # type: ignore[no-untyped-call]
        return attend(module, query, key, value, None, **options)[0], None
    for name in ("softcap", "indices", "position_bias"):
        if options.get(name) is not None:
            raise BadInput(f"TRL can train a model whose attention has `{name}` only on a GPU")
    chains = pairwise(options["tree_cu_chains_q"].tolist())
    paths = pairwise(options["tree_cu_chains_k"].tolist())
    results = []
    for (start, end), (first, last) in zip(chains, paths, strict=True):
        path = options["tree_kv_index"][first:last]
        depths = torch.arange(len(path), device=query.device)
        distances = depths[start - end :, None] - depths
        is_seen = (distances >= 0) & (distances < (options.get("sliding_window") or len(path)))
        results.append(
            torch.nn.functional.scaled_dot_product_attention(
                query[:, :, start:end],
                key[:, :, path],
                value[:, :, path],
                attn_mask=is_seen,
                scale=options.get("scaling"),
                enable_gqa=True,
            )
        )
    return torch.cat(results, dim=2).transpose(1, 2), None
