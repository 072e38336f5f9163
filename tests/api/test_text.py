import random

import pytest

from pulse_p2p.api.backend import Token
from pulse_p2p.api.requests import Completion
from pulse_p2p.api.text import Choice


@pytest.mark.parametrize(
    ("text", "stops", "pieces"),
    [
        ("aé€", [], ["a", "", "é", "", "", "€"]),
        ("aabab!", ["abab"], ["", "a", "", "", ""]),
        ("abxab", ["abc"], ["", "", "abx", "", "ab"]),
    ],
)
def test_text_is_held_back_only_while_it_may_change(text, stops, pieces):
    request = Completion(prompt="", stop=stops)
    choice, sent = Choice(0, request, lambda ids: bytes(ids).decode(errors="replace")), []
    for at, byte in enumerate(data := text.encode(), 1):
        sent.append(choice.add(Token(byte), is_last=at == len(data)))
        if sent[-1].finish:
            break
    assert [piece.text for piece in sent] == pieces


# The last two stand for a skipped special token, and one that ends a character and begins the next.
SPELLINGS = [b"a", b"\xe2", b"\x82", b"\xac", b"\xff", b"\xf0\x9f", b"", b"\x82\xac\xe2"]


@pytest.mark.parametrize("alphabet", [[6], [4], [7], [1, 2, 6], [2, 4, 5, 6, 7], range(8)], ids=str)
def test_tokens_without_text_and_broken_characters_cost_linear_time(alphabet):
    def decode(ids):
        decoded.append(len(ids))
        return b"".join(SPELLINGS[each] for each in ids).decode(errors="replace")

    ids, decoded = random.Random(0).choices(alphabet, k=8000), []
    choice = Choice(0, Completion(prompt=""), decode)
    pieces = [choice.add(Token(id_), is_last=at == len(ids)) for at, id_ in enumerate(ids, 1)]
    assert sum(decoded) < 40 * len(ids)
    assert "".join(piece.text for piece in pieces) == decode(ids)
