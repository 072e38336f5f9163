"""Engines as volunteers, against stand-ins that stream as vLLM 0.35.0 and SGLang 1.0.1 do."""

import json
from types import SimpleNamespace

import pytest
import trio
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Mount, Router

from pulse_p2p.api import asgi
from pulse_p2p.api.backend import Start
from pulse_p2p.api.requests import Chat, Completion, Message
from pulse_p2p.engines.choices import EngineName
from pulse_p2p.engines.engine import EngineSettings, label_of
from pulse_p2p.engines.generating import EngineBackend
from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.rollouts.core.transcript import Transcript
from tests.commands import refusal
from tests.model.models import Training, byte_tokenizer, tiny

A = byte_tokenizer().encode("a")[0]


class StandIn:
    """Continues a prompt with the ids that follow its last, two in a chunk."""

    NAME, api_key = "the engine", "key"

    def __init__(self, kind, loaded):
        self.kind, self.loaded, self.label = kind, loaded, label_of(loaded)
        self.bodies, self.is_tempered, self.after_chunk = [], False, trio.lowlevel.checkpoint

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        self.bodies.append(body := await request.json())
        route = "/v1/completions" if self.kind == "vllm" else "/generate"
        assert (scope["path"], request.headers["authorization"]) == (route, "Bearer key")
        reply = StreamingResponse(self._lines(body)) if self.loaded else Response(status_code=503)
        await reply(scope, receive, send)

    async def _lines(self, body):
        sampling = body.get("sampling_params", body)
        last = (body.get("prompt") or body["input_ids"])[-1]
        count = sampling.get("max_tokens") or sampling["max_new_tokens"]
        ids, label = list(range(last + 1, last + 1 + count)), self.label
        second = -2.0 / (sampling["temperature"] if self.is_tempered else 1)
        for at in range(0, count, 2):
            finish = "length" if at + 2 >= count else None
            if is_aborted := self.label != label:
                finish = "abort"
            end = at if is_aborted else at + 2
            new = ids[0 if self.kind == "sglang" else at : end]
            shape = self._vllm if self.kind == "vllm" else self._sglang
            yield f"data: {json.dumps(shape(new, len(ids[:end]), second, finish, label))}\n\n"
            if is_aborted:
                break
            await self.after_chunk()
        yield "data: [DONE]\n\n"

    def _vllm(self, ids, total, second, finish, label):
        tops = [{f"token_id:{n}": -0.5, "token_id:0": second} for n in ids]
        logprobs = {"token_logprobs": [-0.5] * len(ids), "top_logprobs": tops}
        spans = [{"version": label, "start": 0, "end": total}] if finish else None
        choice = {"token_ids": ids, "logprobs": logprobs, "finish_reason": finish}
        return {"choices": [choice | {"weight_versions": spans}]}

    def _sglang(self, ids, total, second, finish, label):
        meta = {
            "weight_version": label,
            "completion_tokens": total,
            "finish_reason": finish and {"type": finish},
            "output_token_logprobs": [[-0.5, n, None] for n in ids],
            "output_top_logprobs": [[[-0.5, n, None], [second, 0, None]] for n in ids],
        }
        return {"output_ids": ids, "meta_info": meta}


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    made = Training(tmp_path_factory.mktemp("run"), tiny(), byte_tokenizer())
    return SimpleNamespace(home=made.home, manifests=[made.publish(), made.publish()])


@pytest.fixture(params=["vllm", "sglang", "incremental sglang"])
async def engine(request, training, nursery):
    engine = StandIn(request.param, training.manifests[0])
    bound, engine.url = asgi.bind("127.0.0.1", 0)
    nursery.start_soon(asgi.serve, Router([Mount("", engine)]), bound)
    settings = EngineSettings(EngineName(request.param.split()[-1]))
    engine.backend = EngineBackend(training.home, settings, lambda: engine)
    return engine


async def generate(engine, job, events=None):
    """The text of each choice, from a reply that keeps the gateway's rules."""
    events, transcript, texts = [] if events is None else events, Transcript(job, b""), {}
    await engine.backend.run(job, events.append)
    for event in events:
        transcript.write(event)
        for piece in [] if isinstance(event, Start) else event:
            texts[piece.choice] = texts.get(piece.choice, "") + piece.text
    assert transcript.is_over
    return texts


async def test_an_engine_only_continues_token_ids(engine):
    events, job = [], Completion(prompt="a", n=2, max_tokens=5, logprobs=1, resume=[[], [A + 1]])
    assert await generate(engine, job, events) == {0: "bcdef", 1: "cdef"}
    assert events[0].fields == {"seeded": False}
    assert [(t.logprob, len(t.top)) for t in events[1][0].tokens] == [(-0.5, 1)]
    sent = [body.get("sampling_params", body) for body in engine.bodies]
    assert len({each.get("seed") or each["sampling_seed"] for each in sent}) == 2
    assert await generate(engine, Completion(prompt="a", stop="de", echo=True)) == {0: "abc"}
    chat = Chat(messages=[Message("user", "http://example.invalid/cat.png")], max_tokens=1)
    assert await generate(engine, chat) == {0: ";"}
    assert "example" not in json.dumps(engine.bodies)
    with pytest.raises(BadInput, match="cannot score a prompt"):
        await generate(engine, Completion(prompt="a", prompt_logprobs=0))


async def test_a_job_goes_on_after_an_update_and_names_the_new_version(engine, training):
    async def update():
        while len(events) < 2:
            await trio.sleep(0.005)
        engine.loaded = training.manifests[1]
        engine.label = label_of(engine.loaded)

    events, engine.after_chunk = [], update
    assert await generate(engine, Completion(prompt="a", max_tokens=5), events) == {0: "bcdef"}
    shown = [event.version if isinstance(event, Start) else len(event) for event in events]
    assert shown == [0, 2, 1, 2, 1]


async def test_other_weights_and_tempered_logprobs_are_declined(engine):
    job = Completion(prompt="a", max_tokens=2, temperature=0.7, logprobs=0)
    engine.is_tempered = True
    with pytest.raises(Unavailable, match="include the temperature"):
        await generate(engine, job)
    engine.label = "default"
    with pytest.raises(Unavailable, match="other weights"):
        await generate(engine, Completion(prompt="a", max_tokens=4))


def test_a_node_without_an_engine_cannot_work(tmp_path):
    assert "--work needs --engine" in refusal("node", "--work", "--home", tmp_path)
