"""What the page says of the present: a verdict, what to do about it, and the tables.

Each field is chosen here by name, so a key or an invite has no way onto the page.
"""

import shlex
from collections.abc import Iterator
from pathlib import Path

import msgspec

from pulse_p2p.errors import printable
from pulse_p2p.node import status
from pulse_p2p.observe.dashboard.tiles import Tile, of_bootstrap, of_limits, of_owner, of_volunteer
from pulse_p2p.observe.doctor import examine
from pulse_p2p.observe.fleet import invitees, peer_rows
from pulse_p2p.observe.health import Observer, Tone, verdicts
from pulse_p2p.observe.summary import Summary
from pulse_p2p.store.home import Home

_REMEDIES = {  # for troubles whose own sentence has none: the words, and then a command
    "stopped": ("Start it with your usual command, or with this one:", "node"),
    "stale": ("If this lasts, free some disk space or restart the node.", ""),
    "disk_full": ("Free some space, and the node resumes by itself.", ""),
    "cut_off": ("Check this machine's network. The node keeps trying.", ""),
    "frozen_mirror": ("Tell the run's owner.", ""),
    "behind": (
        "If --max-down is the limit, restart the node with a higher one. If not, free up this "
        "link, or tell the run's owner.",
        "",
    ),
    "damage": ("Keep the node running. To check the whole home:", "verify"),
    "serving": ("The node's log says more. If you cannot fix it, tell the run's owner.", ""),
}
_WAITING = {
    "gateway": "No volunteer can take work",
    "work": "Not taking work now",
    "serving": "No version is served yet",
    "memory": "No model is loaded yet",
}


class Notice(msgspec.Struct):
    tone: Tone
    headline: str
    detail: str
    remedy: str = ""
    command: str = ""


class Overview(msgspec.Struct):
    role: str
    run: str | None  # shortened
    is_running: bool
    notices: list[Notice]  # the first is the verdict
    tiles: list[Tile]
    limits: list[Tile]
    checks: list[Notice]
    fleet: list[dict[str, object]] | None  # None if this home is not the publisher's
    volunteers: list[dict[str, object]] | None  # None if no gateway has run on it


def overview(observer: Observer) -> Overview:
    summary, home = observer.summary(), observer.home()
    is_owner = summary.publishes
    peers = peer_rows(observer.path, home, summary) if is_owner else []
    volunteers = status.volunteers(observer.path)
    has_gateway = "gateway" in summary.sections
    checks = [
        Notice(finding.verdict, finding.check, printable(finding.detail))
        for finding in examine(home, summary)
        if finding.check != "node" and not (is_owner and finding.check in ("link", "memory"))
    ]
    if not home:
        role, figures = "Bootstrap node", of_bootstrap(summary)
    elif is_owner:
        role, figures = "Owner", of_owner(home, summary, volunteers)
    else:
        role, figures = "Gateway" if has_gateway else "Volunteer", of_volunteer(home, summary)
    return Overview(
        role=role,
        run=summary.run and summary.run[:12],
        is_running=summary.running,
        notices=list(_notices(observer.path, summary, checks)),
        tiles=list(figures),
        limits=list(of_limits(home, summary)) if home and not is_owner else [],
        checks=checks,
        fleet=[_printable(peer._asdict()) for peer in peers] if is_owner else None,
        volunteers=_volunteer_rows(home, volunteers, has_gateway) if home else None,
    )


def _notices(path: Path, summary: Summary, checks: list[Notice]) -> Iterator[Notice]:
    kinds: list[str] = [trouble.kind for trouble in summary.troubles]
    for kind, (tone, headline, detail) in zip(kinds or [""], verdicts(summary), strict=True):
        words, verb = _next_step(summary, kind)
        command = verb and printable(f"pulse-p2p {verb} --home {shlex.quote(str(path))}")
        yield Notice(tone, headline, printable(detail), words, command)
    for check in () if summary.ended else checks:
        if check.tone == "note" and check.headline in summary.sections and not summary.pause:
            yield Notice("note", _WAITING.get(check.headline, "Waiting"), check.detail)
        elif check.tone == "problem" and check.headline not in summary.sections:
            yield Notice("note", f"Check the {check.headline}", check.detail)


def _next_step(summary: Summary, trouble: str) -> tuple[str, str]:
    if trouble not in ("", "stopped"):
        return _REMEDIES.get(trouble, ("", ""))
    if summary.is_new:
        return "To publish a checkpoint:", "publish CHECKPOINT"
    if summary.is_complete:
        forget = "To stop the node and free its disk space, run:", "forget"
        return ("", "") if summary.publishes else forget
    if not trouble and summary.pause:
        return "To work again now:", "resume"
    if not trouble and summary.publishes and not summary.peers:
        return "Send volunteers the invite that this prints:", "invite"
    return _REMEDIES.get(trouble, ("", ""))


def _printable(row: dict[str, object]) -> dict[str, object]:
    return {key: printable(cell) if isinstance(cell, str) else cell for key, cell in row.items()}


def _volunteer_rows(
    home: Home, volunteers: list[status.VolunteerEntry], has_gateway: bool
) -> list[dict[str, object]] | None:
    if not (volunteers or has_gateway):
        return None
    invites = {peer_id: each.name for peer_id, each in invitees(home).items()}
    names = {entry.peer_id: entry.name for entry in status.fleet(home.path)}
    rows = []
    for each in sorted(volunteers, key=lambda v: (names.get(v.peer_id, ""), v.peer_id)):
        row = msgspec.structs.asdict(each) | {"fault": each.fault or None}
        row["name"], row["invite"] = names.get(each.peer_id, ""), invites.get(each.peer_id)
        if not has_gateway and each.state != "dropped":
            row["state"] = "away"
        rows.append(_printable(row))
    return rows
