"""Peer-to-peer delivery of RL model weights as lossless sparse patches.

The names here are imported on first use, since most of them need torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pulse_p2p.errors import PulseError

if TYPE_CHECKING:
    from pulse_p2p.integrations.serving.subscriber import Subscriber
    from pulse_p2p.integrations.sparsity.measure import sparsity
    from pulse_p2p.integrations.training.callback import PublishCallback
    from pulse_p2p.integrations.training.publisher import Publication, Publisher

__all__ = ["Publication", "PublishCallback", "Publisher", "PulseError", "Subscriber", "sparsity"]

_MODULES = {
    "Publication": "training.publisher",
    "PublishCallback": "training.callback",
    "Publisher": "training.publisher",
    "Subscriber": "serving.subscriber",
    "sparsity": "sparsity.measure",
}

if not TYPE_CHECKING:  # to a type checker, it would make every name seem to exist

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f"{__name__}.integrations.{_MODULES[name]}"), name)
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers"):
                raise
            raise ImportError(f"{name} needs {error.name}; install pulse-p2p[torch]") from None

    def __dir__() -> list[str]:
        return __all__
