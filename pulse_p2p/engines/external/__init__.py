"""The inference engines that a node can drive over HTTP.

Each module here is one value of `--engine`, and holds one subclass of `Engine` that is named like
the module. To add an engine, add such a file. `--help` imports this, so it imports none of them.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from pulse_p2p.errors import BadInput

if TYPE_CHECKING:
    from pulse_p2p.engines.engine import Engine


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def named(name: str) -> "type[Engine]":
    if name not in names():
        raise BadInput(f"there is no engine {name!r}; choose from {', '.join(names())}")
    kind: type[Engine] = getattr(importlib.import_module(f"{__name__}.{name}"), name.capitalize())
    return kind
