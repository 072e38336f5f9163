import random

import pytest

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.core.arrivals import ROOM_BYTES, Arrivals
from pulse_p2p.protocols.messages.link import Part

ITEM = bytes(16)


def parts_of(data, size, serial, index=0):
    starts = range(0, len(data), size)
    return [Part(ITEM, index, at == starts[-1], data[at : at + size], at, serial) for at in starts]


@pytest.mark.parametrize("seed", range(20))
def test_chunks_come_whole_in_any_order_of_parts_even_two_copies_of_one(seed):
    rng, arrivals = random.Random(seed), Arrivals()
    one, other = rng.randbytes(100), rng.randbytes(70)
    parts = parts_of(one, 30, 1) + parts_of(one, 40, 2) + parts_of(other, 9, 3, index=1)
    rng.shuffle(parts)
    whole = [b"".join(found) for part in parts if (found := arrivals.add(part))]
    assert sorted(whole) == sorted([one, one, other])
    assert arrivals.begun(ITEM) == {}


@pytest.mark.parametrize(
    "second",
    [
        Part(ITEM, 0, False, b"ab", 0),
        Part(ITEM, 1, True, b"cd", 2),
        Part(ITEM, 0, True, b"bc", 1),
        Part(ITEM, 0, True, b"", 2),
    ],
    ids=["repeated", "of another chunk", "overlapping", "empty"],
)
def test_parts_that_do_not_fit_together_are_an_offence(second):
    arrivals = Arrivals()
    arrivals.add(Part(ITEM, 0, False, b"ab", 0))
    with pytest.raises(BadInput, match="mixed up"):
        arrivals.add(second)


@pytest.mark.parametrize("size", [1, 1 << 16])
def test_what_is_unfinished_is_bounded_by_the_lanes_however_small_its_parts(size):
    arrivals, count = Arrivals(), 0
    while not arrivals.is_overfull:
        arrivals.add(Part(ITEM, 0, False, bytes(size), 0, count := count + 1))
    assert (count - 1) * max(size, 128) <= ROOM_BYTES
    arrivals.allow_for(2)
    assert not arrivals.is_overfull
