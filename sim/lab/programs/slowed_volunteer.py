"""`pulse-p2p` as on a slower machine: SECONDS_FOR_A_TOKEN serve ARGUMENTS.

Each pass of the model is followed by a sleep, so volunteers of any speed fit on a few cores.
"""

import runpy
import sys
import time
from typing import Any

from pulse_p2p.engines.builtin.packed import Packed

_read, _pass_s = Packed.read, float(sys.argv.pop(1))


def _paced_read(*arguments: Any, **options: Any) -> Any:
    ends_at = time.monotonic() + _pass_s
    logits = _read(*arguments, **options)
    time.sleep(max(ends_at - time.monotonic(), 0))
    return logits


Packed.read = _paced_read  # type: ignore[method-assign]
runpy.run_module("pulse_p2p", run_name="__main__")
