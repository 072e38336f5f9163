"""Where there is room for the checker's model, and what to tell the owner if there is none."""

from collections.abc import Sequence

import psutil
import torch

from pulse_p2p.common.units import show_bytes
from pulse_p2p.errors import Unavailable, describe

_CPU = torch.device("cpu")
# These are multiples of the model's size.
_ON_DEVICE = 1.25  # the model, with the cache and the activations of one long choice
_ON_HOST = 1.25  # the published weights, with the ways back to the last few versions
_OF_A_TRAINER = 8  # AdamW takes up to 16 bytes a parameter, but only from its first step
_IDLE_BYTES = 1 << 30  # a GPU with more than this in use has somebody else on it


def free_bytes(device: torch.device) -> int:
    """Other kinds of device are taken to share the host's memory, as a Mac's does."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def choose(named: Sequence[torch.device], model_bytes: int) -> list[torch.device]:
    """The named devices, or else a GPU with room to spare, or else the CPU. Raises if none fits."""
    devices = list(named) or [_spare_gpu(model_bytes) or _CPU]
    needs = {_CPU: len(devices) * _ON_HOST * model_bytes}
    for device in devices:
        pool = device if device.type == "cuda" else _CPU
        needs[pool] = needs.get(pool, 0) + _ON_DEVICE * model_bytes
    for pool, need_bytes in needs.items():
        if need_bytes > (free := free_bytes(pool)):
            raise Unavailable(
                f"checks need {show_bytes(need_bytes)} of memory on {pool}, which has "
                f"{show_bytes(free)} free; name a GPU with room in --device, run the gateway on a "
                "larger machine, or trust the volunteers with --check 0"
            )
    return devices


def _spare_gpu(model_bytes: int) -> torch.device | None:
    """Trainers fill the GPUs from the first, so we look from the last."""
    for index in reversed(range(torch.cuda.device_count())):
        used = _used_bytes(index)
        free, is_shared = (
            torch.cuda.get_device_properties(index).total_memory - used,
            used > _IDLE_BYTES,
        )
        if free >= (_ON_DEVICE + is_shared * _OF_A_TRAINER) * model_bytes:
            return torch.device("cuda", index)
    return None


def _used_bytes(index: int) -> int:
    """This asks the driver. Asking CUDA would take hundreds of megabytes of the GPU for good."""
    try:
        return torch.cuda.device_memory_used(index)
    except Exception as error:  # NVIDIA's and AMD's libraries each have errors of their own
        raise Unavailable(
            f"cannot tell whether cuda:{index} is in use ({describe(error)}); "
            "name a GPU, or cpu, in --device"
        ) from None
