"""Delay between regions, from netem or, where the kernel lacks it, from a program.

The wan routes each packet through a *lane*: a device that gives back, later, whatever it is sent.
There is one for each distance between regions. Only the program can add what netem would do
wrongly or not at all: jitter that keeps a flow in order, and a line's latency and bursts of loss.
"""

import json
from contextlib import ExitStack, suppress
from itertools import product

from pulse_p2p.errors import Unavailable
from pulse_p2p.sim.population import Member, path_between

from .namespaces import Namespace, program
from .setup import Setup, region_range

_HELD_PACKETS = 1_000_000  # by netem, for the whole delay
_UNREAD_PACKETS = 30_000  # by the delay line, which takes them every millisecond


def add_delay(wan: Namespace, setup: Setup, cleanup: ExitStack) -> str | None:
    """Returns the name of what provides it, if the scenario has any."""
    needs_program = setup.scenario.jitter or _lines(setup)
    if not (needs_program or setup.scenario.rtt.high_s):
        return None
    regions = range(setup.scenario.regions)
    one_way_s = {
        (a, b): path_between(setup.scenario, Member(0, 0, a), Member(0, 0, b)).rtt_s / 2
        for a, b in product(regions, regions)
    }
    lanes = {delay_s: f"lane{n}" for n, delay_s in enumerate(set(one_way_s.values()))}
    use_netem = not needs_program and _has_netem(wan)
    exits = _netem(wan, lanes) if use_netem else _delay_line(wan, lanes, setup, cleanup)
    wan.batch(
        "ip",
        *(f"rule add pref 1 iif {device} lookup main" for device in exits),
        *(f"rule add pref 2 from {region_range(a)} lookup {a + 1}" for a in regions),
        *(
            f"route add {region_range(b)} dev {lanes[delay_s]} table {a + 1}"
            for (a, b), delay_s in one_way_s.items()
        ),
    )
    return "netem" if use_netem else "delay line"


def _lines(setup: Setup) -> dict[str, tuple[float, ...]]:
    """The delay line's arguments for each line that has a latency or bursts of loss."""
    found: dict[str, tuple[float, ...]] = {}
    for host in setup.swarm:
        latency_s, bursts = host.member.line.latency, host.member.line.loss_bursts
        if latency_s or bursts.share:
            offset_s = host.member.offset_s(bursts.spells)
            found[host.subnet] = tuple(
                map(float, (latency_s, bursts.share, bursts.lasts, offset_s))
            )
    return found


def _has_netem(wan: Namespace) -> bool:
    with suppress(Unavailable):
        wan.batch("tc", "qdisc add dev lo root netem", "qdisc delete dev lo root")
        return True
    return False


# Both make the lanes, and return the devices from which packets come back.
def _netem(wan: Namespace, lanes: dict[float, str]) -> list[str]:
    for delay_s, lane in lanes.items():
        wan.cable(lane, wan, f"{lane}-exit")
        netem = f"netem delay {delay_s:f}s limit {_HELD_PACKETS}"
        wan.batch("tc", f"qdisc add dev {lane} root {netem}")
    return [f"{lane}-exit" for lane in lanes.values()]


def _delay_line(
    wan: Namespace, lanes: dict[float, str], setup: Setup, cleanup: ExitStack
) -> list[str]:
    delays_s = {lane: delay_s for delay_s, lane in lanes.items()}
    given = {"jitter_s": setup.scenario.jitter, "lanes": delays_s, "lines": _lines(setup)}
    (file := setup.folder / "delays.json").write_text(json.dumps(given))
    command = [*program("delay_line"), file]
    wan.start(cleanup, setup.folder / "delay-line", command).wait_for("ready", setup.patience_s())
    for lane in lanes.values():
        wan.batch("ip", f"link set {lane} txqueuelen {_UNREAD_PACKETS} up")
    return list(lanes.values())
