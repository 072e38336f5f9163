"""Grammars that are bad or hostile cost their own request, and little else."""

import json
import socket

import pytest

from pulse_p2p.api.grammars import masks
from pulse_p2p.api.grammars.masks import BYTES, BrokenGrammar, Grammars
from pulse_p2p.api.requests import BadField, Completion, convert
from pulse_p2p.errors import BadInput


@pytest.fixture(scope="module")
def grammars():
    return Grammars(lambda: BYTES)


def source(**constraint):
    return convert({"prompt": "a", "structured_outputs": constraint}, Completion).grammar


def letters(grammar, made):
    return bytes(grammar.allowed({0: list(made)})[0, :256].nonzero()[0].tolist())


CHAIN = "start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(12000)) + 'a12000: "x"'


@pytest.mark.parametrize(
    "constraint", [{"grammar": CHAIN}, {"regex": "a?" * 30000}], ids=["overflows", "is slow"]
)
def test_a_hostile_grammar_is_refused_and_the_others_go_on(grammars, constraint, monkeypatch):
    monkeypatch.setattr(masks, "_MOST_SAVED_S", 0.3)
    running = grammars.open(source(choice=["cat", "cot", "dog"]))
    assert letters(running, b"c") == b"ao"
    with pytest.raises(BadField, match="too complex"):
        grammars.open(source(**constraint))
    assert letters(running, b"co") == b"t"
    with pytest.raises(BrokenGrammar):
        letters(running, b"cog")


def test_a_schema_fetches_nothing(grammars):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        ours.setblocking(False)
        with pytest.raises(BadField, match="cannot be used"):
            grammars.open(source(json={"$ref": f"http://127.0.0.1:{ours.getsockname()[1]}/a"}))
        with pytest.raises(BlockingIOError):
            ours.accept()


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "("},
        {"json": "{"},
        {"json": "[]"},
        {"json": {"type": "colour"}},
        {"json": {"allOf": [{"type": "string"}, {"type": "integer"}]}},
        {"choice": []},
        {"grammar": "root ::= missing"},
        {"regex": "a", "choice": ["a"]},
        {"json": json.dumps({"description": "a" * 300_000})},
    ],
    ids=lambda constraint: str(constraint)[:40],
)
def test_a_bad_grammar_gets_one_line(grammars, constraint):
    with pytest.raises(BadInput) as refusal:
        grammars.open(source(**constraint))
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 400
