from types import SimpleNamespace

import pytest
import torch

from pulse_p2p.errors import Unavailable
from pulse_p2p.rollouts.checks import devices

GB = 10**9


@pytest.fixture
def choose(monkeypatch):
    """On a made-up machine whose GPUs have 80 GB each."""

    def choose(model_gb, free_gbs=(), host_gb=200, named=()):
        def memory(device):
            return free_gbs[getattr(device, "index", device)] * GB, 80 * GB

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


def test_a_lack_of_memory_is_refused_with_its_remedies(choose):
    with pytest.raises(Unavailable, match=r"on cpu, which has 32.* free; .*--device.*--check 0"):
        choose(15, host_gb=32)
    with pytest.raises(Unavailable, match="on cuda:0"):
        choose(15, [10], named=["cuda:0"])
