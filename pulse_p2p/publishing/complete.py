"""Refuse a part of a model, such as one rank's shard or one stage of a pipeline.

Only the model's config can say what the whole is. Where transformers can build an empty model from
it, `check_tensors` compares every name and shape with that model's. `check_snapshot` needs neither
torch nor a model class, so it is used for folders, quantised models and custom code. It knows only
the usual names in a decoder, and checks what parallelism splits: layers, experts, heads and the
vocabulary.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pulse_p2p.errors import Incomplete
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.files import Files, json_object
from pulse_p2p.weights.snapshot import Snapshot

Shapes = Mapping[str, Sequence[int]]

_ZERO3_ADVICE = "set stage3_gather_16bit_weights_on_model_save to true in DeepSpeed's config"
_FSDP_ADVICE = "set FSDP's state_dict_type to FULL_STATE_DICT instead of SHARDED_STATE_DICT"
# What a trainer leaves in a checkpoint when each rank saves its own shard, and how to change that.
_UNGATHERED = {
    "pytorch_model_fsdp_0": _FSDP_ADVICE,
    "pytorch_model_fsdp_rank0.bin": _FSDP_ADVICE.replace("SHARDED", "LOCAL"),
    "zero_to_fp32.py": _ZERO3_ADVICE,
}

_DECODER_PREFIX = re.compile(r"^(model\.|language_model\.)*")
_LAYER = re.compile(r"layers\.(\d+)\.")
_EXPERT = re.compile(r"layers\.\d+\.\w+\.experts\.(\d+)\.")
_EMBEDDING = re.compile(r"embed_tokens\.weight")
_ATTENTION = re.compile(r"layers\.\d+\.self_attn\.o_proj\.weight")
_LARGEST_SHARD = 0.6  # of a tensor: a half, or a little more where it does not divide evenly


def open_whole(
    path: Path,
    include: Sequence[str],
    *,
    allow_partial: bool = False,
    companions: Files | None = None,
) -> Checkpoint:
    """Open a checkpoint that is about to be published. It gets the `companions` that it lacks."""
    for name, advice in _UNGATHERED.items():
        if (path / name).exists() and not any(path.glob("*.safetensors")):
            raise Incomplete(f"{path} holds each rank's shard, but no gathered weights; {advice}")
    checkpoint = Checkpoint(path, include)
    if companions:
        checkpoint.files = dict(sorted({**companions, **checkpoint.files}.items()))
    if not allow_partial:
        check_snapshot(checkpoint)
    return checkpoint


def check_tensors(found: Shapes, expected: Shapes, optional: Collection[str]) -> None:
    """Extra tensors that the config does not describe, such as a value head, are allowed."""
    if not found.keys() & expected.keys():
        return  # they are named in some other way, so the config says nothing of them
    for name, shape in expected.items():
        if name in found and found[name] != shape:
            raise _part(
                f"{name!r} has the shape {list(found[name])}, but the config gives it {list(shape)}"
            )
    if missing := [name for name in expected if name not in found and name not in optional]:
        raise _part(
            f"{len(missing)} of the config's {len(expected)} tensors are missing, "
            f"such as {missing[0]!r}"
        )


def check_snapshot(snapshot: Snapshot) -> None:
    shapes = {_DECODER_PREFIX.sub("", t.name): t.shape for t in snapshot.layout.tensors}
    for name, shape in shapes.items():
        if shape == (0,) and name.endswith("weight"):
            raise Incomplete(f"{name!r} is an empty placeholder of ZeRO-3; {_ZERO3_ADVICE}")
    if "config.json" in snapshot.files:
        config = json_object(snapshot.files["config.json"], "config.json")
        if fault := next(_faults(shapes, config), None):
            raise _part(fault)


def _faults(shapes: Shapes, config: dict[str, Any]) -> Iterator[str]:
    """Each way in which the tensors fall short of the config."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config

    def size(*keys: str) -> int:
        return next((text[key] for key in keys if type(text.get(key)) is int), 0)

    experts = size("num_local_experts", "num_experts", "n_routed_experts")
    counts = (
        ("layers", _LAYER, size("num_layers", "num_hidden_layers")),
        ("experts", _EXPERT, experts),
    )
    for kind, pattern, count in counts:
        numbers = {int(match[1]) for match in map(pattern.match, shapes) if match}
        if numbers and (held := sum(number < count for number in numbers)) < count:
            yield f"there are {held} of the config's {count} {kind}"

    if {"quantization_config", "quantization"} & (config.keys() | text.keys()):
        return  # packing changes the shapes
    width, heads = size("hidden_size"), size("num_attention_heads")
    attention = heads * size("v_head_dim", "head_dim") or width
    for pattern, full in (_EMBEDDING, size("vocab_size") * width), (_ATTENTION, width * attention):
        # Only the largest counts, because a hybrid model has narrower attention in some layers.
        sizes = {name: math.prod(shapes[name]) for name in filter(pattern.fullmatch, shapes)}
        if sizes and sizes[name := max(sizes, key=sizes.__getitem__)] < _LARGEST_SHARD * full:
            yield f"{name!r} has the shape {list(shapes[name])}, which is too small for the config"
    for name, shape in shapes.items():
        if name.endswith(".experts.down_proj") and len(shape) == 3 and shape[0] < experts:
            yield f"{name!r} holds {shape[0]} of the config's {experts} experts"


def _part(fault: str) -> Incomplete:
    return Incomplete(
        f"{fault}, so this is only a part of the model; gather it from all ranks first, "
        "or, if that is intended, pass --allow-partial (allow_partial=True in Python)"
    )
