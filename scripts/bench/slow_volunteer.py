"""How much a slow volunteer lengthens a synchronous step. The goal is at most 1.3 times.

    python -m scripts.bench.slow_volunteer [--steps 4] [--requests 12]

The gateway and the volunteers are real nodes on loopback. Their backend has no model: it sleeps to
load a version, and for each token. Two volunteers are fast, and the third has a tenth of their
speed. A step runs from a version's publication to the last reply from that version. The first step
is shown apart, since the gateway does not know anybody's pace until then.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import trio

from pulse_p2p.api.backend import Capacity, Piece, Start, Token, version_fields
from pulse_p2p.net.tasks import background_tasks
from tests.node.swarms import publish
from tests.rollouts.swarms import Swarm

GOAL = 1.3
TOKENS, CHOICES, SLOTS = 10, 4, 8
FAST_PER_S, LOAD_S = 20.0, 0.5
# For each volunteer, its tokens a second and its time to load a version.
FAST = [(FAST_PER_S, LOAD_S)] * 2
CASES = {
    "the fast two alone": FAST,
    "the slow one loads first": [(FAST_PER_S / 10, 0.0), *FAST],
    "the slow one loads last": [(FAST_PER_S / 10, 2 * LOAD_S), *FAST],
}


class Sleeper:
    def __init__(self, manifest, tokens_per_s: float, load_s: float) -> None:
        self.manifest, self._tokens_per_s, self._load_s = manifest, tokens_per_s, load_s

    def card(self) -> dict:
        return version_fields(self.manifest)

    def capacity(self) -> Capacity:
        return Capacity(SLOTS)

    async def load(self, manifest) -> None:
        await trio.sleep(self._load_s)
        self.manifest = manifest

    async def run(self, job, send) -> None:
        send(Start.of(self.manifest, [job.prompt]))
        began_at = trio.current_time()
        for count in range(1, job.max_tokens + 1):
            await trio.sleep_until(began_at + count / self._tokens_per_s)
            finish = "length" if count == job.max_tokens else None
            send([Piece(choice, " word", [Token(1)], finish) for choice in range(job.n)])


async def step_times(machines: list[tuple[float, float]], steps: int, requests: int) -> list[float]:
    async def ask(prompt: int, version: int) -> None:
        await swarm.ask(prompt=[prompt], n=CHOICES, max_tokens=TOKENS, min_version=version)

    with tempfile.TemporaryDirectory() as folder:
        async with background_tasks() as nursery:
            swarm, times = Swarm(nursery, Path(folder)), []
            await swarm.open_gateway()
            backends = [Sleeper(swarm.manifest, *machine) for machine in machines]
            for number, backend in enumerate(backends):
                await swarm.add(f"volunteer-{number}", backend=backend)
            for _ in range(1 + steps):
                manifest, began_at = await publish(swarm.run), trio.current_time()
                for backend in backends:
                    nursery.start_soon(backend.load, manifest)
                async with trio.open_nursery() as step:
                    for prompt in range(requests):
                        step.start_soon(ask, prompt, manifest.version)
                times.append(trio.current_time() - began_at)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--requests", type=int, default=12)
    options, means = parser.parse_args(), []
    for name, machines in CASES.items():
        first_s, *later = trio.run(step_times, machines, options.steps, options.requests)
        means.append(statistics.fmean(later))
        print(
            f"{name}: {means[-1]:.2f} s a step, so {means[-1] / means[0]:.2f} times "
            f"(the longest took {max(later):.2f} s, and the first {first_s:.2f} s)"
        )
    sys.exit(max(means) > GOAL * means[0])


if __name__ == "__main__":
    main()
