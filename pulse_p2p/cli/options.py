"""Arguments that several commands share."""

import difflib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import platformdirs
import typer
from typer.core import TyperGroup

from pulse_p2p.cli.output import note
from pulse_p2p.common.paths import expanded
from pulse_p2p.errors import BadInput

T = TypeVar("T")

_PREFIX = "PULSE_P2P_"
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")

try:
    DEFAULT_HOME = platformdirs.user_data_path("pulse-p2p")
except RuntimeError:  # this user has no home folder, which matters only if --home is not given
    DEFAULT_HOME = Path("~/.local/share/pulse-p2p")


def option(metavar: str, help_text: str, **rules: Any) -> Any:
    """An option that takes a value, which `--help` calls `metavar`."""
    return typer.Option(metavar=metavar, help=help_text, **rules)


HomeOption = Annotated[
    Path,
    typer.Option(
        "--home", metavar="H", envvar="PULSE_P2P_HOME", help="The folder that holds the run."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OutputOption = Annotated[Path, typer.Option("-o", "--output", help="What to create.")]
IncludeOption = Annotated[
    list[str] | None, option("PATTERN", "Also take the folder's files that match, such as code.")
]
AllowCodeOption = Annotated[
    bool, typer.Option("--allow-code", help="Write files that may be code or pickles.")
]
DrainOption = Annotated[
    str, option("DURATION", "How long requests in flight have before a switch.")
]
MinIntervalOption = Annotated[str, option("DURATION", "Switch at most this often, such as 10min.")]
WorkOption = Annotated[bool, typer.Option("--work", help="Generate for the run's gateway.")]
HostCopyOption = Annotated[
    Path | None, option("DIR", "Keep the host copy of the weights in a file here, not in memory.")
]
PortOption = Annotated[int, option("P", "The API's port; 0 picks a free one.", min=0, max=65535)]
HostOption = Annotated[str, option("ADDRESS", "The API's address.")]
ApiKeyOption = Annotated[str | None, option("KEY", "Required of clients; or PULSE_P2P_API_KEY.")]
ModelNameOption = Annotated[str, option("NAME", "Shown to clients.")]


def parse_option(name: str, text: str | None, parse: Callable[[str], T]) -> T | None:
    """A limit with a unit. The word `none` lifts one that a file or a variable has set."""
    try:
        return None if text is None or text.lower() == "none" else parse(text)
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None


class Commands(TyperGroup):
    """Applies the rules for paths and variables to every parameter of every command."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        parameters: list[Any] = [p for command in self.commands.values() for p in command.params]
        self._variables = {p.envvar for p in parameters if p.envvar}
        for parameter in parameters:
            if parameter.type_descriptor.is_path:  # before typer turns "" into Path(".")
                parameter.process_value = partial(_read_path, parameter, parameter.process_value)
            if parameter.envvar and parameter.secondary_opts:
                negated = parameter.envvar.replace(_PREFIX, f"{_PREFIX}NO_")
                self._variables.add(negated)
                parameter.resolve_envvar_value = partial(_read_switch, parameter.envvar, negated)

    def invoke(self, ctx: Any) -> Any:
        known = [name.removeprefix(_PREFIX) for name in self._variables]
        for name in os.environ.keys() - self._variables:
            unknown = name.removeprefix(_PREFIX)
            if unknown != name and (close := difflib.get_close_matches(unknown, known, 1, 0.75)):
                note(f"pulse-p2p: {name} is ignored; did you mean {_PREFIX}{close[0]}?")
        return super().invoke(ctx)


def _read_switch(name: str, negated: str, _context: object) -> str | None:
    """A switch's variable, which like its flag may be spelt with NO."""
    if not (text := os.environ.get(negated, "").strip().lower()):
        return os.environ.get(name) or None
    if os.environ.get(name):
        raise BadInput(f"both {name} and {negated} are set; unset one")
    if text not in _YES + _NO:
        raise BadInput(f"{negated} must be 1 or 0")
    return str(text in _NO)


def _read_path(parameter: Any, process: Callable[..., object], context: object, text: Any) -> Any:
    try:
        path = None if text is None else expanded(text)
    except BadInput as error:
        raise BadInput(f"{max(parameter.opts, key=len)}: {error}") from None
    return process(context, path)
