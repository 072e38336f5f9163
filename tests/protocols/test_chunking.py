from pulse_p2p.protocols.policy.chunking import MAX_PART_BYTES, MIN_PART_BYTES, PartSizes


def send_chunks(parts, bytes_per_s, count=5):
    """Returns the sizes of the last chunk's parts."""
    for _ in range(count):
        left_bytes, sizes = (1 << 20) + 5, []
        while left_bytes:
            sizes.append(parts.next_bytes(left_bytes))
            parts.part_sent(sizes[-1] / bytes_per_s)
            left_bytes -= sizes[-1]
        parts.chunk_sent(sum(sizes))
    return sizes


def test_parts_grow_on_a_fast_link_and_shrink_when_it_slows():
    parts = PartSizes()
    assert send_chunks(parts, 1e9) == [MAX_PART_BYTES] * 3 + [MAX_PART_BYTES + 5]
    assert set(send_chunks(parts, 1e6)[:-1]) == {MIN_PART_BYTES}
