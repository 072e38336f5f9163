"""The other traffic in a node's home: TCP flows to and from a near server, as fast as they go."""

import random
from dataclasses import replace
from functools import partial

from pulse_p2p.sim.link import Clock, Flow, Path
from pulse_p2p.sim.patterns import Spells
from pulse_p2p.sim.population import Member, path_between
from pulse_p2p.sim.port import Port, Queue
from pulse_p2p.sim.scenario import Scenario

_SERVER_FACTOR = 2  # a server's rate over the home's; a faster one would send coarser bursts


def start(clock: Clock, rng: random.Random, scenario: Scenario, member: Member, port: Port) -> None:
    line = member.line
    for spells, order in ((line.other_uploads.spells, 1), (line.other_downloads.spells, -1)):
        if spells:
            rates = port.down.bytes_per_s, port.up.bytes_per_s
            up, down = (Queue(_SERVER_FACTOR * rate, scenario.buffer) for rate in rates)
            ports = [replace(port), Port(up, down)][::order]  # the node's queues, not its counts
            path = path_between(scenario, member, Member(0, 0, member.region))
            _Transfers(clock, rng, path, (ports[0], ports[1]), spells, member.offset_s(spells))


class _Transfers:
    """A new connection for each spell."""

    def __init__(
        self,
        clock: Clock,
        rng: random.Random,
        path: Path,
        ports: tuple[Port, Port],
        spells: Spells,
        offset_s: float,
    ) -> None:
        self._clock, self._spells, self._offset_s = clock, spells, offset_s
        self._connect = partial(Flow, clock, rng, path, ports, lambda _: None, lambda: None)
        self._plan(clock.now)

    def _plan(self, after: float) -> None:
        starts_at, ends_at = self._spells.first_after(after + self._offset_s)
        self._clock.call_at(starts_at - self._offset_s, lambda _: self._run(ends_at))

    def _run(self, ends_at: float) -> None:
        flow, ends_at = self._connect(), ends_at - self._offset_s
        flow.write(None, 1 << 60)
        flow.flush()

        def end(_: object) -> None:
            flow.stopped = True
            self._plan(ends_at + 1e-3)

        self._clock.call_at(ends_at, end)
