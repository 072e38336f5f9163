import tracemalloc

import numpy as np
import pytest
import zstandard

from pulse_p2p.codec.envelope import pack, unpack
from pulse_p2p.errors import Damaged, NewerFormat
from pulse_p2p.weights.dtypes import DTYPES
from tests.codec import reference
from tests.codec.fuzz import mutate
from tests.codec.updates import BF16, random_update, rl_update, unaligned

WEIGHTS = rl_update(np.random.default_rng(0), 500)[0]


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_any_block_comes_back_writable_and_grows_by_two_bytes_at_most(dtype):
    rng = np.random.default_rng(0)
    for _ in range(20):
        raw = random_update(rng, dtype)[1]
        envelope = pack(unaligned(raw), dtype)
        unpacked = unpack(envelope, raw.size)
        assert len(envelope) <= raw.size + 2
        assert unpacked.flags.writeable
        assert unpacked.tobytes() == raw.tobytes() == reference.open_envelope(envelope, raw.size)


@pytest.mark.parametrize("words", [1 << 19, 110_001, 4096])
def test_bf16_weights_shrink_to_under_70_percent(words):
    raw = rl_update(np.random.default_rng(0), words)[0]
    envelope = pack(raw, BF16)
    assert len(envelope) < 0.70 * raw.size
    assert np.array_equal(unpack(envelope, raw.size), raw)


def test_bytes_without_a_dtype_are_stored_as_they_are():
    assert pack(np.zeros(99, np.uint8), None) == b"\x01\x00" + bytes(99)


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(NewerFormat, match="upgrade"):
        unpack(b"\x02" + pack(WEIGHTS, BF16)[1:], WEIGHTS.size)


@pytest.mark.parametrize("dtype", [BF16, None])
def test_an_envelope_that_is_short_long_or_of_another_size_is_refused(dtype):
    envelope = pack(WEIGHTS, dtype)
    cases = [(envelope[:end], WEIGHTS.size) for end in range(len(envelope))]
    cases += [(envelope + b"\0", WEIGHTS.size), (b"\0" + envelope[1:], WEIGHTS.size)]
    cases += [(envelope, WEIGHTS.size + more) for more in (-2, 1, 2)]
    for case in cases:
        with pytest.raises(Damaged):
            unpack(*case)
    assert np.array_equal(unpack(envelope, WEIGHTS.size), WEIGHTS)


def test_a_zstd_bomb_is_refused_without_being_inflated():
    honest = zstandard.compress(bytes(1 << 26))
    silent = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(1 << 26))
    lying = b"\x28\xb5\x2f\xfd\x80\x48" + (1000).to_bytes(4, "little") + silent[6:]
    assert zstandard.frame_content_size(lying) == 1000
    tracemalloc.start()
    try:
        for frame in (honest, silent, lying):
            with pytest.raises(Damaged):
                unpack(b"\x01\x01" + frame, 1000)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_mutated_envelopes_fare_as_in_the_reference_decoder():
    rng, body = np.random.default_rng(0), pack(WEIGHTS, BF16)[1:]
    for _ in range(500):
        mutant = b"\x01" + mutate(rng, body)
        try:
            expected = reference.open_envelope(mutant, WEIGHTS.size)
        except reference.Refused:
            with pytest.raises(Damaged):
                unpack(mutant, WEIGHTS.size)
        else:
            assert unpack(mutant, WEIGHTS.size).tobytes() == expected
