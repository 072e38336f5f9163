import gguf
import numpy as np
import pytest
import torch

from pulse_p2p.model.eight_bits import quantise, touched_blocks
from pulse_p2p.model.host_copy import Change
from pulse_p2p.model.stored import elements
from pulse_p2p.model.tensors import as_torch, describe_tensor

Q8_0 = gguf.GGMLQuantizationType.Q8_0
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def reference(values):
    with np.errstate(all="ignore"):
        return gguf.quants.quantize(values.float().numpy(), Q8_0)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("pulse_p2p.model.eight_bits._PART_VALUES", 1 << 12)


def awkward(dtype):
    """Blocks of zeros, of ties and their neighbours, and of every magnitude that a float has."""
    torch.manual_seed(0)
    halves = (torch.arange(-124, 124) + 0.5).view(-1, 31)
    near = [halves, halves.nextafter(halves * 2), halves.nextafter(halves * 0)]
    ties = torch.cat([torch.full((24, 1), 127.0), torch.cat(near)], dim=1)
    sizes = 2.0 ** torch.arange(-152, 126, dtype=torch.float64).repeat(20)[:, None]
    spread = (torch.randn(len(sizes), 32) * sizes).float()
    limits = torch.finfo(dtype)
    blocks = [torch.zeros(1, 32), -torch.zeros(1, 32), ties, ties / 64, spread]
    return torch.cat(blocks).clamp(limits.min, limits.max).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantising_gives_the_bytes_of_llama_cpp(dtype):
    values = awkward(dtype)
    before = values.clone()
    assert np.array_equal(quantise(values).packed().numpy(), reference(values))
    assert torch.equal(values, before)


def test_codes_give_the_values_of_llama_cpp_in_any_shape():
    values = torch.randn(3, 96, 700).bfloat16().transpose(1, 2)
    expected = torch.from_numpy(gguf.quants.dequantize(reference(values), Q8_0))
    assert np.array_equal(quantise(values).packed().numpy(), reference(values))
    assert torch.equal(quantise(values).values(), expected)
    assert torch.equal(quantise(values).values(torch.bfloat16), expected.bfloat16())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@pytest.mark.parametrize("count", [0, 1, 300])
def test_a_sparse_change_gives_only_its_blocks_as_quantising_afresh_would(dtype, index_type, count):
    old, other = (torch.randn(50, 128).to(dtype).view(-1).view(torch.uint8).numpy() for _ in "ab")
    tensor, new = describe_tensor("w", dtype, torch.Size([50, 128])), old.copy()
    where = np.sort(np.random.default_rng(0).choice(6400, count, replace=False)).astype(index_type)
    (change := Change(where, elements(other, tensor)[where])).apply(new)

    numbers, blocks = touched_blocks(tensor, lambda at, size: old[at : at + size], change)

    held = quantise(as_torch(old, tensor)).packed().view(-1, 34)
    assert set(numbers.tolist()) <= set(where // 32)
    held[numbers] = blocks.packed()
    assert np.array_equal(held.view(50, -1).numpy(), reference(as_torch(new, tensor)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tiny_change_is_kept_only_where_it_moves_a_code_or_a_scale(dtype, monkeypatch):
    monkeypatch.setattr("pulse_p2p.model.eight_bits._FEW_BLOCKS", 1 << 20)
    values = torch.cat([awkward(dtype), torch.randn(20_000, 32).to(dtype)])
    tensor = describe_tensor("w", dtype, values.shape)
    old = values.view(torch.uint8).numpy().ravel()
    where, new = np.arange(0, values.numel(), 67), old.copy()
    (change := Change(where, elements(old, tensor)[where] ^ 1)).apply(new)
    numbers, blocks = touched_blocks(tensor, lambda at, size: old[at : at + size], change)
    held = quantise(values).packed()
    held[numbers] = blocks.packed()
    assert np.array_equal(held.numpy(), reference(as_torch(new, tensor)))
    assert 0 < len(numbers) < len(where) / 2
