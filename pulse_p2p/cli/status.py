"""Commands that look at a node from outside: status, peers and doctor."""

import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption, JsonOption
from pulse_p2p.cli.output import note, print_json, print_table
from pulse_p2p.errors import printable


def status(
    home: HomeOption = DEFAULT_HOME,
    json: JsonOption = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
) -> None:
    """Say what the node is doing, and why it waits."""
    from pulse_p2p.observe.summary import Observer
    from pulse_p2p.observe.tables import status_rows

    observer = Observer(home)
    with suppress(KeyboardInterrupt):
        while True:
            summary = observer.summary()
            if json:
                print_json(summary)
            else:
                clear = "\x1b[H\x1b[J" if watch and sys.stdout.isatty() else ""
                print(f"{clear}{printable(summary.activity)}\n")
                print_table(list(status_rows(summary)))
                sys.stdout.flush()
            if not watch:
                return
            time.sleep(1)


def peers(home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """List this node's neighbours. On the publisher, list the whole fleet."""
    from pulse_p2p.observe.fleet import PeerRow, peer_rows, running_summary
    from pulse_p2p.observe.summary import Observer

    rows = peer_rows(observer := Observer(home), running_summary(observer))
    if json:
        print_json([row._asdict() | {"self_reported": True} for row in rows])
        return
    hidden = ["reason"] if any(row.invite for row in rows) else ["reason", "invite"]
    shown = [field for field in PeerRow._fields if field not in hidden]
    print_table([shown, *([getattr(row, field) for field in shown] for row in rows)])
    note("Names, versions and reasons are self-reported: nothing here checks them.")


def doctor(home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """Check this node's health, reachability, link, disk and memory."""
    from pulse_p2p.observe.doctor import examine
    from pulse_p2p.observe.summary import Observer

    summary = (observer := Observer(home)).summary()
    findings = list(examine(observer.home, summary))
    if json:
        print_json([finding._asdict() for finding in findings])
    else:
        print_table(findings)
    if any(finding.verdict == "problem" for finding in findings):
        raise typer.Exit(1)
