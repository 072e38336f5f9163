"""vLLM's and SGLang's own routes give what /v1/completions gives, in their spelling."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import eventually

PROMPT = [5, 6, 7]
SAMPLING = {"temperature": 0.7, "seed": 3, "ignore_eos": True}
PROCESSED = {"logprobs_mode": "processed_logprobs"}


def completion(server, **more):
    fields = {"prompt": PROMPT, "max_tokens": 6, "logprobs": 1, "return_token_ids": True}
    return server.http("/v1/completions", **fields | SAMPLING | more).json()["choices"]


def vllm(server, params=None, **more):
    params = SAMPLING | {"max_tokens": 6, "logprobs": 1} | (params or {})
    return server.http("/inference/v1/generate", token_ids=PROMPT, sampling_params=params, **more)


def sglang(server, params=None, **more):
    ours = {"temperature": 0.7, "sampling_seed": 3, "ignore_eos": True, "max_new_tokens": 6}
    fields = {"input_ids": PROMPT, "return_logprob": True} | more
    return server.http("/generate", sampling_params=ours | (params or {}), **fields)


def chunks(response):
    *lines, last = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert last == "[DONE]"
    return list(map(json.loads, lines))


def test_vllms_route_gives_the_tokens_and_logprobs_of_a_completion(server):
    params = {"n": 2, "output_kind": 2, "top_k": -1, "stop": None, "routed_experts_prompt_start": 2}
    reply = vllm(server, params, cache_salt="1", return_token_ids=True).json()
    assert (reply["request_id"], reply["prompt_token_ids"]) == (reply["id"], PROMPT)
    assert (reply["output_mode"], reply["usage"]["completion_tokens"]) == ("tokens", 12)
    for ours, expected in zip(reply["choices"], completion(server, n=2), strict=True):
        ids, content = expected["token_ids"], ours["logprobs"]["content"]
        assert (ours["token_ids"], ours["finish_reason"]) == (ids, "length")
        assert [(e["token"], e["token_id"]) for e in content] == [(f"token_id:{i}", i) for i in ids]
        assert [e["logprob"] for e in content] == pytest.approx(
            expected["logprobs"]["token_logprobs"], abs=1e-5
        )


def test_vllms_route_streams_text_and_scores_a_prompt(server):
    (expected,) = completion(server)
    parts = [c["choices"][0] for c in chunks(vllm(server, stream=True, output_mode="text"))]
    assert [id_ for part in parts for id_ in part["token_ids"]] == expected["token_ids"]
    assert "".join(part["text"] for part in parts) == expected["text"]
    first, *scored = vllm(server, {"prompt_logprobs": 1}).json()["prompt_logprobs"]
    assert first is None and [int(next(iter(each))) for each in scored] == PROMPT[1:]


def test_vllms_route_has_no_limit_of_16_tokens(server):
    params = {"max_tokens": None, "min_tokens": 20, "logit_bias": {9: 100}, "stop_token_ids": [9]}
    (choice,) = vllm(server, params).json()["choices"]
    assert (len(choice["token_ids"]), choice["stop_reason"]) == (21, 9)


def test_sglangs_route_gives_logprobs_from_after_the_temperature(server):
    (expected,), output = completion(server, **PROCESSED), sglang(server).json()
    meta = output["meta_info"]
    logprobs, ids, _ = map(list, zip(*meta["output_token_logprobs"], strict=True))
    assert ids == output["output_ids"] == expected["token_ids"]
    assert logprobs == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-5)
    assert (output["text"], meta["prompt_tokens"]) == (expected["text"], 3)
    assert meta["finish_reason"] == {"type": "length", "length": 6}
    assert meta["weight_version"] == f"v0-{server.manifest.weights_id.hex()}"
    stopped = sglang(server, {"stop_token_ids": ids[:1]}).json()["meta_info"]
    assert stopped["finish_reason"] == {"type": "stop", "matched": ids[0]}


def test_sglangs_route_takes_a_batch_and_scores_prompts(server):
    asked = {"input_ids": [PROMPT, [8, 9]], "logprob_start_len": 1, "top_logprobs_num": 2}
    metas = [output["meta_info"] for output in sglang(server, **asked).json()]
    assert [[id_ for _, id_, _ in m["input_token_logprobs"]] for m in metas] == [[6, 7], [9]]
    assert {len(top) for m in metas for top in m["output_top_logprobs"]} == {2}


def test_sglangs_stream_repeats_the_reply_so_far_at_a_linear_cost(server):
    long = {"max_new_tokens": 200}
    parts, whole = chunks(sglang(server, long, stream=True)), sglang(server, long).json()
    assert all(p["output_ids"] == whole["output_ids"][: len(p["output_ids"])] for p in parts)
    assert parts[-1]["text"] == whole["text"]
    assert [bool(p["meta_info"]["finish_reason"]) for p in parts[-2:]] == [False, True]
    assert sum(len(p["output_ids"]) for p in parts) < 35 * 200


def test_slime_finds_the_server_and_aborts_its_requests(server):
    def running():
        return server.http("/v1/loads").json()["loads"][0]["num_running_reqs"]

    assert server.http("/workers").json()["workers"][0]["url"] + "/v1" == server.url
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(sglang, server, {"max_new_tokens": 4000}, rid="mine")
        eventually(running)
        server.http("/abort_request", rid="another")
        assert running()
        server.http("/abort_request", abort_all=True)
        assert not running()
        meta = reply.result().json()["meta_info"]
    assert meta["finish_reason"] == {"type": "abort"} and meta["completion_tokens"] < 4000


def test_an_update_is_answered_once_its_step_is_served(start):
    server = start()
    server.advance(step=1)
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(server.http, "/update_weights", weight_dir="broadcasts/step_2")
        assert server.http("/update_weights", weight_dir="broadcasts/step_1").is_success
        assert not update.done()
        server.advance(step=2)
        assert update.result().is_success


def test_a_trainer_that_went_back_waits_for_its_own_step_and_not_the_later_one(start):
    server = start()
    server.advance(step=9)
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(server.http, "/update_weights_from_disk", model_path="weight_v000001")
        with pytest.raises(TimeoutError):
            update.result(0.5)
        server.advance(step=1)
        assert update.result().json()["success"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/inference/v1/generate", {"token_ids": "text", "sampling_params": {}}, "token_ids"),
        ("/inference/v1/generate", {"token_ids": [], "sampling_params": {}}, "prompt"),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"resume": []}}, "resume"),
        ("/generate", {"input_ids": [1], "image_data": ["x"]}, "image_data"),
        ("/generate", {"input_ids": [1], "text": "x"}, "input_ids"),
        ("/generate", {"text": "x", "sampling_params": {"top_p": 2}}, "top_p"),
        ("/update_weights", {"weight_dir": "elsewhere"}, "weight_dir"),
    ],
)
def test_a_bad_request_is_refused_by_the_name_of_its_field(server, path, body, param):
    response = server.http(path, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
