"""How a gateway is to behave."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from pulse_p2p.errors import BadInput
from pulse_p2p.rollouts.core.policy import Engines, Policy
from pulse_p2p.weights.precision import Precision


@dataclass(frozen=True)
class GatewaySettings:
    """The fields are named after the flags of `pulse-p2p gateway`."""

    host: str = "127.0.0.1"
    port: int = 0
    api_key: str | None = field(default=None, repr=False)
    model_name: str = "pulse-p2p"
    check: float = Policy.check_share
    max_lag: int = Policy.max_lag
    max_wait_s: float = Policy.wait_s
    max_queue: int = Policy.max_waiting
    device: str | list[str] | None = None
    named_only: bool = False
    engines: Engines = Policy.engines
    precision: Precision = Policy.precision

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        if unknown := options.keys() - (known := cls.__dataclass_fields__.keys()):
            raise BadInput(f"a gateway has no option {min(unknown)!r}; it has {', '.join(known)}")
        try:
            return msgspec.convert(dict(options), cls)
        except msgspec.ValidationError as error:
            raise BadInput(f"the gateway's options are wrong: {error}") from None

    @property
    def policy(self) -> Policy:
        limits = self.max_lag, self.max_wait_s, self.max_queue
        return Policy(self.check, *limits, self.engines, self.named_only, self.precision)

    @property
    def devices(self) -> list[str]:
        return [self.device] if isinstance(self.device, str) else self.device or []
