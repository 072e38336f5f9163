"""Two things that a CPU does with 8-bit weights: multiply tokens by them, and decode them to BF16.

torch has neither, and making them from its operations slows a layer three to six times. Plain loops
in numba were twelve times slower than these for one token, and two and a half for eight. So the
vector code is written out, and LLVM compiles it for the CPU at hand in a tenth of a second.
"""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
import torch
from llvmlite import ir

from pulse_p2p.model import openmp
from pulse_p2p.model.eight_bits import Quantised
from pulse_p2p.weights.precision import Q8_BLOCK_VALUES

# A tile is some rows by some tokens. Its sums fill half of the vector registers.
_LANES, _TILE_ROWS = (16, 4) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (8, 2)
_TILE_TOKENS = 4
_TURN_ROWS = 32  # a thread takes this many at a time, and they stay in its cache for all tokens

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_FLOAT = ir.FloatType()
# torch would start OpenMP's threads for this, and a process that was forked later would hang.
_EVERY_HALF = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype("f4"))

Value = Any  # one of LLVM's, in the function that is being written


class _Call(NamedTuple):
    """What the kernel is given, as 64-bit words: five addresses, three counts, and a counter."""

    tokens: Value
    scales: Value
    codes: Value
    halves: Value  # a table, since not every CPU can widen FP16
    result: Value
    token_count: Value
    row_count: Value
    block_count: Value  # in a row
    next_row: Value = 0


def multiply(tokens: torch.Tensor, weights: Quantised) -> torch.Tensor:
    """Like `linear` without a bias. Each weight is exact, and the result is in FP32."""
    (row_count, width), tokens = weights.codes.shape, tokens.float().contiguous()
    if tokens.shape[-1] != width:
        raise RuntimeError(f"a layer for {width} features was given {tokens.shape[-1]}")
    return _run("multiply", tokens, weights, tokens.new_empty((*tokens.shape[:-1], row_count)))


def decode(weights: Quantised) -> torch.Tensor:
    values = torch.empty_like(weights.codes, dtype=torch.bfloat16)
    return _run("decode", values, weights, values)


@cache
def multiplies_bf16() -> bool:
    """Whether this CPU has instructions for it, with which torch is quicker for many tokens."""
    return "+avx512bf16" in _features()


def _run(name: str, tokens: torch.Tensor, weights: Quantised, result: torch.Tensor) -> torch.Tensor:
    assert weights.codes.is_contiguous() and weights.scales.is_contiguous()
    row_count, block_count = weights.scales.shape
    addresses = (each.data_ptr() for each in (tokens, *weights, _EVERY_HALF, result))
    call = *addresses, tokens.shape[:-1].numel(), row_count, block_count, 0
    (_, kernel), words = _compiled(name), (ctypes.c_int64 * len(_Call._fields))(*call)
    # Threads of our own would fight with torch's.
    if on_every_thread := openmp.function("GOMP_parallel"):
        on_every_thread(kernel, words, torch.get_num_threads(), 0)
    else:
        kernel(words)
    return result


def _features() -> str:
    with suppress(RuntimeError):  # LLVM cannot list them on every system
        return str(llvm.get_host_cpu_features().flatten())
    return ""


@cache
def _compiled(name: str) -> tuple[object, Callable[[Any], None]]:
    """The kernel, and the engine that owns its memory."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = llvm.get_host_cpu_name(), _features()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        *cpu, jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(_Writer(name).module)), machine)
    engine.finalize_object()
    return engine, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address(name))


class _Writer:
    """Writes one kernel. Python's loops are unrolled in it, and those of `_loop` are its own."""

    def __init__(self, name: str) -> None:
        self.module, self._vector = ir.Module(), ir.VectorType(_FLOAT, _LANES)
        kind = ir.FunctionType(ir.VoidType(), [_I64.as_pointer()])
        kernel = ir.Function(self.module, kind, name)
        self._multiply_add = self._intrinsic("fmuladd", self._vector, [self._vector] * 3)
        self._sum = self._intrinsic("vector.reduce.fadd", _FLOAT, [_FLOAT, self._vector])
        self._code = code = ir.IRBuilder(kernel.append_basic_block())
        *given, counter = (code.gep(kernel.args[0], [_I64(n)]) for n in range(len(_Call._fields)))
        self._call = call = _Call(*map(code.load, given))

        code.branch(again := kernel.append_basic_block())
        code.position_at_end(again)
        first = code.atomic_rmw("add", counter, _I64(_TURN_ROWS), "monotonic")
        with code.if_then(code.icmp_signed("<", first, call.row_count)):
            end = self._least(code.add(first, _I64(_TURN_ROWS)), call.row_count)
            {"multiply": self._multiply, "decode": self._decode}[name](first, end)
            code.branch(again)
        code.ret_void()

    def _decode(self, first_row: Value, end_row: Value) -> None:
        code, call, words = self._code, self._call, ir.VectorType(_I32, _LANES)

        def store_block(block: Value) -> None:
            scale = self._scale(block)
            for lane in range(0, Q8_BLOCK_VALUES, _LANES):
                bits = code.bitcast(self._weights(block, lane, scale), words)
                is_odd = code.and_(code.lshr(bits, words(16)), words(1))  # a tie goes to even
                rounded = code.lshr(code.add(code.add(bits, words(0x7FFF)), is_odd), words(16))
                halves = code.trunc(rounded, ir.VectorType(_I16, _LANES))
                code.store(halves, self._lanes(call.result, _I16, block, lane), align=1)

        start, end = (code.mul(row, call.block_count) for row in (first_row, end_row))
        self._loop(start, end, 1, store_block)

    def _multiply(self, first_row: Value, end_row: Value) -> None:
        tiled = self._code.and_(count := self._call.token_count, _I64(-_TILE_TOKENS))
        self._tiles((first_row, end_row), (_I64(0), tiled), _TILE_TOKENS)
        self._tiles((first_row, end_row), (tiled, count), 1)

    def _tiles(self, rows: tuple[Value, Value], tokens: tuple[Value, Value], size: int) -> None:
        def strip(token: Value) -> None:
            self._loop(*rows, _TILE_ROWS, lambda row: self._tile(row, token, size))

        self._loop(*tokens, size, strip)

    def _tile(self, first_row: Value, first_token: Value, token_count: int) -> None:
        """A tile that would pass the last row computes that row again."""
        code, call = self._code, self._call
        last = code.sub(call.row_count, _I64(1))
        rows = [self._least(code.add(first_row, _I64(n)), last) for n in range(_TILE_ROWS)]
        tokens = [code.add(first_token, _I64(n)) for n in range(token_count)]
        row_starts = [code.mul(row, call.block_count) for row in rows]
        token_starts = [code.mul(token, call.block_count) for token in tokens]

        def add_block(block: Value, *sums: Value) -> Sequence[Value]:
            blocks = [code.add(start, block) for start in row_starts]
            scales = [self._scale(each) for each in blocks]
            parts = [code.add(start, block) for start in token_starts]
            for lane in range(0, Q8_BLOCK_VALUES, _LANES):
                weights = [self._weights(b, lane, s) for b, s in zip(blocks, scales, strict=True)]
                inputs = [
                    code.load(self._lanes(call.tokens, _FLOAT, p, lane), align=1) for p in parts
                ]
                pairs = zip(((x, w) for x in inputs for w in weights), sums, strict=True)
                sums = tuple(code.call(self._multiply_add, [*pair, old]) for pair, old in pairs)
            return sums

        places = [code.add(code.mul(t, call.row_count), row) for t in tokens for row in rows]
        sums = self._loop(
            _I64(0), call.block_count, 1, add_block, [self._vector(None)] * len(places)
        )
        for place, lanes in zip(places, sums, strict=True):
            total = code.call(self._sum, [_FLOAT(-0.0), lanes], fastmath=["reassoc"])
            code.store(total, self._element(call.result, _FLOAT, place))

    def _scale(self, block: Value) -> Value:
        """A block's scale, in every lane."""
        code = self._code
        bits = code.zext(code.load(self._element(self._call.scales, _I16, block)), _I64)
        scale = code.load(self._element(self._call.halves, _FLOAT, bits))
        first = code.insert_element(self._vector(None), scale, _I32(0))
        return code.shuffle_vector(first, first, ir.VectorType(_I32, _LANES)([0] * _LANES))

    def _weights(self, block: Value, lane: int, scale: Value) -> Value:
        codes = self._code.load(self._lanes(self._call.codes, _I8, block, lane), align=1)
        return self._code.fmul(self._code.sitofp(codes, self._vector), scale)

    def _lanes(self, address: Value, kind: Any, block: Value, lane: int) -> Value:
        """A pointer to one vector of a block."""
        code, vector = self._code, ir.VectorType(kind, _LANES)
        start = code.add(code.mul(block, _I64(Q8_BLOCK_VALUES)), _I64(lane))
        return code.bitcast(self._element(address, kind, start), vector.as_pointer())

    def _element(self, address: Value, kind: Any, index: Value) -> Value:
        return self._code.gep(self._code.inttoptr(address, kind.as_pointer()), [index])

    def _least(self, a: Value, b: Value) -> Value:
        return self._code.select(self._code.icmp_signed("<", a, b), a, b)

    def _intrinsic(self, name: str, result: Any, parameters: list[Any]) -> Value:
        kind = ir.FunctionType(result, parameters)
        return ir.Function(self.module, kind, f"llvm.{name}.v{_LANES}f32")

    def _loop(
        self, start: Value, end: Value, step: int, body: Callable[..., Any], carried: Any = ()
    ) -> list[Value]:
        """`body` takes the counter and the carried values, and returns their next ones."""
        code, before = self._code, self._code.block
        code.branch(head := code.append_basic_block())
        code.position_at_end(head)
        counter, *values = [code.phi(each.type) for each in (start, *carried)]
        with code.if_then(code.icmp_signed("<", counter, end)):
            nexts = *(body(counter, *values) or ()), code.add(counter, _I64(step))
            for merge, first, then in zip(
                (*values, counter), (*carried, start), nexts, strict=True
            ):
                merge.add_incoming(first, before)
                merge.add_incoming(then, code.block)
            code.branch(head)
        return values
