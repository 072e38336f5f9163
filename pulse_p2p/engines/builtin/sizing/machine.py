"""Measures this machine for a plan: its memory, and the devices that each back end can use.

Asking a back end about an accelerator costs some of that accelerator's memory for good. So torch is
asked only if llama.cpp has no card of its own to offer.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

from pulse_p2p.common import memory
from pulse_p2p.engines.builtin.sizing.plan import Machine, Place, Wishes
from pulse_p2p.engines.choices import Backend
from pulse_p2p.errors import BadInput, Unavailable, describe
from pulse_p2p.weights.files import CONFIG, Files
from pulse_p2p.weights.precision import Precision
from pulse_p2p.weights.table import Tensor

_CONTEXT_BYTES = 500_000_000  # what CUDA takes of a card as it starts
_NVIDIA_SMI = "nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"


def has_torch() -> bool:
    return bool(find_spec("torch") and find_spec("transformers"))


def load_libraries() -> bool:
    """False if they are not installed, or if a ulimit is too low even to try."""
    ulimits = [limit for limit in memory.limits() if limit.source.startswith("ulimit")]
    is_cramped = any(limit.free_bytes < _libraries_bytes(limit) for limit in ulimits)
    if not has_torch() or (is_cramped and "torch" not in sys.modules):
        return False
    try:
        import_module("transformers.modeling_utils")
    except Exception as error:  # each library has its own way to fail for lack of memory
        remedy = f"; raise {ulimits[0].source}" if ulimits else ""
        raise Unavailable(f"torch does not load ({describe(error)[:200]}){remedy}") from None
    return True


def survey(tensors: Sequence[Tensor], files: Files, wishes: Wishes, disk_bytes: int) -> Machine:
    """The libraries are loaded first, so that their memory counts as this process's own."""
    cores = os.cpu_count() or 1
    if not load_libraries():
        limits = [
            memory.Limit(limit.source, limit.free_bytes - size, limit.used_bytes + size)
            for limit in memory.limits(wishes.max_bytes)
            for size in [_libraries_bytes(limit)]
        ]
        return Machine(limits, [*_nvidia_card(), Place(Backend.TORCH)], disk_bytes, cores=cores)
    places, lacks = list[Place](), dict[Precision, str]()
    if wishes.backend != Backend.TORCH:
        try:
            places, lacks = _for_llama(tensors, files, wishes)
        except (BadInput, Unavailable) as error:
            lacks = dict.fromkeys(Precision, describe(error))
    is_settled = any(not p.shares_memory or (wishes.device and not p.is_cpu) for p in places)
    if wishes.backend != Backend.LLAMA_CPP and (lacks or not is_settled):
        places += _for_torch(wishes.device)
    return Machine(memory.limits(wishes.max_bytes), places, disk_bytes, lacks, cores)


def why_unservable(files: Files) -> str | None:
    """What no amount of memory would mend."""
    if CONFIG not in files:
        return f"it has no {CONFIG}"
    if load_libraries():
        from pulse_p2p.model.loading import explained, servable_config

        try:
            with explained():
                servable_config(files)
        except BadInput as error:
            return describe(error)
    return None


def _libraries_bytes(limit: memory.Limit) -> int:
    """What torch and transformers would take. They map far more than they touch."""
    return 1_200_000_000 if limit.source == "ulimit -v" else 400_000_000


def _for_llama(
    tensors: Sequence[Tensor], files: Files, wishes: Wishes
) -> tuple[list[Place], dict[Precision, str]]:
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        raise Unavailable("llama.cpp is not installed")
    if wishes.dtype != "auto":
        raise BadInput("llama.cpp takes no --dtype")
    from pulse_p2p.engines.builtin.llama.layout import unsupported

    reasons = {precision: unsupported(files, tensors, precision) for precision in Precision}
    if len(lacks := {key: reason for key, reason in reasons.items() if reason}) == len(reasons):
        return [], lacks
    try:
        from pulse_p2p.engines.builtin.llama import library
    except (OSError, RuntimeError, AttributeError) as error:  # another release, or no GPU driver
        raise Unavailable(f"llama.cpp does not load: {describe(error)[:200]}") from None
    copies_head = not library.shares_tied_head()
    cpu = Place(Backend.LLAMA_CPP, copies_head=copies_head)
    if not (device := library.usable_device(wishes.device)):
        return [cpu], lacks
    facts = device.name, device.memory_bytes[0], device.shares_memory, copies_head
    return [Place(Backend.LLAMA_CPP, *facts), *([] if wishes.device else [cpu])], lacks


def _for_torch(name: str | None) -> list[Place]:
    import torch

    from pulse_p2p.model.loading import usable_device

    if (device := usable_device(name)).type == "cpu":
        return [Place(Backend.TORCH)]
    if is_mac := device.type == "mps":
        free_bytes = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    else:
        torch.accelerator.empty_cache()  # which may hold what a failed load took
        free_bytes = torch.accelerator.get_memory_info(device)[0]
    accelerator = Place(Backend.TORCH, str(device), free_bytes, shares_memory=is_mac)
    return [accelerator, *([] if name else [Place(Backend.TORCH)])]


def _nvidia_card() -> Iterator[Place]:
    """The card that torch would use, once it is installed."""
    with suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
        said = subprocess.run(_NVIDIA_SMI, capture_output=True, check=True, timeout=10).stdout
        free_bytes = (int(said.split()[0]) << 20) - _CONTEXT_BYTES
        yield Place(Backend.TORCH, "cuda:0", max(free_bytes, 0), shares_memory=False)
