"""Peer-to-peer delivery of RL model weights as lossless sparse patches.

The names here are imported on first use, since most of them need torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pulse_p2p.errors import PulseError, Withdrawn

if TYPE_CHECKING:
    from pulse_p2p.model.subscriber import Subscriber
    from pulse_p2p.publishing.publisher import Publication, Publisher
    from pulse_p2p.rollouts.client import Group, Overlong, Rollout, Rollouts
    from pulse_p2p.tools.sparsity.measure import sparsity
    from pulse_p2p.trainers.callback import PublishCallback
    from pulse_p2p.trainers.trl.asynchronous import AsyncGRPOTrainer
    from pulse_p2p.trainers.trl.on_policy import rollout_func

__all__ = [
    "AsyncGRPOTrainer",
    "Group",
    "Overlong",
    "Publication",
    "PublishCallback",
    "Publisher",
    "PulseError",
    "Rollout",
    "Rollouts",
    "Subscriber",
    "Withdrawn",
    "rollout_func",
    "sparsity",
]

_MODULES = {
    "AsyncGRPOTrainer": "trainers.trl.asynchronous",
    "Group": "rollouts.client",
    "Overlong": "rollouts.client",
    "Publication": "publishing.publisher",
    "PublishCallback": "trainers.callback",
    "Publisher": "publishing.publisher",
    "Rollout": "rollouts.client",
    "Rollouts": "rollouts.client",
    "Subscriber": "model.subscriber",
    "rollout_func": "trainers.trl.on_policy",
    "sparsity": "tools.sparsity.measure",
}

if not TYPE_CHECKING:  # to a type checker, it would make every name seem to exist

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pulse_p2p.common.releases import require_supported

        if _MODULES[name].startswith(("model.", "publishing.", "trainers.")):
            require_supported("transformers")
        if name == "AsyncGRPOTrainer":  # before an import fails on an older TRL
            require_supported("trl", ">=1.21,<1.22", needer=name)
        try:
            return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers", "trl", "accelerate", "aiohttp"):
                raise
            extra = "trl" if _MODULES[name].startswith("trainers.trl.") else "torch"
            raise ImportError(f"{name} needs {error.name}; install pulse-p2p[{extra}]") from None

    def __dir__() -> list[str]:
        return __all__
