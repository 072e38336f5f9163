import pytest
import torch
from torch.nn.functional import linear

from pulse_p2p.engines.builtin.widening import _Widening
from pulse_p2p.model import coded, cpu_kernel
from pulse_p2p.model.coded import Coded
from pulse_p2p.model.eight_bits import Quantised, quantise
from tests.devices import DEVICES


@pytest.fixture(params=[(16, 4), (8, 2)], ids=["AVX-512", "narrower"])
def tile(request, monkeypatch):
    for name, value in zip(("_LANES", "_TILE_ROWS"), request.param, strict=True):
        monkeypatch.setattr(cpu_kernel, name, value)
    cpu_kernel._compiled.cache_clear()
    yield
    cpu_kernel._compiled.cache_clear()


def test_the_kernels_are_right_for_any_shape_and_any_number_of_threads(tile, monkeypatch):
    for rows, width, count in (1, 32, 1), (37, 96, 7), (131, 64, 8), (5, 32, 0):
        weights = quantise(torch.randn(rows, width) * torch.logspace(-6, 2, rows)[:, None])
        tokens = torch.randn(width, count).T
        exact = tokens.double() @ weights.values().double().T
        sizes = tokens.abs() @ weights.values().abs().T
        for threads in (3, 1):
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            products = cpu_kernel.multiply(tokens, weights)
            assert ((products - exact).abs() <= 1e-6 * sizes).all()
            assert torch.equal(cpu_kernel.decode(weights), weights.values(torch.bfloat16))
        assert torch.equal(cpu_kernel.multiply(tokens[:1], weights), products[:1])


def test_tokens_of_another_width_are_refused():
    with pytest.raises(RuntimeError, match="for 64 features was given 32"):
        cpu_kernel.multiply(torch.ones(2, 32), quantise(torch.ones(4, 64)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [1, 40])
def test_a_layer_computes_as_its_decoded_weights_would(device, count, monkeypatch):
    for name in ("_SLICE_VALUES", "_CPU_SLICE_VALUES"):
        monkeypatch.setattr(coded, name, 1000)
    weights = Quantised(*(part.to(device) for part in quantise(torch.randn(50, 64))))
    tokens, bias = (torch.randn(size, device=device).bfloat16() for size in ((1, count, 64), (50,)))
    expected = linear(tokens.float(), weights.values(), bias.float()).bfloat16()
    layer = Coded(weights, torch.bfloat16)
    torch.testing.assert_close(linear(tokens, layer, bias), expected, rtol=0.02, atol=0.1)
    assert torch.equal(coded._decode(weights, torch.bfloat16), weights.values(torch.bfloat16))
    plain = linear(tokens, layer, bias)
    with _Widening():
        assert torch.equal(linear(tokens, layer, bias), plain)
