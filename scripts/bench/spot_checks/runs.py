"""Homes with a few versions of a model, and results, kept on disk for the next run."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from blake3 import blake3

from pulse_p2p.rollouts import checks
from pulse_p2p.rollouts.core import verdicts
from pulse_p2p.store.home import Home
from pulse_p2p.tools.demo.models import load_model
from tests.model.following import publish_folder

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_CHANGED_SHARE, _STEP = 0.01, 0.05  # of the weights in a version, and of each one's size

transformers.logging.disable_progress_bar()


def rules_id() -> str:
    """It changes with the checker's code, and so names a folder for verdicts."""
    paths = *sorted(Path(checks.__file__).parent.glob("*.py")), Path(verdicts.__file__)
    return "verdicts " + blake3(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]


def real(name: str) -> tuple[Any, Any]:
    return load_model(name, torch.bfloat16)


@torch.no_grad()
def published(path: Path, load: Callable[[], tuple[Any, Any]], versions: int = 1) -> Path:
    """`load` gives the first version and its tokenizer."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        model, tokenizer = load()
        with tempfile.TemporaryDirectory(dir=path.parent) as root:
            home, folder = Home.create(Path(root, "home"), []).path, Path(root, "step")
            for _ in range(versions):
                model.save_pretrained(folder)
                tokenizer.save_pretrained(folder)
                publish_folder(home, folder)
                for flat in (weight.view(-1) for weight in model.parameters()):
                    where = torch.randint(len(flat), (int(_CHANGED_SHARE * len(flat)),))
                    flat[where] *= 1 + _STEP * torch.randn(len(where))
            home.rename(path)
    return path


def kept(path: Path, kind: Any, make: Callable[[], Any]) -> Any:
    """What `make` gave on the first run that got this far."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name("~" + path.name)).write_bytes(msgspec.msgpack.encode(make()))
        draft.rename(path)
    return msgspec.msgpack.decode(path.read_bytes(), type=kind)
