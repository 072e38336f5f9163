"""The quantities that a scenario file holds, each written with its unit."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from pulse_p2p.common import units
from pulse_p2p.errors import BadInput


class Size(int):
    """Bytes."""


class Rate(float):
    """Bytes per second."""


class Duration(float):
    """Seconds."""


class Share(float):
    """A fraction from 0 to 1."""


class Range:
    """One duration, or a range such as `20-200 ms`."""

    def __init__(self, text: str) -> None:
        low, dash, high = text.partition("-")
        self.high_s = units.parse_duration(high if dash else low)
        if dash and not re.search("[a-zA-Z]", low):
            low += high.lstrip("0123456789. ")
        self.low_s = units.parse_duration(low)
        if not self.low_s <= self.high_s <= 10:
            raise BadInput(f"{text!r} must go from low to high, and end within 10 s")


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A table of a scenario file."""


NONE = Share(0)

_PARSERS: dict[type, Callable[[str], object]] = {
    Size: units.parse_bytes,
    Rate: units.parse_rate,
    Duration: units.parse_duration,
    Share: units.parse_share,
    Range: str,
}


def quantity(kind: type, value: object) -> Any:
    """msgspec's hook for the types that it does not know."""
    try:
        return value if isinstance(value, kind) else kind(_PARSERS[kind](str(value)))
    except BadInput as error:
        raise ValueError(str(error)) from None


def enforce(rules: dict[str, object]) -> None:
    """Raises with the words of the first rule that does not hold."""
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(rule)
