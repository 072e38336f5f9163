"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import platformdirs
import typer

DEFAULT_HOME = platformdirs.user_data_path("pulse-p2p")

HomeOption = Annotated[
    Path,
    typer.Option(
        "--home",
        metavar="H",
        envvar="PULSE_P2P_HOME",
        help="The folder that holds the run.",
        callback=Path.expanduser,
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
