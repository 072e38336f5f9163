"""Loads the kernel as machine code, which is compiled on first use and then kept on disk.

Numba has a cache of its own, but importing numba to read it takes most of a second. The kernel
calls nothing outside itself, so we keep it as an object file, which LLVM alone can load.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs

from pulse_p2p.codec.kernel.workspace import WORKSPACE
from pulse_p2p.common.formats import DIGEST_BYTES, digest_of

_HERE = Path(__file__).parent
# Numba's calling convention: a function takes room for its result and for an exception, then its
# arguments. It returns 0 unless it raised. Ours take the addresses of a workspace and two blocks.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)
_loading = threading.Lock()

Entry = Callable[[int, int, int, int, int], int]


def load(name: str) -> Entry:
    """A function of `hunks`. If several threads ask at once, only one compiles it."""
    with _loading:
        return _load(name)[1]


@cache
def _load(name: str) -> tuple[llvm.ExecutionEngine, Entry]:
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
    """As for numba's own cache: where its setting says, beside the sources, or in the user's."""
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
    # The workspace is as it was imported, in case the sources have been upgraded since.
    facts = repr((cpu, llvm.llvm_version_info, settings, WORKSPACE.descr)).encode()
    return digest_of(b"".join([*map(Path.read_bytes, sources), facts]))[:16].hex()
