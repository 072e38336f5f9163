"""What a running node says of itself, in the forms that `status` and `peers` read."""

from pathlib import Path
from typing import TYPE_CHECKING

import trio

from pulse_p2p.node import status
from pulse_p2p.protocols.core.fleet import Fleet

if TYPE_CHECKING:
    from pulse_p2p.node.node import Node


def live(node: "Node") -> status.Live:
    core, settings, traffic = node.core, node.settings, node.traffic
    usage, verdict, heard_at = traffic.usage(), core.reachability.verdict, core.heads.heartbeat_at
    fetching, heartbeat = core.transfers.fetching(), node.home and node.home.ledger.heartbeat
    opening = core.planner.bases.origins.job
    report = status.Live(
        peer_id=node.host.peer_id,
        addresses=list(node.addresses),
        port=node.port,
        reachable=verdict.reached if verdict else None if node.port else False,
        seen_at_ip=verdict.ip if verdict else None,
        neighbours=[
            status.Neighbour(p.id, p.ip, p.relayed, p.head.held if p.head else None, not p.dialled)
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
        relayed_bytes=node.host.relayed_bytes,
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
    if node.mirrors:
        node.mirrors.fill_in(report)
    return report


def write_fleet(home: Path, fleet: Fleet) -> None:
    entries = [
        status.FleetEntry(peer_id, said.name, said.held, said.served, heard_ms / 1000, said.reason)
        for peer_id, said, heard_ms, *_ in fleet.listings.values()
    ]
    status.write(home / status.FLEET, entries)
    if news := fleet.spread.take_news():
        spreads = status.spreads(home) | {d.hex(): status.Spread.of(s) for d, s in news.items()}
        status.write(home / status.SPREAD, dict(list(spreads.items())[-status.MAX_SPREADS :]))
