"""A line's rates and queues, which are `tc tbf` in each direction on its router."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from pulse_p2p.sim.patterns import Profile
from pulse_p2p.sim.population import Member, port_of
from pulse_p2p.sim.port import Queue

from .namespaces import Namespace, program
from .setup import Host, Setup

_FRAME_BYTES = 1514
_BURST_S = 0.004  # what an idle line may send at once; less costs a timer for every packet
_MAX_BUNDLE = 64
_LEAST_BYTES_PER_S = 8000  # tbf cannot stand still, and sleeps for a packet's time at its rate
_MAX_STEPS = 36_000  # of a profile: an hour's


def shape(setup: Setup, member: Member, inside: Namespace, router: Namespace) -> None:
    for device, queue, _ in _queues(setup, member):
        router.batch("tc", f"qdisc add dev {device} root {_tbf(queue, queue.bytes_per_s)}")
    if setup.scenario.loss or any(host.member.line.loss for host in setup.swarm):
        router.batch("ip", "link set outer gso_max_segs 1")  # or packets would be lost in bundles
    else:  # bundles cost less CPU, and tbf splits only those that exceed its burst
        bundle = min(_burst_bytes(member.up_bytes_per_s) // _FRAME_BYTES, _MAX_BUNDLE)
        inside.batch("ip", f"link set eth0 gso_max_segs {bundle}")


def vary(setup: Setup, routers: Mapping[Host, Namespace], cleanup: ExitStack) -> None:
    """Starts to change the rates of the lines that have a profile."""
    queues = [
        {
            "tc": [*router.enter, "tc", "-batch", "-"],
            "commands": list(_changes(device, queue, profile, host.member.offset_s(profile))),
            "step_s": profile.step_s,
        }
        for host, router in routers.items()
        for device, queue, profile in _queues(setup, host.member)
        if profile and len(profile.factors) > 1
    ]
    if queues:
        (file := setup.folder / "rates.json").write_text(json.dumps(queues))
        command = [*program("varying_rates"), file]
        process = next(iter(routers.values())).start(cleanup, setup.folder / "rates", command)
        process.wait_for("ready", setup.patience_s())


def _queues(setup: Setup, member: Member) -> Iterator[tuple[str, Queue, Profile | None]]:
    port = port_of(setup.scenario, member)
    return zip(("outer", "inner"), (port.up, port.down), member.line.profiles, strict=True)


def _changes(device: str, queue: Queue, profile: Profile, offset_s: float) -> Iterator[str]:
    """Each change refills tbf's bucket, so that much is taken off the rate."""
    first, last = int(offset_s / profile.step_s), None
    refill_bytes_per_s = _burst_bytes(queue.bytes_per_s) / profile.step_s
    for factor in (profile.factors[first:] + profile.factors[:first])[:_MAX_STEPS]:
        rate = max(factor * queue.bytes_per_s - refill_bytes_per_s, _LEAST_BYTES_PER_S)
        is_still_out = factor == last == 0
        yield "" if is_still_out else f"qdisc change dev {device} root {_tbf(queue, rate)}"
        last = factor


def _tbf(queue: Queue, bytes_per_s: float) -> str:
    burst_bytes = _burst_bytes(queue.bytes_per_s)
    limit_bytes = burst_bytes + round(queue.limit_bytes)
    return f"tbf rate {round(8 * bytes_per_s)}bit burst {burst_bytes} limit {limit_bytes}"


def _burst_bytes(bytes_per_s: float) -> int:
    return max(round(bytes_per_s * _BURST_S), 2 * _FRAME_BYTES)
