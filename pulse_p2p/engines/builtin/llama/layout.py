"""Where each value of a checkpoint goes among llama.cpp's tensors.

The gguf package knows the names. Beyond them, llama.cpp stacks a layer's experts, wants some rows
in another order, and holds small tensors in FP32. All of that moves runs of neighbouring values,
so the place of one changed value is a lookup, and an 8-bit block is never split.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from pulse_p2p.engines.builtin.llama.families import Blueprint, Unsupported, head_size, layer_types
from pulse_p2p.model.differences import read_config
from pulse_p2p.model.loading import explained
from pulse_p2p.weights.files import Files
from pulse_p2p.weights.precision import Q8_BLOCK_VALUES, Precision, is_quantised
from pulse_p2p.weights.table import Tensor

Places = NDArray[np.int64]
Kind = gguf.GGMLQuantizationType

LEFT_OUT = -1
EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"

_WRAPPER = re.compile(r"^(language_model\.)|(?<=^model\.)(language_model\.)+")
_TEXT_MODEL = re.compile(r"lm_head\.|model\.(layers|embed_tokens|norm|per_layer)")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
_FUSED_EXPERTS = re.compile(r"(experts\.gate_up_proj|input_linear)(\.weight)?$")
_ALIASES = {  # names that gguf's maps spell otherwise
    r"\.dt_bias$": ".dt_proj.bias",
    r"(\.mlp|\.block_sparse_moe)?\.experts\.down_proj$": ".mlp.experts.down_proj.weight",
    r"block_sparse_moe\.router\.weight$": "mlp.router.weight",
    r"\.layer_scalar$": ".layer_scalar.weight",
    r"\.router\.scale$": ".router.proj.scale",
    r"\.router\.per_expert_scale$": ".experts.down_proj.scale",
}
_HALVES = {"BF16": Kind.BF16, "F16": Kind.F16}
_IN_FP32 = re.compile(r"ffn_gate_inp|ssm_conv1d")  # and every vector


class Feed(NamedTuple):
    """One tensor of the checkpoint, as runs of values that each have a place in a target."""

    source: Tensor
    places: Places  # for each run, counted in runs; or `LEFT_OUT`
    convert: Callable[[torch.Tensor], torch.Tensor] | None = None  # of FP32 values, one by one

    @property
    def run_values(self) -> int:
        return math.prod(self.source.shape) // len(self.places)


class Target(NamedTuple):
    """One of llama.cpp's tensors."""

    shape: tuple[int, ...]
    kind: Kind
    feeds: list[Feed]


@dataclass(frozen=True)
class Layout:
    blueprint: Blueprint
    targets: dict[str, Target]

    @classmethod
    def of(cls, files: Files, tensors: Sequence[Tensor], precision: Precision) -> "Layout":
        """Raises `Unsupported` unless llama.cpp would compute the model as transformers does."""
        with explained():
            config = read_config(files)
            blueprint = Blueprint.of(config)
            feeds: dict[str, list[tuple[Feed, tuple[int, ...]]]] = defaultdict(list)
            for name, feed, shape in _feeds(blueprint, tensors):
                feeds[name].append((feed, shape))
            targets = {name: _target(name, each, precision) for name, each in feeds.items()}
        is_tied = getattr(config, "tie_word_embeddings", blueprint.config.tie_word_embeddings)
        if EMBEDDINGS not in targets or not (HEAD in targets or is_tied):
            raise Unsupported("a checkpoint without its embeddings or its head")
        return cls(blueprint, targets)

    @property
    def token_bytes(self) -> int:
        """What the keys and values of one token take, in FP16."""
        keys = (target for name, target in self.targets.items() if name.endswith("attn_k.weight"))
        return sum(2 * 2 * target.shape[0] for target in keys)

    @property
    def state_bytes(self) -> int:
        """What the recurrent layers keep for one sequence, in FP32."""
        size = self.blueprint.settings.get("ssm.state_size", 0)
        inner = self.blueprint.settings.get("ssm.inner_size", 0)
        filters = (target for name, target in self.targets.items() if "ssm_conv1d" in name)
        return sum(4 * (math.prod(target.shape) + size * inner) for target in filters)


def unsupported(files: Files, tensors: Sequence[Tensor], precision: Precision) -> str | None:
    """Why llama.cpp cannot run a version, if it cannot. It needs no weights."""
    try:
        Layout.of(files, tensors, precision)
    except Unsupported as error:
        return str(error)
    return None


def _feeds(
    blueprint: Blueprint, tensors: Sequence[Tensor]
) -> Iterator[tuple[str, Feed, tuple[int, ...]]]:
    """Each feed, with the name and shape of its target. A tower for pictures has none."""
    settings = blueprint.settings
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == blueprint.family.arch)
    names = gguf.get_tensor_name_map(arch, settings["block_count"])
    for tensor in tensors:
        name, shape = _WRAPPER.sub("", tensor.name), tensor.shape
        if not _TEXT_MODEL.match(name) or name.endswith(".inv_freq"):
            continue
        if _FUSED_EXPERTS.search(name):
            layer, (count, rows, width) = name.split(".")[2], shape
            for half, part in enumerate(("gate", "up")):
                places = np.full((count, 2), LEFT_OUT)
                places[:, half] = np.arange(count)
                feed = Feed(tensor, places.ravel())
                yield f"blk.{layer}.ffn_{part}_exps.weight", feed, (count, rows // 2, width)
            continue
        expert, name = _EXPERT.search(name), _EXPERT.sub("", name)
        for spelling, alias in _ALIASES.items():
            name = re.sub(spelling, alias, name)
        if not (target := names.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))):
            raise Unsupported(f"a checkpoint with the tensor {tensor.name[:100]!r}")
        if expert:
            yield (
                target,
                Feed(tensor, np.array([int(expert[1])])),
                (settings["expert_count"], *shape),
            )
        else:
            feed = Feed(tensor, _places(blueprint, target, shape), _convert(blueprint, target))
            has_idle_axis = "ssm_conv1d" in target or "ffn_gate_inp_shexp" in target
            yield target, feed, tuple(n for n in shape if n != 1 or not has_idle_axis)


def _target(
    name: str, parts: Sequence[tuple[Feed, tuple[int, ...]]], precision: Precision
) -> Target:
    feeds, shape = [feed for feed, _ in parts], parts[0][1]
    source, run_values = feeds[0].source, feeds[0].run_values
    if is_quantised(source, precision):
        kind = Kind.Q8_0
    elif len(shape) == 1 or _IN_FP32.search(name):
        kind = Kind.F32
    else:
        kind = _HALVES.get(source.dtype, Kind.F32)
    places = np.concatenate([feed.places for feed in feeds])
    is_filled = np.array_equal(
        np.sort(places[places != LEFT_OUT]), np.arange(math.prod(shape) // max(run_values, 1))
    )
    is_even = len({(feed.source.dtype, feed.source.shape) for feed in feeds}) == 1
    is_float = source.dtype in ("BF16", "F16", "F32") and source.size_bytes > 0
    splits_blocks = kind == Kind.Q8_0 and run_values % Q8_BLOCK_VALUES != 0
    if not (is_filled and is_even and is_float) or splits_blocks:
        raise Unsupported(f"this checkpoint's {source.name[:100]!r} at this precision")
    return Target(shape, kind, feeds)


def _places(blueprint: Blueprint, target: str, shape: tuple[int, ...]) -> Places:
    config, part = blueprint.config, re.sub(r"^blk\.\d+\.|\.\w+$", "", target)
    if blueprint.family.pairs_neighbours and part in ("attn_q", "attn_k"):
        rows = np.arange(shape[0]).reshape(-1, head_size(config) // 2, 2)
        return rows.swapaxes(1, 2).ravel()
    if "linear_attention" not in layer_types(config):
        return np.zeros(1, np.int64)
    # transformers lists the value heads of one key head together, and llama.cpp deals them out.
    groups, count = config.linear_num_key_heads, config.linear_num_value_heads
    heads = np.arange(count).reshape(-1, groups).T.ravel()
    if part in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return heads
    if part in ("attn_qkv", "ssm_conv1d"):  # the heads of the queries and keys come first
        return np.concatenate([np.arange(2 * groups), 2 * groups + heads])
    if part == "ssm_out":
        return np.ravel(np.arange(shape[0])[:, None] * count + heads)
    return np.zeros(1, np.int64)


def _convert(blueprint: Blueprint, target: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
    if target.endswith(".ssm_a"):
        return lambda logs: -logs.double().exp().float()
    is_norm = target.endswith("norm.weight") and "ssm_norm" not in target
    return (lambda weights: weights + 1) if is_norm and blueprint.family.norms_lack_one else None
