"""Which words changed.

Lay the words end to end, each as long as its hazard. On that line changes fall evenly, whatever
the mix of exponents, so the distance from one to the next is exponential. A word that covers the
distances from a to b is the next to change with chance `survival(a) - survival(b)`, and is coded as
exactly those slots. The decoder turns a slot back into a distance, and finds the word there.

Only `_measure` visits every word, and it keeps one sum per tile. Each change then costs two vector
searches: among the tiles, and within one. Those wait on the change before and leave most of the CPU
idle, so the decoder reads and measures one more stripe of the block alongside each.

A gap that the model all but rules out, such as rows of an embedding that no token used, is escaped
and given in words. It costs about four bytes however long it is.
"""

from pulse_p2p.codec.kernel import lanes, model, rans, words
from pulse_p2p.codec.kernel.compiler import compiled, inlined
from pulse_p2p.codec.kernel.model import CHANCE_BITS, HALVING, class_of, listed, survival
from pulse_p2p.codec.kernel.workspace import (
    AHEAD,
    COLUMNS,
    ENDLESS,
    MAX_CLASSES,
    STRIPE,
    SUMS,
    TILE,
    Work,
)
from pulse_p2p.codec.planes import Bytes

_SLOPE = model.LEVELS_PER_OCTAVE
_REACH = 12 * HALVING  # longer gaps (1 in 4096) would get too few slots, so they are escaped
_ESCAPE = survival(_REACH)  # the slots below this one stand for an escape
_ESCAPE_ORDER = 10
_COUNT_ORDER = 8
_LEAD = 32 * STRIPE  # how far the scan jumps ahead when a search has reached its end


@compiled
def _start_line(work: Work) -> None:
    """Start with no tile measured, and split each class's hazard into bytes for `lanes`."""
    for tile in range(1 + TILE):
        work.tile_starts[tile] = ENDLESS if tile else 0
    for index in range(work.classes):
        hazard = model.hazard_of(work.gap_levels[index])
        for table in range(3):
            work.hazard_bytes[table * MAX_CLASSES + index] = hazard >> 8 * table & 0xFF


@inlined
def _measure(work: Work, first: int, lowest: int, classes: int) -> None:
    """Extend `tile_starts` over the stripe that starts at this word."""
    for at in (first, first + STRIPE // 2):
        lanes.tile_ends(work.tile_starts, work.hazard_bytes, work.exponents, at, lowest, classes)


@inlined
def _extent(work: Work, position: int) -> tuple[int, int]:
    """Where a word starts and ends on the line."""
    first, lane = position & -TILE, position % TILE
    before = lanes.tile_sum(
        work.hazard_bytes, work.exponents, first, work.lowest, work.classes, lane
    )
    start = work.tile_starts[position // TILE] + before
    return start, start + model.hazard_of(work.gap_levels[class_of(work, position)])


@compiled
def push_gaps(work: Work) -> None:
    """Push the listed positions, last first, and then the header that `pop_gaps` starts with."""
    _fit(work)
    _start_line(work)
    lowest, classes = work.lowest, work.classes
    for first in range(0, work.words, STRIPE):
        _measure(work, first, lowest, classes)
    start, end = _extent(work, listed(work, work.count - 1))
    for i in range(work.count - 1, -1, -1):
        lanes.prefetch(work.exponents, listed(work, max(i - AHEAD, 0)))
        previous = listed(work, i - 1) if i else -1
        previous_start, origin = _extent(work, previous) if i else (0, 0)
        low, high = survival(min(end - origin, _REACH)), survival(min(start - origin, _REACH))
        if low == high:  # out of reach, or too unlikely to have a slot
            rans.push_number(work, work.positions[i] - previous - 1, _ESCAPE_ORDER)
            low, high = 0, _ESCAPE
        rans.push(work, low, high, CHANCE_BITS)
        start, end = previous_start, origin
    model.push_levels(work, work.gap_levels, _SLOPE)
    rans.push_number(work, work.count - 1, _COUNT_ORDER)


@compiled
def _catch_up(work: Work, old: Bytes, new: Bytes) -> bool:
    """Scan far enough for the next few searches. Returns False if nothing was left."""
    size, bits, lowest, classes = work.word_bytes, work.exponent_bits, work.lowest, work.classes
    start: int = work.scanned
    for first in range(start, min(start + _LEAD, work.words), STRIPE):
        if first + STRIPE <= work.words:
            words.read_stripe(work, old, new, first, size, bits)
        else:
            words.read_rest(work, old, new)
        _measure(work, first, lowest, classes)
    return bool(start < work.words)


@compiled
def pop_gaps(work: Work, old: Bytes, new: Bytes) -> bool:
    """Decode `count` and `positions`. Returns False unless they rise and lie inside the block."""
    work.count = rans.pop_number(work, _COUNT_ORDER) + 1
    if work.count > work.words or not model.pop_levels(work, work.gap_levels, _SLOPE):
        return False
    _start_line(work)
    position, origin = -1, 0
    size, bits, lowest, classes = work.word_bytes, work.exponent_bits, work.lowest, work.classes
    for i in range(work.count):
        first = work.scanned
        if first + STRIPE <= work.words:
            words.read_stripe(work, old, new, first, size, bits)
            _measure(work, first, lowest, classes)
        slot = rans.peek(work, CHANCE_BITS)
        if slot < _ESCAPE:
            rans.pop(work, 0, _ESCAPE, CHANCE_BITS)
            position += rans.pop_number(work, _ESCAPE_ORDER) + 1
            if position >= work.words:
                return False
            while position >= work.scanned:
                _catch_up(work, old, new)
            _, origin = _extent(work, position)
        else:
            target = origin + model.hazard_survived(slot)
            while target >= work.tile_starts[work.scanned // TILE]:
                if not _catch_up(work, old, new):
                    return False
            guess = origin + model.about_hazard_survived(slot)
            position, start, end = _word_at(work, target, guess, (position + 1) // TILE)
            if position >= work.words:
                return False
            low, high = max(survival(end - origin), _ESCAPE), survival(start - origin)
            rans.pop(work, low, high, CHANCE_BITS)
            origin = end
        work.positions[i] = position
    return True


@inlined
def _word_at(work: Work, target: int, guess: int, tile: int) -> tuple[int, int, int]:
    """The position, start and end of the word that covers `target`, in `tile` or a later one.

    Each change depends on the one before, so only latency matters. `guess` is ready sooner than
    `target`, so the CPU can start searching with it. The two loops correct it, and seldom run.
    """
    for line in range(4):  # the tiles that the next few changes will need
        lanes.prefetch(work.exponents, tile * TILE + 512 + 64 * line)
    tile += lanes.rank(work.tile_starts, tile + 1, guess)
    while work.tile_starts[tile + 1] <= target:
        tile += lanes.rank(work.tile_starts, tile + 1, target)
    while work.tile_starts[tile] > target:
        tile -= 1
    start, first = work.tile_starts[tile], tile * TILE
    lanes.running_sums(
        work.running, work.hazard_bytes, work.exponents, first, work.lowest, work.classes
    )
    lane = lanes.rank(work.running, COLUMNS, target - start)
    at = (lane & 3) * COLUMNS + (lane >> 2)
    return first + lane, start + work.running[at], start + work.running[at + COLUMNS]


@compiled
def _fit(work: Work) -> None:
    """Set each class's level from its share of changed words, leaving out gaps to be escaped."""
    model.forget_values(work)
    for lane in range(len(work.tallies)):
        work.tallies[lane] = 0
    for index in range(work.classes):
        work.hits[index] = work.misses[index] = 0
    previous = -1
    for i in range(work.count):
        work.hits[class_of(work, listed(work, i))] += 1
        model.note_value(work, 0, work.positions[i] - previous - 1)
        previous = work.positions[i]
    gaps, words = model.without_outliers(work, 0)
    longest = 12 * (words + gaps) // gaps  # comfortably past _REACH, which is 8.3 mean gaps

    first = end = 0  # of a run of words that holds no longer gap
    for i in range(work.count):
        if work.positions[i] - end > longest:
            _count_words(work, first, end)
            first = work.positions[i]
        end = work.positions[i] + 1
    _count_words(work, first, end)
    for index in range(work.classes):
        work.misses[index] -= work.hits[index]
        for lane in range(SUMS):
            work.misses[index] += work.tallies[index * SUMS + lane]
    model.fit_levels(work, work.gap_levels, _SLOPE, False)


@compiled
def _count_words(work: Work, first: int, end: int) -> None:
    """Add the words from `first` up to `end` to their classes' `tallies` or `misses`."""
    lowest, classes = work.lowest, work.classes
    while end - first >= STRIPE:
        lanes.tally_classes(work.tallies, work.exponents, first, lowest, classes)
        first += STRIPE
    for position in range(first, end):
        work.misses[class_of(work, position)] += 1
