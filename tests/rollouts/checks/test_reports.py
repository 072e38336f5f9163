"""Grammars, sampling masks and experts, from the built-in server to the checker."""

import numpy as np
import pytest
import trio
from msgspec.structs import replace

from pulse_p2p.api.replay import pack_mask, unpack_mask
from pulse_p2p.api.structured import StructuredOutputs
from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.rollouts.core.verdicts import Verdict
from pulse_p2p.store.home import Home
from tests.model.models import tiny
from tests.rollouts.checks.replies import Run, pieces, request_of

_SIZES = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 3}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
_GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
MIXTURES = {
    "qwen3_moe": _SIZES | {"num_experts": 16},
    "gpt_oss": _SIZES | {"num_local_experts": 16, "head_dim": 8, "sliding_window": 16},
    "deepseek_v3": _SIZES | _LATENT | _GROUPS | {"v_head_dim": 8, "num_key_value_heads": 4},
}
UNTRUE = "its sampling masks or its experts are not this version's"


def served(root, model, dtype="auto"):
    run = Run(root, model, versions=1)
    server = ServedModel(home := Home(run.training.home), device="cpu", dtype=dtype)
    server.switch(home.newest_held())

    def answer(request):
        trio.run(server.run, request, (events := []).append)
        return events

    run.answer = answer
    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return served(tmp_path_factory.mktemp("run"), tiny(), "float32")  # so that it rounds otherwise


def tokens(events):
    return [token for piece in pieces(events) for token in piece.tokens]


def passes(verdict):
    return isinstance(verdict, Verdict) and not (verdict.fault or verdict.doubt)


def test_a_grammars_mask_is_applied_by_the_checker_too(run):
    digits = StructuredOutputs(regex="[0-9]{10}")
    request = request_of(structured_outputs=digits, logprobs=2, logprobs_mode="processed_logprobs")
    honest = run.answer(request)
    assert passes(run.check(request, honest))
    given = [
        [t.id for p in pieces(honest) if p.choice == n for t in p.tokens][:3] for n in range(4)
    ]
    resumed = replace(request, resume=given)
    assert passes(run.check(resumed, run.answer(resumed)))
    free = run.answer(replace(request, structured_outputs=None))
    assert run.check(request, free).fault == "its reply does not keep to the grammar"
    narrow = run.answer(replace(request, structured_outputs=StructuredOutputs(regex="[0-2]{10}")))
    assert run.check(request, narrow).fault


@pytest.mark.parametrize("edit", [None, "narrower", "wider"])
def test_a_mask_passes_only_if_it_is_the_samplers(run, edit):
    request = request_of(top_p=0.9, temperature=0.8, return_sampling_mask=True, max_tokens=24)
    events = run.answer(request)
    for token in tokens(events):
        ids = {"narrower": [token.id], "wider": range(257)}.get(edit, unpack_mask(token.mask))
        token.mask = pack_mask(np.array(ids))
    verdict = run.check(request, events)
    assert verdict.fault == UNTRUE if edit else passes(verdict)


@pytest.mark.parametrize("kind", MIXTURES)
def test_experts_pass_only_if_they_are_near_the_top(tmp_path, kind):
    run = served(tmp_path, tiny(kind, **MIXTURES[kind]), "float32")
    request = request_of(return_routed_experts=True, max_tokens=48, prompt="Once upon a time" * 4)
    assert passes(run.check(request, run.answer(request)))
    for only_prompt in False, True:
        events = run.answer(request)
        for experts in (t.experts for t in tokens(events)[: 4 if only_prompt else None]):
            rows = experts.rows.copy()
            rows[:, -1] = (rows[:, -1] + 5) % 16
            if only_prompt:  # whose last layer has no effect on the reply, but for the last token
                rows[-1] = experts.rows[-1]
            experts.ids = rows.tobytes()
        verdict = run.check(request, events)  # other experts also give other logprobs
        assert verdict.fault == UNTRUE if only_prompt else verdict.fault
