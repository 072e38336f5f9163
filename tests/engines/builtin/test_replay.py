"""The sampling mask and the routed experts, in each protocol's encoding."""

import base64
import io

import numpy as np
import pytest
import torch

from pulse_p2p.engines.builtin.packed import open_runner
from pulse_p2p.engines.builtin.runner import Read
from tests.engines.builtin.test_dialects import PROMPT, chunks, completion, sglang, vllm
from tests.model.models import tiny

_DELTA_NET = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 8}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MIXTURES = {
    "batched": ("qwen3_moe", _MIXTURE | {"mlp_only_layers": [0], "num_hidden_layers": 3}),
    "in turns": (
        "qwen3_next",
        _MIXTURE | _DELTA_NET | {"layer_types": ["linear_attention", "full_attention"]},
    ),
}


def int32(text):
    return np.frombuffer(base64.b64decode(text), "<i4")


def test_a_mask_has_the_tokens_that_could_be_drawn(server):
    asked = {"top_k": 5, "top_p": 0.8, "return_sampling_mask": True}
    (made,) = completion(
        server,
        logprobs=6,
        logprobs_mode="processed_logprobs",
        **asked,
        return_tokens_as_token_ids=True,
    )
    masks, tops = made["sampling_mask"], made["logprobs"]["top_logprobs"]
    assert masks == [sorted(int(t[9:]) for t in top if top[t] > -9999) for top in tops]
    assert vllm(server, asked).json()["choices"][0]["sampling_mask"] == masks
    assert sglang(server, asked).json()["meta_info"]["output_token_sampling_mask"] == masks
    slimes = {"top_k": 5, "top_p": 0.8, "custom_params": {"return_top_p_token_ids": True}}
    meta = sglang(server, slimes).json()["meta_info"]
    parts = np.split(int32(meta["top_p_token_ids"]), int32(meta["top_p_token_offsets"]))
    assert [part.tolist() for part in parts[1:-1]] == masks


@pytest.mark.parametrize("field", ["return_sampling_mask", "return_routed_experts"])
def test_what_a_request_cannot_have_is_refused(server, field):
    assert vllm(server, {field: True}).json()["error"]["param"] == field


@pytest.mark.parametrize(("kind", "settings"), MIXTURES.values(), ids=MIXTURES)
def test_the_experts_are_those_that_transformers_chooses(start, kind, settings):
    server = start(model=tiny(kind, dtype=torch.float32, **settings))
    server.advance()
    reference, asked = server.reference, {"return_routed_experts": True}

    def expected(made):
        with torch.inference_mode():
            output = reference(torch.tensor([PROMPT + made[:-1]]), output_router_logits=True)
        rows = torch.stack(output.router_logits, 1).topk(2).indices.numpy()
        return np.pad(rows, [(0, 0), (len(settings.get("mlp_only_layers", [])), 0), (0, 0)])

    for made in completion(server, n=2, **asked)[::-1]:
        rows = np.load(io.BytesIO(base64.b64decode(made["routed_experts"])))
        np.testing.assert_array_equal(rows, expected(made["token_ids"]))
    assert (
        int32(sglang(server, **asked).json()["meta_info"]["routed_experts"]) == rows.ravel()
    ).all()
    later = {"return_routed_experts": "packed", "routed_experts_prompt_start": 1}
    parts = [c["choices"][0]["routed_experts"] for c in chunks(vllm(server, later, stream=True))]
    assert [part["start"] for part in parts] == [1, 3, 4, 5, 6, 7]
    assert b"".join(base64.b64decode(part["data"]) for part in parts) == rows[1:].tobytes()
    assert (parts[0]["shape"], parts[0]["dtype"]) == ([2, *rows.shape[1:]], "uint8")


def test_a_mixture_that_routes_otherwise_than_its_config_says_is_still_served():
    model = tiny("mixtral")
    model.config.num_experts_per_tok = 3
    runner = open_runner(model, 1, 64)
    with torch.inference_mode():
        assert runner.read([Read("a", PROMPT, 1)]).isfinite().all() and runner.experts is None
