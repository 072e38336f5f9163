"""Tells whether an engine runs the same model as the run, before anything is loaded into it.

Only settings that shape the model are compared, and only if both sides state them. The rest of a
config differs harmlessly between a published model and a trainer's copy of it.
"""

from contextlib import suppress
from pathlib import Path

from pulse_p2p.api.backend import Json
from pulse_p2p.errors import BadInput
from pulse_p2p.weights.files import CONFIG, json_object

_SHAPING = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
    *("num_experts", "num_local_experts", "n_routed_experts", "rope_theta"),
)


def config_in(folder: str) -> Json:
    """It is empty for a name on the Hub, and for a path relative to the engine's own folder."""
    with suppress(OSError, BadInput):
        if (path := Path(folder, CONFIG)).is_absolute():
            return json_object(path.read_bytes(), CONFIG)
    return {}


def misfit(engines_config: Json, runs_config: Json) -> str | None:
    """Names a difference between the two models, if one is known."""
    its, ours = _flat(engines_config), _flat(runs_config)
    for key in _SHAPING:
        if None not in (its.get(key), ours.get(key)) and its[key] != ours[key]:
            return f"its {key!r} is {its[key]!r:.50}, and the run's is {ours[key]!r:.50}"
    return None


def _flat(config: Json) -> Json:
    """Raises the nested settings of the text model to the top level."""
    for name in ("text_config", "rope_parameters"):
        if isinstance(nested := config.get(name), dict):
            config = config | nested | {"model_type": config.get("model_type")}
    return config


def is_lossy_cache(dtype: object) -> bool:
    """Whether keys and values of this type are rounded by more than the checks allow for."""
    return dtype not in (None, "auto", "float16", "bfloat16", "bf16")
