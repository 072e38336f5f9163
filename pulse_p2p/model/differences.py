"""Reads a version's config, and finds the changes that a running model cannot take."""

import tempfile
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pulse_p2p.errors import BadInput
from pulse_p2p.weights.files import CONFIG, Files, json_object
from pulse_p2p.weights.snapshot import Snapshot

OFFLINE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}

# Trainers rewrite these keys, but they do not affect the model's output.
_IGNORED_KEYS = {"transformers_version", "use_cache", "_name_or_path", "name_or_path", "is_local"}
_READ_AT_START = (
    *(CONFIG, "generation_config.json", "*processor_config.json", "*chat_template*", "*.py"),
    *("tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
)


def read_config(files: Files, kind: Any = None) -> Any:
    """A version's config, as `kind` or else as the class that transformers has for it."""
    import transformers  # only here, since an engine's node may lack it

    if CONFIG not in files:
        raise BadInput(f"it has no {CONFIG}, so transformers cannot tell what model it is")
    name = str(json_object(files[CONFIG], CONFIG).get("model_type"))
    if not kind and name not in transformers.CONFIG_MAPPING:
        raise BadInput(
            f"this transformers has no model of type {name[:100]!r}, "
            "and code from a checkpoint is never run"
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_bytes(files[CONFIG])
        return (kind or transformers.AutoConfig).from_pretrained(folder, **OFFLINE)


def changed_setting(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """Name a setting that differs and matters. A model of several parts nests their settings."""
    for key in sorted((old.keys() | new.keys()) - _IGNORED_KEYS):
        was: Any = old.get(key)
        now: Any = new.get(key)
        is_part = key.endswith("_config") and isinstance(was, dict) and isinstance(now, dict)
        if changed_setting(was, now) if is_part else was != now:
            return key
    return None


def changed_file(old: Files, new: Files) -> str | None:
    """Name a change to the files that a server reads once, when it starts."""
    for path in sorted(old.keys() | new.keys()):
        if old.get(path) == new.get(path) or not any(fnmatch(path, p) for p in _READ_AT_START):
            continue
        if not (path.endswith(".json") and path in old and path in new):
            return path
        if key := changed_setting(json_object(old[path], path), json_object(new[path], path)):
            return f"{key[:100]!r} in {path}"
    return None


def needs_restart(old: Snapshot, new: Snapshot) -> str | None:
    """Name a change that an engine can take only by restarting, if there is one."""
    if odd := set(old.layout.tensors) ^ set(new.layout.tensors):
        return f"the presence, dtype or shape of {min(tensor.name for tensor in odd)!r}"
    return changed_file(old.files, new.files)
