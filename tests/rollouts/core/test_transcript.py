"""A volunteer's reply is untrusted input."""

import math
import struct

import msgspec
import pytest
from nacl.signing import SigningKey

from pulse_p2p.api.backend import Piece, Start, Token
from pulse_p2p.api.requests import Completion
from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.addresses import peer_id_from_key
from pulse_p2p.protocols.records.signed import Epoch
from pulse_p2p.rollouts.core.transcript import Limits, Transcript, read_job, run_label

JOB = Completion(prompt=[1, 2], max_tokens=2, logprobs=0)
LIMITS = Limits(vocab_size=10, context=100)
START = Start(0, None, bytes(32), [[1, 2]])


def piece(token=3, logprob=-1.0, finish=None, choice=0, text=""):
    return [Piece(choice, text, [Token(token, "", logprob)], finish)]


def spelt(*events):
    bodies = [each if isinstance(each, bytes) else msgspec.msgpack.encode(each) for each in events]
    return b"".join(struct.pack("!I", len(body)) + body for body in bodies)


def read(data, job=b"job", asked=JOB):
    transcript = Transcript(asked, job, LIMITS)
    return transcript, [
        e for at in range(0, len(data), 50) for e in transcript.read(data[at:][:50])
    ]


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([piece()], "naming a version"),
        ([Start(0, None, b"", [[1, 3]])], "other prompts"),
        ([Start(0, None, b"", [])], "other prompts"),
        ([START, piece(), Start(1, None, bytes(32), [[1, 3]])], "other prompts"),
        ([START, Start(0, None, bytes(32), [[1, 2]], {"seeded": False})], "sampler"),
        ([Start(0, None, bytes(32), [[1, 2]], {"checked": True})], "sampler"),
        ([Start(1, None, bytes(32), [[1, 2]]), START], "went back"),
        ([START, [Piece(0, "", [Token(3, "", -1.0, top=[Token(4, "", -1.0)])])]], "alternatives"),
        ([START, [Piece(0, "", [Token(3, "", -1.0, offset=-1)])]], "offset"),
        ([START, [Piece(0, "", [Token(3, "", -1.0)], "stop", "never asked")]], "not true"),
        ([START, [Piece(0, "", [Token(3, "", -1.0)], "tool_calls")]], "given none"),
        ([START, [Piece(0, "", [], read_by=[(1, 1)])]], "does not allow"),
        ([START, [Piece(0, "", [], read_by=[(0, 3)])]], "does not have"),
        ([START, piece(choice=1)], "not open"),
        ([START, piece(choice=-1)], "not open"),
        ([START, piece(10)], "model lacks"),
        ([START, piece(-1)], "model lacks"),
        *(([START, piece(logprob=x)], "logprob") for x in (None, math.nan, -math.inf, -1e300, 0.5)),
        ([START, piece(), piece()], "more tokens"),
        ([START, piece(finish="length")], "not true"),
        ([START, [Piece(0, "", [], "stop")]], "not true"),
        ([START, piece(finish="stop"), piece()], "after its end"),
        ([START, [Piece(0, "", [], is_prompt=True)]], "out of place"),
        ([START, piece(text="x" * 200_000)], "larger"),
        ([START, *[[]] * 30_000], "larger"),
        ([START, b"\x91" * 1000], "malformed"),
    ],
)
def test_a_reply_that_breaks_a_rule_is_refused(events, cause):
    with pytest.raises(BadInput, match=cause):
        read(spelt(*events))


@pytest.mark.parametrize(
    "alternative",
    [
        Token(-5, "", -1.0),
        Token(4, "", 99.0),
        Token(4),
        Token(4, "", -1.0, top=[Token(4, "", -1.0)]),
    ],
)
def test_alternatives_are_held_to_the_rules_of_tokens(alternative):
    pieces = [Piece(0, "", [Token(3, "", -1.0, top=[alternative])])]
    with pytest.raises(BadInput):
        read(spelt(START, pieces), asked=Completion(prompt=[1, 2], logprobs=2))


def test_a_reply_ends_for_length_where_the_context_does():
    asked, start = Completion(prompt=[1] * 99, max_tokens=8), Start(0, None, b"", [[1] * 99])
    assert not read(spelt(start, piece(finish="length")), asked=asked)[0].open
    with pytest.raises(BadInput, match="more tokens"):
        read(spelt(start, piece()), asked=asked)


def test_a_receipt_binds_the_volunteer_the_run_the_job_and_every_byte():
    key, run, events = SigningKey(bytes(32)), b"r" * 32, [START, piece(), piece(finish="length")]
    name, written = peer_id_from_key(bytes(key.verify_key)), Transcript(JOB, b"job", LIMITS)
    data = b"".join(map(written.write, events))
    raw = written.sign(key, Epoch(run=run, epoch=0, time_ms=0, publishing_key=run), 0).raw
    assert run not in raw
    run, (transcript, heard) = run_label(run), read(data)
    assert heard == events
    transcript.check_receipt(raw, run, name)
    for other, *arguments in [
        (transcript, raw, run, peer_id_from_key(run)),
        (transcript, raw, b"x" * 32, name),
        (transcript, raw[:-1] + bytes([raw[-1] ^ 1]), run, name),
        (read(data, b"another job")[0], raw, run, name),
        (read(spelt(*events[:2]))[0], raw, run, name),
        (read(spelt(START, piece(logprob=-2.0), events[2]))[0], raw, run, name),
    ]:
        with pytest.raises(BadInput):
            other.check_receipt(*arguments)


@pytest.mark.parametrize(
    "job",
    [
        {"type": "Tokenize"},
        {"type": "Completion", "prompt": "a", "route": "/pause"},
        {"type": "Chat", "messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    ],
)
def test_a_job_is_only_ever_text_to_continue(job):
    with pytest.raises(BadInput):
        read_job(msgspec.json.encode(job))
