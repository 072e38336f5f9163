"""What a running node says of itself, in the forms that `status` and `peers` read."""

import time
from heapq import nlargest
from operator import attrgetter
from pathlib import Path
from typing import NoReturn

import trio
from cachetools import FIFOCache

from pulse_p2p.errors import PulseError
from pulse_p2p.net.host import Host
from pulse_p2p.node import status
from pulse_p2p.node.mirror import Mirrors
from pulse_p2p.node.settings import Settings
from pulse_p2p.node.traffic import Traffic
from pulse_p2p.protocols.core import Core
from pulse_p2p.protocols.core.fleet import DROPPED, FAILING, MAX_FLEET, PAUSED
from pulse_p2p.protocols.core.peers import Peer
from pulse_p2p.protocols.core.spread import Spread
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.pause import current_pause

_EVERY_S = 0.5
_FLEET_ROWS_PER_S = 500  # so that rewriting the fleet's table takes well under 1% of a core
_LISTED_S = 7 * 86400  # how long a node that has gone stays in that table


class Reporter:
    """Keeps a node's status files current, and never touches them on the trio loop."""

    def __init__(
        self,
        path: Path,
        home: Home | None,
        settings: Settings,
        core: Core,
        host: Host,
        port: int | None,
        traffic: Traffic,
        mirrors: Mirrors | None,
    ) -> None:
        self.trouble = ""  # why a service beside the node cannot work, as a fleet report's reason
        self._path, self._home, self._settings, self._core = path, home, settings, core
        self._host, self._port, self._traffic, self._mirrors = host, port, traffic, mirrors
        self._fleet: dict[str, status.FleetEntry] = {}
        self._spreads = FIFOCache[str, Spread](status.MAX_SPREADS)

    async def start(self) -> None:
        path = self._path
        self._fleet = {e.peer_id: e for e in await trio.to_thread.run_sync(status.fleet, path)}
        self._spreads.update(await trio.to_thread.run_sync(status.spreads, path))
        await status.save(path / status.LIVE, self.live())

    async def run(self) -> NoReturn:
        list_at = 0.0
        while True:
            await trio.sleep(_EVERY_S)
            await status.save(self._path / status.LIVE, report := self.live())
            self.trouble = await trio.to_thread.run_sync(self._find_trouble)
            if report.is_publisher and trio.current_time() >= list_at:
                await self._save_fleet(report.neighbours)
                list_at = trio.current_time() + len(self._fleet) / _FLEET_ROWS_PER_S
            elif self._fleet and not report.is_publisher:  # another home publishes now
                self._fleet = {}
                await status.save(self._path / status.FLEET, [])

    def live(self) -> status.Live:
        core, settings, traffic = self._core, self._settings, self._traffic
        usage, verdict, heard_at = (
            traffic.usage(),
            core.reachability.verdict,
            core.heads.heartbeat_at,
        )
        fetching, heartbeat = core.transfers.fetching(), self._home and self._home.ledger.heartbeat
        opening, governor = core.planner.bases.origins.errand, core.uplink.governor
        report = status.Live(
            peer_id=self._host.peer_id,
            addresses=list(core.peers.addresses),
            port=self._port,
            reachable=verdict.reached if verdict else None if self._port else False,
            seen_at_ip=verdict.ip if verdict else None,
            neighbours=[
                _neighbour(p, core.lanes.count(p.id))
                for p in (core.peers.linked if settings.bootstrap else core.peers.members).values()
            ],
            dial_failure=core.discovery.last_failure,
            up_bytes_per_s=round(traffic.up.sample()),
            down_bytes_per_s=round(traffic.down.sample()),
            given_bytes=usage.given_bytes,
            taken_bytes=usage.taken_bytes,
            month_bytes=usage.month_bytes,
            monthly_budget_bytes=settings.monthly_bytes,
            max_down_bytes_per_s=settings.max_down_bytes_per_s,
            uploads=settings.upload,
            is_bootstrap=settings.bootstrap,
            relayed_bytes=self._host.relayed_bytes,
            congestion=self._host.congestion,
            pace_bytes_per_s=None if governor.is_starting else round(governor.bytes_per_s),
            missing_bytes=core.transfers.missing_bytes() + core.planner.postponed_bytes,
            sources=max((core.transfers.scheduler.sources(t.item) for t in fetching), default=0),
            deriving=core.planner.bases.deriving is not None,
            skipping=core.planner.cadence.skipping,
            origin=str(opening.origin.files) if opening and opening.download else None,
            obstacle=core.admission.obstacle
            or (core.planner.obstacle.text if core.planner.obstacle else None)
            or next(iter(core.transfers.errors.values()), None),
            needs_upgrade=core.heads.needs_upgrade,
            is_publisher=core.conditions.publishing_key is not None,
            heartbeat_age_s=None if heard_at is None else round(trio.current_time() - heard_at),
            heartbeat_version=heartbeat.version if heartbeat else None,
            report_every_s=heartbeat.report_every_s if heartbeat else 0,
        )
        if self._mirrors:
            self._mirrors.fill_in(report)
        return report

    def _find_trouble(self) -> str:
        try:
            sections = status.sections(self._path).values()
            error = self._home and self._home.index.get(state.SERVING_ERROR)
            is_paused = self._home and current_pause(self._home.index)
        except (PulseError, OSError):  # such as too many open files; the next look may succeed
            return self.trouble
        if any(section.is_dropped for section in sections):
            return DROPPED
        if error or any(section.trouble for section in sections):
            return FAILING
        return PAUSED if is_paused else ""

    async def _save_fleet(self, neighbours: list[status.Neighbour]) -> None:
        """The core forgets a node that stops reporting. This table keeps it."""
        path, fleet, table, now = self._path, self._core.fleet, self._fleet, time.time()
        for peer_id, said, heard_ms, _, _, is_lost in fleet.listings.values():
            facts = said.name, said.held, said.served, heard_ms / 1000, said.reason, said.software
            last, table[peer_id] = table.get(peer_id), status.FleetEntry(peer_id, *facts, is_lost)
            if last and last.heard_at > heard_ms / 1000:  # it has spoken on our link since
                table[peer_id].held, table[peer_id].heard_at = last.held, last.heard_at
        reporting = {each.peer_id for each in fleet.listings.values() if not each.is_lost}
        # A visitor that has neither reported nor held a version, such as `doctor`, is not kept.
        for neighbour in (n for n in neighbours if n.peer_id in table or n.held is not None):
            entry = table[neighbour.peer_id] = neighbour.entry(table.get(neighbour.peer_id), now)
            entry.is_lost = neighbour.peer_id not in reporting  # readers see it once it leaves
        recent = (entry for entry in table.values() if entry.heard_at > now - _LISTED_S)
        entries = nlargest(MAX_FLEET, recent, key=attrgetter("heard_at"))
        self._fleet = {entry.peer_id: entry for entry in entries}
        await status.save(path / status.FLEET, entries)
        if news := fleet.take_spreads():
            self._spreads.update({digest.hex(): spread for digest, spread in news.items()})
            await status.save(path / status.SPREAD, dict(self._spreads))


def _neighbour(peer: Peer, lanes: int) -> status.Neighbour:
    return status.Neighbour(
        peer_id=peer.id,
        ip=peer.ip,
        relayed=peer.relayed,
        held=peer.head.held if peer.head else None,
        inbound=not peer.dialled,
        software=peer.hello.software,
        silent_s=round(trio.current_time() - peer.heard_at, 1),
        lanes=lanes,
    )
