"""A step that diverged is never signed, however it is published."""

import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from pulse_p2p import Publisher, PulseError
from pulse_p2p.errors import NotFinite
from pulse_p2p.model.tensors import DTYPE_NAMES, TORCH_DTYPES
from pulse_p2p.owner.publish import publish
from pulse_p2p.owner.rollback import roll_back
from pulse_p2p.store.home import Home
from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.files import make_shards
from pulse_p2p.weights.finite import not_finite
from pulse_p2p.weights.snapshot import InMemory
from pulse_p2p.weights.table import Layout, Tensor
from tests.checkpoints import contents
from tests.commands import cli, refusal
from tests.publishing.models import bits, checked_out, steps
from tests.store.homes import state

FLOATS = {n: t for n, t in TORCH_DTYPES.items() if t.is_floating_point and n != "F4"}
NAN, INF = math.nan, math.inf


def weights(last=1.0, rest=1.0, size=1000, dtype=torch.float32):
    return torch.tensor([rest] * (size - 1) + [last]).to(dtype)


@pytest.fixture
def append(home):
    store = Home.create(home, [])

    def append(**tensors):
        arrays = {
            Tensor(name, DTYPE_NAMES[t.dtype], tuple(t.shape)): t.view(torch.uint8).numpy()
            for name, t in tensors.items()
        }
        return publish(store, InMemory(arrays, make_shards(Layout(arrays)))).version

    return append


@pytest.mark.parametrize("name", [name for name in FLOATS if DTYPES[name].word_bytes <= 2])
def test_every_bit_pattern_is_judged_as_torch_judges_it(name):
    size = DTYPES[name].word_bytes
    words = np.arange(256**size).astype(f"<u{size}")
    values = torch.from_numpy(words.view(np.uint8)).view(FLOATS[name]).float()
    assert not_finite(words, name).tolist() == (~values.isfinite()).tolist()


@pytest.mark.parametrize("rest", [1.0, 2.0], ids=["one weight moves", "all move"])
@pytest.mark.parametrize("dtype", [*FLOATS.values(), torch.complex64], ids=str)
def test_one_nan_is_refused_in_every_type_of_float(append, home, dtype, rest):
    append(w=weights(dtype=dtype))
    before = state(home)
    with pytest.raises(NotFinite, match="'w' has become NaN"):
        append(w=weights(NAN, rest, dtype=dtype))
    assert state(home) == before
    assert append(w=weights(4.0, rest, dtype=dtype)) == 1


@pytest.mark.parametrize("value", [INF, -INF])
def test_an_infinity_is_refused_in_any_block(append, value):
    append(a=weights(), w=weights(size=300_000))
    with pytest.raises(NotFinite, match="'w' has become infinite"):
        append(a=weights(), w=weights(value, size=300_000))


def test_a_mask_may_stay_infinite_but_its_finite_values_may_not_join_it(append, caplog):
    append(mask=weights(-INF))
    assert append(mask=weights(-INF, 2.0), later=weights(INF)) == 1
    assert append(mask=weights(-INF, size=2000)) == 2
    with pytest.raises(NotFinite):
        append(mask=weights(-INF, -INF, size=2000))
    assert not caplog.records


@pytest.mark.parametrize(
    "changed",
    [
        {"added": weights(NAN)},
        {"w": weights(INF, size=2000)},
        {"w": weights(1e6, dtype=torch.float16)},
    ],
    ids=["a new tensor", "a new shape", "a cast that overflows"],
)
def test_a_tensor_without_an_exact_twin_is_checked_too(append, changed):
    append(w=weights(1e6))
    with pytest.raises(NotFinite, match=repr(*changed)):
        append(**{"w": weights(1e6)} | changed)


def test_a_run_may_begin_with_any_bits_and_be_rolled_back_to_them(append, home, caplog):
    append(unused=weights(NAN, NAN, size=300_000))
    assert [record.message.count("'unused' holds NaN") for record in caplog.records] == [1]
    append(unused=weights(size=300_000))
    assert roll_back(Home(home), 0).weights_id == Home(home).require(0).weights_id


def test_a_run_that_lost_its_weights_does_not_go_on_from_a_nan(append, home):
    append(w=weights())
    Home(home).index.remove((), Home(home).complete)
    with pytest.raises(NotFinite):
        append(w=weights(NAN))


def test_integers_may_have_any_bits(append):
    append(w=weights(dtype=torch.int16))
    assert append(w=weights(0x7FC0, -1, dtype=torch.int16)) == 1


def test_a_trainer_is_told_and_can_go_on_from_the_last_good_version(home):
    with Publisher(home, seed=False) as publisher:
        publisher.publish({"w": weights()}, step=0)
        publisher.publish({"w": weights(NAN)}, step=1)
        with pytest.raises(PulseError, match="'w' has become NaN"):
            publisher.wait()
        assert publisher.publish({"w": weights(2.0)}, step=2).version == 1
    assert steps(home) == [0, 2]
    assert bits(checked_out(home, 1)) == bits({"w": weights(2.0).bfloat16()})


def test_publish_refuses_in_one_line_what_diff_and_apply_carry_exactly(home, tmp_path):
    old, new, out = (tmp_path / f"{name}.safetensors" for name in ("old", "new", "out"))
    save_file({"w": weights()}, old)
    save_file({"w": weights(NAN, -INF)}, new)
    cli("init", "--home", home)
    cli("publish", old, "--home", home)
    assert "stays on version 0" in refusal("publish", new, "--home", home, "--base-every", 1)
    cli("diff", old, new, "-o", tmp_path / "patch")
    cli("apply", old, tmp_path / "patch", "-o", out)
    assert contents(out) == contents(new)
