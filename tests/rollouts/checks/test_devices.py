import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from pulse_p2p.errors import Unavailable
from pulse_p2p.rollouts.checks import devices
from tests.devices import needs_cuda

GB = 10**9


@pytest.fixture
def choose(monkeypatch):
    """On a made-up machine whose GPUs have 80 GB each."""

    def choose(model_gb, free_gbs=(), host_gb=200, named=()):
        def memory(device):
            choose.opened.add(device.index)
            return free_gbs[device.index] * GB, 80 * GB

        choose.opened, card = set(), SimpleNamespace(total_memory=80 * GB)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(torch.cuda, "device_memory_used", lambda n: (80 - free_gbs[n]) * GB)
        host = SimpleNamespace(available=host_gb * GB)
        monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: host)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free_gbs))
        monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
        return list(map(str, devices.choose(list(map(torch.device, named)), model_gb * GB)))

    return choose


def test_it_keeps_off_a_trainers_gpu_unless_the_optimiser_would_still_fit(choose):
    assert choose(15, [65]) == ["cpu"]
    assert choose(1, [65]) == ["cuda:0"]
    assert choose(15, [65, 80, 65]) == ["cuda:1"]
    assert choose(15, [65, 80], named=["cuda:0", "cuda:1"]) == ["cuda:0", "cuda:1"]


def test_it_opens_only_the_gpu_that_it_takes(choose):
    assert choose(15, [65, 80, 65, 65]) == ["cuda:1"] and choose.opened == {1}
    assert choose(15, [65, 65]) == ["cpu"] and not choose.opened


@pytest.mark.gpu
@needs_cuda
def test_looking_for_a_gpu_makes_no_cuda_context():
    program = f"""import torch, {devices.__name__} as devices
assert devices._spare_gpu(10**15) is None
assert sum(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))) == 0"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_lack_of_memory_is_refused_with_its_remedies(choose):
    with pytest.raises(Unavailable, match=r"on cpu, which has 32.* free; .*--device.*--check 0"):
        choose(15, host_gb=32)
    with pytest.raises(Unavailable, match="on cuda:0"):
        choose(15, [10], named=["cuda:0"])
