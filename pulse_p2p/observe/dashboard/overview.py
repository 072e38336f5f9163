"""What the page says of the present: a verdict, what to do about it, and the tables.

Each field is chosen here by name, so a key or an invite has no way onto the page.
"""

import shlex
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec

from pulse_p2p.errors import printable
from pulse_p2p.node import status
from pulse_p2p.observe import health
from pulse_p2p.observe.dashboard.tiles import Tile, of_bootstrap, of_limits, of_owner, of_volunteer
from pulse_p2p.observe.doctor import examine
from pulse_p2p.observe.fleet import PeerRow, invitees, peer_rows
from pulse_p2p.observe.health import Observer
from pulse_p2p.observe.summary import Summary
from pulse_p2p.store.home import Home

Tone = Literal["ok", "note", "problem"]


class _Remedy(NamedTuple):
    headline: str
    words: str = ""  # unless the trouble's own sentence has the remedy
    command: str = ""


_REMEDIES = {
    "fork": _Remedy("The run is halted"),
    "stopped": _Remedy("Stopped", "Start it with your usual command, or with this one:", "node"),
    "stale": _Remedy("Not reporting", "If this lasts, free some disk space or restart the node."),
    "paused": _Remedy("Not keeping up"),
    "disk_full": _Remedy("The disk is full", "Free some space, and the node resumes by itself."),
    "ignored": _Remedy("A version was ignored"),
    "cut_off": _Remedy("Cut off", "Check this machine's network. The node keeps trying."),
    "frozen_mirror": _Remedy("The mirror is out of date", "Tell the run's owner."),
    "behind": _Remedy(
        "Falling behind",
        "If --max-down is the limit, restart the node with a higher one. If not, free up this "
        "link, or tell the run's owner.",
    ),
    "damage": _Remedy("Damaged data", "Keep the node running. To check the whole home:", "verify"),
    "serving": _Remedy("Not serving", "Fix that cause, or restart the node. Its log says more."),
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
    summary, home = observer.summary(), observer.home
    is_owner = bool(home and home.publishing_key())
    peers = peer_rows(observer, summary) if is_owner else []
    volunteers = status.volunteers(observer.path)
    has_gateway = "gateway" in summary.sections
    checks = [
        Notice(finding.verdict, finding.check, printable(finding.detail))
        for finding in examine(home, summary)
        if finding.check != "node" and not (is_owner and finding.check in ("link", "memory"))
    ]
    checks += [
        Notice("problem" if section.trouble else "ok", name, printable(section.text))
        for name, section in summary.sections.items()
    ]
    if not home:
        role, figures = "Bootstrap node", of_bootstrap(summary)
    elif is_owner:
        role, figures = "Owner", of_owner(home, summary, peers, volunteers)
    else:
        role, figures = "Gateway" if has_gateway else "Volunteer", of_volunteer(home, summary)
    return Overview(
        role=role,
        run=summary.run and summary.run[:12],
        is_running=summary.running,
        notices=list(_notices(observer, summary, checks, is_owner)),
        tiles=list(figures),
        limits=list(of_limits(home, summary)) if home and not is_owner else [],
        checks=checks,
        fleet=[_fleet_row(peer) for peer in peers] if is_owner else None,
        volunteers=_volunteer_rows(volunteers, peers, home, has_gateway)
        if volunteers or has_gateway
        else None,
    )


def _notices(
    observer: Observer, summary: Summary, checks: list[Notice], is_owner: bool
) -> Iterator[Notice]:
    def command(words: str) -> str:
        return words and printable(f"pulse-p2p {words} --home {shlex.quote(str(observer.path))}")

    if summary.ended:
        words = "" if is_owner else "To stop the node and free its disk space, run:"
        forget = command(words and "forget")
        yield Notice("ok", "The run is over", health.ended(summary), words, forget)
    for trouble in summary.troubles:
        if not (summary.ended and trouble.kind == "stopped"):
            headline, words, verb = _REMEDIES.get(trouble.kind, _Remedy("Needs attention"))
            detail = printable(trouble.detail)
            yield Notice("problem", headline, detail, words, command(verb))
    if summary.ended:
        return
    is_empty = is_owner and summary.newest is None
    if (live := summary.node) and not (summary.troubles or is_empty):
        tone, headline = _verdict(summary, live)
        yield Notice(tone, headline, printable(summary.activity))
    if is_empty:
        words = "Start the trainer, or publish a checkpoint:"
        first = command("publish CHECKPOINT")
        yield Notice("note", "The run is empty", "It has no version yet.", words, first)
    elif is_owner and summary.running and not summary.peers:
        words = "Send volunteers the invite that this prints:"
        yield Notice(
            "note",
            "No peer is connected",
            "Nobody is fetching from this node.",
            words,
            command("invite"),
        )
    for check in checks:
        if check.tone == "problem" and check.headline not in summary.sections:
            yield Notice("note", f"Check the {check.headline}", check.detail)


def _verdict(summary: Summary, live: status.Live) -> tuple[Tone, str]:
    """For a node that has no trouble."""
    if summary.run is None:
        return "ok", "Running"
    if summary.newest is None:
        return "note", "Waiting for the first version"
    if live.skipping and summary.held is not None:
        return "ok", "Skipping versions"
    if summary.held != summary.newest:
        return "note", "Joining" if summary.held is None else "Catching up"
    if live.is_publisher:
        return "ok", "Seeding"
    if health.hears_publisher(live):
        return "ok", "Up to date"
    return "note", "Up to date, as far as is known"


def _fleet_row(peer: PeerRow) -> dict[str, object]:
    texts = {"name": printable(peer.name), "why": printable(peer.why or "")}
    return peer._asdict() | texts | {"invite": peer.invite and printable(peer.invite)}


def _volunteer_rows(
    volunteers: list[status.VolunteerEntry],
    peers: list[PeerRow],
    home: Home | None,
    has_gateway: bool,
) -> list[dict[str, object]]:
    invites = {peer_id: printable(each.name) for peer_id, each in invitees(home).items()}
    names = {peer.peer_id: peer.name for peer in peers}
    return [
        msgspec.structs.asdict(volunteer)
        | {
            "name": printable(names.get(volunteer.peer_id, "")),
            "state": volunteer.state if has_gateway or volunteer.state == "dropped" else "away",
            "fault": printable(volunteer.fault),
            "invite": invites.get(volunteer.peer_id),
        }
        for volunteer in sorted(volunteers, key=lambda w: (names.get(w.peer_id, ""), w.peer_id))
    ]
