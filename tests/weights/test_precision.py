import pytest

from pulse_p2p.weights.precision import Precision, held_bytes, is_quantised
from pulse_p2p.weights.table import Tensor


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("model.embed_tokens.weight", (100, 64)),
        ("lm_head.weight", (100, 64)),
        ("model.layers.0.mlp.gate_proj.weight", (7, 64)),
        ("model.layers.0.mlp.experts.gate_up_proj", (4, 7, 64)),
    ],
)
def test_matrices_take_34_bytes_for_32_values(name, shape):
    tensor = Tensor(name, "BF16", shape)
    assert is_quantised(tensor)
    assert held_bytes(tensor, Precision.EIGHT_BIT) * 64 == tensor.size_bytes * 34
    assert held_bytes(tensor, Precision.FULL) == tensor.size_bytes


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("model.layers.0.mlp.gate.weight", "BF16", (8, 64)),
        ("model.layers.0.block_sparse_moe.router.layer.weight", "BF16", (8, 64)),
        ("model.layers.0.mlp.shared_expert_gate.weight", "BF16", (1, 64)),
        ("model.layers.0.mlp.experts.down_proj_bias", "BF16", (8, 64)),
        ("model.layers.0.self_attn.q_norm.weight", "BF16", (8, 64)),
        ("model.layers.0.linear_attn.conv1d.weight", "BF16", (8, 1, 32)),
        ("model.layers.0.mixer.A_log", "F32", (8, 64)),
        ("visual.patch_embed.proj.weight", "BF16", (8, 3, 32, 32)),
        ("model.layers.0.self_attn.sinks", "BF16", (64,)),
        ("model.layers.0.mlp.down_proj.weight", "BF16", (64, 48)),
        ("model.table", "I64", (8, 64)),
    ],
)
def test_everything_else_stays_as_it_was_published(name, dtype, shape):
    tensor = Tensor(name, dtype, shape)
    assert not is_quantised(tensor)
    assert held_bytes(tensor, Precision.EIGHT_BIT) == tensor.size_bytes
