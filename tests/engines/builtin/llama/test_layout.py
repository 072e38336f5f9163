import pytest
import torch

from pulse_p2p.engines.builtin.llama.layout import Layout, unsupported
from pulse_p2p.weights.precision import Precision
from pulse_p2p.weights.table import Tensor
from tests.engines.builtin.llama.families import FAMILIES, wide
from tests.model.models import tiny

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


def described(model, **settings):
    """The files and tensors of a version, as its base's index lists them."""
    model.config.update(settings)
    files = {"config.json": model.config.to_json_string().encode()}
    return files, [Tensor(name, "BF16", tuple(t.shape)) for name, t in model.state_dict().items()]


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (lambda: tiny("gpt2"), {}, "models of the type 'gpt2'"),
        (wide, {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        (wide, {"rope_parameters": DYNAMIC}, "RoPE of the type 'dynamic'"),
        (wide, {"num_hidden_layers": 600}, "600 layers"),
        (wide, {"num_hidden_layers": 1}, "tensor 'model.layers.1."),
        (wide, {"quantization_config": {"quant_method": "fp8"}}, "already quantised"),
        (FAMILIES["mistral"], {"sliding_window": 64}, "sliding_window is 64"),
        (FAMILIES["qwen3-mixture"], {"norm_topk_prob": False}, "norm_topk_prob is False"),
        (FAMILIES["qwen3-mixture"], {"num_experts_per_tok": 5}, "uses 5 of 4 experts"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(model, settings, cause):
    assert cause in unsupported(*described(model(), **settings), Precision.FULL)


def test_an_untied_model_without_its_head_is_refused():
    files, tensors = described(wide())
    assert unsupported(files, tensors, Precision.FULL) is None
    assert "without its embeddings or its head" in unsupported(files, tensors[:-1], Precision.FULL)


def test_a_hybrids_cache_counts_each_layer_by_its_kind():
    model = FAMILIES["qwen3.5"]()
    layout = Layout.of(*described(model), Precision.FULL)
    _, attention = model(torch.tensor([[1]])).past_key_values.layers
    assert layout.token_bytes == attention.keys.nbytes + attention.values.nbytes
    # Six heads have a square state each, and a filter of four taps reads 10 heads' rows.
    assert layout.state_bytes == 4 * (6 * 32 * 32 + 4 * 10 * 32)
