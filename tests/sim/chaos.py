"""Tiny scenarios that mix every kind of fault at random. The seed replays any failure."""

import random

import msgspec

from pulse_p2p.sim.quantities import Size
from pulse_p2p.sim.results import Outcome
from pulse_p2p.sim.scenario import Scenario, parse

_INDEX_BYTES = 1000  # more than a small base's table takes
_BASES_TO_JOIN = 5  # a base of three blocks meets many duplicates, and may be pruned meanwhile


def mixed_faults(seed: int) -> Scenario:
    pick = random.Random(seed).choice

    def line() -> dict[str, str]:
        return {
            "up": pick(["1 Mb/s", "10 Mb/s", "100 Mb/s"]),
            "down": pick(["1 Mb/s", "5 Mb/s", "1 Gb/s"]),
        }

    def partition() -> dict[str, str]:
        lasts = pick(["1 s", "10 s", "70 s", "100 s"])
        return {
            "at": pick(["0 s", "0.3 s", "2.2 s"]),
            "lasts": lasts,
            "share": pick(["30%", "100%"]),
        }

    # A short run meets its faults all at once. A long one can outrun a slow link, base after base.
    versions = pick([1, 2, 3, 4, 12, 30])
    return parse(
        {
            "nodes": pick(range(3, 11 if versions < 30 else 6)),
            "publisher": line(),
            "lines": [line() | {"share": "50%"}, line() | {"share": "50%"}],
            "rtt": pick(["0 ms", "20-200 ms", "600 ms"]),
            "jitter": pick(["0 ms", "30 ms"]),
            "loss": pick(["0%", "1%", "10%"]),
            "tcp": pick(["bbr", "cubic"]),
            "patches": [pick(["1 B", "40 kB", "300 kB"]) for _ in range(3)],
            "versions": versions,
            "interval": pick(["0.2 s", "2 s"]),
            "base": "2 MB",
            "base_every": pick([1, 3, 8, 100]),
            "revoked": pick([[], [], [pick(range(1, versions + 1))]]),
            "downtime": pick(["0 s", "3 s"]),
            "partitions": [partition() for _ in range(pick(range(3)))],
            "outbound_only": pick(["0%", "60%"]),
            "punchable": pick(["0%", "30%"]),
            "relay": pick([False, True]),
            "restarting": pick(["0%", "30%", "100%"]),
            **{
                key: pick(["0%", "25%"])
                for key in ("lying", "stalling", "newcomers", "download_only")
            },
        }
    )


def slow_joiner(base_every: int) -> Scenario:
    """A newcomer on a disk budget, whose link carries half of what the run makes."""
    scenario = parse(
        {
            "nodes": 1,
            "newcomers": "100%",
            "publisher": {"up": "100 Mb/s", "down": "100 Mb/s"},
            "lines": [{"up": "1 Mb/s", "down": "1 Mb/s"}],
            "patches": ["250 kB"],
            "versions": 100,
            "interval": "1 s",
            "base": "2 MB",
            "base_every": base_every,
        }
    )
    return with_disk_budget(scenario)


def with_disk_budget(scenario: Scenario) -> Scenario:
    """Little more than the run needs: two bases, and the longest chain."""
    chain_bytes = max(scenario.patches) * min(scenario.base_every or 0, scenario.versions)
    return msgspec.structs.replace(
        scenario, max_disk=Size(2.05 * scenario.base_bytes + chain_bytes)
    )


def failures(seed: int) -> list[str]:
    """The promises that the run with this seed broke."""
    if seed % 20 == 0:
        return broken_promises(slow_joiner([1000, 8, 3, 1][seed // 20 % 4]), seed)
    scenario = mixed_faults(seed)
    return broken_promises(with_disk_budget(scenario) if seed % 3 == 0 else scenario, seed)


def broken_promises(scenario: Scenario, seed: int) -> list[str]:
    outcome = Outcome(scenario, seed)
    nodes, tallies = outcome.nodes, [node.tally for node in outcome.nodes]
    versions = (*range(1, scenario.versions + 1), *scenario.revoked)
    patch_bytes = sum(map(scenario.patch_bytes, versions))
    base_bytes = scenario.base_bytes + _INDEX_BYTES
    base_count = 1 + len(scenario.revoked) + scenario.versions // (scenario.base_every or 1)
    promises = {
        "an honest peer was taken for an offender": any(
            node.tally.expelled_honest for node in (outcome.publisher, *nodes)
        ),
        "a node never held the last version": outcome.result.stranded,
        "a node stored a chunk twice": any(
            tally.useful_bytes - tally.span_down_bytes > patch_bytes + base_count * base_bytes
            for tally in tallies
        ),
        # A restart loses the chunks that are on their way, which can be all of a small base.
        "a newcomer downloaded on and on, and held no version": not scenario.restarting
        and any(tally.bytes_to_join > _BASES_TO_JOIN * base_bytes for tally in tallies),
        "a home outgrew its disk budget": scenario.max_disk
        and any(tally.most_disk_bytes > scenario.max_disk + 3 * _INDEX_BYTES for tally in tallies),
    }
    return [promise for promise, is_broken in promises.items() if is_broken]
