"""Adds our trainer mode to verl's. Every process that imports verl loads this, so it does little.

verl's list of modes is in a module that takes seconds to import, and most of those processes never
need it. Nothing else is imported until a run chooses our mode, so other runs cannot be affected.
"""

from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from pulse_p2p.common.releases import require_supported
from pulse_p2p.trainers.verl import NAME


def _trainer(config: Any) -> Any:
    require_supported("verl")
    require_supported("transformers")
    from pulse_p2p.trainers.verl.trainer import SwarmTrainer

    return SwarmTrainer(config)


def _add_mode(trainers: ModuleType) -> None:
    getattr(trainers, "TRAINER_REGISTRY", {})[NAME] = _trainer


register_post_import_hook(_add_mode, "verl.trainer.ppo.v1.trainer_base")
