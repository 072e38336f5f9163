"""Arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import platformdirs
import typer

from pulse_p2p.errors import BadInput
from pulse_p2p.paths import expanded

T = TypeVar("T")

DEFAULT_HOME = platformdirs.user_data_path("pulse-p2p")


def _expanded(path: Path | None) -> Path | None:
    return path and expanded(path)


HomeOption = Annotated[
    Path,
    typer.Option(
        "--home",
        metavar="H",
        envvar="PULSE_P2P_HOME",
        help="The folder that holds the run.",
        callback=_expanded,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OutputOption = Annotated[Path, typer.Option("-o", "--output", help="What to create.")]
IncludeOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Also take the folder's files that match, such as code."),
]
AllowCodeOption = Annotated[
    bool, typer.Option("--allow-code", help="Write files that may be code or pickles.")
]


def folder_option(help_text: str, metavar: str = "DIR") -> object:
    return typer.Option(metavar=metavar, help=help_text, callback=_expanded)


DrainOption = Annotated[
    str, typer.Option(metavar="DURATION", help="How long requests in flight have before a switch.")
]
MinIntervalOption = Annotated[
    str, typer.Option(metavar="DURATION", help="Switch at most this often, such as 10min.")
]
HostCopyOption = Annotated[
    Path | None, folder_option("Keep the host copy of the weights in a file here, not in memory.")
]


def parse_option(name: str, text: str | None, parse: Callable[[str], T]) -> T | None:
    """A limit with a unit. The word `none` lifts one that a file or a variable has set."""
    try:
        return None if text is None or text.lower() == "none" else parse(text)
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None
