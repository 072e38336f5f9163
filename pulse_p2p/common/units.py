"""Sizes, rates, durations and shares, as people write and read them.

Case matters only where it changes the meaning: `B` is a byte and `b` a bit. A rate must say which.
"""

import re
from collections.abc import Mapping

from pulse_p2p.errors import BadInput

_QUANTITY = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15})\s*([a-zA-Z%/]*)\s*")
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_PREFIXES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_BYTES = {f"{prefix}b": scale for prefix, scale in _PREFIXES.items()} | {"": 1}
_RATE_UNIT = re.compile(r"((?i:[kmgt]i?)?)(B|b|(?i:bit))(?:/s|ps|(?<=[tT]))")
_SECONDS = {"ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86400}


def parse_bytes(text: str) -> int:
    return round(_parse(text, _BYTES, "a size", "30 MB or 2 GiB"))


def parse_rate(text: str) -> float:
    """Bytes per second."""
    quantity = _QUANTITY.fullmatch(text)
    unit = _RATE_UNIT.fullmatch(quantity[2]) if quantity else None
    if not quantity or not unit or not float(quantity[1]):
        raise BadInput(f"{text!r} is not a rate above zero; write it like 20 Mb/s or 2.5 MB/s")
    return float(quantity[1]) * _PREFIXES[unit[1].lower()] / (1 if unit[2] == "B" else 8)


def parse_duration(text: str) -> float:
    """Seconds."""
    return _parse(text, _SECONDS, "a duration", "100 ms, 30 s, 5 min, 2 h or 7 d")


def parse_share(text: str) -> float:
    """A percentage, as a fraction from 0 to 1."""
    share = _parse(text, {"%": 1}, "a percentage", "1% or 0.5%") / 100
    if share > 1:
        raise BadInput(f"{text!r} is more than 100%")
    return share


def show_bytes(size_bytes: float) -> str:
    return _show(size_bytes, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "PB": 1e15})


def show_rate(bytes_per_s: float) -> str:
    return _show(8 * bytes_per_s, {"b/s": 1, "kb/s": 1e3, "Mb/s": 1e6, "Gb/s": 1e9})


def show_duration(seconds: float) -> str:
    return _show(seconds, _SECONDS) if seconds else "0 s"


def _parse(text: str, units: Mapping[str, float], kind: str, example: str) -> float:
    quantity = _QUANTITY.fullmatch(text)
    if quantity and quantity[2].lower() in units:
        return float(quantity[1]) * units[quantity[2].lower()]
    if quantity and not quantity[2] and not float(quantity[1]):
        return 0.0
    raise BadInput(f"{text!r} is not {kind}; write it like {example}")


def _show(value: float, units: Mapping[str, float]) -> str:
    """Three significant digits of the largest unit that leaves at least one."""
    fitting = [unit for unit, scale in units.items() if float(f"{abs(value) / scale:.3g}") >= 1]
    unit = fitting[-1] if fitting else next(iter(units))
    return f"{float(f'{value / units[unit]:.3g}'):g} {unit}"
