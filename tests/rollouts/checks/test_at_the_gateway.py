import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import httpx
import pytest
from blake3 import blake3
from msgspec.structs import replace

from pulse_p2p import Publisher, PulseError
from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.protocols.records.addresses import key_of_peer
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.signed import check_signature, parse
from pulse_p2p.rollouts.volunteer import Volunteer
from pulse_p2p.store.home import Home
from tests.model.models import byte_tokenizer, tiny
from tests.processes import LOOPBACK, eventually


class Colder(ServedModel):
    async def run(self, request, send):
        await super().run(replace(request, temperature=0.3), send)


def volunteer(stack, path, invite, kind):
    models = [None]
    settings = Settings(listen=(), role=Volunteer(lambda: models[-1]))
    stack.enter_context(closing(BackgroundNode(path, settings, Invite.decode(invite))))
    model = stack.enter_context(closing(kind(home := Home(path))))
    model.switch(eventually(lambda: home.refresh() and home.newest_held()))
    models.append(model)
    return model


def test_a_cheats_reply_is_kept_as_evidence_and_another_volunteer_answers(tmp_path):
    options = {"tokenizer": byte_tokenizer(), "listen": LOOPBACK, "gateway": {"check": 0.01}}
    ask = {"prompt": "Once", "n": 4, "max_tokens": 16, "ignore_eos": True, "seed": 1}
    ask["logprobs_mode"] = "raw_logprobs"  # which do not show the temperature
    with Publisher(tmp_path / "run", **options) as trainer, ExitStack() as stack:
        trainer.publish(tiny())
        volunteer(stack, tmp_path / "eve", trainer.invite, Colder)
        url, client = (
            f"{trainer.gateway_url}/completions",
            stack.enter_context(ThreadPoolExecutor()),
        )
        asked = client.submit(httpx.post, url, json=ask, timeout=120, trust_env=False)
        (path,) = eventually(lambda: list((tmp_path / "run" / "evidence").glob("[!.]*.json")))
        assert not asked.done()
        volunteer(stack, tmp_path / "ann", trainer.invite, ServedModel)
        reply, case = asked.result().json(), json.loads(path.read_text())
    assert reply["checked"] and reply["worker"] != case["worker"]
    assert reply["usage"]["completion_tokens"] == 64 and "sampler" in case["reason"]
    check_signature(receipt := parse(base64.b64decode(case["receipt"])), key_of_peer(path.stem))
    assert receipt.reply == blake3(base64.b64decode(case["reply"])).digest()


def test_an_episodes_turns_are_read_once_across_versions_and_pass_their_checks(tmp_path):
    options = {"tokenizer": byte_tokenizer(), "listen": LOOPBACK, "gateway": {"max_lag": 2}}
    model, prompt = tiny("mixtral"), list(range(40))
    params = {"max_tokens": 8, "ignore_eos": True, "top_k": 20, "return_sampling_mask": True}
    params["structured_outputs"] = {"regex": "[a-z]{20}"}
    with Publisher(tmp_path / "run", **options) as trainer, ExitStack() as stack:
        trainer.publish(model)
        server, home = (
            volunteer(stack, tmp_path / "ann", trainer.invite, ServedModel),
            Home(tmp_path / "ann"),
        )
        url = trainer.gateway_url.removesuffix("/v1") + "/skyrl/v1/generate"
        post = partial(stack.enter_context(httpx.Client(timeout=120, trust_env=False)).post, url)
        for number in range(10):
            if number in (4, 7):
                model.lm_head.weight.data[number] += 0.5
                model.model.embed_tokens.weight.data *= 1.5
                trainer.publish(model)
                eventually(lambda: home.refresh() and home.newest_held() != server.served())
                server.switch(home.newest_held())
            reply = post(
                json={"token_ids": prompt, "sampling_params": params, "check": True}
            ).json()
            (made,) = reply["choices"]
            assert reply["checked"] and len(made["sampling_mask"]) == 8
            assert made["routed_experts"]["shape"] == [len(prompt) + 7, 2, 2]
            prompt += made["token_ids"] + [number] * 12
        assert server.counts.read_tokens == len(prompt) - 13  # each token once
        bad = params | {"structured_outputs": {"regex": "("}}
        refusal = post(json={"token_ids": prompt, "sampling_params": bad})
        assert (refusal.status_code, server.counts.requests) == (400, 10)


def test_a_device_that_cannot_check_is_refused_at_once(tmp_path):
    with pytest.raises(PulseError, match="cannot use the device 'abacus'"):
        Publisher(tmp_path, listen=LOOPBACK, gateway={"check": 0.1, "device": "abacus"})
