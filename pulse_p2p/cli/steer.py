"""Commands that change the course of a run. Each works whether or not a node is running."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption, JsonOption
from pulse_p2p.cli.output import note, print_json, print_table, showing_progress
from pulse_p2p.cli.runs import OwnerKeyOption, manifest_facts, manifest_line
from pulse_p2p.common.units import show_bytes
from pulse_p2p.errors import BadInput, printable

if TYPE_CHECKING:
    from pulse_p2p.store.home import Home


def rollback(
    version: Annotated[int, typer.Argument(min=0, help="The last good version.")],
    home: HomeOption = DEFAULT_HOME,
    json: JsonOption = False,
) -> None:
    """Append a version with an earlier one's weights."""
    from pulse_p2p.owner.rollback import roll_back
    from pulse_p2p.store.home import Home

    with showing_progress():
        made = roll_back(Home(home), version)
    if json:
        print_json(manifest_facts(made, held=True))
    else:
        print(manifest_line(made))
    note(f"Restart the trainer from version {version}, or its next step will undo this.")


def keep(
    version: Annotated[
        int | None, typer.Argument(min=0, help="Without one, list the milestones.")
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    remove: Annotated[bool, typer.Option("--remove", help="Delete this milestone.")] = False,
) -> None:
    """Save a version from pruning, as a milestone."""
    from pulse_p2p.store import milestones
    from pulse_p2p.store.home import Home

    store = Home(home)
    if version is None and remove:
        raise BadInput("--remove needs a VERSION; `pulse-p2p keep` lists the milestones")
    if version is None:
        rows = [
            (m.version, m.step, m.weights_id.hex()[:12], "yes" if store.ledger.disowns(m) else "no")
            for m in milestones.saved(store)
        ]
        print_table([("version", "step", "weights", "revoked"), *rows])
    elif remove:
        milestones.remove(store, version)
        print(f"removed the milestone at version {version}")
    else:
        with showing_progress():
            kept = milestones.keep(store, version)
        print(f"kept version {kept.version}  {kept.weights_id.hex()}")


def end(home: HomeOption = DEFAULT_HOME, owner_key: OwnerKeyOption = None) -> None:
    """Sign the end of the run, at its newest version."""
    from pulse_p2p.node import status
    from pulse_p2p.owner import epochs
    from pulse_p2p.store.home import Home

    store = Home(home)
    epochs.end_run(store, owner_key)
    print(store.ledger.ending)
    if not status.is_running(home):
        note(f"To tell the volunteers, run `pulse-p2p node --exit-at-end --home {home}`.")


def forget(
    home: HomeOption = DEFAULT_HOME,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Also delete a run's keys, and milestones.")
    ] = False,
) -> None:
    """Stop this home's node, and delete its run to free the disk."""
    from pulse_p2p.owner import forget as forgetting
    from pulse_p2p.store.home import Home

    store = Home(home)
    if not yes and (precious := forgetting.irreplaceable(home)):
        warning = f"{home} has {' and '.join(precious)}, which no peer can give back"
        if not (sys.stdin and sys.stdin.isatty()):
            raise BadInput(f"{warning}; pass --yes to delete everything")
        typer.confirm(f"{printable(warning)}. Delete everything?", abort=True, err=True)
    print(f"forgot the run {store.run.hex()[:12]}; freed {show_bytes(forgetting.forget(store))}")


def revoke(
    name: Annotated[str, typer.Argument(help="As given to `invite --name`.")],
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Withdraw a named invite."""
    from pulse_p2p.owner import guests
    from pulse_p2p.store.home import Home

    guests.revoke(store := Home(home), name)
    print(printable(f"revoked {name}"))
    if not store.secret():
        note("This run is public, so anyone can still follow it; see `gateway --named-only`.")


def print_invitees(home: "Home") -> None:
    from pulse_p2p.protocols.records.addresses import peer_id_from_key
    from pulse_p2p.protocols.trust.guestlist import status_of
    from pulse_p2p.store.home import now_ms

    rows = [
        (each.name, status_of(each, now_ms()), peer_id_from_key(each.node) if each.node else None)
        for each in (home.guests.invitees if home.guests else ())
    ]
    print_table([("name", "status", "node"), *rows])
