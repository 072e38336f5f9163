"""`Rollouts` against a real gateway, and a volunteer with a real model."""

import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pulse_p2p import Overlong, Publisher, Rollouts
from tests.model.models import byte_tokenizer, tiny
from tests.processes import LOOPBACK, eventually
from tests.rollouts.volunteers import volunteer


def publisher_of(home, listen=LOOPBACK, **gateway):
    gateway = {"check": 0, "api_key": "secret"} | gateway
    return Publisher(home, tokenizer=byte_tokenizer(), listen=listen, gateway=gateway)


def test_text_ids_and_chats_give_the_same_rollouts_from_the_version_just_published(tmp_path):
    chat, text = [{"role": "user", "content": "hi"}], "user: hi\nassistant:"
    sampling = {"n": 2, "max_tokens": 3, "seed": 1, "top_logprobs": 2, "ignore_eos": True}
    with (
        publisher_of(tmp_path / "run") as publisher,
        volunteer(tmp_path / "ann", publisher.invite),
        Rollouts(publisher, max_staleness=0, **sampling) as rollouts,
    ):
        for version in range(2):
            publisher.publish(tiny(seed=version))
            assert publisher.version == version
            (groups,) = rollouts.batches([chat, text, byte_tokenizer().encode(text)], 3)
        with pytest.raises(Overlong, match="maximum context length is 4096"):
            rollouts.generate([1] * 5000)
        stats = rollouts.stats()

    assert groups[0].rollouts == groups[1].rollouts == groups[2].rollouts
    assert [group.prompt_tokens for group in groups] == [byte_tokenizer().encode(text)] * 3
    for rollout in groups[0].rollouts:
        assert rollout.versions == [1, 1, 1]
        tops = zip(rollout.top_logprobs, rollout.tokens, strict=True)
        assert [top[token] for top, token in tops] == rollout.logprobs
    assert (stats["pulse/volunteers"], stats["pulse/token_age_max"]) == (1, 0)
    assert stats["pulse/patch_bytes"] == publisher.stored.patch.size_bytes


def test_a_finished_request_leaves_no_socket_open_at_the_gateway(tmp_path):
    with publisher_of(tmp_path / "run") as publisher, Rollouts(publisher) as rollouts:
        before = psutil.Process().num_fds()
        for _ in range(30):
            rollouts.look().result()
        eventually(lambda: psutil.Process().num_fds() < before + 10, patience_s=20)


def test_it_carries_on_when_the_gateway_restarts(tmp_path, caplog):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = {"listen": f"/ip4/127.0.0.1/tcp/{a.getsockname()[1]}", "port": b.getsockname()[1]}
    first = publisher_of(tmp_path / "run", **ports)
    with (
        first,
        volunteer(tmp_path / "ann", first.invite),
        ThreadPoolExecutor() as pool,
        Rollouts(first.gateway_url, api_key="secret", max_tokens=2) as rollouts,
    ):
        first.publish(tiny())
        before = rollouts.generate("a")
        first.close()
        after = pool.submit(rollouts.generate, "a")
        eventually(lambda: "still waiting for rollouts" in caplog.text)
        with publisher_of(tmp_path / "run", **ports):
            assert after.result().rollouts[0].worker == before.rollouts[0].worker
