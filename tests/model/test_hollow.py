"""Models that are built around blanks: in 8 bits, or at full precision from a copy on disk."""

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pulse_p2p.errors import BadInput
from pulse_p2p.model import binding, eight_bits
from pulse_p2p.model.coded import Coded
from pulse_p2p.model.live import LiveModel
from pulse_p2p.model.loading import Recipe
from pulse_p2p.model.tensors import describe_tensor
from pulse_p2p.store.home import Home
from pulse_p2p.weights.precision import Precision, held_bytes, is_quantised
from tests.engines.builtin.llama.families import FAMILIES, wide
from tests.model.models import Training

CPU, Q8_0 = torch.device("cpu"), gguf.GGMLQuantizationType.Q8_0
IDS = torch.arange(40, 60)[None]
QUICK = {"llama", "mixtral"}
OTHERS = {
    "gpt2": lambda: wide("gpt2"),  # its layers multiply without `linear`
    "gpt-oss": lambda: wide("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=16),
    "mamba": lambda: wide("mamba"),
}
KINDS = [
    pytest.param(make, id=name, marks=[] if name in QUICK else pytest.mark.slow)
    for name, make in (FAMILIES | OTHERS).items()
]


def eight_bit(training, dtype="auto", **options):
    return LiveModel(Home(training.home), Recipe(CPU, dtype, Precision.EIGHT_BIT), **options)


def afresh(kind, folder):
    """The checkpoint as the gguf package quantises it, in FP32, where each product is exact."""
    state = load_file(folder / "model.safetensors")
    for name, values in state.items():
        if is_quantised(describe_tensor(name, values.dtype, values.shape)):
            packed = gguf.quants.quantize(values.float().numpy(), Q8_0)
            state[name] = torch.from_numpy(gguf.quants.dequantize(packed, Q8_0))
    config = transformers.AutoConfig.from_pretrained(folder)
    if kind.config_class is not type(config):
        config = config.get_text_config()
    return kind.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)


def assert_derived(live, folder):
    expected = afresh(type(live.model), folder)
    ours = {
        name: each.oriented(each.held.values()) if isinstance(each, Coded) else each.float()
        for name, each in live.model.state_dict().items()
    }
    torch.testing.assert_close(ours, expected.state_dict(), rtol=0, atol=0)
    return expected


@pytest.mark.parametrize("make", KINDS)
def test_after_any_chain_of_steps_it_equals_that_version_quantised_afresh(tmp_path, make):
    training = Training(tmp_path, make())
    versions = [training.publish(share=share) for share in (0, 0.005, 0.005, 0.005, 1, 0.03)]
    live = eight_bit(training, "float32", kept=1)
    live.move_to(versions[0])
    model = live.model
    for number in 0, 1, 3, 2, 4, 5, 4, 1:
        live.move_to(versions[number])
        expected = assert_derived(live, training.folders[number])
    assert live.model is model and not live.audit(repair=False)
    with torch.inference_mode():
        torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, rtol=0, atol=2e-3)


@pytest.mark.parametrize("kind", sorted(QUICK))
def test_it_takes_the_room_that_was_promised_and_decodes_no_whole_tensor(
    tmp_path, monkeypatch, kind
):
    training = Training(tmp_path, FAMILIES[kind]())
    live = eight_bit(training)
    live.move_to(version := training.publish())
    weights = live.model.parameters()
    parts = (part for w in weights for part in (w.held if isinstance(w, Coded) else [w]))
    tensors = live.prepare(version).changes.table.layout.tensors
    assert sum(p.nbytes for p in parts) == sum(held_bytes(t, Precision.EIGHT_BIT) for t in tensors)
    expected = afresh(type(live.model), training.folders[0])(IDS).logits
    monkeypatch.delattr(Coded, "decoded")
    for count in 1, 5, 20:
        logits = live.model(IDS[:, :count]).logits
        assert logits.dtype == torch.bfloat16
        assert (logits - expected[:, :count]).norm() < 0.15 * logits.float().norm()


def test_a_step_derives_only_blocks_that_it_touches_unless_they_are_many(tmp_path, monkeypatch):
    training = Training(tmp_path, wide())
    live = eight_bit(training)
    live.move_to(training.publish())
    derived, quantise = [], eight_bits.quantise
    for module in (binding, eight_bits):
        monkeypatch.setattr(
            module, "quantise", lambda v, **o: derived.append(v.numel()) or quantise(v, **o)
        )
    training.model.lm_head.weight.data[7, 3:5] += 1
    live.move_to(training.publish(share=0))
    assert derived == [32]
    monkeypatch.setattr(eight_bits, "_FEW_BLOCKS", 0)
    live.move_to(training.publish(share=0.02))
    assert max(derived) == training.model.lm_head.weight.numel()
    assert_derived(live, training.folders[2])


def test_a_tied_head_is_untied_when_a_version_has_its_own(tmp_path):
    def give_a_head(folder):
        state = load_file(folder / "model.safetensors")
        state["lm_head.weight"] = -state["model.embed_tokens.weight"]
        save_file(state, folder / "model.safetensors", {"format": "pt"})

    training = Training(tmp_path, FAMILIES["llama"]())
    live = eight_bit(training)
    live.move_to(training.publish(give_a_head))
    assert_derived(live, training.folders[0])


def test_the_old_model_is_derived_again_if_a_new_one_does_not_fit(tmp_path, monkeypatch):
    training = Training(tmp_path, wide())
    live = eight_bit(training)
    live.move_to(training.publish())
    live.move_to(held := training.publish())
    training.model.config.rms_norm_eps = 0.1
    move = live.prepare(training.publish())
    monkeypatch.setattr(move.binding, "place", lambda _: torch.empty(1 << 60))
    with pytest.raises(BadInput, match="allocate"):
        live.commit(move)
    assert live.manifest == held
    assert_derived(live, training.folders[1])


@pytest.mark.parametrize("make", KINDS)
def test_at_full_precision_a_copy_on_disk_gives_the_published_bits(tmp_path, make):
    training = Training(tmp_path, make())
    live = LiveModel(Home(training.home), Recipe(CPU), host_copy=tmp_path / "copy")
    for number in range(2):
        live.move_to(training.publish())
        expected = type(live.model).from_pretrained(training.folders[number])
        torch.testing.assert_close(live.model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(live.model(IDS).logits, expected(IDS).logits)
