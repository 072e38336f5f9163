"""What joining a run would cost and bring, learnt from its signed records before any weights.

A visiting node fetches the records and the newest base's index into a temporary home. It reports
nothing to the publisher, and does not use up a named invite.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec
from nacl.signing import SigningKey

from pulse_p2p.common.disk import free_space
from pulse_p2p.common.units import show_bytes, show_duration, show_rate
from pulse_p2p.engines.builtin.sizing import planner
from pulse_p2p.engines.builtin.sizing.plan import Wishes
from pulse_p2p.errors import Unavailable
from pulse_p2p.node import status
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.observe.doctor import Finding, disk_finding, fit_findings
from pulse_p2p.observe.health import Observer, hears_publisher
from pulse_p2p.observe.summary import MONTH_S, Summary
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.protocols.trust.guestlist import status_of
from pulse_p2p.store import work
from pulse_p2p.store.home import IDENTITY_KEY, Home, now_ms
from pulse_p2p.store.keys import read_key

PATIENCE_S = 20.0  # without progress; a mirror is tried after a few seconds without peers
_POLL_S = 0.1
_HOME_LINK_BYTES_PER_S = 50e6 / 8


def foresee(invite: Invite, path: Path, max_bytes: int | None) -> Iterator[Finding]:
    """`path` is the home that would hold the run."""
    with _visiting(invite, path) as observer:
        home, summary = _wait_for_outline(observer), observer.summary()
        if home.path == path and invite.secret and invite.ticket:
            yield Finding("invite", "note", f"This named invite now works only with --home {path}.")
        if not (head := home.ledger.head):
            said = home.ledger.ending or "The run has published no version yet"
            yield Finding("download", "note", f"{said}, so there is nothing to measure.")
            return
        yield _download(home, head, summary)
        yield disk_finding(head, free_space(path) + summary.disk_bytes, summary.max_disk_bytes)
        if section := summary.sections.get("memory"):  # its server has the memory already
            yield Finding("memory", "ok", section.text)
            return
        wishes = Wishes(max_bytes=max_bytes)
        yield from fit_findings(home, wishes, path, why_no_work=_why_no_work(home, invite, path))


@contextmanager
def _visiting(invite: Invite, path: Path) -> Iterator[Observer]:
    """A private run shows itself only to the node that a named invite is bound to."""
    is_joined = Home.has_run(path) and Home(path).run == invite.run
    settings = Settings(listen=(), wants_weights=lambda: False)
    with ExitStack() as stack:
        if not (is_joined or (invite.secret and invite.ticket)):
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "home")
            invite = msgspec.structs.replace(invite, ticket=None)
            settings = Settings(listen=(), wants_weights=lambda: False, report=False, upload=False)
        if not (is_joined and status.is_running(path)):
            stack.enter_context(closing(BackgroundNode(path, settings, invite)))
        yield Observer(path)


def _wait_for_outline(observer: Observer) -> Home:
    """Waits for the gateway's notice too, but not for long, since there may be no gateway."""
    home, least_missing, progress_at, done_at = observer.home(), None, time.monotonic(), None
    assert home
    while True:
        summary, now = observer.summary(), time.monotonic()
        is_told = home.ledger.has_ended or (summary.node and hears_publisher(summary.node))
        is_empty = summary.newest is None and is_told
        if is_empty or (home.ledger.head and planner.outline_of(home)):
            done_at = done_at or now
            if now >= done_at + planner.NOTICE_S:
                return home
        else:
            done_at = None
        missing = summary.node.missing_bytes if summary.node else 0
        if missing and (least_missing is None or missing < least_missing):
            least_missing, progress_at = missing, now
        if not done_at and now >= progress_at + PATIENCE_S:
            raise Unavailable(f"could not learn the run's model. {summary.activity}")
        time.sleep(_POLL_S)


def _download(home: Home, head: Manifest, summary: Summary) -> Finding:
    size_bytes = planner.download_bytes(home)
    took = show_duration(size_bytes / _HOME_LINK_BYTES_PER_S)
    detail = (
        f"Version {head.version} is a model of {show_bytes(head.model_bytes)}. Joining downloads "
        f"{show_bytes(size_bytes)}, which takes {took} at {show_rate(_HOME_LINK_BYTES_PER_S)}."
    )
    base = home.ledger.line.get(head.base_version)
    if size_bytes and base and (origin := base.origin) and origin.files.is_plain:
        rest_bytes = origin.patch.size_bytes + head.chain_bytes
        detail += (
            f" With {origin.files} from the Hugging Face Hub ({show_bytes(origin.size_bytes)}), "
            f"peers give only {show_bytes(rest_bytes)}."
        )
    if head.patch:
        detail += f" The last step took {show_bytes(head.patch.size_bytes)}."
    if (needed := summary.needed_bytes_per_s) is not None and not summary.ended:
        month_bytes = 2 * needed * MONTH_S
        detail += (
            f" Keeping up takes {show_rate(needed)}, and {show_bytes(month_bytes)} a month if "
            "you give as much as you take."
        )
    facts = {
        "version": head.version,
        "model_bytes": head.model_bytes,
        "download_bytes": size_bytes,
        "needed_bytes_per_s": needed,
    }
    return Finding("download", "ok", detail, facts)


def _why_no_work(home: Home, invite: Invite, path: Path) -> str | None:
    """Whatever the machine."""
    notice, guests = work.last_heard(home).notice, home.guests
    if home.ledger.has_ended:
        return "The run has ended."
    if not (notice and notice.named_only):
        return None
    key = path / IDENTITY_KEY
    if guests and key.exists() and bytes(SigningKey(read_key(key)).verify_key) in guests.named:
        return None
    ticket = invite.ticket and bytes(SigningKey(invite.ticket).verify_key)
    invitee = guests.by_ticket.get(ticket) if guests and ticket else None
    if invitee and status_of(invitee, now_ms()) == "unused":
        return None
    this = f"is {status_of(invitee, now_ms())}" if invitee else "is not one"
    return f"The run gives work only to named invites, and this one {this}; ask its owner for one."
