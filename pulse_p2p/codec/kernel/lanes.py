"""Operations that numba lacks: unaligned loads, bit counts and vector operations.

This is target-independent LLVM IR, from which LLVM picks the CPU's instructions. It does not
reliably find the table lookup, the sum of bytes or the packing of masks, so those are named where
the CPU has them, and spelled out for the rest.

Every load and store goes through `_Code.pointer`, which obeys NUMBA_BOUNDSCHECK as indexing does.
In each intrinsic the first parameter is the code being built; callers pass the others.
"""

import inspect
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pulse_p2p.codec.kernel.workspace import COLUMNS, ENDLESS, MAX_CLASSES, STRIPE, SUMS, TILE

Value = Any  # of LLVM
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_LINE_BYTES = 64  # of a CPU's cache
_AHEAD_BYTES = 4096  # the CPU's own prefetching stops at the end of each page


class _Array(NamedTuple):
    data: Value
    size: Value


class _Code:
    """An IR builder with the few vector idioms that are needed below."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context, self._builder = context, builder

    def __getattr__(self, instruction: str) -> Any:
        return getattr(self._builder, instruction)

    def argument(self, kind: Any, value: Value) -> Value:
        if isinstance(kind, types.Array):
            array = self._context.make_array(kind)(self._context, self._builder, value)
            return _Array(array.data, array.nitems)
        return self._context.cast(self._builder, value, kind, types.int64)

    def pointer(self, array: _Array, at: Value, kind: Any, items: int) -> Value:
        if self._context.enable_boundscheck:
            for index in (at, self.add(at, I64(items - 1))):
                outside = self.icmp_unsigned(">=", index, array.size)
                with self.if_then(outside, likely=False):
                    self._context.call_conv.return_user_exc(self._builder, IndexError, ("lanes",))
        return self.bitcast(self.gep(array.data, [at]), kind.as_pointer())

    def read(self, array: _Array, at: Value, lane: Any, lanes: int) -> Value:
        items = lanes * lane.width // self._item(array).width
        return self.load(self.pointer(array, at, ir.VectorType(lane, lanes), items), align=1)

    def write(self, array: _Array, at: Value, vector: Value) -> None:
        items = vector.type.count * vector.type.element.width // self._item(array).width
        self.store(vector, self.pointer(array, at, vector.type, items), align=1)

    def prefetch(self, array: _Array, at: Value) -> None:
        address = self.gep(array.data, [at])
        signature = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(self.module, signature, "llvm.prefetch.p0")
        self.call(function, [address, I32(0), I32(3), I32(1)])

    def ahead(self, block: _Array, first: Value, word: Any, words: int) -> Value:
        """The offset of some words in a block. As many words are prefetched, further on."""
        at = self.mul(first, I64(word.width // 8))
        for offset in range(0, words * word.width // 8, _LINE_BYTES):
            self.prefetch(block, self.add(at, I64(_AHEAD_BYTES + offset)))
        return at

    def _item(self, array: _Array) -> Any:
        return array.data.type.pointee

    def resize(self, value: Value, lane: Any) -> Value:
        """Truncate or zero-extend a scalar, or each lane of a vector."""
        vector = isinstance(value.type, ir.VectorType)
        width = (value.type.element if vector else value.type).width
        kind = ir.VectorType(lane, value.type.count) if vector else lane
        return (self.trunc if lane.width < width else self.zext)(value, kind)

    def pick(self, first: Value, second: Value, lanes: Any) -> Value:
        order = [I32(lane) for lane in lanes]
        return self.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))

    def splat(self, scalar: Value, like: Value) -> Value:
        one = self.insert_element(like.type(None), self.resize(scalar, like.type.element), I32(0))
        return self.pick(one, one, [0] * like.type.count)

    def llvm(self, name: str, result: Any, *vectors: Value) -> Value:
        kind = vectors[0].type
        signature = ir.FunctionType(result, [kind] * len(vectors))
        suffix = "" if name.startswith("x86") else f".v{kind.count}{kind.element}"
        name = f"llvm.{name}{suffix}"
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), vectors)

    def mask(self, flags: Value) -> Value:
        return self.resize(self.bitcast(flags, ir.IntType(flags.type.count)), I64)

    def for_word(self, word_bytes: Value, emit: Callable[[Any], Value]) -> Value:
        """Emit code for each type of word, behind a branch that always goes the same way."""
        result = cgutils.alloca_once(self._builder, I64)
        for word in (I8, I16, I32):
            with self.if_then(self.icmp_signed("==", word_bytes, I64(word.width // 8))):
                self.store(emit(word) or I64(0), result)
        return self.load(result)

    def classes(self, exponents: _Array, at: Value, lowest: Value, classes: Value) -> Value:
        tile = self.read(exponents, at, I8, TILE)
        above = self.llvm("usub.sat", tile.type, tile, self.splat(lowest, tile))
        return self.llvm("umin", tile.type, above, self.splat(self.sub(classes, I64(1)), tile))

    def _has_avx2(self) -> bool:
        _, _, features = self._context.codegen().magic_tuple()
        return "+avx2" in features.split(",")

    def entries(self, tables: _Array, tile: Value) -> list[Value]:
        """The low, middle and high byte of each lane's entry."""
        rows = (self.read(tables, I64(row * MAX_CLASSES), I8, MAX_CLASSES) for row in range(3))
        return [self.look_up(row, tile) for row in rows]

    def look_up(self, entries: Value, indices: Value) -> Value:
        """Each lane's entry in a table of 16 bytes."""
        if self._has_avx2():
            twice = self.pick(entries, entries, range(TILE))
            return self.llvm("x86.avx2.pshuf.b", indices.type, twice, indices)
        low, high = (self.pick(indices, indices, range(at, at + 16)) for at in (0, 16))
        low, high = self._look_up_16(entries, low), self._look_up_16(entries, high)
        return self.pick(low, high, range(TILE))

    def _look_up_16(self, entries: Value, indices: Value) -> Value:
        if self._context.codegen().magic_tuple()[0].startswith(("aarch64", "arm64")):
            return self.llvm("aarch64.neon.tbl1", indices.type, entries, indices)
        found = indices.type(None)
        for lane in map(I32, range(16)):
            entry = self.extract_element(entries, self.extract_element(indices, lane))
            found = self.insert_element(found, entry, lane)
        return found

    def partial_sums(self, tile: Value) -> Value:
        """SUMS 64-bit lanes that add up to the sum of a tile of bytes."""
        if self._has_avx2():
            return self.llvm("x86.avx2.psad.bw", ir.VectorType(I64, SUMS), tile, tile.type(None))
        total = self.resize(self.total(self.resize(tile, I16)), I64)
        return self.insert_element(ir.VectorType(I64, SUMS)(None), total, I32(0))

    def entry_sums(self, entries: list[Value]) -> Value:
        """The same for a tile of three-byte entries."""
        sums, *lower = map(self.partial_sums, entries[::-1])
        for part in lower:
            sums = self.add(self.shl(sums, sums.type(8)), part)
        return sums

    def count_set(self, registers: list[Value]) -> Value:
        """How many lanes are all ones. Packing puts them in one register, in any order."""
        while self._has_avx2() and len(registers) > 1:
            name, lane = ("packssdw", I32) if len(registers) > 2 else ("packsswb", I16)
            wide = [self.bitcast(r, ir.VectorType(lane, 256 // lane.width)) for r in registers]
            narrow = ir.VectorType(ir.IntType(lane.width // 2), 512 // lane.width)
            pairs = zip(wide[::2], wide[1::2], strict=True)
            registers = [self.llvm(f"x86.avx2.{name}", narrow, *pair) for pair in pairs]
        masks = (self.mask(self.icmp_signed("<", each, each.type(None))) for each in registers)
        return reduce(self.add, map(self.ctpop, masks))

    def total(self, vector: Value) -> Value:
        return self.llvm("vector.reduce.add", vector.type.element, vector)


def _intrinsic(emit: Callable[..., Value]) -> Callable[..., int]:
    """Make `emit` callable from compiled code, with arrays and integers, for an int64."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        code = _Code(context, builder)
        return emit(code, *map(code.argument, signature.args, values)) or I64(0)

    def declare(_: Any, *kinds: Any) -> Any:
        return types.int64(*map(types.unliteral, kinds)), generate

    declare.__name__ = emit.__name__
    declare.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
    return cast(Callable[..., int], intrinsic(declare))


@_intrinsic
def bit_length(c: _Code, value: Value) -> Value:
    return c.sub(I64(64), c.ctlz(value, cgutils.false_bit))


@_intrinsic
def trailing_zeros(c: _Code, value: Value) -> Value:
    return c.cttz(value, cgutils.false_bit)


@_intrinsic
def choose(c: _Code, condition: Value, yes: Value, no: Value) -> Value:
    """A conditional move, which LLVM is told not to turn back into a branch."""
    chosen = c.select(c.trunc(condition, ir.IntType(1)), yes, no)
    chosen.set_metadata("unpredictable", c.module.add_metadata([]))
    return chosen


@_intrinsic
def load_word(c: _Code, data: _Array, index: Value, word_bytes: Value) -> Value:
    def emit(word: Any) -> Value:
        pointer = c.pointer(data, c.mul(index, word_bytes), word, word.width // 8)
        return c.resize(c.load(pointer, align=1), I64)

    return c.for_word(word_bytes, emit)


@_intrinsic
def store_word(c: _Code, data: _Array, index: Value, word_bytes: Value, value: Value) -> None:
    def emit(word: Any) -> None:
        pointer = c.pointer(data, c.mul(index, word_bytes), word, word.width // 8)
        c.store(c.resize(value, word), pointer, align=1)

    c.for_word(word_bytes, emit)


@_intrinsic
def differing(c: _Code, old: _Array, new: _Array, first: Value, word_bytes: Value) -> Value:
    """A bit for each of two tiles' words, set where `old` and `new` differ."""

    def emit(word: Any) -> Value:
        at = c.ahead(new, first, word, 2 * TILE)
        words = (c.read(data, at, word, 2 * TILE) for data in (old, new))
        return c.mask(c.icmp_unsigned("!=", *words))

    return c.for_word(word_bytes, emit)


@_intrinsic
def copy_words(c: _Code, out: _Array, data: _Array, first: Value, word_bytes: Value) -> None:
    """Copy a stripe."""

    def emit(word: Any) -> None:
        at = c.ahead(out, first, word, STRIPE)
        for offset in range(0, STRIPE * word.width // 8, _LINE_BYTES):
            line = c.add(at, I64(offset))
            c.write(out, line, c.read(data, line, I8, _LINE_BYTES))

    c.for_word(word_bytes, emit)


@_intrinsic
def copy_exponents(
    c: _Code, out: _Array, data: _Array, first: Value, word_bytes: Value, bits: Value
) -> None:
    """Set `out[i]` to the `bits` bits below the top bit of word `i`, for a stripe."""

    def emit(word: Any) -> None:
        at, mask = c.ahead(data, first, word, STRIPE), c.sub(c.shl(I64(1), bits), I64(1))
        for tile in range(0, STRIPE, TILE):
            words = c.read(data, c.add(at, I64(tile * word.width // 8)), word, TILE)
            fields = c.resize(c.lshr(words, c.splat(c.sub(I64(word.width - 1), bits), words)), I8)
            c.write(out, c.add(first, I64(tile)), c.and_(fields, c.splat(mask, fields)))

    c.for_word(word_bytes, emit)


@_intrinsic
def tally_classes(
    c: _Code, tallies: _Array, exponents: _Array, first: Value, lowest: Value, classes: Value
) -> None:
    """Count a stripe's words by class, into SUMS counters for each class.

    Two classes share each byte of a register, so one lookup and one addition count both.
    """
    starts = (c.add(first, I64(tile)) for tile in range(0, STRIPE, TILE))
    tiles = [c.classes(exponents, at, lowest, classes) for at in starts]
    for pair in range(0, MAX_CLASSES, 2):
        ones = [{pair: 0x01, pair + 1: 0x10}.get(index, 0) for index in range(MAX_CLASSES)]
        table = ir.VectorType(I8, MAX_CLASSES)(ones)
        both = reduce(c.add, [c.look_up(table, tile) for tile in tiles])
        for index, counts in enumerate((c.and_(both, both.type(15)), c.lshr(both, both.type(4)))):
            at = I64((pair + index) * SUMS)
            c.write(tallies, at, c.add(c.read(tallies, at, I64, SUMS), c.partial_sums(counts)))


@_intrinsic
def tile_sum(
    c: _Code,
    tables: _Array,
    exponents: _Array,
    first: Value,
    lowest: Value,
    classes: Value,
    words: Value,
) -> Value:
    """The sum over a tile's first `words` of each one's entry in a three-byte table by class."""
    tile = c.classes(exponents, first, lowest, classes)
    is_in = c.icmp_signed("<", tile.type(list(range(TILE))), c.splat(words, tile))
    entries = [c.select(is_in, part, tile.type(None)) for part in c.entries(tables, tile)]
    return c.total(c.entry_sums(entries))


@_intrinsic
def tile_ends(
    c: _Code,
    out: _Array,
    tables: _Array,
    exponents: _Array,
    first: Value,
    lowest: Value,
    classes: Value,
) -> None:
    """Extend the running total in `out` by four whole tiles, and keep TILE of ENDLESS after it.

    Adding up a register's lanes takes longer than all the rest, so the four tiles share that work.
    """
    starts = (c.add(first, I64(tile * TILE)) for tile in range(SUMS))
    tiles = [c.classes(exponents, at, lowest, classes) for at in starts]
    sums = [c.entry_sums(entries) for entries in [c.entries(tables, tile) for tile in tiles]]
    left, right = (c.or_(sums[at], c.shl(sums[at + 1], sums[0].type(32))) for at in (0, 2))
    halves = c.add(c.pick(left, right, (0, 4, 2, 6)), c.pick(left, right, (1, 5, 3, 7)))
    whole = c.add(c.pick(halves, halves, (0, 1)), c.pick(halves, halves, (2, 3)))
    ends = c.bitcast(whole, kind := ir.VectorType(I32, SUMS))
    for earlier in ((4, 0, 1, 2), (4, 4, 0, 1)):
        ends = c.add(ends, c.pick(ends, kind(None), earlier))
    ends = c.resize(ends, I64)
    at = c.udiv(first, I64(TILE))
    start = c.extract_element(c.read(out, at, I64, 1), I32(0))
    c.write(out, c.add(at, I64(1)), c.add(ends, c.splat(start, ends)))
    c.write(out, c.add(at, I64(1 + TILE)), ends.type(ENDLESS))


@_intrinsic
def running_sums(
    c: _Code,
    out: _Array,
    tables: _Array,
    exponents: _Array,
    first: Value,
    lowest: Value,
    classes: Value,
) -> None:
    """The same sum over the tile's first `4 * column + row` words, into 5 rows of COLUMNS.

    A column is four neighbouring words, which fill one 32-bit lane as bytes. So most of the adding
    is from row to row, with no shuffles between lanes.
    """
    tile, row_type = c.classes(exponents, first, lowest, classes), ir.VectorType(I32, COLUMNS)
    parts = [c.bitcast(part, row_type) for part in c.entries(tables, tile)]
    rows = [zeros := row_type(None)]
    for row in range(4):
        entries = zeros
        for table, part in enumerate(parts):
            byte = c.and_(c.lshr(part, row_type(8 * row)), row_type(0xFF))
            entries = c.or_(entries, c.shl(byte, row_type(8 * table)))
        rows.append(c.add(rows[-1], entries))
    ends = rows[-1]
    for half in (1, 2, 4):  # the upper half of each group adds the last sum of its lower half
        sources = (i // half * half - 1 if i & half else COLUMNS for i in range(COLUMNS))
        ends = c.add(ends, c.pick(ends, zeros, sources))
    for row, sums in enumerate(rows):
        c.write(out, I64(row * COLUMNS), c.add(c.sub(sums, rows[-1]), ends))


@_intrinsic
def rank(c: _Code, values: _Array, first: Value, limit: Value) -> Value:
    """How many of TILE values are at most `limit`."""
    lane, above = values.data.type.pointee, []
    for at in range(0, TILE, 256 // lane.width):
        some = c.read(values, c.add(first, I64(at)), lane, 256 // lane.width)
        above.append(c.sext(c.icmp_signed(">", some, c.splat(limit, some)), some.type))
    return c.sub(I64(TILE), c.count_set(above))


@_intrinsic
def prefetch(c: _Code, data: _Array, at: Value) -> None:
    """Start loading a cache line. It is no fault if that lies outside `data`."""
    c.prefetch(data, at)
