"""The decision, for a 7B model on made-up machines."""

import json
import re

import pytest

from pulse_p2p.common.memory import Limit
from pulse_p2p.common.units import parse_bytes
from pulse_p2p.engines.builtin.sizing.plan import Machine, OnDisk, Place, Wishes, decide
from pulse_p2p.engines.builtin.sizing.sizes import Sizes
from pulse_p2p.engines.choices import Backend
from pulse_p2p.errors import Unavailable
from pulse_p2p.weights.precision import Precision
from pulse_p2p.weights.table import Tensor

GB = 10**9
TORCH, LLAMA = Backend.TORCH, Backend.LLAMA_CPP
CONFIG = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "dtype": "bfloat16",
}
LAYER = {"q": 3584, "k": 512, "v": 512, "o": 3584, "gate_proj": 18944, "up": 18944, "down": 18944}
TENSORS = [
    *(Tensor(f"{name}.weight", "BF16", (152064, 3584)) for name in ("embed", "lm_head")),
    *(
        Tensor(f"{n}.{part}.weight", "BF16", (LAYER[part], 3584))
        for n in range(28)
        for part in LAYER
    ),
]


def sizes(**settings):
    files = {"config.json": json.dumps(CONFIG | settings).encode(), "tokenizer.json": bytes(10**7)}
    return Sizes.of(TENSORS, files)


def machine(free_gb, card_gb=None, *, on_card=(TORCH, LLAMA), disk_gb=100, limit=None, lacks=None):
    """The process has taken 1 GB."""
    cards = [Place(backend, "cuda:0", int(card_gb * GB), False) for backend in on_card if card_gb]
    limits = [Limit("machine", (free_gb - 1) * GB, GB)]
    limits += [Limit(limit[0], int(limit[1] * GB) - GB, GB)] if limit else []
    return Machine(limits, [Place(TORCH), Place(LLAMA), *cards], disk_gb * GB, lacks or {})


def way(on, may_fall=True, **wishes):
    plan = decide(sizes(), on, Wishes(**wishes), may_fall=may_fall)
    return plan.place.backend, plan.place.device, plan.precision


def refusal(on, may_fall=True, **wishes):
    with pytest.raises(Unavailable) as raised:
        way(on, may_fall, **wishes)
    return str(raised.value)


def test_a_model_is_sized_from_its_table_and_config():
    assert round(sizes().published_bytes / GB, 1) == 15.2
    assert round(sizes().weights_bytes(Precision.EIGHT_BIT) / GB, 1) == 8.1
    assert sizes().cached_values == 2 * 28 * 512
    hybrid = sizes(text_config={"layer_types": ["linear_attention"] * 3 + ["full_attention"]})
    assert hybrid.cached_values == 2 * 512


@pytest.mark.parametrize("odd", [None, "8", -1, 0, 1e300, 10**400, [], {}, True])
def test_a_config_with_odd_values_leaves_the_weights_to_go_by(odd):
    odd_sizes = sizes(**dict.fromkeys([*CONFIG, "layer_types", "text_config", "head_dim"], odd))
    assert decide(odd_sizes, machine(64), Wishes()).host_bytes > 15 * GB


@pytest.mark.parametrize("backend", [TORCH, LLAMA])
def test_7b_runs_in_8_bits_on_a_12_gb_card_beside_16_gb(backend):
    plan = decide(sizes(), machine(14, 11.5, on_card=[backend]), Wishes())
    assert (plan.place.backend, plan.place.device, plan.precision) == (backend, "cuda:0", "8bit")
    assert plan.on_disk == OnDisk.HOST_COPY
    assert plan.host_bytes <= 14 * GB and plan.device_bytes <= 11.5 * GB
    assert plan.cache_bytes > 18_000 * 2 * sizes().cached_values


def test_a_card_comes_first_then_full_precision_then_llama_cpp():
    assert way(machine(64)) == (LLAMA, "cpu", "full")
    assert way(machine(64, 23)) == (LLAMA, "cuda:0", "full")
    assert way(machine(64, 11.5)) == (LLAMA, "cuda:0", "8bit")
    assert way(machine(64, 7.5)) == (LLAMA, "cpu", "full")
    assert way(machine(20)) == (LLAMA, "cpu", "8bit")


def test_a_build_for_the_cpu_leaves_the_card_to_torch():
    plan = decide(sizes(), machine(64, 23, on_card=[TORCH]), Wishes())
    assert "in torch on cuda:0, since this build of llama.cpp cannot use" in plan.text


def test_a_model_that_llama_cpp_lacks_goes_to_torch_with_the_reason():
    lacking = machine(64, lacks=dict.fromkeys(Precision, "it has no such family"))
    assert (
        "in torch on the CPU, since it has no such family."
        in decide(sizes(), lacking, Wishes()).text
    )
    alone = Machine(lacking.limits, [], 0, lacking.llama_lacks)
    assert refusal(alone, backend=LLAMA) == "it has no such family; use --backend torch"


def test_8_bits_are_not_chosen_for_a_run_that_takes_no_such_work():
    assert way(machine(64, 11.5), may_fall=False) == (LLAMA, "cpu", "full")
    said = refusal(machine(14, 11.5), may_fall=False)
    assert "on cuda:0, and it has 11.5 GB free" in said and "gateway --precision 8bit" in said
    assert "would fit with --precision 8bit" in refusal(machine(20), precision=Precision.FULL)


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        ("--max-memory", "raise --max-memory"),
        ("ulimit -v", "raise ulimit -v"),
        ("cgroup", "container"),
    ],
)
def test_a_refusal_names_the_limit_and_a_size_that_is_enough(source, remedy):
    said = refusal(machine(64, limit=(source, 4)))
    assert source in said and "4 GB" in said and remedy in said and "\n" not in said
    needed_gb = parse_bytes(re.search(r"needs (\S+ GB)", said)[1]) / GB
    assert way(machine(64, limit=(source, needed_gb)))[2] == "8bit"
    assert refusal(machine(64, limit=(source, 0.95 * needed_gb)))


def test_no_plan_passes_its_cap_and_more_memory_never_does_worse():
    plans = [
        decide(sizes(), machine(256, limit=("--max-memory", gb)), Wishes()) for gb in range(19, 90)
    ]
    assert all(plan.host_bytes <= gb * GB for gb, plan in enumerate(plans, 19))
    kinds = list(dict.fromkeys((plan.precision, plan.on_disk) for plan in plans))
    assert kinds == [("8bit", OnDisk.HOST_COPY), *(("full", each) for each in reversed(OnDisk))]


def test_the_cap_holds_on_a_card_too():
    capped = machine(64, 23, limit=("--max-memory", 12))
    plan = decide(sizes(), capped, Wishes(max_bytes=12 * GB))
    assert plan.precision == "8bit" and 8 * GB < plan.device_bytes <= 12 * GB


def test_a_mac_counts_the_model_against_its_one_memory():
    def mac(free_gb):
        places = [Place(LLAMA, "MTL0", 40 * GB), Place(LLAMA)]
        return Machine(machine(free_gb).limits, places, 100 * GB)

    assert way(mac(20)) == (LLAMA, "MTL0", "8bit")
    assert "this machine has 12 GB free" in refusal(mac(12))


def test_a_full_disk_keeps_the_copy_in_memory_or_is_named():
    assert decide(sizes(), machine(80, disk_gb=1), Wishes()).on_disk == OnDisk.NOTHING
    assert "15.2 GB of disk for its host copy" in refusal(machine(20, disk_gb=1))
    assert "--host-copy" in refusal(machine(80, disk_gb=1), has_copy_on_disk=True)


def test_a_wider_dtype_is_counted():
    torch_only = Machine(machine(36).limits, [Place(TORCH)], 100 * GB)
    assert way(torch_only)[2] == "full"
    assert refusal(torch_only, precision=Precision.FULL, dtype="float32")
