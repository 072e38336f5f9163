"""The options of every command that runs a node.

Each can come from a flag, a `PULSE_P2P_*` variable or a TOML file, in that order of precedence.
"""

import copy
import difflib
import functools
import inspect
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption, JsonOption, option
from pulse_p2p.cli.runs import KeepAllOption, MaxDiskOption
from pulse_p2p.errors import BadInput

_MAX_CONFIG_BYTES = 1 << 20


def _read_config(context: typer.Context, path: Path | None) -> None:
    """Makes the file's settings this command's defaults."""
    if path is None:
        return
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise BadInput(f"{path} is too large for a settings file")
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from None
    settings = (each for each in context.command.params if each.name != "config")
    options = {each.opts[0].lstrip("-").replace("_", "-"): each for each in settings}
    context.default_map = {}
    for key, value in table.items():
        if not (setting := options.get(key.replace("_", "-"))) or not setting.name:
            close = difflib.get_close_matches(key, options, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise BadInput(f"{path} has the unknown setting {key!r}{hint}")
        takes_many = setting.multiple or setting.nargs == -1
        values = value if takes_many and isinstance(value, list) else [value]
        if any(isinstance(each, list | dict) for each in values):
            raise BadInput(f"{path} must give {key!r} one value")
        texts = [str(each) for each in values]
        context.default_map[setting.name] = texts if takes_many else texts[0]


@dataclass
class NodeOptions:
    home: HomeOption = DEFAULT_HOME
    join: Annotated[str | None, option("INVITE", "An invite, or a file that holds one.")] = None
    listen: Annotated[
        list[str] | None,
        option("MULTIADDR", "Where to listen, or 'none'. Default: all IPv4, on the home's port."),
    ] = None
    announce: Annotated[
        list[str] | None, option("MULTIADDR", "An outside address that leads here.")
    ] = None
    mirror: Annotated[list[str] | None, option("URL", "For when peers are slow or gone.")] = None
    have: Annotated[str | None, option("CHECKPOINT", "Weights that need not be fetched.")] = None
    origin: Annotated[
        bool | None,
        typer.Option(
            "--origin/--no-origin", help="Start from the run's model on the Hub. Remembered."
        ),
    ] = None
    max_up: Annotated[
        str | None, option("RATE", "Cap uploads, such as 10Mb/s, or 'none'. Remembered.")
    ] = None
    max_down: Annotated[str | None, option("RATE", "Cap downloads, or 'none'. Remembered.")] = None
    monthly_data: Annotated[
        str | None, option("SIZE", "Data for a month, up and down together, or 'none'. Remembered.")
    ] = None
    every: Annotated[
        int | None, option("N", "Follow every Nth version. Default: as many as the link allows.")
    ] = None
    upload: Annotated[
        bool | None, typer.Option("--upload/--no-upload", help="Give chunks to peers. Remembered.")
    ] = None
    yields: Annotated[
        bool | None,
        typer.Option(
            "--yield/--no-yield",
            help="Slow uploads when they would delay other traffic. Remembered.",
        ),
    ] = None
    max_disk: MaxDiskOption = None
    keep_all: KeepAllOption = None
    name: Annotated[str | None, option("NAME", "What the publisher sees. Remembered.")] = None
    report: Annotated[
        bool | None,
        typer.Option("--report/--no-report", help="Tell the publisher our versions. Remembered."),
    ] = None
    exit_at_end: Annotated[
        bool, typer.Option("--exit-at-end", help="Exit with the last version, once the run ends.")
    ] = False
    metrics: Annotated[
        str | None, option("[HOST:]PORT", "Serve /metrics and /health; on loopback by default.")
    ] = None
    config: Annotated[
        Path | None, option("FILE", "TOML settings.", is_eager=True, callback=_read_config)
    ] = None
    json: JsonOption = False


def with_node_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads the command's first parameter, a `NodeOptions`, into typer options."""
    shared = inspect.signature(NodeOptions).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        command(NodeOptions(**{name: values.pop(name) for name in shared}), **values)

    parameters = [_with_variable(parameter) for parameter in (*own, *shared.values())]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread


def _with_variable(parameter: inspect.Parameter) -> inspect.Parameter:
    kind, info = get_args(parameter.annotation)
    info = copy.copy(info)
    info.envvar, info.show_envvar = f"PULSE_P2P_{parameter.name.upper()}", False
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=Annotated[kind, info])
