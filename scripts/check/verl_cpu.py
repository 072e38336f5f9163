"""verl's `main_ppo` on CPUs, for scripts/check/verl_trainer.py.

verl has no platform for CPUs, so this adds one in each process that imports verl. Its FSDP engine
then runs unchanged, over gloo.
"""

import runpy
from unittest.mock import patch

import ray
import torch
import torch.distributed as dist
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA

# verl uses these functions of `torch.cuda` only to measure and to tidy up.
_TRIVIAL = "empty_cache memory_allocated memory_reserved max_memory_allocated max_memory_reserved"


class _Cpu(PlatformCUDA):
    device_name, device_module = "cpu", torch.cpu

    def current_device(self) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        """verl would name the CPU twice, so the group is made here, just before it would."""
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        return "gloo"

    def set_allocator_settings(self, settings: str) -> None:
        pass


vars(torch.cpu).update(dict.fromkeys(_TRIVIAL.split(), lambda: 0))
set_platform(_Cpu())
torch.set_num_threads(1)

if __name__ == "__main__":
    # Even with its dashboard and usage reports off, Ray's API server asks which cloud it is in.
    with patch.object(ray._private.node.Node, "start_api_server"):
        ray.init(num_cpus=16, num_gpus=2, include_dashboard=False, object_store_memory=1 << 27)
    runpy.run_module("verl.trainer.main_ppo", run_name="__main__")
