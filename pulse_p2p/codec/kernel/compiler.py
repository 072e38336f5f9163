"""Turns the kernel's Python into machine code, with numba and LLVM."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
from numba import from_dtype, njit, types
from numba.extending import intrinsic, register_jitable

from pulse_p2p.codec.kernel.workspace import WORKSPACE

_F = TypeVar("_F", bound=Callable[..., Any])

_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def compiled(function: _F) -> _F:
    """Let compiled code call `function`. Called from Python, it stays plain Python."""
    return cast(_F, register_jitable(**_OPTIONS)(function))


def inlined(function: _F) -> _F:
    """Like `compiled`, but always inlined. It is for the few lines that run once per change."""
    return cast(_F, register_jitable(forceinline=True, **_OPTIONS)(function))


@intrinsic  # type: ignore[untyped-decorator]
def bytes_at(_: Any, address: Any, size_bytes: Any) -> Any:
    """An array over the memory at an address. Numba's `carray` needs its reference counting."""
    kind = types.Array(types.uint8, 1, "C")

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array, one = context.make_array(kind)(context, builder), values[1].type(1)
        data = builder.inttoptr(values[0], array.data.type)
        context.populate_array(
            array, data=data, shape=[values[1]], strides=[one], itemsize=one, meminfo=None
        )
        return array._getvalue()

    return kind(address, size_bytes), generate


def to_object(entry: Callable[..., int]) -> tuple[bytes, bool]:
    """An object file that has `entry` under its own name, and whether it runs without numba."""
    signature = types.int64(from_dtype(WORKSPACE), types.intp, types.intp)
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    result = njit(signature, **options)(entry).overloads[signature.args]
    module = llvm.parse_assembly(result.library.get_llvm_str())
    module.get_function(result.fndesc.llvm_func_name).name = entry.__name__
    triple, cpu, features = result.target_context.codegen().magic_tuple()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)
    needed = {function.name for function in module.functions if function.is_declaration}
    needed.discard("sqrt")  # it becomes an instruction, and is in the C library besides
    return machine.emit_object(module), all(name.startswith("llvm.") for name in needed)
