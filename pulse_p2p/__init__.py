"""Peer-to-peer delivery of RL model weights as lossless sparse patches.

The names here are imported on first use, since most of them need torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pulse_p2p.errors import PulseError, Withdrawn

if TYPE_CHECKING:
    from pulse_p2p.model.subscriber import Subscriber
    from pulse_p2p.publishing.publisher import Publication, Publisher
    from pulse_p2p.tools.sparsity.measure import sparsity
    from pulse_p2p.trainers.callback import PublishCallback
    from pulse_p2p.trainers.trl import rollout_func

__all__ = [
    "Publication",
    "PublishCallback",
    "Publisher",
    "PulseError",
    "Subscriber",
    "Withdrawn",
    "rollout_func",
    "sparsity",
]

_MODULES = {
    "Publication": "publishing.publisher",
    "PublishCallback": "trainers.callback",
    "Publisher": "publishing.publisher",
    "Subscriber": "model.subscriber",
    "rollout_func": "trainers.trl",
    "sparsity": "tools.sparsity.measure",
}

if not TYPE_CHECKING:  # to a type checker, it would make every name seem to exist

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers"):
                raise
            raise ImportError(f"{name} needs {error.name}; install pulse-p2p[torch]") from None

    def __dir__() -> list[str]:
        return __all__
