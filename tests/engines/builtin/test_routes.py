import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch

from pulse_p2p.api.app import MAX_BODY_BYTES
from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.errors import BadInput
from pulse_p2p.model import binding
from pulse_p2p.node import status
from pulse_p2p.store.home import Home
from tests.commands import refusal
from tests.devices import DEVICES
from tests.engines.builtin.served import ENDLESS, IDS
from tests.model.models import END, byte_tokenizer, tiny
from tests.processes import PATIENCE_S, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, on /v1/completions


@pytest.mark.parametrize("device", DEVICES)
def test_under_steady_requests_every_reply_equals_the_checkpoint_that_it_names(start, device):
    server, replies, done = start(device=device, max_batch=1), [], threading.Event()
    manifests = [server.advance()]

    def ask():
        while not done.is_set():
            replies.append(server.complete())

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        try:
            for version in range(4):
                manifests += [server.advance()] if version else []
                eventually(lambda v=version: any(reply.version == v for reply in replies))
        finally:
            done.set()
    assert [client.result() for client in clients] == [None, None]
    distinct = {(r.version, r.choices[0].to_json()): r for r in replies}
    assert len(distinct) == len({text for _, text in distinct}) == 4
    for reply in distinct.values():
        assert reply.system_fingerprint == manifests[reply.version].weights_id.hex()
        server.assert_exact(reply)


def test_a_chat_is_the_templates_prompt_whole_or_streamed(server):
    options = {"max_completion_tokens": 8, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    reply = server.chat(extra_body=IDS, **options)
    prompt = server.tokenizer.encode("user: héllo\nassistant:")
    tokens, logprobs = server.expected(0, prompt)
    (choice,) = reply.choices
    assert (reply.prompt_token_ids, choice.token_ids, reply.step) == (prompt, tokens, 5)
    assert [entry.logprob for entry in choice.logprobs.content] == logprobs
    assert [entry.top_logprobs[0].logprob for entry in choice.logprobs.content] == logprobs
    assert choice.message.content == server.tokenizer.decode(tokens)
    parts = [{"role": "user", "content": [{"type": "text", "text": "héllo"}]}]
    *chunks, last = server.chat(
        parts, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 7 + ["length"]
    assert last.usage == reply.usage and last.usage.total_tokens == len(prompt) + 8
    assert {chunk.system_fingerprint for chunk in chunks} == {server.manifest.weights_id.hex()}


def test_sampled_choices_are_batched_seeded_and_scored_by_the_model(server):
    model, reference, batches = server.model, server.reference, []
    options = {"n": 6, "temperature": 1.5, "max_tokens": 12, "logit_bias": {END: 7}}
    with model.lm_head.register_forward_hook(lambda _, x, __: batches.append(x[0].shape[1])):
        reply = server.complete([1, 2, 3], seed=1, **options)
    assert batches[0] == 1 and batches[1] > batches[-1] and len(batches) <= 12
    assert server.complete([1, 2, 3], seed=1, **options).choices == reply.choices
    assert server.complete([1, 2, 3], seed=2, **options).choices != reply.choices
    assert len({choice.text for choice in reply.choices}) > 3
    for choice in reply.choices:
        ids = torch.tensor([1, 2, 3, *choice.token_ids])
        scores = reference(ids[None]).logits[0, 2:-1].log_softmax(-1).gather(1, ids[3:, None])[:, 0]
        assert choice.logprobs.token_logprobs == pytest.approx(scores.tolist(), abs=1e-3)
        assert (choice.finish_reason == "stop") == (choice.token_ids[-1] == END)


@pytest.mark.parametrize("limit", [{"top_p": 1e-9}, {"extra_body": IDS | {"top_k": 1}}])
def test_truncating_to_one_token_is_greedy(server, limit):
    server.assert_exact(server.complete(temperature=2, **limit))


def test_a_penalty_stops_repetition(server):
    bias = {"logit_bias": dict.fromkeys([40, 41], 100), "max_tokens": 60}
    free, penalised = (server.complete(frequency_penalty=p, **bias).choices[0] for p in (0, 2))
    assert abs(penalised.token_ids.count(40) - 30) < min(5, abs(free.token_ids.count(40) - 30))


def test_echo_scores_several_prompts(server):
    made = server.complete([1, 2, 3]).choices[0]
    reply = server.complete([[9], [1, 2, 3, *made.token_ids]], echo=True, max_tokens=0, n=2)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    scored = reply.choices[2].logprobs.token_logprobs
    assert scored[0] is None and reply.usage.completion_tokens == 0
    assert scored[3:] == pytest.approx(made.logprobs.token_logprobs, abs=1e-3)


def test_a_stop_string_ends_a_stream_before_it(server):
    letters = {"logit_bias": dict.fromkeys(range(64, 90), 100), "max_tokens": 12}
    text = server.complete(**letters).choices[0].text
    chunks = list(server.complete(stop=["!!", text[5:8]], stream=True, **letters))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[5:8])]
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        (b"{", 400, "truncated"),
        (b'{"prompt": "\\ud800"}', 400, "bad request"),
        (b'{"prompt": ' + b"[" * 100_000, 400, "bad request"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ({"prompt": "a", "n": 0}, 400, "$.n"),
        ({"prompt": ["a"] * 65, "n": 2}, 400, "128"),
        ({"prompt": ["a", 1]}, 400, "mixes"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [257], "stream": True}, 400, "0 to 256"),
        ({"prompt": [-1]}, 400, "0 to 256"),
        ({"prompt": "a", "logit_bias": {"999": 1}}, 400, "0 to 256"),
        ({"prompt": "a" * 4096}, 400, "maximum context length is 4096"),
        ({"prompt": "a" * MAX_BODY_BYTES}, 413, "4 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_its_cause(server, body, code, words):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    with pytest.raises(openai.APIStatusError) as caught:
        server.client.post("/completions", cast_to=object, content=content)
    assert caught.value.status_code == code and words in caught.value.body["message"]


def test_only_health_needs_no_key(server):
    stranger = server.client.with_options(api_key="wrong")
    with pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    with pytest.raises(openai.AuthenticationError):
        stranger.completions.create(model="tiny", prompt="a")
    assert httpx.get(server.url.replace("/v1", "/health"), trust_env=False).status_code == 200
    (card,) = server.client.models.list()
    assert (card.id, card.version) == ("tiny", 0) and server.client.models.retrieve("tiny") == card


def test_requests_get_503_before_the_first_version(start):
    with pytest.raises(openai.InternalServerError, match="no version is loaded"):
        start().complete()


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_the_model(start):
    server = start(max_requests=1)
    server.advance()
    tokens, model = [], server.model
    may_go_on = threading.Event()

    def hold(*_):
        tokens.append(len(tokens) < 1 or may_go_on.wait(PATIENCE_S))

    model.register_forward_hook(hold)
    with server.complete(stream=True, **ENDLESS) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError):
            server.complete()
    may_go_on.set()
    eventually(lambda: not server.api._admitted)
    assert len(tokens) < 4000
    server.assert_exact(server.complete())


def test_a_request_past_the_deadline_is_ended_and_never_sees_the_new_version(start):
    server = start(drain_s=0.01)
    server.advance()
    server.training.publish()
    versions = {next(stream := server.complete(stream=True, **ENDLESS)).version}
    assert server.node.step() == 1
    with pytest.raises(openai.APIError, match="did not finish within 10 ms"):
        versions.update(chunk.version for chunk in stream)
    assert versions == {0}
    server.assert_exact(server.complete())


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_template_config_or_architecture_is_followed(start, device):
    server = start(device=device)
    server.advance()
    server.training.tokenizer = byte_tokenizer("{{ messages[0].content }}!")
    server.advance()
    prompt = server.chat(max_tokens=1, extra_body=IDS).prompt_token_ids
    assert prompt == server.tokenizer.encode("héllo!")
    server.training.model.config.rms_norm_eps = 0.1
    server.advance()
    server.assert_exact(server.complete())
    server.training.model = tiny("mixtral", num_local_experts=3)
    for _ in range(2):
        server.advance()
        server.assert_exact(server.complete())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt2", {}), ("mistral", {"sliding_window": 6}), ("mamba", {"state_size": 4})],
)
def test_other_kinds_of_cache_and_position_are_exact_and_batch(start, kind, settings):
    server = start(model=tiny(kind, **settings))
    for _ in range(2):
        server.advance()
    server.assert_exact(greedy := server.complete())
    batch = server.complete(n=3, temperature=1, top_p=1e-9, max_tokens=3)
    assert [choice.token_ids for choice in batch.choices] == [greedy.choices[0].token_ids[:3]] * 3


def test_a_failed_update_leaves_the_last_good_version_serving(start, monkeypatch):
    server, scatter = start(), binding._scatter
    server.advance()
    server.training.publish()

    def fail(*arguments):
        scatter(*arguments)
        raise torch.OutOfMemoryError("no room")

    with monkeypatch.context() as patched:
        patched.setattr(binding, "_scatter", fail)
        assert server.node.step() == 0 and "no room" in server.node.error
    server.assert_exact(reply := server.complete())
    assert reply.version == 0 and server.node.step(after_s=5) == 1
    server.assert_exact(server.complete())


def test_nothing_in_a_checkpoint_is_run(start, tmp_path):
    def with_code(**settings):
        def edit(folder):
            (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
            config = json.loads((folder / "config.json").read_text()) | settings
            config["auto_map"] = {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}
            (folder / "config.json").write_text(json.dumps(config))

        return edit

    server = start()
    server.training.tokenizer = byte_tokenizer("{{ messages.__class__.__mro__ }}")
    server.advance(with_code(attn_implementation="no-such-kernel"), ["*.py"])
    with pytest.raises(openai.BadRequestError, match="unsafe"):
        server.chat()
    server.training.publish(with_code(model_type="own"), ["*.py"])
    assert server.node.step() == 0 and "never run" in server.node.error
    assert not (tmp_path / "ran").exists()


def test_a_version_without_a_tokenizer_or_a_tensor_is_refused_by_name(start):
    server = start()
    server.training.tokenizer = None
    server.training.publish()
    assert server.node.step() is None and "tokenizer" in server.node.error
    server.training.tokenizer = server.tokenizer
    server.training.model.config.num_hidden_layers = 3
    server.training.publish()
    assert server.node.step() is None and "'model.layers.2." in server.node.error


def test_an_unusable_device_is_refused(server):
    with pytest.raises(BadInput, match="'toaster'"):
        ServedModel(Home(server.training.home), device="toaster")


def test_a_taken_port_is_refused_by_name(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in refusal("serve", "--home", tmp_path, "--port", port)


def test_the_serve_command_answers_and_stops_cleanly(server, start_process, tmp_path):
    (tmp_path / "home").symlink_to(server.training.home)
    flags = "--port", 0, "--api-key", "sesame", "--max-batch", 4, "--on-switch", "continue"
    node = start_process("home", *flags, "--pin", 0, "--backend", "torch", command="serve")
    node.wait_for("serving", version=0)
    with openai.OpenAI(base_url=node.wait_for("api")["url"], api_key="sesame") as client:
        options = {"max_tokens": 8, "temperature": 0, "logprobs": 0, "extra_body": IDS}
        server.assert_exact(client.completions.create(model="tiny", prompt="Once", **options))
    eventually(lambda: "1 started" in status.sections(node.home)["serving"].text)
    node.process.terminate()
    assert node.process.wait() == 0 and "Traceback" not in node.log.read_text()


def test_the_routes_need_neither_torch_nor_transformers():
    code = "import sys, pulse_p2p.api.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "starlette" in loaded and not {"torch", "transformers"} & set(loaded)
