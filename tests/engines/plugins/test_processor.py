"""A job on a stand-in that runs our logits processor must give what the built-in sampler gives.

scripts/check/vllm.py runs the processor inside a real vLLM.
"""

import importlib
import math
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pulse_p2p.api.backend import Capacity, LogitsNotFinite, Start
from pulse_p2p.api.files import SmallFiles
from pulse_p2p.api.requests import Completion
from pulse_p2p.api.sampling import Sampler, Turn, pick
from pulse_p2p.engines import plugins
from pulse_p2p.engines.plugins import orders
from pulse_p2p.store.home import Home
from tests.engines.stand_ins import FakeVllm
from tests.engines.test_generating import Rig
from tests.model.models import END, Training, byte_tokenizer, tiny

PROCESSED = {"logprobs_mode": "processed_logprobs"}
PENALTIES = {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3}


def logits_after(ids):
    logits = torch.randn(END + 1, generator=torch.Generator().manual_seed(hash(tuple(ids)) % 2**32))
    logits[:8] += 4  # so that tokens repeat
    return logits * (math.nan if ids[0] == END else 1)


def params_of(text):
    return SimpleNamespace(extra_args=None if text is None else {orders.FIELD: text})


def step(kind, rows):
    """One step of the newer runner, for rows of (order, ids). Their slots run backwards."""
    table = torch.zeros(len(rows), 100, dtype=torch.int32)
    processor = kind(None, SimpleNamespace(all_token_ids=SimpleNamespace(gpu=table)))
    slots, lengths = np.arange(len(rows))[::-1], np.array([len(ids) for _, ids in rows])
    for slot, (order, ids) in zip(slots.tolist(), rows, strict=True):
        kind.validate_params(params_of(order))
        assert processor.add_request(slot, params_of(order)) == (order is not None)
        table[slot, : len(ids)] = torch.tensor(ids)
    context = SimpleNamespace(idx_mapping_np=slots, seq_lens_upper_bound_np=lengths)
    return processor.apply(torch.stack([logits_after(ids) for _, ids in rows]), context)


class SeededVllm(FakeVllm):
    def __init__(self, folder, processor):
        super().__init__(folder)
        self.processor, self.logprobs_mode = processor, "processed_logits"
        self.options["logits_processors"] = [plugins.PROCESSOR]

    def post_v1_completions(self, prompt, vllm_xargs, logprobs, **fields):
        assert fields["temperature"] == 0 and "min_tokens" not in fields and logprobs <= 21
        assert not (fields["logit_bias"] or fields["presence_penalty"])
        events = super().post_v1_completions(prompt, **fields)
        return self._redrawn(events, list(prompt), vllm_xargs[orders.FIELD], logprobs)

    def _redrawn(self, events, ids, order, top_count):
        with closing(events):
            for event in events:
                if (choice := event["choices"][0])["token_ids"]:
                    (row,) = step(self.processor, [(order, ids)])
                    ids.append(token := row.argmax().item())
                    shown = [token, *row.topk(top_count).indices.tolist()]
                    top = {f"token_id:{each}": row[each].item() for each in shown}
                    scores = {"token_logprobs": [row[token].item()], "top_logprobs": [top]}
                    choice |= {"token_ids": [token], "logprobs": scores}
                yield event


@pytest.fixture(scope="module")
def processor():
    with pytest.MonkeyPatch.context() as patch:
        interface = SimpleNamespace(LogitsProcessor=object)
        patch.setitem(sys.modules, "vllm.v1.worker.gpu.sample.logits_processor", interface)
        module, name = plugins.PROCESSOR.split(":")
        yield getattr(importlib.import_module(module), name)
        del sys.modules[module]


@pytest.fixture(scope="module")
def rig(tmp_path_factory, processor):
    training = Training(root := tmp_path_factory.mktemp("run"), tiny(), byte_tokenizer())
    training.publish()
    with closing(SeededVllm(training.folders[0], processor)) as engine:
        rig = Rig(root, training.folders, "vllm", engine)
        assert rig.start() == 0
        yield rig


async def assert_as_built_in(rig, request, on_pieces=lambda: None):
    """Returns each choice's tokens."""
    starts, said = [], {}

    def hear(event):
        if isinstance(event, Start):
            return starts.append(event)
        for piece in event:
            said.setdefault(piece.choice, []).extend(piece.tokens)
        return on_pieces()

    rig.start()  # a backend belongs to one event loop
    await rig.backend.run(request, hear)
    assert [start.fields for start in starts] == [{}]
    sampler = Sampler(request, SmallFiles(rig.home).texts(Home(rig.home).newest_held()))
    for number, tokens in said.items():
        prompt = starts[0].prompts[number // request.n]
        made = list(request.resume[number]) if request.resume else []
        for token in tokens:
            turn = Turn(sampler, prompt, {number: made})
            (wanted,) = pick(logits_after(prompt + made)[None], [turn])
            assert (token.id, token.logprob) == (wanted.id, wanted.logprob)
            assert [each.logprob for each in token.top] == [each.logprob for each in wanted.top]
            made.append(token.id)
    return said


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.6, "logprobs": 20, "prompt": ["abc", "de"]},
        {"temperature": 3, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "logprobs": 7} | PROCESSED,
        {"temperature": 0, "logit_bias": {200: 100}, "logprobs": 2},
        {"temperature": 0.001, "logprobs": 0} | PROCESSED,
        {"logprobs": 1, "resume": [[1, 1, 2], None, [3]], "n": 3} | PROCESSED | PENALTIES,
    ],
)
async def test_tokens_and_logprobs_are_those_of_the_built_in_sampler(rig, fields):
    request = Completion(**{"prompt": "abc", "n": 2, "seed": -5, "max_tokens": 12} | fields)
    said = await assert_as_built_in(rig, request)
    assert len(said) >= 2 and all(len(tokens) > 8 for tokens in said.values())


@pytest.mark.parametrize("fields", [{"logit_bias": {END: 50}}, {"stop_token_ids": [*range(256)]}])
async def test_min_tokens_counts_the_tokens_of_a_resumed_choice(rig, fields):
    fields = {"stop_token_ids": [END - 1]} | fields
    fields["stop_token_ids"] = [each for each in fields["stop_token_ids"] if each != 9]
    request = Completion(prompt="a", seed=1, min_tokens=5, resume=[[9, 9]], **fields)
    assert len((await assert_as_built_in(rig, request))[0]) == 4


async def test_a_reply_with_a_penalty_goes_on_when_it_must_be_read_again(rig):
    def hang_up_once():
        stints = rig.node.target.stints
        stints.resets += len(rig.engine.bodies) == before + 1

    before = len(rig.engine.bodies)
    fields = {"seed": 1, "logprobs": 0, "max_tokens": 90, "ignore_eos": True}
    said = await assert_as_built_in(rig, Completion(prompt="a", **fields | PENALTIES), hang_up_once)
    assert len(said[0]) == 90 and len(rig.engine.bodies) > before + 1


async def test_logits_that_are_not_finite_fail_the_job_and_not_the_engine(rig):
    rig.start()
    with pytest.raises(LogitsNotFinite):
        await rig.backend.run(Completion(prompt=[END], top_p=0.5), lambda _: None)


def test_it_lacks_only_what_cannot_travel_in_a_row_of_logits(rig):
    lacks = {"prompt_scores", "grammar", "sampling_mask", "routed_experts"}
    assert rig.backend.capacity() == Capacity(8, 4096, frozenset(lacks))


def test_a_row_is_drawn_alike_in_any_batch_and_others_rows_are_left_alone(processor):
    def order(seed, choice, **fields):
        return orders.Order(
            orders.Rules.of(Completion(prompt="", **fields), [END]), seed, choice, 2
        )

    rows = [
        (order(seed, choice, **PROCESSED | fields).encode(), [first, 1, 2, 2, choice])
        for fields in ({}, {"top_k": 3}, {"frequency_penalty": 2}, {"repetition_penalty": 2})
        for seed, choice, first in ((1, 0, 3), (1, 1, END), (2, 0, 4))
    ]
    together = step(processor, [(None, [7]), *rows])
    assert torch.equal(together[0], logits_after([7]))
    assert torch.equal(together[1:], torch.cat([step(processor, [row]) for row in rows]))


@pytest.mark.parametrize("text", ["{", "{}", 5])
def test_a_malformed_order_is_refused_before_it_reaches_the_engine(processor, text):
    with pytest.raises(ValueError, match="not an order"):
        processor.validate_params(params_of(text))


ONLY_VLLMS_LIBRARIES = """
import sys
from unittest.mock import MagicMock

for name in ("torch", "transformers", "vllm.v1.worker.gpu.sample.logits_processor"):
    sys.modules[name] = MagicMock(LogitsProcessor=object, Tensor=int)
before = set(sys.modules)
import pulse_p2p.engines.plugins.guard, pulse_p2p.engines.plugins.processor
found = {name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
print(*(name for name in found if not name.startswith(("_", "cython"))))
"""


def test_the_plugins_import_only_what_vllm_installs():
    found = subprocess.check_output([sys.executable, "-c", ONLY_VLLMS_LIBRARIES], text=True)
    vllms = {"numpy", "msgspec", "blake3", "starlette", "anyio", "sniffio", "typing_extensions"}
    assert set(found.split()) - vllms == {"pulse_p2p"}
