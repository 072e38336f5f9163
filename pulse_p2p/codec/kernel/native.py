"""Loads the kernel as machine code, which is compiled on first use and then kept on disk.

Numba has a cache of its own, but importing numba to read it takes most of a second and 90 MB. The
kernel calls nothing outside itself, so we keep it as an object file, which LLVM alone can load.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs

from pulse_p2p.formats import DIGEST_BYTES, digest_of

_HERE = Path(__file__).parent
_RESULT = ctypes.POINTER(ctypes.c_int64)
# Numba's calling convention: it returns a status, and takes room for a result and an exception.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, _RESULT, _RESULT, *[ctypes.c_void_p] * 3)
_loading = threading.Lock()


def call(name: str, workspace: int, old: int, new: int) -> int:
    """Run a function of `hunks` on these addresses, without the GIL."""
    with _loading:
        _, entry = _load(name)
    result = ctypes.c_int64()
    if entry(result, ctypes.c_int64(), workspace, old, new):
        raise IndexError("the kernel went out of bounds")  # checked only with NUMBA_BOUNDSCHECK
    return result.value


@cache
def _load(name: str) -> tuple[llvm.ExecutionEngine, "ctypes._CFunctionType"]:
    """The function, and the engine whose memory it is in."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code(name)))
    engine.finalize_object()
    return engine, _ENTRY(engine.get_function_address(name))


def object_code(name: str) -> bytes:
    """From the first folder that has it intact. Otherwise it is compiled, and saved if possible."""
    paths = [folder / f"{name}-{_fingerprint()}.kernel" for folder in _folders()]
    for path in paths:
        with suppress(OSError):
            saved = path.read_bytes()
            if saved[:DIGEST_BYTES] == digest_of(saved[DIGEST_BYTES:]):
                return saved[DIGEST_BYTES:]

    from pulse_p2p.codec.kernel import compiler, hunks

    code, stands_alone = compiler.to_object(getattr(hunks, name))
    for path in paths if stands_alone else ():
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(digest_of(code) + code)
            break
    return code


def _folders() -> Iterator[Path]:
    """The places that numba's own cache would use, so that its setting applies."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen)
    yield _HERE / "__pycache__"
    yield platformdirs.user_cache_path("pulse-p2p")


def _fingerprint() -> str:
    """A hash of all that the machine code depends on: the sources, the CPU and numba's settings."""
    sources = [*sorted(_HERE.glob("*.py")), _HERE.parent / "modes.py"]
    cpu = [llvm.get_process_triple(), llvm.get_host_cpu_name()]
    with suppress(RuntimeError):  # LLVM cannot list the features on every system
        cpu.append(llvm.get_host_cpu_features().flatten())
    settings = sorted(
        (key, value)
        for key, value in os.environ.items()
        if key.startswith("NUMBA_") and key != "NUMBA_CACHE_DIR"
    )
    facts = repr((cpu, llvm.llvm_version_info, settings)).encode()
    return digest_of(b"".join([*map(Path.read_bytes, sources), facts]))[:16].hex()
