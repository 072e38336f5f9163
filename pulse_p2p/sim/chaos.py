"""Tiny scenarios that mix every kind of fault at random. The seed replays any failure."""

import random

from pulse_p2p.sim.results import Outcome
from pulse_p2p.sim.scenario import Scenario, parse


def mixed_faults(seed: int) -> Scenario:
    pick = random.Random(seed).choice

    def line() -> dict[str, str]:
        return {"up": pick(["1 Mb/s", "10 Mb/s", "100 Mb/s"]), "down": pick(["5 Mb/s", "1 Gb/s"])}

    def partition() -> dict[str, str]:
        lasts = pick(["1 s", "10 s", "70 s", "100 s"])
        return {
            "at": pick(["0 s", "0.3 s", "2.2 s"]),
            "lasts": lasts,
            "share": pick(["30%", "100%"]),
        }

    return parse(
        {
            "nodes": pick(range(3, 11)),
            "publisher": line(),
            "lines": [line() | {"share": "50%"}, line() | {"share": "50%"}],
            "rtt": pick(["0 ms", "20-200 ms", "600 ms"]),
            "jitter": pick(["0 ms", "30 ms"]),
            "loss": pick(["0%", "1%", "10%"]),
            "tcp": pick(["bbr", "reno"]),
            "patches": [pick(["1 B", "40 kB", "300 kB"]) for _ in range(3)],
            "versions": pick(range(1, 5)),
            "interval": pick(["0.2 s", "2 s"]),
            "base": "2 MB",
            "downtime": pick(["0 s", "3 s"]),
            "partitions": [partition() for _ in range(pick(range(3)))],
            "outbound_only": pick(["0%", "60%"]),
            "punchable": pick(["0%", "30%"]),
            "restarting": pick(["0%", "30%", "100%"]),
            **{
                key: pick(["0%", "25%"])
                for key in ("lying", "stalling", "newcomers", "download_only")
            },
        }
    )


def failures(seed: int) -> list[str]:
    """The promises that a run broke."""
    scenario = mixed_faults(seed)
    outcome = Outcome(scenario, seed)
    found = []
    for node in (outcome.publisher, *outcome.nodes):
        if node.tally.expelled_honest:
            found.append("an honest peer was taken for an offender")
    patch_bytes = sum(map(scenario.patch_bytes, range(1, scenario.versions + 1)))
    for node in outcome.nodes:
        if node.tally.useful_bytes != patch_bytes + node.member.newcomer * scenario.base_bytes:
            found.append("a node did not store each chunk exactly once")
    return found
