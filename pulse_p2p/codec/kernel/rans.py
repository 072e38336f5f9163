"""The entropy coder: range asymmetric numeral systems (Duda, arXiv 1311.2540).

The stream is one large number, used as a stack. Pushing a symbol that owns `size` of `2**bits`
slots makes it `2**bits / size` times larger, and popping undoes that exactly. So the encoder pushes
in the reverse of the order in which the decoder pops. The number starts at 0, and its top 31 to 63
bits are kept in `state`; the rest lies in `stream` as 32-bit words.

Any bytes decode to something, without reading outside the stream. A valid hunk leaves the number 0.
"""

from pulse_p2p.codec.kernel.compiler import compiled, inlined
from pulse_p2p.codec.kernel.lanes import bit_length, choose, load_word, store_word
from pulse_p2p.codec.kernel.workspace import MAX_BYTES, Work

MAX_BITS = 31  # in one push or pop


@compiled
def start_pushing(work: Work) -> None:
    work.state = work.cursor = 0


@compiled
def finish_pushing(work: Work) -> int:
    """Append the state. The stream's size in bytes is over MAX_BYTES if it overflowed."""
    store_word(work.stream, work.cursor, 4, work.state)
    store_word(work.stream, work.cursor + 1, 4, work.state >> 32)
    # After any words the state takes 5 to 8 bytes, which tells the decoder where it starts.
    state_bytes = max((bit_length(work.state) + 7) >> 3, 5 if work.cursor else 0)
    size_bytes: int = 4 * work.cursor + state_bytes
    return size_bytes


@compiled
def start_popping(work: Work, size_bytes: int) -> None:
    work.cursor = max(size_bytes - 5, 0) >> 2
    work.state = 0
    for at in range(4 * work.cursor, size_bytes):
        work.state |= work.stream[at] << 8 * (at - 4 * work.cursor)


@inlined
def _make_room(work: Work, size: int, bits: int) -> None:
    if work.state >> (63 - bits) >= size:
        store_word(work.stream, work.cursor, 4, work.state)
        work.cursor = min(work.cursor + 1, MAX_BYTES // 4)
        work.state >>= 32


@inlined
def _refill(work: Work) -> None:
    """This has no branch, since none could predict it."""
    state, cursor = work.state, work.cursor
    below = max(cursor - 1, 0)
    is_low = state < int(cursor > 0) << MAX_BITS
    work.state = choose(is_low, state << 32 | load_word(work.stream, below, 4), state)
    work.cursor = cursor - is_low


@inlined
def push(work: Work, low: int, high: int, bits: int) -> None:
    """Push the symbol that owns the slots from `low` up to `high`."""
    _make_room(work, high - low, bits)
    rounds = work.state // (high - low)
    work.state += (rounds << bits) - rounds * (high - low) + low


@inlined
def peek(work: Work, bits: int) -> int:
    """A slot of the next symbol."""
    slot: int = work.state & ((1 << bits) - 1)
    return slot


@inlined
def pop(work: Work, low: int, high: int, bits: int) -> None:
    """Remove the symbol whose slots, from `low` up to `high`, hold the one that `peek` gave."""
    work.state = (work.state >> bits) * (high - low) + peek(work, bits) - low
    _refill(work)


@inlined
def push_bits(work: Work, value: int, bits: int) -> None:
    """Push the low `bits` bits of `value`."""
    _make_room(work, 1, bits)
    work.state = work.state << bits | value & ((1 << bits) - 1)


@inlined
def pop_bits(work: Work, bits: int) -> int:
    value = peek(work, bits)
    work.state >>= bits
    _refill(work)
    return value


@compiled
def push_number(work: Work, value: int, order: int) -> None:
    """Push an exponential-Golomb code, which suits values of about `order` bits."""
    value += 1 << order
    bits = bit_length(value) - 1
    push_bits(work, value, bits)
    if bits < MAX_BITS:
        push_bits(work, 0, 1)
    for _ in range(order, bits):
        push_bits(work, 1, 1)


@compiled
def pop_number(work: Work, order: int) -> int:
    bits = order
    while bits < MAX_BITS and pop_bits(work, 1):
        bits += 1
    return (1 << bits) + pop_bits(work, bits) - (1 << order)
