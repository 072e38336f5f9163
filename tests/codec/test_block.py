import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zstandard

from pulse_p2p.codec.block import apply_hunk, encode_block, is_dense, mode_name
from pulse_p2p.errors import Damaged
from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.table import BLOCK_BYTES
from tests.codec import reference
from tests.codec.updates import (
    BF16,
    masters,
    random_update,
    rl_update,
    special_words,
    to_bf16,
    unaligned,
)

WORDS = BLOCK_BYTES // 2


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def round_trip(old, new, dtype=BF16):
    old, new = old.view(np.uint8), new.view(np.uint8)
    hunk = encode_block(unaligned(old), unaligned(new), dtype)
    block = unaligned(old, writable=True)
    apply_hunk(block, memoryview(hunk), dtype)
    assert np.array_equal(block, new)
    return hunk


def entropy_bytes(old, new):
    """Of each BF16 step, 0 included, given the old exponent."""
    old, new = old.view("<u2").astype(int), new.view("<u2").astype(int)
    exponents = old >> 7 & 255
    counts = (np.unique_counts(x).counts for x in (exponents, (new - old) * 256 + exponents))
    given, joint = (np.sum(n * np.log2(n)) for n in counts)
    return (given - joint) / 8


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_random_updates_round_trip_and_match_the_reference_decoder(dtype, rng):
    for _ in range(40):
        old, new = random_update(rng, dtype)
        hunk = round_trip(old, new, dtype)
        assert reference.apply(old.tobytes(), hunk, dtype.name) == new.tobytes()


@pytest.mark.parametrize("name", [name for name in DTYPES if DTYPES[name].exponent_bits])
@pytest.mark.parametrize("spacing", [1, 40])
def test_zeros_nans_infinities_and_subnormals_turn_into_each_other_exactly(name, spacing):
    specials = special_words(DTYPES[name])
    old = np.repeat(specials, specials.size * spacing)
    new = old.copy()
    new[::spacing] = np.tile(specials, specials.size)
    hunk = round_trip(old, new, DTYPES[name])
    assert reference.apply(old.tobytes(), hunk, name) == new.tobytes()


def test_a_whole_block_matches_the_reference_decoder(rng):
    old, new = rl_update(rng, WORDS)
    assert reference.apply(old.tobytes(), round_trip(old, new), "BF16") == new.tobytes()


def test_equal_bits_cost_nothing_even_in_nans():
    nans = np.full(100, 0x7FC1, "<u2")
    assert round_trip(nans, nans) == b""
    assert mode_name(b"") == "same"
    assert not is_dense(b"")


@pytest.mark.parametrize("position", [0, 31, 32, WORDS // 2, WORDS - 1])
def test_one_change_anywhere_costs_a_few_bytes(position, rng):
    old = rl_update(rng, WORDS)[0].view("<u2")
    new = old.copy()
    new[position] += 1
    assert len(round_trip(old, new)) <= 12


@pytest.mark.parametrize("step_size", [3e-7, 1e-6, 1e-5, 1e-4])
def test_an_rl_update_costs_about_its_entropy(step_size, rng):
    old, new = rl_update(rng, WORDS, step_size)
    hunk = round_trip(old, new)
    assert mode_name(hunk) == "exponent"
    assert len(hunk) < 1.04 * entropy_bytes(old, new)


def test_large_weights_that_cannot_move_early_in_a_run_cost_almost_nothing(rng):
    old = to_bf16(masters(rng, WORDS)[0])
    steps = rng.choice([-1e-5, 1e-5], WORDS)  # as in Adam's first step
    new = to_bf16((old.astype("<u4") << 16).view("<f4") + steps)
    small = old & 0x7FFF < to_bf16(np.array([2**-8]))
    assert np.array_equal(old[~small & (old & 0x7F > 0)], new[~small & (old & 0x7F > 0)])
    assert len(round_trip(old, new)) < 1.05 * len(round_trip(old[small], new[small]))


def test_rows_that_did_not_move_cost_almost_nothing(rng):
    old, moved = (block.reshape(128, -1) for block in rl_update(rng, WORDS, 3e-6))
    rows, new = rng.choice(128, 10, replace=False), old.copy()
    new[rows] = moved[rows]
    alone = round_trip(old[rows].ravel(), new[rows].ravel())
    assert len(round_trip(old.ravel(), new.ravel())) < len(alone) + 6 * rows.size


@pytest.mark.parametrize("name", ["F16", "F32"])
def test_bf16_values_cost_little_more_in_a_wider_type(name, rng):
    update = rl_update(rng, WORDS // 2, 3e-6)
    floats = ((block.view("<u2").astype("<u4") << 16).view("<f4") for block in update)
    wide = (values.astype(f"<f{DTYPES[name].word_bytes}") for values in floats)
    assert len(round_trip(*wide, DTYPES[name])) < 1.1 * len(round_trip(*update))


@pytest.mark.parametrize(
    ("name", "convert", "mode"),
    [
        ("F32", lambda values: values, "stepped"),
        ("F16", lambda values: values.astype("<f2"), "exponent"),
        ("F8_E5M2", lambda values: values.astype("<f2").view("u1")[1::2].copy(), "exponent"),
        ("I8", lambda values: (values * 500).round().astype("i1"), "sparse"),
    ],
)
def test_other_types_of_an_update_beat_xor_and_zstd(name, convert, mode, rng):
    old, new = (convert(values).view(np.uint8) for values in masters(rng, WORDS // 2))
    hunk = round_trip(old, new, DTYPES[name])
    assert mode_name(hunk) == mode
    assert len(hunk) < 0.75 * len(zstandard.compress((old ^ new).tobytes(), 1))


@pytest.mark.parametrize("name", ["BF16", "F32", "F8_E4M3", "I64"])
@pytest.mark.parametrize("size_bytes", [8, 4096, BLOCK_BYTES])
def test_a_replaced_block_is_never_larger_than_dense(name, size_bytes, rng):
    def noise():
        return rng.integers(0, 256, size_bytes, np.uint8)

    def weights():
        return rl_update(rng, size_bytes // 2)[0]

    for make in (noise, weights, lambda: np.full(size_bytes, rng.integers(256), np.uint8)):
        old, new = make(), make()
        dense = encode_block(None, new, DTYPES[name])
        assert len(round_trip(old, new, DTYPES[name])) <= len(dense) <= size_bytes + 2


def test_a_regular_change_goes_as_a_difference(rng):
    old = rl_update(rng, WORDS)[0].view("<u2")
    hunk = round_trip(old, old ^ 0x8000)
    assert mode_name(hunk) == "difference"
    assert len(hunk) < 200


def test_a_dense_hunk_ignores_the_old_block(rng):
    other, new = rl_update(rng, 1000, 1)
    hunk = encode_block(None, new, BF16)
    apply_hunk(other, hunk, BF16)
    assert is_dense(hunk[:1])
    assert np.array_equal(other, new)


def test_a_hunk_depends_on_neither_the_thread_nor_what_it_coded_before(rng):
    updates = [rl_update(rng, int(words), 1e-5) for words in rng.integers(1, 100_000, 24)]
    hunks = [round_trip(*update) for update in updates]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda update: round_trip(*update), updates[::-1])) == hunks[::-1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda hunk: b"\x05" + hunk[1:],
        lambda hunk: hunk[:1] + b"\xff" * 8,
        lambda hunk: hunk[:-9],
        lambda hunk: hunk[:1] + b"\x01\x00\x00\x00" + hunk[1:],
        lambda hunk: hunk + bytes(BLOCK_BYTES),
    ],
    ids=["unknown mode", "state too large", "cut short", "a spare word", "too long"],
)
def test_a_malformed_hunk_is_refused(damage, rng):
    old, new = rl_update(rng, 20_000, 1e-5)
    with pytest.raises(Damaged):
        apply_hunk(old, damage(encode_block(old, new, BF16)), BF16)


def test_dense_hunks_and_envelopes_need_no_llvm():
    program = """
import sys, numpy
from pulse_p2p.codec import block, envelope
from pulse_p2p.weights.dtypes import DTYPES
raw, dtype = numpy.zeros(100, "u1"), DTYPES["BF16"]
block.apply_hunk(raw, block.encode_block(None, raw, dtype), dtype)
envelope.unpack(envelope.pack(raw, dtype), 100)
sys.exit("llvmlite" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
