"""The commands that read and correct a gateway's records: credits and pardon."""

import csv
import math
import sys
import time
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import typer

from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption, JsonOption, option
from pulse_p2p.cli.output import note, print_json, print_table
from pulse_p2p.common.units import parse_duration
from pulse_p2p.errors import BadInput, printable

_WHEN = "A date or time such as 2027-01-31, or how long ago, such as 7d."


def credits(
    home: HomeOption = DEFAULT_HOME,
    since: Annotated[str | None, option("WHEN", _WHEN)] = None,
    until: Annotated[str | None, option("WHEN", "Not included.")] = None,
    json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """List each volunteer's accepted replies and tokens."""
    from pulse_p2p.rollouts.gateway import accounts
    from pulse_p2p.store.home import Home

    if json and as_csv:
        raise BadInput("give --json or --csv, not both")
    period = _unix_time(since) if since else 0.0, _unix_time(until) if until else math.inf
    with accounts.opened(Home(home).path) as db:
        totals = db.totals(*period)
    head = ["worker", "name", "replies", "tokens"]
    if json:
        print_json(totals)
    elif as_csv:
        rows = [[t.worker, _as_text(t.name), t.replies, t.tokens] for t in totals]
        csv.writer(sys.stdout).writerows([head, *rows])
    elif totals:
        rows = [[t.worker, t.name or None, f"{t.replies:,}", f"{t.tokens:,}"] for t in totals]
        print_table([head, *rows])
    else:
        note("No gateway on this home has accepted a reply in that time.")


def pardon(
    worker: Annotated[str, typer.Argument(metavar="WORKER", help="Its peer id or invite's name.")],
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Let a dropped volunteer work again."""
    from pulse_p2p.rollouts.core.policy import Run
    from pulse_p2p.rollouts.gateway import accounts
    from pulse_p2p.rollouts.gateway.evidence import Evidence
    from pulse_p2p.store.home import Home

    run, evidence = Run(guests=Home(home).guests), Evidence(home)
    given = worker.strip()
    found = [id_ for id_ in evidence.volunteers if given and given in (id_, run.name_of(id_))]
    if not found:
        raise BadInput(f"no dropped volunteer is called {given!r}; `pulse-p2p peers` lists them")
    with accounts.opened(home) as db:
        db.pardon(found[0])
    evidence.pardon(found[0])
    note(f"Pardoned {found[0]}. It starts again on probation.")


def _unix_time(text: str) -> float:
    """A time without a zone is local."""
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip()).timestamp()
    with suppress(BadInput):
        return time.time() - parse_duration(text)
    raise BadInput(f"{text!r} is not a time; write it like 2027-01-31, 2027-01-31T18:00 or 7d")


def _as_text(name: str) -> str:
    """A spreadsheet would take some names for formulas, numbers or dates."""
    return printable(name if not name or name[0].isalpha() else f"'{name}")
