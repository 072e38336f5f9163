"""Engines as volunteers: the real classes and the real follow loop, against the stand-ins."""

import json
import shutil
import sys
import time
from contextlib import asynccontextmanager

import pytest
import trio

from pulse_p2p.api.backend import Capacity, Start
from pulse_p2p.api.requests import Chat, Completion, Message
from pulse_p2p.engines import external, generating
from pulse_p2p.engines.choices import OnSwitch
from pulse_p2p.engines.engine import EngineSettings
from pulse_p2p.engines.folders import Folders
from pulse_p2p.engines.generating import EngineBackend
from pulse_p2p.errors import Unavailable
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.store.home import Home
from tests.engines.stand_ins import FakeSglang, FakeVllm, StandIn, logprob_after, read_weights
from tests.model.following import Stepped, publish_folder, revoke_after
from tests.model.models import Training, byte_tokenizer, tiny

A = byte_tokenizer().encode("a")[0]
PROCESSED = {"logprobs": 0, "logprobs_mode": "processed_logprobs"}


def on(*kinds):
    return pytest.mark.parametrize("rig", kinds, indirect=True)


both = on("vllm", "sglang")


class Rig:
    def __init__(self, root, folders, name, engine):
        self.root, self.folders, self.name, self.engine = root, folders, name, engine
        self.home, self.version = Home.create(root / "home", []).path, 0
        publish_folder(self.home, folders[0])

    def start(self, **settings):
        home = Home(self.home)
        settings = EngineSettings(self.name, self.engine.url, "key", max_batch=8, **settings)
        driver = external.named(self.name)(home, Folders(home, self.root / "engine"), settings)
        self.node, self.backend = Stepped(home, driver), EngineBackend(self.home, lambda: driver)
        return self.node.step()

    async def step(self):
        return await trio.to_thread.run_sync(self.node.step)

    async def update(self):
        self.version += 1
        publish_folder(self.home, self.folders[self.version % 2])
        return await self.step()

    async def generate(self, request):
        reply = Reply()
        reply.given = request.resume
        await self.backend.run(request, reply.add)
        return reply

    @asynccontextmanager
    async def generating(self, **fields):
        """Two choices that are three tokens in when the body starts, and that end after it."""
        reply, self.engine.steps_left = Reply(), 0
        request = Completion(**{"prompt": "abc", "n": 2, "max_tokens": 40} | PROCESSED | fields)
        async with background_tasks(), trio.open_nursery() as nursery:
            nursery.start_soon(self.backend.run, request, reply.add)
            await until(lambda: len(self.engine.streams) == 2)
            await self.draw(3, reply)
            yield reply
            self.engine.steps_left = None

    async def draw(self, count, reply):
        wanted, self.engine.steps_left = len(reply.pieces) + 2 * count, count
        await until(lambda: len(reply.pieces) == wanted)


class Reply:
    """Holds every token's logprob against the history that the events claim for it."""

    def __init__(self):
        self.starts, self.pieces, self.versions, self._readers = [], [], {}, {}
        self.given = None

    def add(self, event):
        if isinstance(event, Start):
            self.starts.append(event)
            return
        version = self.starts[-1].version
        for piece in event:
            self.pieces.append(piece)
            for token in piece.tokens:
                versions = self.versions.setdefault(piece.choice, [])
                prompt = self.starts[0].prompts[0] + (
                    self.given[piece.choice] if self.given else []
                )
                readers = self._readers.setdefault(
                    piece.choice, [self.starts[0].version] * (len(prompt) - 1)
                )
                if piece.read_by is not None:
                    assert piece.read_by == []
                    readers[:] = [version] * len(readers)
                readers.append(version)
                versions.append(version)
                assert token.logprob in (None, logprob_after(readers))

    @property
    def texts(self):
        numbers = {piece.choice for piece in self.pieces}
        return {n: "".join(p.text for p in self.pieces if p.choice == n) for n in numbers}

    @property
    def rereads(self):
        return sum(piece.read_by == [] for piece in self.pieces)


async def until(is_true):
    with trio.fail_after(20):
        while not is_true():
            await trio.sleep(0.002)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    training = Training(tmp_path_factory.mktemp("run"), tiny(), byte_tokenizer())
    training.publish()
    training.publish()
    return training.folders


@pytest.fixture
def rig(request, tmp_path, folders, monkeypatch):
    monkeypatch.setattr(generating, "_LOOK_S", 0.01)
    name = request.param.split()[-1]
    if name == "vllm":
        engine = FakeVllm(folders[1], sparse="sparse" in request.param)
        engine.has_weight_versions = "old" not in request.param
    else:
        engine = FakeSglang(folders[1], "key", "key")
        engine.is_incremental = "repeating" not in request.param
    yield Rig(tmp_path, folders, name, engine)
    engine.close()
    assert engine.faults == []


@on("vllm", "sglang", "repeating sglang")
async def test_an_engine_only_continues_token_ids(rig):
    rig.start()
    reply = await rig.generate(
        Completion(prompt="a", n=2, max_tokens=5, logprobs=1, resume=[[], [A + 1]])
    )
    assert reply.texts == {0: "bcdef", 1: "cdef"}
    assert reply.starts[0].fields == {"seeded": False}
    assert {len(token.top) for piece in reply.pieces for token in piece.tokens} == {1}
    sent = [body.get("sampling_params", body) for body in rig.engine.bodies[-2:]]
    assert len({each.get("seed") or each["sampling_seed"] for each in sent}) == 2
    assert (await rig.generate(Completion(prompt="a", stop="de", echo=True))).texts == {0: "abc"}
    assert (await rig.generate(Completion(prompt="a", max_tokens=0, echo=True))).texts == {0: "a"}
    chat = Chat(messages=[Message("user", "http://example.invalid/cat.png")], max_tokens=1)
    assert (await rig.generate(chat)).texts == {0: ";"}
    assert "example" not in json.dumps(rig.engine.bodies)


@on("sparse vllm", "old vllm", "sglang")
@pytest.mark.parametrize("on_switch", OnSwitch)
async def test_a_job_keeps_its_keys_and_values_across_updates(rig, on_switch):
    rig.start(on_switch=on_switch)
    async with rig.generating() as reply:
        for _ in range(2):
            await rig.update()
            await rig.draw(2, reply)
    assert reply.versions[0] == reply.versions[1] == [0] * 3 + [1] * 2 + [2] * 35
    assert (reply.rereads, rig.engine.read_count) == (0, 2 * (3 + 39))
    again = await rig.generate(Completion(prompt="abc", max_tokens=2, **PROCESSED))
    assert again.versions == {0: [2, 2]}  # and `Reply` found no older version's prefix in it


@on("old vllm")
async def test_tokens_that_a_stalled_node_has_not_yet_read_keep_their_version(rig):
    rig.start()
    async with rig.generating() as reply, trio.open_nursery() as nursery:
        rig.engine.steps_left = 10
        nursery.start_soon(rig.update)
        for _ in range(6):
            await trio.lowlevel.checkpoint()
            time.sleep(0.05)
    assert set(reply.versions[0]) == {0, 1}


@both
async def test_a_preemption_after_an_update_is_reported_as_a_reading(rig):
    rig.start()
    async with rig.generating() as reply:
        await rig.update()
        await rig.draw(2, reply)
        rig.engine.preempt()
    assert reply.rereads == 2 and len(reply.versions[0]) == 40


@both
async def test_a_preemption_just_before_an_update_is_reported_too(rig):
    rig.start()
    async with rig.generating() as reply:
        rig.engine.preempt()
        await rig.update()
    assert reply.rereads == 2


@both
async def test_a_preemption_within_one_version_changes_nothing(rig):
    rig.start()
    async with rig.generating() as reply:
        rig.engine.preempt()
    assert reply.rereads == 0


@both
@pytest.mark.parametrize("on_switch", OnSwitch)
async def test_jobs_are_read_again_so_that_other_clients_get_no_old_prefix(rig, on_switch):
    rig.start(on_switch=on_switch, drain_s=0.05)  # a stand-in that is held back sees no hang-up
    async with rig.generating() as reply:
        rig.engine.start_request()
        rig.engine.finish_request()
        await rig.update()
    assert rig.engine.generate() == read_weights(rig.folders[1])
    assert reply.rereads == 2 and reply.versions[0][-1] == 1


@both
async def test_an_engine_that_cannot_keep_caches_reads_jobs_again_and_says_why(rig, caplog):
    rig.engine.broken_routes = {"/metrics"}
    if rig.name == "sglang":
        rig.engine.options["enable_metrics"] = False
    rig.start(drain_s=0.05)
    async with rig.generating() as reply:
        await rig.update()
    assert reply.rereads == 2 and reply.versions[0] == [0] * 3 + [1] * 37
    assert ("--enable-metrics" if rig.name == "sglang" else "--disable-log-stats") in caplog.text


@both
async def test_a_job_outlives_an_update_that_fails(rig):
    rig.start()
    async with rig.generating() as reply:
        rig.engine.rejects = read_weights(rig.folders[1]).__eq__
        assert await rig.update() == 0
    assert reply.versions[0] == [0] * 40 and len(reply.starts) == 1


@both
async def test_an_update_drains_a_job_for_one_exact_version_or_ends_it(rig):
    rig.start()
    async with trio.open_nursery() as nursery, rig.generating(version=0) as reply:
        nursery.start_soon(rig.update)
        await until(lambda: not rig.backend.capacity().slots)
    assert reply.versions[0] == [0] * 40
    rig.start(on_switch=OnSwitch.CONTINUE)
    with pytest.raises(Unavailable, match="not asked for"):
        async with rig.generating(version=1) as reply:
            await rig.update()
    assert set(reply.versions[0]) == {1}


@both
async def test_a_withdrawal_ends_the_jobs_and_the_offer(rig):
    rig.start()
    with pytest.raises(Unavailable, match="lost its version"):
        async with rig.generating():
            revoke_after(rig.home, "none")
            await rig.step()
    assert rig.backend.capacity().slots == 0


@on("old vllm", "sglang")
async def test_a_restarted_engine_makes_no_token_until_the_version_is_loaded_again(rig):
    rig.start()
    rig.engine.restart()
    events = []
    with pytest.raises(Unavailable, match="lost its version"):
        await rig.backend.run(Completion(prompt="a", max_tokens=1), events.append)
    assert events == [] and rig.backend.capacity().slots == 0
    await rig.step()
    assert (await rig.generate(Completion(prompt="a", max_tokens=1, **PROCESSED))).versions == {
        0: [0]
    }


@both
async def test_an_engine_offers_slots_only_while_it_answers(rig):
    assert EngineBackend(rig.home, lambda: None).capacity() == Capacity(0)
    rig.start()
    assert rig.backend.capacity().slots == 8
    rig.engine.broken_routes = {"/weight_info", "/model_info"}
    await rig.step()
    assert rig.backend.capacity().slots == 0
    with pytest.raises(Unavailable):
        rig.backend.card()
    rig.engine.broken_routes = set()
    await rig.step()
    assert rig.backend.capacity().slots == 8
    rig.engine.close()
    with pytest.raises(Unavailable):
        await rig.generate(Completion(prompt="a"))
    assert rig.backend.capacity().slots == 0


@both
async def test_an_engines_own_context_is_stated_and_never_blamed_on_the_client(rig):
    rig.engine.context = 32
    rig.start()
    assert rig.backend.capacity().context == 32
    chat = {"messages": [Message("user", "a")]}
    assert (await rig.generate(Chat(**chat, stop="="))).texts == {0: ";<"}
    for request in (Chat(**chat), Completion(prompt="a" * 40)):
        with pytest.raises(Unavailable, match="holds only 32 tokens"):
            await rig.generate(request)
    rig.engine.context = 2  # a limit that it did not state
    with pytest.raises(Unavailable, match="400"):
        await rig.generate(Completion(prompt="abc"))


@pytest.mark.parametrize(
    ("rig", "is_raw", "done", "lacked"),
    [
        (
            "vllm",
            False,
            [PROCESSED | {"temperature": 0.6, "top_p": 0.9}, {"logprobs": 0}],
            [{"logprobs": 0, "top_k": 5}, {"temperature": 3}, {"stop_token_ids": [*range(201)]}],
        ),
        (
            "vllm",
            True,
            [PROCESSED, {"logprobs": 0, "temperature": 0.6}],
            [PROCESSED | {"temperature": 0.6}, {"temperature": 0.001}, {"prompt_logprobs": 0}],
        ),
        (
            "sglang",
            False,
            [PROCESSED | {"temperature": 0.6, "logit_bias": {7: -100}}, {"temperature": 3}],
            [PROCESSED | {"top_p": 0.9}, {"logprobs": 0, "temperature": 0.6}],
        ),
        (
            "sglang",
            True,
            [{"logprobs": 0, "temperature": 0.6}],
            [
                PROCESSED | {"temperature": 0.6},
                {"logprobs": 0, "min_tokens": 1},
                {"repetition_penalty": 1.1},
            ],
        ),
    ],
    indirect=["rig"],
)
async def test_an_engine_states_what_it_lacks(rig, is_raw, done, lacked):
    if is_raw:
        rig.engine.logprobs_mode, rig.engine.has_original_logprobs = "raw_logprobs", True
    rig.start()
    for fields in done:
        assert (await rig.generate(Completion(prompt="a", max_tokens=2, **fields))).texts == {
            0: "bc"
        }
    for request in (Completion(prompt="a", **fields) for fields in lacked):
        assert request.needs & rig.backend.capacity().lacks
        with pytest.raises(Unavailable, match="cannot give"):
            await rig.generate(request)


@pytest.mark.parametrize(
    ("rig", "name"), [("vllm", None), ("vllm", "org/model"), ("sglang", None)], indirect=["rig"]
)
def test_an_engine_that_serves_another_model_is_left_alone(rig, name):
    other = shutil.copytree(rig.folders[0], rig.root / "other")
    config = json.loads((other / "config.json").read_text()) | {"num_hidden_layers": 3}
    (other / "config.json").write_text(json.dumps(config))
    rig.engine.restart(other)
    rig.engine.model_name = name
    assert rig.start() is None
    assert "another model (its 'num_hidden_layers' is 3, and the run's is 2)" in rig.node.error
    assert not rig.engine.paused and rig.engine.label == "default"
    assert not {"/pause", "/pause_generation", "/update_weights_from_disk"} & {*rig.engine.calls}
    rig.engine.restart(rig.folders[1])
    assert rig.node.step(after_s=5) == 0


@pytest.mark.parametrize(
    ("rig", "options", "remedy"),
    [
        ("vllm", {"quantization": "fp8"}, "without --quantization"),
        ("vllm", {"cache_dtype": "fp8_e4m3"}, "without --kv-cache-dtype"),
        ("vllm", {"hf_overrides": {"rope_parameters": {"factor": 4}}}, "without --hf-overrides"),
        ("vllm", {"logprobs_mode": "raw_logits"}, "with --logprobs-mode processed_logprobs"),
        ("sglang", {"quantization": "fp8", "kv_cache_dtype": "int8"}, "ion and --kv-cache-dtype"),
    ],
    indirect=["rig"],
)
async def test_an_engine_that_would_fail_the_checks_is_told_and_updated_but_gets_no_job(
    rig, options, remedy, caplog
):
    usual, rig.engine.options = rig.engine.options, rig.engine.options | options
    rig.engine.cache_dtype = options.get("cache_dtype", "auto")
    assert rig.start() == 0 and await rig.update() == 1
    assert rig.backend.capacity().slots == 0 and caplog.text.count(remedy) == 1
    with pytest.raises(Unavailable):
        await rig.generate(Completion(prompt="a"))
    rig.engine.options, rig.engine.cache_dtype = usual, "bfloat16"
    rig.engine.restart()
    assert await rig.step() == 1 and rig.backend.capacity().slots == 8


@on("vllm")
def test_an_engine_may_be_quantised_if_the_run_is(rig):
    quantised = shutil.copytree(rig.folders[0], rig.root / "quantised")
    config = json.loads((path := quantised / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    publish_folder(rig.home, quantised)
    rig.engine.options["quantization"] = "fp8"
    assert rig.start() == 1 and rig.backend.capacity().slots == 8


THIRD = """
from pulse_p2p.engines.drawing import Chunk, Drawn
from pulse_p2p.engines.engine import Engine, Facts, label_of

class Third(Engine):
    NAME, USUAL_URL, ROUTE = "Third", "http://127.0.0.1:9", "/go"

    def _describe(self): return Facts({}, 100, 2, None)
    def label(self): return self._get("/name")["name"]
    def _load(self, folder, manifest, keeps_caches):
        self._call("/load", {"folder": str(folder), "name": label_of(manifest)})
    def _abort(self): self._call("/halt")
    def _resume(self): self._call("/carry_on")
    def _lacks(self): return frozenset()
    def body(self, ask): return {"ids": ask.ids, "count": ask.max_tokens, "salt": ask.cache_salt}
    def read(self, event, seen): return Chunk([Drawn(*pair, {}) for pair in event["new"]])
"""


class FakeThird(StandIn):
    needs_body = False

    def authorize(self, path, authorization):
        assert authorization == "Bearer key"

    def get_name(self):
        return {"name": self.label}

    def post_load(self, folder, name):
        self.load(read_weights(folder))
        self.label = name
        return {}

    def post_halt(self):
        self.pause(freezes=False)
        self.abort()
        return {}

    def post_carry_on(self):
        self.resume()
        return {}

    def post_go(self, ids, count, salt):
        for _, drawn, finish, _ in self._stream(ids, count, salt):
            yield {"new": [] if finish == "abort" else [drawn[-1][:2]]}


async def test_a_third_engine_is_one_file(tmp_path, folders, monkeypatch, request):
    (tmp_path / "third.py").write_text(THIRD)
    monkeypatch.setattr(external, "__path__", [*external.__path__, str(tmp_path)])
    rig = Rig(tmp_path, folders, "third", FakeThird(folders[1]))
    request.addfinalizer(rig.engine.close)
    assert rig.start() == 0
    del sys.modules[f"{external.__name__}.third"]
    assert rig.backend.capacity().slots == 2
    async with rig.generating() as reply:
        assert await rig.update() == 1
    assert reply.versions[0] == [0] * 3 + [1] * 37
    assert rig.engine.weights == read_weights(folders[1]) and rig.engine.faults == []
