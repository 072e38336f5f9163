"""Scenario files: the conditions under which a swarm is tried, in the simulator or in the lab."""

import copy
import difflib
import math
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from pulse_p2p.errors import BadInput
from pulse_p2p.sim import lines
from pulse_p2p.sim.congestion import Algorithm
from pulse_p2p.sim.lines import Line, LineClass
from pulse_p2p.sim.quantities import NONE, Duration, Range, Share, Size, Table, enforce, quantity
from pulse_p2p.sim.training import MachineClass, Training

PRESETS = Path(__file__).with_name("presets")
MAX_FILE_BYTES = 1 << 20
_ONLY_IN_LINES = set(Line.__struct_fields__) - {"loss", "buffer"}
_ONLY_IN_TRAINING = set(Training.__struct_fields__)
_REPLACES = {  # the keys of a file that an override takes the place of
    "patch": ["patches"],
    "patches": ["patch"],
    "kind": ["up", "down"],
    "up_trace": ["up"],
    "down_trace": ["down"],
}


class Partition(Table, frozen=True, kw_only=True):
    """A share of the nodes is cut off from the publisher and the rest."""

    at: Duration
    lasts: Duration
    share: Share


class Scenario(Table, frozen=True, kw_only=True):
    """docs/simulator.md explains each key. Shares are of `nodes`: the publisher is not one."""

    about: str = ""
    nodes: Annotated[int, Meta(ge=1, le=100_000)]
    publisher: Line
    lines: tuple[LineClass, ...]

    rtt: Range = Range("0 ms")
    regions: Annotated[int, Meta(ge=1, le=100)] = 6
    jitter: Duration = Duration(0)
    loss: Share = NONE
    buffer: Duration = Duration(0.2)
    tcp: Algorithm = "cubic"

    patch: Size | None = None
    patches: tuple[Size, ...] = ()
    versions: Annotated[int, Meta(ge=1, le=10_000)] = 1
    interval: Duration = Duration(60)
    encode: Duration = Duration(0)
    apply: Duration = Duration(0)
    weights: Size | None = None
    base: Size | None = None
    origin_patch: Size | None = None
    pulse_patch: Size | None = None
    base_every: Annotated[int, Meta(ge=1)] | None = None
    max_disk: Size | None = None
    revoked: tuple[int, ...] = ()

    outbound_only: Share = NONE
    punchable: Share = NONE
    failed_punches: Share = NONE
    relay: bool = False
    download_only: Share = NONE
    newcomers: Share = NONE
    origin_cached: Share = NONE
    restarting: Share = NONE
    downtime: Duration = Duration(5)
    lying: Share = NONE
    stalling: Share = NONE
    partitions: tuple[Partition, ...] = ()

    training: Training | None = None

    def __post_init__(self) -> None:
        sizes = [self.patch, *self.patches, self.weights, self.base]
        sizes += [self.origin_patch, self.pulse_patch]
        rules: dict[str, object] = {
            "give either `patch` or `patches`": (self.patch is None) == bool(self.patches),
            "sizes must be from 1 B to 2 TB": all(s is None or 0 < s <= 2e12 for s in sizes),
            "the shares of `lines` must add up to 100%": math.isclose(
                sum(line.share for line in self.lines), 1, abs_tol=0.002
            ),
            "`loss` must be at most 30%, beyond which TCP hardly works": self.loss <= 0.3,
            "`interval` and `buffer` must be above zero": self.interval > 0 and self.buffer > 0,
            "`encode` must be under half of `interval`": self.encode < self.interval / 2,
            "`outbound_only` and `punchable` add up to more than 100%": (
                self.outbound_only + self.punchable <= 1.000001
            ),
            "`lying` and `stalling` leave no honest node": (
                self.count(self.lying) + self.count(self.stalling) < self.nodes
            ),
            "`newcomers` need `weights` or `base`, the size of what they fetch": (
                not self.newcomers or bool(self.weights or self.base)
            ),
            "`base_every`, `max_disk` and `origin_patch` need `weights` or `base`": (
                not (self.base_every or self.max_disk or self.origin_patch) or self.base_bytes > 0
            ),
            "`origin_cached` needs `origin_patch`": not self.origin_cached or self.origin_patch,
            "`revoked` must list versions from 1 to `versions`": all(
                1 <= version <= self.versions for version in self.revoked
            ),
        }
        enforce(rules)

    def count(self, share: float) -> int:
        return round(share * self.nodes)

    def patch_bytes(self, version: int) -> int:
        """The size of the patch that leads to `version`, from 1. `patches` repeat in a cycle."""
        return int(self.patch or self.patches[(version - 1) % len(self.patches)])

    @property
    def base_bytes(self) -> int:
        """Envelopes bring dense BF16 weights to about two thirds of their size."""
        return int(self.base or 0.67 * (self.weights or 0))


def presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def load(name: str | Path, overrides: Mapping[str, object] | None = None) -> Scenario:
    """Read a file or a preset. `overrides` replace its keys, and are written as in a file."""
    path = _find(str(name))
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise BadInput(f"{name} is over 1 MiB, too large for a scenario")
        keys = tomllib.loads(text)
    except UnicodeDecodeError:
        raise BadInput(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"cannot read {name} as TOML: {error}") from None
    for line in _lines_in(keys, with_publisher=True):  # a trace is found from the file's folder
        for key in line.keys() & lines.TRACE_KEYS:
            line[key] = path.parent / str(line[key])
    for key, value in (overrides or {}).items():
        _override(keys, key, value)
    return parse(keys, str(name))


def parse(keys: Mapping[str, object], name: str = "scenario") -> Scenario:
    whole: dict[str, Any] = copy.deepcopy(dict(keys))
    for line in _lines_in(whole, with_publisher=True):
        line |= lines.completed(line)
    try:
        return msgspec.convert(whole, Scenario, strict=False, dec_hook=quantity)
    except msgspec.ValidationError as error:
        raise BadInput(f"{name}: {_explain(str(error))}") from None


def _lines_in(keys: dict[str, Any], *, with_publisher: bool = False) -> list[dict[str, Any]]:
    listed = keys["lines"] if isinstance(keys.get("lines"), list) else []
    tables = [*listed, keys.get("publisher") if with_publisher else None]
    return [table for table in tables if isinstance(table, dict)]


def _override(keys: dict[str, Any], key: str, value: object) -> None:
    """A key that only lines have, such as `up`, is set in all of `lines`, as is `lines.loss`.

    `publisher.up` names a key in a table. The keys of `training` need no prefix.
    """
    outer, dot, inner = key.partition(".")
    if (outer == "lines" and dot) or outer in _ONLY_IN_LINES:
        for line in _lines_in(keys):
            _set(line, inner if outer == "lines" else key, value)
    elif outer in _ONLY_IN_TRAINING:
        _set(keys, f"training.{key}", value)
    else:
        _set(keys, key, value)


def _set(table: dict[str, Any], key: str, value: object) -> None:
    outer, dot, inner = key.partition(".")
    if dot and isinstance(table.setdefault(outer, {}), dict):
        _set(table[outer], inner, value)
        return
    for replaced in _REPLACES.get(key, ()):
        table.pop(replaced, None)
    table[key] = value


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if name in presets():
        return PRESETS / f"{name}.toml"
    raise BadInput(f"{name!r} is neither a file nor a preset ({', '.join(presets())})")


def _explain(error: str) -> str:
    """Put msgspec's message in a scenario's terms."""
    if unknown := re.match(r"Object contains unknown field `(.*?)`(.*)", error, re.DOTALL):
        tables = Scenario, LineClass, lines.Recurring, Partition, Training, MachineClass
        known = [key for table in tables for key in table.__struct_fields__]
        close = difflib.get_close_matches(unknown[1], known, 1)
        hint = f"; did you mean `{close[0]}`?" if close else ""
        if close == [unknown[1]]:
            hint = "; it belongs elsewhere (top-level keys go above the first [table])"
        error = f"unknown key {unknown[1]!r}{unknown[2]}{hint}"
    if error.endswith("`$.tcp`"):
        return f"`tcp` must be one of {', '.join(get_args(Algorithm))}"
    error = error.replace("Object missing required field", "missing key")
    return error.replace(" - at `$.", ", at `")
