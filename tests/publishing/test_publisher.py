import asyncio
import errno
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
import torch

from pulse_p2p import Publisher, PulseError
from pulse_p2p.common.disk import locked
from pulse_p2p.model.tensors import TORCH_DTYPES
from pulse_p2p.node import status
from pulse_p2p.owner.rollback import roll_back
from pulse_p2p.publishing import publisher as publisher_module
from pulse_p2p.store import state
from pulse_p2p.store.home import PUBLISH_LOCK, Home
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.snapshot import hash_blocks
from tests.devices import needs_cuda
from tests.processes import LOOPBACK, PATIENCE_S, eventually
from tests.publishing.models import bits, checked_out, steps


def masters(seed=0, size=5000):
    generator = torch.Generator().manual_seed(seed)
    return {name: 0.02 * torch.randn(size, generator=generator) for name in ("a.weight", "b.bias")}


def in_bf16(tensors):
    return bits({name: tensor.bfloat16() for name, tensor in tensors.items()})


@pytest.fixture
def publisher(home):
    with Publisher(home, seed=False) as publisher:
        yield publisher


@pytest.fixture
def gate(monkeypatch):
    """Holds the background thread back until it is set."""
    gate, real = threading.Event(), publisher_module.publish

    def held_back(*arguments, **options):
        assert gate.wait(PATIENCE_S)
        return real(*arguments, **options)

    monkeypatch.setattr(publisher_module, "publish", held_back)
    yield gate
    gate.set()


def test_each_step_checks_out_as_its_bf16_cast(publisher, home):
    weights, expected = masters(), []
    for step in range(5):
        for tensor in weights.values():
            tensor += 1e-6 * torch.randn_like(tensor)
        expected.append((publisher.publish(weights, step=np.int64(10 * step)), in_bf16(weights)))
    for version, (result, tensors) in enumerate(expected):
        assert (result.version, result.step) == (version, 10 * version)
        out = checked_out(home, version)
        assert bits(out) == tensors
        assert result.weights_id == hash_blocks(Checkpoint(out)).weights_id.hex()
    assert expected[0][0].patch_bytes is None
    assert expected[-1][0].patch_bytes < 2000
    assert not (home / "cache").exists()


def test_training_goes_on_while_the_last_step_is_encoded(publisher, home, gate):
    weights = {name: tensor.bfloat16() for name, tensor in masters().items()}
    expected, result = bits(weights), publisher.publish(weights)
    weights["a.weight"].zero_()
    assert not result.done()
    gate.set()
    assert bits(checked_out(home, result.version)) == expected


def test_a_stream_may_reuse_one_buffer(publish_once):
    weights, buffer = masters(), torch.empty(5000)
    stream = ((name, buffer.copy_(tensor)) for name, tensor in weights.items())
    assert bits(publish_once(stream)) == in_bf16(weights)


def test_every_dtype_and_awkward_shape_survives(publish_once):
    raw = torch.randint(2, (3, 16), dtype=torch.uint8)
    weights = {name: raw.clone().view(dtype) for name, dtype in TORCH_DTYPES.items()}
    weights |= {
        "scalar": torch.tensor(-0.0),
        "empty": torch.empty(0, 4),
        "transposed": torch.randn(3, 5).T,
        "expanded": torch.ones(1).expand(7),
        "parameter": torch.nn.Parameter(torch.randn(3)),
    }
    expected = bits({name: tensor.detach() for name, tensor in weights.items()})
    assert bits(publish_once(weights, dtype=None)) == expected


def test_the_cast_leaves_alone_what_is_not_a_master(publish_once):
    kept = {
        "proj.weight": torch.randn(8, 8).to(torch.float8_e4m3fn),
        "proj.weight_scale_inv": torch.rand(2),
        "gate.e_score_correction_bias": torch.rand(4),
        "position_ids": torch.arange(5),
        "half.weight": torch.randn(4).half(),
        "router.weight": torch.randn(4),
    }
    out = publish_once(kept | masters(), keep_fp32=["router.*"])
    assert bits(out) == bits(kept) | in_bf16(masters())


def test_tensors_may_come_go_and_change_between_steps(publisher, home):
    first = masters()
    second = {"a.weight": first["a.weight"].view(50, 100), "c": torch.arange(3)}
    for weights in (first, second, first, second):
        version = publisher.publish(weights).version
        cast = {n: t.bfloat16() if t.is_floating_point() else t for n, t in weights.items()}
        assert bits(checked_out(home, version)) == bits(cast)


def test_inference_mode_may_come_and_go(publisher, home):
    for step in range(4):
        with torch.inference_mode(step < 2):
            result = publisher.publish(masters(step))
    assert bits(checked_out(home, result.version)) == in_bf16(masters(3))


def test_a_fast_trainer_waits_by_default(publisher, home, gate):
    publisher.publish(masters(0), step=0)
    second = threading.Thread(target=publisher.publish, args=[masters(1), 1])
    second.start()
    second.join(0.2)
    assert second.is_alive()
    gate.set()
    second.join()
    publisher.close()
    assert steps(home) == [0, 1]


def test_a_fast_trainer_may_skip_and_is_told(home, gate, caplog):
    with Publisher(home, seed=False, when_busy="skip") as publisher:
        publisher.publish(masters(0), step=0)
        stream = iter(masters(1).items())
        skipped = publisher.publish(stream, step=1)
        assert (skipped.skipped, skipped.version, skipped.weights_id) == (True, None, None)
        assert "skipped step 1" in caplog.text
        assert next(stream, None) is None  # other ranks may be gathering inside it
        gate.set()
        publisher.wait()
        assert publisher.publish(masters(2), step=2).version == 1
    assert bits(checked_out(home)) == in_bf16(masters(2))


@pytest.mark.parametrize("call", [lambda p: p.publish(masters()), Publisher.wait, Publisher.close])
def test_a_background_failure_reaches_the_trainer(publisher, monkeypatch, call):
    def disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(publisher_module, "publish", disk_full)
    result = publisher.publish(masters())
    with pytest.raises(OSError, match="No space"):
        call(publisher)
    with pytest.raises(OSError, match="No space"):
        _ = result.version


def test_the_run_goes_on_exactly_after_a_failure(publisher, home, monkeypatch):
    publisher.publish(masters(0), step=0)
    publisher.wait()
    with monkeypatch.context() as patched:
        patched.setattr(publisher_module, "publish", lambda *_, **__: 1 / 0)
        publisher.publish(masters(1), step=1)
        with pytest.raises(ZeroDivisionError):
            publisher.wait()
    with pytest.raises(PulseError, match="two tensors are named"):
        publisher.publish([*masters(2).items(), *masters(2).items()], step=2)
    assert publisher.publish(masters(3), step=3).version == 1
    assert bits(checked_out(home)) == in_bf16(masters(3))


def test_a_resumed_trainer_appends_to_the_run(home):
    with Publisher(home, seed=False) as publisher:
        for step in range(5):
            publisher.publish(masters(step), step=step)
    with Publisher(home, seed=False) as publisher:
        assert publisher.publish(masters(9), step=4).version == 5
    assert steps(home) == [0, 1, 2, 3, 4, 4]
    assert bits(checked_out(home)) == in_bf16(masters(9))


def test_a_version_from_elsewhere_may_come_in_between(publisher, home):
    assert publisher.publish(masters(0)).version == 0
    with Publisher(home, seed=False) as other:
        other.publish(masters(1))
    assert publisher.publish(masters(2)).version == 2
    assert bits(checked_out(home)) == in_bf16(masters(2))


def test_it_can_be_awaited_without_blocking_the_loop(publisher, gate):
    async def train():
        asyncio.get_running_loop().call_later(0.05, gate.set)
        return await publisher.publish(masters(), step=7)

    result = asyncio.run(train())
    assert result.done()
    assert (result.version, result.step) == (0, 7)


def test_it_keeps_two_copies_and_leaks_nothing(publisher):
    weights, copy_bytes = masters(size=1 << 20), 4 << 20
    publisher.publish(masters())  # the first patch loads the kernels
    publisher.publish(masters(1))
    publisher.wait()

    def footprint_after(count):
        for _ in range(count):
            weights["a.weight"][0] += 1
            publisher.publish(weights)
        publisher.wait()
        gc.collect()
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        sizes = [t.size for t in tracemalloc.take_snapshot().filter_traces([arrays]).traces]
        return sum(sizes), len(os.listdir("/dev/fd")), threading.active_count()  # noqa: PTH208

    tracemalloc.start()
    try:
        early, late = footprint_after(3), footprint_after(10)
    finally:
        tracemalloc.stop()
    assert 2 * copy_bytes <= late[0] < 2.5 * copy_bytes
    assert late[1] <= early[1]
    assert late[2] <= early[2]


def test_close_can_wait_until_a_peer_holds_the_last_version(home, start_process):
    publisher = Publisher(home, listen=[LOOPBACK])
    publisher.publish(masters(0))
    with pytest.raises(PulseError, match="only 0 of 1 peers"):
        publisher.wait(peers=1, timeout_s=0.1)
    peer = start_process("peer", "--join", publisher.invite)
    with Publisher(home) as second:  # it leaves the seeding to the node that is running
        second.publish(masters(1))
    assert status.is_running(home)
    publisher.publish(masters(2))
    publisher.close(peers=1, timeout_s=PATIENCE_S)
    assert not status.is_running(home)
    assert bits(checked_out(peer.home, 2)) == in_bf16(masters(2))


def test_the_home_remembers_that_its_uploads_need_not_yield(home):
    def yields(**options):
        with Publisher(home, listen=[LOOPBACK], **options):
            return Home(home).index.get(state.YIELDS)

    assert [yields(), yields(yields=False), yields(), yields(yields=True)] == [1, 0, 0, 1]
    with Publisher(home, listen=[LOOPBACK]), pytest.raises(PulseError, match="with --no-yield"):
        Publisher(home, yields=False)
    with pytest.raises(PulseError, match="True or False"):
        Publisher(home, yields="no")


def test_waiting_for_peers_without_a_node_is_refused(publisher):
    publisher.publish(masters())
    with pytest.raises(PulseError, match="no node is seeding"):
        publisher.wait(peers=1)


@pytest.mark.slow
def test_the_last_version_survives_an_exit_without_close(home):
    script = f"""
import torch, pulse_p2p
pulse_p2p.Publisher({str(home)!r}, seed=False).publish({{"w": torch.ones(1 << 22)}}, step=3)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=2 * PATIENCE_S)
    assert Home(home).require().step == 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_does_not_keep_the_home_locked(publisher, home, monkeypatch):
    encoding, real = threading.Event(), publisher_module.publish

    def slow(*arguments, **options):
        with locked(home / PUBLISH_LOCK):
            encoding.set()
            time.sleep(0.2)
        return real(*arguments, **options)

    monkeypatch.setattr(publisher_module, "publish", slow)
    result = publisher.publish(masters())
    assert encoding.wait(PATIENCE_S)
    worker = multiprocessing.get_context("fork").Process(target=signal.pause)
    worker.start()
    try:
        assert eventually(result.done, 20)
    finally:
        worker.kill()
        worker.join()


def zero3_placeholder():
    model = torch.nn.Linear(4, 4)
    model.bias.data, model.bias.ds_id = torch.empty(0), 1
    return model


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (zero3_placeholder(), "'bias' is an empty placeholder.*ZeRO-3"),
        ({"norm.weight": torch.empty(0)}, "'norm.weight' is an empty placeholder"),
        (torch.nn.Linear(4, 4, device="meta"), "'weight' is on the meta device"),
        ({"_flat_param": torch.ones(4)}, "FSDP1"),
        ({"w": torch.eye(3).to_sparse()}, "'w' is sparse"),
        ({"w": np.ones(3)}, "'w' is a ndarray"),
        ({"w": torch.ones(2, dtype=torch.complex128)}, "'w' is torch.complex128"),
        ({"__metadata__": torch.ones(2)}, "__metadata__"),
        ({"w" * 2000: torch.ones(2)}, "cannot be a tensor's name"),
        ({"q.base_layer.weight": torch.ones(2)}, "not merged"),
        ({}, "no weights"),
        (torch.nn.Linear(2, 2).parameters(), "expected a model.*Parameter"),
        ("some/folder", "expected a model.*str"),
    ],
)
def test_what_cannot_be_published_whole_is_refused_by_name(publisher, home, weights, cause):
    with pytest.raises(PulseError, match=cause):
        publisher.publish(weights)
    publisher.close()
    assert steps(home) == []


@pytest.mark.parametrize(
    "options",
    [{"dtype": "bf16"}, {"when_busy": "drop"}, {"base_every": 0}, {"rank": 1}, {"tokenizer": "x"}],
)
def test_a_bad_option_is_refused_before_a_run_is_made(home, options):
    with pytest.raises(PulseError, match=next(iter(options))):
        Publisher(home, seed=False, **options)
    assert not home.exists()


def test_a_bad_step_or_a_closed_publisher_is_refused_at_once(publisher):
    for step in (-1, 1.5, "3"):
        with pytest.raises(PulseError, match="whole number"):
            publisher.publish(masters(), step=step)
    publisher.close()
    with pytest.raises(PulseError, match="closed"):
        publisher.publish(masters())


def test_a_public_run_never_passes_for_a_private_one(publisher, home):
    with pytest.raises(PulseError, match="is public"):
        Publisher(home, seed=False, private=True)


@pytest.mark.gpu
@needs_cuda
def test_cuda_weights_are_copied_before_publish_returns(publisher, home):
    weights = {"big": torch.randn(2048, 4096, device="cuda").T, "small": torch.randn(3).cuda()}
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(3):
            expected = in_bf16({name: tensor.cpu() for name, tensor in weights.items()})
            result = publisher.publish(weights)
            weights["big"] += 1
            assert bits(checked_out(home, result.version)) == expected


def test_a_publisher_carries_on_after_a_rollback(publisher, home, caplog):
    assert [publisher.publish(masters(seed), step=seed).version for seed in (0, 1)] == [0, 1]
    restored = roll_back(Home(home), 0)
    assert [publisher.publish(masters(seed), step=seed).version for seed in (2, 3)] == [3, 4]
    assert Home(home).require(3).old_weights_id == restored.weights_id
    for version, seed in (2, 0), (3, 2), (4, 3):
        assert bits(checked_out(home, version)) == in_bf16(masters(seed))
    assert caplog.text.count("rolled back to version 0") == 1
    assert not (home / "cache").exists()
