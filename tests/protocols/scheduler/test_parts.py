import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pulse_p2p.protocols.messages.link import decode_message, encode_message
from pulse_p2p.protocols.messages.transfer import Offer, Push, Take, Want
from pulse_p2p.protocols.policy.chunking import chunk_bytes_for
from pulse_p2p.protocols.records.metainfo import MAX_INLINE_CHUNKS
from pulse_p2p.protocols.scheduler import masks
from pulse_p2p.protocols.scheduler.window import Path, Window

MASKS = st.integers(0, 2**70)


@settings(derandomize=True, deadline=None, database=None)
@given(MASKS, st.integers(0, 80), st.lists(MASKS, max_size=20))
def test_rarest_agrees_with_counting(candidates, count, wants):
    def demand(mask):
        return sorted(sum(want >> bit & 1 for want in wants) for bit in masks.bits(mask))[::-1]

    chosen = masks.rarest(candidates, count, wants, random.Random(0))
    assert not chosen & ~candidates
    assert demand(chosen) == demand(candidates)[:count]


@pytest.mark.parametrize("offset_s", [0, -1e6, 3600])
def test_delay_on_the_way_out_is_told_from_delay_on_the_way_back(offset_s):
    path = Path(0.1)

    def measure(at, out_s, back_s):
        return path.outward_delay_s(at, at + 0.05 + out_s + offset_s, at + 0.1 + out_s + back_s)

    delays = [measure(0, 0, 0), measure(1, 0.3, 0), measure(2, 0, 0.3)]
    assert delays == pytest.approx([0, 0.3, 0], abs=1e-6)


def test_a_manifest_can_list_the_chunks_of_any_patch_up_to_128_mib():
    for size_bytes in (1, 584_000, 30_000_000, 33_600_000, 108_000_000, 128 << 20):
        chunk_bytes = chunk_bytes_for(size_bytes)
        assert chunk_bytes in {12 << 10, 16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10}
        assert size_bytes <= chunk_bytes * MAX_INLINE_CHUNKS


def test_messages_match_the_vectors_of_the_specification():
    item, head = bytes(range(16)), "c410000102030405060708090a0b0c0d0e0f00"
    for message, vector in {
        Want(item, 0, b"\xff\x03"): f"9410{head}c402ff03",
        Offer(item, 0, b"", b"\x05\x02", 2): f"9611{head}c400c402050202",
        Take(item, 0, b"\xfb\x01", b"\x04\x02", 1500): f"9612{head}c402fb01c4020402cd05dc",
        Push(item, 0, b"\x03", b"\x00\x02"): f"9515{head}c40103c4020002",
    }.items():
        assert encode_message(message).hex() == vector
        assert decode_message(bytes.fromhex(vector)) == message


@pytest.mark.parametrize(("delays_s", "shrinks"), [([0, 0.5, 0.5, 0.5], False), ([0.5], True)])
def test_the_window_shrinks_for_a_queue_that_all_links_meet_but_not_for_slow_flows(
    delays_s, shrinks
):
    window = Window(None)
    before = window.size_bytes
    for delay_s in delays_s * 20:
        window.answered(65536, delay_s, 0.1, in_use=True)
    assert (window.size_bytes < before) == shrinks
