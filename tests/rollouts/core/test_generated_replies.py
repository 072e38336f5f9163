"""Whatever a volunteer sends, the client gets a sound reply or none."""

import base64
import io
import math
import random

import msgspec
import numpy as np
import pytest
from msgspec.structs import fields, replace

from pulse_p2p.api.backend import Piece, Start, Token
from pulse_p2p.api.replay import Experts, pack_mask
from pulse_p2p.api.replies import Reply
from pulse_p2p.api.requests import Completion
from pulse_p2p.errors import BadInput
from pulse_p2p.rollouts.core import events as e
from pulse_p2p.rollouts.core import messages as m
from pulse_p2p.weights.precision import Precision
from tests.rollouts.core.desk import EPOCH, LIMITS, Desk, key_of, only, peer, served
from tests.rollouts.core.test_transcript import spelt

PROMPT = [1, 2, 3]
ODD = {
    int: [-5, 0, 1, 4, 6, 1000, 2**40],
    float: [math.nan, math.inf, -1e300, 99.0, -0.5, None],
    str: ["stop", "length", "tool_calls", "x"],
    bytes: [
        bytes(32),
        served(4)[1],
        b"\xff",
        b"",
        pack_mask(np.array([7, 8, 9, 1000])),
        bytes([1, 9, 1, 2]),
        b"\x92\x08\x00",
    ],
    bool: [True, False],
    Precision: list(Precision),
    dict: [{"checked": True}, {"seeded": False}, {"worker": "me"}],
    type(None): [0, -1.0, "stop", "length", [(4, 1)], [(0, 1)], []],
}


def honest_reply(asked):
    def token(id_, logprob=-1.0):
        return Token(id_, "x", logprob, top=[Token(5, "y", -0.5)] if logprob else [])

    def drawn(id_, read=1):
        if not asked.return_sampling_mask:
            return token(id_)
        experts = Experts(LIMITS.mixture, bytes([0, 1, 2, 3]) * read)
        return replace(token(id_), mask=pack_mask(np.array([5, id_])), experts=experts)

    scored = [token(id_, -1.0 if at else None) for at, id_ in enumerate(PROMPT)]
    return [
        Start(4, None, served(4)[1], [PROMPT]),
        [Piece(c, "", scored, is_prompt=True) for c in range(2) if asked.echo],
        [Piece(c, "x", [drawn(7, len(PROMPT))]) for c in range(2)],
        Start(5, None, served(5)[1], [PROMPT]),
        [Piece(0, "x", [drawn(8)], "stop"), Piece(1, "x", [drawn(9)])],
        [Piece(1, "x", [drawn(9)], "length")],
    ]


def mutated(value, rng):
    """One change, at any depth."""
    if isinstance(value, msgspec.Struct):
        name = rng.choice(fields(value)).name
        return replace(value, **{name: mutated(getattr(value, name), rng)})
    if not isinstance(value, list | tuple):
        return rng.choice(ODD[type(value)])
    if not value:
        return [Token(rng.choice(ODD[int]), "", rng.choice(ODD[float]))]
    at = rng.randrange(len(value))
    changed = rng.choice([[], [value[at]] * 2, *[[mutated(value[at], rng)]] * 8])
    return [*value[:at], *changed, *value[at + 1 :]]


def answer(asked, events):
    """The client's reply, if the gateway gives it one. The volunteer signs whatever it sent."""
    desk = Desk(engines="any")
    desk.offer("eve", 4)
    (job,) = desk(e.Submitted("id", asked))
    desk.say("eve", m.Made(job.id, spelt(*events)))
    if ours := desk.dispatcher.board.jobs.get(job.id):
        try:
            desk.say("eve", m.Done(job.id, ours.sign(key_of("eve"), EPOCH, 0).raw))
        except BadInput:
            return None
    if e.End("id") not in desk.actions:
        return None
    first, *rest = [event for each in only(e.Deliver, desk.actions) for event in each.events]
    reply = Reply(asked, "model", first)
    for event in rest:
        if isinstance(event, Start):
            reply.restart(event)
        else:
            for piece in event:
                reply.add(piece)
    return msgspec.json.decode(msgspec.json.encode(reply.whole()))


@pytest.mark.parametrize(("echo", "replays"), [(False, False), (True, False), (False, True)])
def test_a_generated_reply_reaches_the_client_only_if_it_is_sound(echo, replays):
    shown = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    asked = Completion(
        prompt=PROMPT,
        n=2,
        max_tokens=3,
        logprobs=1,
        echo=echo,
        return_weight_versions=True,
        top_k=2,
        return_sampling_mask=replays,
        return_routed_experts=replays,
        **shown,
    )
    rng, returned = random.Random(0), 0
    assert answer(asked, honest_reply(asked))
    for _ in range(1500):
        events = honest_reply(asked)
        for _ in range(rng.randint(1, 3)):
            events = mutated(events, rng)
        if not (reply := answer(asked, events)):
            continue
        returned += 1
        assert (reply["id"], reply["worker"], reply["checked"]) == ("id", peer("eve"), False)
        assert reply["system_fingerprint"] == served(reply["version"])[1].hex()
        assert reply["step"] == 10 * reply["version"]
        for number, choice in enumerate(reply["choices"]):
            ids, scores = choice["token_ids"], choice["logprobs"]
            assert (choice["index"], choice["prompt_token_ids"]) == (number, PROMPT)
            assert 1 <= len(ids) <= 3 and (choice["finish_reason"] == "stop" or len(ids) == 3)
            assert scores["tokens"] == [f"token_id:{each}" for each in PROMPT * echo + ids]
            for top in scores["top_logprobs"][echo:]:
                assert all(0 <= int(name[9:]) < LIMITS.vocab_size for name in top)
                assert all(-9999 <= logprob <= 1e-3 for logprob in top.values())
            if replays:
                for id_, mask in zip(ids, choice["sampling_mask"], strict=True):
                    assert id_ in mask and mask == sorted(set(mask) & set(range(LIMITS.vocab_size)))
                rows = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
                assert rows.shape == (len(PROMPT + ids) - 1, 2, 2) and rows.max() < 8
            labels = [part["version"] for part in choice["weight_versions"]]
            assert set(labels) <= {f"v{v}-{served(v)[1].hex()}" for v in (3, 4, 5)}
            assert labels == sorted(labels) and choice["weight_versions"][-1]["end"] == len(ids)
    assert 100 < returned < 1000
